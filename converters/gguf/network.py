"""Compute the hyperparameters from which llama.cpp builds its graph.

In a file, each key is prefixed with the architecture's name, as in `llama.block_count`. Most keys
hold one value for all blocks, so `unsupported_features` refuses a model whose blocks differ in it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from converters.checkpoint.source import Source
from converters.families.rope import yarn_amplitude
from converters.gguf.architectures import Architecture, built_in_yarn
from quantizers.model.decoder import Decoder
from quantizers.model.layers import MLP, Attention, GatedDeltaNet, MoE, ShortConv
from quantizers.model.layers.parallel_moe import SharedExpert
from quantizers.model.layers.per_layer_input import PerLayerInput
from quantizers.model.rope import Rope
from quantizers.model.vision import Qwen3VLEncoder

# Whole numbers are written as u32, and others as f32.
Keys = dict[str, Any]
DEEPSTACK, LOG_MULTIPLIER = "n_deepstack_layers", "rope.scaling.yarn_log_multiplier"


def size_keys(decoder: Decoder) -> Keys:
    attention, head_size = partial(decoder.common, Attention), decoder.global_attention.head_size
    widths = [layer.intermediate for layer in decoder.layers(SharedExpert)]
    widths = widths or [layer.intermediate for layer in decoder.layers(MLP)]
    keys: Keys = {
        "vocab_size": decoder.vocab,
        "context_length": decoder.context,
        "embedding_length": decoder.hidden,
        "feed_forward_length": _by_block(widths),
        "block_count": len(decoder.blocks),
        "attention.head_count": attention("heads"),
        "attention.head_count_kv": _by_block([a.kv_heads for a in decoder.layers(Attention)]),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": decoder.epsilon,
    }
    for moe in set(decoder.layers(MoE)):  # at most one
        keys |= {"expert_count": moe.num_experts, "expert_used_count": moe.top_k}
        keys["expert_feed_forward_length"] = moe.intermediate
        if moe.shared_expert:
            keys["expert_shared_feed_forward_length"] = moe.intermediate
    for net in set(decoder.layers(GatedDeltaNet)):
        keys |= {"ssm.conv_kernel": net.conv_kernel, "ssm.inner_size": net.qkv_widths[2]}
        keys |= {"ssm.state_size": net.head_size, "ssm.group_count": net.key_heads}
        keys["ssm.time_step_rank"] = net.value_heads
        keys["attention.recurrent_layers"] = recurrent = [net in block for block in decoder.blocks]
        keys["full_attention_interval"] = recurrent.index(False) + 1  # for older releases
    for conv in set(decoder.layers(ShortConv)):
        keys["shortconv.l_cache"] = conv.conv_kernel
        kv_heads = [0 if conv in block else attention("kv_heads") for block in decoder.blocks]
        keys["attention.head_count_kv"] = kv_heads
    return keys


def _by_block(values: list[int]) -> int | list[int]:
    return values if len(set(values)) > 1 else values[0]


def gemma4_keys(decoder: Decoder, arch: Architecture) -> Keys:
    """Return the keys for local heads of another size, shared keys and per-layer embeddings."""
    if arch.name != "gemma4":
        return {}
    layers, per_layer = decoder.layers(Attention), decoder.layers(PerLayerInput)
    local = next((layer for layer in layers if layer.window), layers[0])
    sizes = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
    return dict.fromkeys(sizes, local.head_size) | {
        "attention.sliding_window_pattern": [bool(layer.window) for layer in layers],
        "attention.shared_kv_layers": sum(layer.reuses_kv for layer in layers),
        "embedding_length_per_layer_input": per_layer[0].width if per_layer else 0,
    }


def ollama_keys(decoder: Decoder, arch: Architecture) -> Keys:
    """Ollama's own engine reads Ministral 3's temperature and YaRN's amplitude from other keys."""
    if arch.name != "mistral3":
        return {}
    beta, _ = decoder.common(Attention, "temperature") or (0, 0)
    keys = {"rope.scaling_beta": float(beta)}
    if LOG_MULTIPLIER in rope_keys(decoder.global_rope, arch):
        keys |= {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0}
    return keys


