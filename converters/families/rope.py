"""Read the RoPE settings from a config, in transformers' old or new keys."""

import math
from dataclasses import replace

import torch

from converters.config import Config
from quantizers.model.rope import Rope

SCALINGS = ("linear", "llama3", "longrope", "proportional", "yarn")
NO_ROTATION = 1e30  # a divisor of a frequency, as in llama.cpp's converter


def rope_sections(config: Config) -> list[Config]:
    """Return the config's RoPE sections, of which the last wins.

    As in transformers, that is the older key, since users add it by hand to a newer config.
    """
    return list(filter(None, map(config.section, ("rope_parameters", "rope_scaling"))))


def read_rope(config: Config, head_size: int, context: int) -> Rope:
    sections = rope_sections(config)
    merged = Config(config.origin, {k: v for c in (config, *sections) for k, v in c.values.items()})
    size = int(head_size * min(1.0, merged.number("partial_rotary_factor", 1.0)))
    rope = Rope(merged.number("rope_theta", 10000.0), size)
    scaling = sections[-1] if sections else Config(config.origin, {})
    rope_type = scaling.text("rope_type", scaling.text("type", "default"))
    match rope_type:
        case "default":
            return rope
        case "linear":
            return replace(rope, divisors=(merged.number("factor"),) * (size // 2))
        case "proportional":  # the whole head's slowest pairs do not turn
            turning = (merged.number("factor", 1.0),) * (size // 2)
            still = (NO_ROTATION,) * (head_size // 2 - len(turning))
            return replace(rope, size=head_size, divisors=turning + still)
        case "llama3":
            return replace(rope, divisors=_llama3_divisors(rope, merged, context))
        case "longrope" | "su":
            return _longrope(rope, merged, context)
        case "yarn":
            return _yarn(rope, merged, context)
    fix = (
        f"It acts only past {context} tokens, so without it the model is the same up to there"
        if rope_type == "dynamic"
        else "Keep it, since it acts at every position, and convert the model with a tool that "
        "has it, such as llama.cpp's convert_hf_to_gguf.py"
    )
    cause = f"RoPE scaling {rope_type!r} is not supported, only {', '.join(SCALINGS)}"
    raise config.error(cause, fix)


def _llama3_divisors(rope: Rope, scaling: Config, context: int) -> tuple[float, ...]:
    """Divide low frequencies by the whole factor, keep high ones, and interpolate between."""
    original = scaling.count("original_max_position_embeddings", context)
    rotations = original * rope.frequencies(0) / math.tau
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    kept = torch.clamp((rotations - low) / (high - low), 0, 1)
    return tuple((1 / ((1 - kept) / scaling.number("factor") + kept)).tolist())


def _longrope(rope: Rope, scaling: Config, context: int) -> Rope:
    original = scaling.count("original_max_position_embeddings", context)
    factor = max(1.0, scaling.number("factor", context / original))
    amplitude = math.sqrt(1 + math.log(factor) / math.log(original))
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
        raise scaling.error("YaRN needs a rope_theta over 1")
    amplitude = yarn_amplitude(factor)
    if scaling.values.get("mscale") and scaling.values.get("mscale_all_dim"):
        amplitude = yarn_amplitude(factor, scaling.number("mscale"))
        amplitude /= yarn_amplitude(factor, scaling.number("mscale_all_dim"))
    betas = scaling.number("beta_fast", 32), scaling.number("beta_slow", 1)
    divisors = yarn_divisors(rope, factor, original, betas, scaling.flag("truncate", True))
    amplitude = scaling.number("attention_factor", amplitude)
    return replace(rope, divisors=divisors, amplitude=amplitude, yarn=(factor, original))


def yarn_amplitude(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(1.0, factor))


def yarn_divisors(
    rope: Rope,
    factor: float,
    original: int,
    betas: tuple[float, float] = (32, 1),
    truncate: bool = True,
) -> tuple[float, ...]:
    """Return YaRN's divisor for each frequency. `betas` are beta_fast and beta_slow.

    A frequency that makes more than beta_fast rotations in the original context is kept. One that
    makes fewer than beta_slow is divided by the whole factor, and the rest lie on a linear ramp.
    """
    low, high = (rope.size * math.log(original / (math.tau * b), rope.base) / 2 for b in betas)
    if truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.size - 1)
    ramp = ((torch.arange(rope.size // 2) - low) / (high - low or 0.001)).clamp(0, 1)
    return tuple((1 / (1 - ramp + ramp / factor)).tolist())
