"""RoPE settings in transformers' config keys, old and new."""

import math
from dataclasses import replace

import torch

from converters.config import Config
from quantizers.model.rope import Rope


def read_rope(config: Config, head_size: int, context: int) -> Rope:
    # As in transformers, the older key wins: people add it by hand to a newer config.
    sections = list(filter(None, map(config.section, ("rope_parameters", "rope_scaling"))))
    merged = Config(config.origin, {k: v for c in (config, *sections) for k, v in c.values.items()})
    size = int(head_size * min(1.0, merged.number("partial_rotary_factor", 1.0)))
    rope = Rope(merged.number("rope_theta", 10000.0), size)
    scaling = sections[-1] if sections else Config(config.origin, {})
    kind = scaling.text("rope_type", scaling.text("type", "default"))
    match kind:
        case "default":
            return rope
        case "linear":
            return replace(rope, divisors=(merged.number("factor"),) * (size // 2))
        case "llama3":
            return replace(rope, divisors=_llama3_divisors(rope, merged, context))
        case "longrope" | "su":
            return _longrope(rope, merged, context)
        case "yarn":
            return _yarn(rope, merged, context)
    cure = (
        f"It acts only past {context} tokens, so without it the model is the same up to there"
        if kind == "dynamic"
        else "Keep it, since it acts at every position, and convert the model with a tool that "
        "has it, such as llama.cpp's convert_hf_to_gguf.py"
    )
    raise config.refuse(
        f"RoPE scaling {kind!r} is not supported, only linear, llama3, longrope and yarn", cure
    )


def _llama3_divisors(rope: Rope, scaling: Config, context: int) -> tuple[float, ...]:
    """Long waves are slowed by the whole factor, short ones not at all, the rest in between."""
    original = scaling.count("original_max_position_embeddings", context)
    turns = original * rope.frequencies(0) / math.tau
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    kept = torch.clamp((turns - low) / (high - low), 0, 1)
    return tuple((1 / ((1 - kept) / scaling.number("factor") + kept)).tolist())


def _longrope(rope: Rope, scaling: Config, context: int) -> Rope:
    original = scaling.count("original_max_position_embeddings", context)
    stretch = max(1.0, scaling.number("factor", context / original))
    amplitude = math.sqrt(1 + math.log(stretch) / math.log(original))
    return replace(
        rope,
        divisors=scaling.numbers("short_factor", rope.size // 2),
        long_divisors=scaling.numbers("long_factor", rope.size // 2),
        short_context=original,
        amplitude=scaling.number("attention_factor", amplitude),
    )


def _yarn(rope: Rope, scaling: Config, context: int) -> Rope:
    original = scaling.count("original_max_position_embeddings", context)
    factor = scaling.number("factor", context / original)
    if rope.base <= 1:
        raise scaling.refuse("YaRN needs a rope_theta over 1")
    amplitude = yarn_amplitude(factor)
    if all(map(scaling.values.get, keys := ("mscale", "mscale_all_dim"))):
        over, under = (yarn_amplitude(factor, scaling.number(key)) for key in keys)
        amplitude = over / under
    turns = scaling.number("beta_fast", 32), scaling.number("beta_slow", 1)
    return replace(
        rope,
        divisors=yarn_divisors(rope, factor, original, turns, scaling.flag("truncate", True)),
        amplitude=scaling.number("attention_factor", amplitude),
        yarn=(factor, original),
    )


def yarn_amplitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(1.0, factor))


def yarn_divisors(
    rope: Rope,
    factor: float,
    original: int,
    turns: tuple[float, float] = (32, 1),
    truncate: bool = True,
) -> tuple[float, ...]:
    """Pairs that make the first number of `turns` in the original context are kept, those that
    make the second are slowed by the whole factor, and the rest lie on a ramp between."""
    low, high = (rope.size * math.log(original / (math.tau * t), rope.base) / 2 for t in turns)
    if truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.size - 1)
    ramp = ((torch.arange(rope.size // 2) - low) / (high - low or 0.001)).clamp(0, 1)
    return tuple((1 / (1 - ramp + ramp / factor)).tolist())