def image_keys(source: Source, arch: Architecture) -> Keys:
    """Return the keys for an image's tokens. A file has them even without an mmproj of ours."""
    keys: Keys = {}
    if arch.mrope:
        # M-RoPE deals the pairs of channels to three axes of position, all equal for text.
        # Qwen3-VL gives its four slowest pairs to the first axis. With its own sections llama.cpp
        # would not turn two of those at all. With even ones it is off only within an image.
        pairs = source.decoder.global_rope.size // 2
        keys["rope.dimension_sections"] = [(pairs + i) // 3 for i in (2, 1, 0)] + [0]
    encoder = source.vision and source.vision.encoder
    if isinstance(encoder, Qwen3VLEncoder) and encoder.deepstack:
        keys[DEEPSTACK] = len(encoder.deepstack)
    return keys


def scalar_keys(decoder: Decoder, arch: Architecture) -> Keys:
    """Return the scales and soft caps that the architecture reads from keys."""
    attention = partial(decoder.common, Attention)
    scalars = {
        "attention_scale": ("attention.scale", attention("scale")),
        "residual_scale": ("residual_scale", attention("residual_scale")),
        "embedding_scale": ("embedding_scale", decoder.embedding_scale),
        "logit_divisor": ("logit_scale", decoder.logit_divisor),
        "score_cap": ("attn_logit_softcapping", attention("score_cap")),
        "temperature": ("attention.temperature_scale", (attention("temperature") or (0,))[0]),
        "logit_cap": ("final_logit_softcapping", decoder.logit_cap),
    }
    return {k: float(v) for name, (k, v) in scalars.items() if name in arch.features and v}


def default_pattern(arch: Architecture, blocks: int, period: int = 0) -> list[bool]:
    """Return for each block whether llama.cpp gives it the sliding window by default."""
    return [index % (period or arch.window_period) > 0 for index in range(1, blocks + 1)]


def window_keys(decoder: Decoder, arch: Architecture) -> Keys:
    if arch.name == "phi3":  # llama.cpp has required the key, but does not apply it
        return {"attention.sliding_window": decoder.window or 0}
    if not arch.window_period:
        return {}
    keys: Keys = {"attention.sliding_window": decoder.window or decoder.context}
    local = [bool(layer.window) for layer in decoder.layers(Attention)]
    if local != default_pattern(arch, len(local)):
        keys["attention.sliding_window_pattern"] = local
    if decoder.window:
        keys["rope.freq_base_swa"] = decoder.layers(Attention)[local.index(True)].rope.base
    return keys


def rope_keys(rope: Rope, arch: Architecture) -> Keys:
    keys: Keys = {"rope.dimension_count": rope.size, "rope.freq_base": rope.base}
    amplitude = rope.amplitude
    if yarn := built_in_yarn(rope):
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": yarn[0]}
        keys["rope.scaling.original_context_length"] = yarn[1]
        if arch.name == "mistral3" and amplitude == 1:
            keys[LOG_MULTIPLIER] = 1.0  # which cancels YaRN's amplitude
        else:
            amplitude /= yarn_amplitude(yarn[0])
    elif factor := rope.linear_factor:
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": factor}
    if rope.long_divisors:
        keys["rope.scaling.original_context_length"] = rope.short_context
    if rope.long_divisors or amplitude != 1:
        keys["rope.scaling.attn_factor"] = amplitude
    return keys


def rope_tables(rope: Rope) -> dict[str, Tensor]:
    """Return the tensors that hold a RoPE scaling which the keys cannot express."""
    if rope.long_divisors:
        return {
            "rope_factors_long.weight": torch.tensor(rope.long_divisors),
            "rope_factors_short.weight": torch.tensor(rope.divisors),
        }
    uneven = rope.divisors and not rope.linear_factor and not built_in_yarn(rope)
    return {"rope_freqs.weight": torch.tensor(rope.divisors)} if uneven else {}
