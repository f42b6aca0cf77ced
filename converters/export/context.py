"""The context that an artifact declares: only as much as its engine computes rightly."""

from dataclasses import replace

from converters.checkpoint.source import Source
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
    """`at_switch` is what the engine does wrong where longrope changes its factors."""
    rope, window = decoder.global_rope, decoder.window
    short, full = rope.short_context, decoder.context
    switches = bool(rope.long_divisors) and short < full
    limits, notes = {}, []
    if switches and not long_context:
        limits[short] = f"{engine} {at_switch}. long_context: true declares them all."
    if window and window < full and not has_window:
        limits[window] = f"{engine} does not apply this model's sliding window."
    context = min(limits, default=full)
    if limits:
        notes.append(f"It declares {context:,} tokens of the model's {full:,}: {limits[context]}")
    if switches and context > short:
        notes.append(f"With long_context, {engine} {at_switch} (at {short:,} tokens).")
    return replace(plan, context=context, warnings=(*notes, *plan.warnings))


def as_declared(source: Source, plan: FilePlan) -> Source:
    """What the writers describe."""
    context = plan.context or source.decoder.context
    return replace(source, decoder=replace(source.decoder, context=context))
