"""The keys by which llama.cpp builds a network, less the architecture's name before each."""

from typing import Any

import torch
from torch import Tensor

from converters.families.rope import yarn_amplitude, yarn_divisors
from converters.gguf.architectures import Architecture
from quantizers.model.decoder import Decoder
from quantizers.model.layers.attention import Attention
from quantizers.model.layers.gated_delta_net import GatedDeltaNet
from quantizers.model.layers.mlp import MLP
from quantizers.model.layers.moe import MoE
from quantizers.model.rope import Rope

# Whole numbers are written as u32, and others as f32.
Keys = dict[str, Any]


def size_keys(decoder: Decoder) -> Keys:
    keys: Keys = {
        "vocab_size": decoder.vocab,
        "context_length": decoder.context,
        "embedding_length": decoder.hidden,
        "feed_forward_length": decoder.common(MLP, "intermediate"),
        "block_count": len(decoder.blocks),
        "attention.head_count": decoder.common(Attention, "heads"),
        "attention.head_count_kv": decoder.common(Attention, "kv_heads"),
        "attention.key_length": decoder.common(Attention, "head_size"),
        "attention.value_length": decoder.common(Attention, "head_size"),
        "attention.layer_norm_rms_epsilon": decoder.epsilon,
    }
    for moe in set(decoder.layers(MoE)):
        keys |= {"expert_count": moe.num_experts, "expert_used_count": moe.top_k}
        keys["expert_feed_forward_length"] = moe.intermediate
        keys |= {"expert_shared_feed_forward_length": moe.intermediate} if moe.shared_expert else {}
    for net in set(decoder.layers(GatedDeltaNet)):
        keys |= {"ssm.conv_kernel": net.conv_kernel, "ssm.inner_size": net.qkv_widths[2]}
        keys |= {"ssm.state_size": net.head_size, "ssm.group_count": net.key_heads}
        keys["ssm.time_step_rank"] = net.value_heads
        keys["attention.recurrent_layers"] = kinds = [net in block for block in decoder.blocks]
        keys["full_attention_interval"] = kinds.index(False) + 1  # for older releases
        # Pairs take turns among three axes of position, which for text are all the same.
        pairs = decoder.global_rope.size // 2
        keys["rope.dimension_sections"] = [(pairs + i) // 3 for i in (2, 1, 0)] + [0]
    return keys


def scalar_keys(decoder: Decoder, graph: Architecture) -> Keys:
    """Those that the graph reads."""
    scalars = {
        "attention_scale": ("attention.scale", decoder.common(Attention, "scale")),
        "residual_scale": ("residual_scale", decoder.common(Attention, "residual_scale")),
        "embedding_scale": ("embedding_scale", decoder.embedding_scale),
        "logit_divisor": ("logit_scale", decoder.logit_divisor),
        "score_cap": ("attn_logit_softcapping", decoder.common(Attention, "score_cap")),
        "logit_cap": ("final_logit_softcapping", decoder.logit_cap),
    }
    return {k: float(v) for name, (k, v) in scalars.items() if name in graph.features and v}


def usual_pattern(graph: Architecture, blocks: int, period: int = 0) -> list[bool]:
    """Which blocks have the window."""
    return [index % (period or graph.window_period) > 0 for index in range(1, blocks + 1)]


def window_keys(decoder: Decoder, graph: Architecture) -> Keys:
    if graph.name == "phi3":  # llama.cpp has wanted the key there, and does not apply it
        return {"attention.sliding_window": decoder.window or 0}
    if not graph.window_period:
        return {}
    keys: Keys = {"attention.sliding_window": decoder.window or decoder.context}
    local = [bool(layer.window) for layer in decoder.layers(Attention)]
    if local != usual_pattern(graph, len(local)):
        keys["attention.sliding_window_pattern"] = local
    if decoder.window:
        keys["rope.freq_base_swa"] = decoder.layers(Attention)[local.index(True)].rope.base
    return keys


def rope_keys(rope: Rope) -> Keys:
    keys: Keys = {"rope.dimension_count": rope.size, "rope.freq_base": rope.base}
    amplitude = rope.amplitude
    if yarn := _built_in_yarn(rope):
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": yarn[0]}
        keys["rope.scaling.original_context_length"] = yarn[1]
        amplitude /= yarn_amplitude(yarn[0])
    elif factor := rope.linear_factor:
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": factor}
    if rope.long_divisors:
        keys["rope.scaling.original_context_length"] = rope.short_context
    if rope.long_divisors or amplitude != 1:
        keys["rope.scaling.attn_factor"] = amplitude
    return keys


def rope_tables(rope: Rope) -> dict[str, Tensor]:
    if rope.long_divisors:
        return {
            "rope_factors_long.weight": torch.tensor(rope.long_divisors),
            "rope_factors_short.weight": torch.tensor(rope.divisors),
        }
    uneven = rope.divisors and not rope.linear_factor and not _built_in_yarn(rope)
    return {"rope_freqs.weight": torch.tensor(rope.divisors)} if uneven else {}


def _built_in_yarn(rope: Rope) -> tuple[float, int] | None:
    """Few graphs read the keys for a ramp other than the usual one."""
    usual = rope.yarn and rope.yarn[0] >= 1 and rope.divisors == yarn_divisors(rope, *rope.yarn)
    return rope.yarn if usual else None
