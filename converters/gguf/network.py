"""Compute the hyperparameters from which llama.cpp builds its graph.

In a file, each key is prefixed with the architecture's name, as in `llama.block_count`. A key holds
one value for all blocks, so `unsupported_features` refuses a model whose blocks differ in it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from converters.checkpoint.source import Source
from converters.families.rope import yarn_amplitude, yarn_divisors
from converters.gguf.architectures import Architecture
from quantizers.model.decoder import Decoder
from quantizers.model.layers import MLP, Attention, GatedDeltaNet, MoE
from quantizers.model.rope import Rope
from quantizers.model.vision import Qwen3VLEncoder

# Whole numbers are written as u32, and others as f32.
Keys = dict[str, Any]
DEEPSTACK = "n_deepstack_layers"


def size_keys(decoder: Decoder) -> Keys:
    attention = partial(decoder.common, Attention)
    keys: Keys = {
        "vocab_size": decoder.vocab,
        "context_length": decoder.context,
        "embedding_length": decoder.hidden,
        "feed_forward_length": decoder.common(MLP, "intermediate"),
        "block_count": len(decoder.blocks),
        "attention.head_count": attention("heads"),
        "attention.head_count_kv": attention("kv_heads"),
        "attention.key_length": attention("head_size"),
        "attention.value_length": attention("head_size"),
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
    """Return the tensors that hold a RoPE scaling which the keys cannot express."""
    if rope.long_divisors:
        return {
            "rope_factors_long.weight": torch.tensor(rope.long_divisors),
            "rope_factors_short.weight": torch.tensor(rope.divisors),
        }
    uneven = rope.divisors and not rope.linear_factor and not _built_in_yarn(rope)
    return {"rope_freqs.weight": torch.tensor(rope.divisors)} if uneven else {}


def _built_in_yarn(rope: Rope) -> tuple[float, int] | None:
    """Return YaRN's factor and original context, if its ramp is llama.cpp's default one.

    Few architectures read the keys for another ramp.
    """
    default = rope.yarn and rope.yarn[0] >= 1 and rope.divisors == yarn_divisors(rope, *rope.yarn)
    return rope.yarn if default else None
