"""An artifact declares only as long a context as its engine computes correctly."""

from dataclasses import replace

from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.export.plan import FilePlan
from quantizers.model.decoder import Decoder

STALE_CACHE = "keeps the cache of longrope's short factors when a chat grows past the switch"


def with_right_context(
    plan: FilePlan,
    decoder: Decoder,
    engine: str,
    has_window: bool,
    at_switch: str,
    long_context: bool,
) -> FilePlan:
    """Set the plan's context length, with a warning if it is shorter than the model's.

    `has_window` says whether the engine applies a sliding window. `at_switch` says what it does
    wrong at the length where longrope switches from its short factors to its long ones.
    """
    if any(rope.long_divisors and rope != decoder.global_rope for rope in decoder.ropes):
        raise InputError(
            "The blocks differ in their longrope. Check config.json's rope_parameters."
        )
    rope, window = decoder.global_rope, decoder.window
    short, full = rope.short_context, decoder.context
    switches = bool(rope.long_divisors) and short < full
    limits, warnings = {}, []
    if switches and not long_context:
        limits[short] = f"{engine} {at_switch}. long_context: true declares them all."
    if window and window < full and not has_window:
        limits[window] = f"{engine} does not apply this model's sliding window."
    context = min(limits, default=full)
    if limits:
        warnings.append(
            f"It declares {context:,} tokens of the model's {full:,}: {limits[context]}"
        )
    if switches and context > short:
        warnings.append(f"With long_context, {engine} {at_switch} (at {short:,} tokens).")
    return replace(plan, context=context, warnings=(*warnings, *plan.warnings))


def with_declared_context(source: Source, plan: FilePlan) -> Source:
    """Return the source with the context length that the artifact declares."""
    context = plan.context or source.decoder.context
    return replace(source, decoder=replace(source.decoder, context=context))
