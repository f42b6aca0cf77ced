"""One window past where a model changes its ways: its sliding window, and longrope's switch."""

from itertools import cycle, islice

from converters.checkpoint.source import Source
from converters.files import read_text
from pipelines.validation.reference import KINDS, SHIPPED

# The last ids are read one by one, and compared.
STEPS = 32
# Past the sliding window by so much of it, for the tokens beyond its reach to weigh enough.
OVERSHOOT = 0.5


def long_length(source: Source, declared: int) -> int:
    """0 if nothing changes within the context that the file declares."""
    decoder = source.decoder
    ends = {decoder.window: OVERSHOOT, decoder.typical.rope.short_context: 0.0}
    crossed = [
        end + int(share * end) + STEPS for end, share in ends.items() if end and end < declared
    ]
    return min(max(crossed, default=0), declared, decoder.context)


def long_pieces(source: Source, length: int) -> list[list[int]]:
    """As chat reads: a prompt, whose other logits could fill the memory, and then id by id."""
    if not length:
        return []
    tokenizer = source.tokenizer
    text = tokenizer.encode("".join(read_text(SHIPPED / f"{kind}.txt") for kind in KINDS))
    ids = [*tokenizer.prefix, *islice(cycle(text), length)][:length]
    # Past longrope's switch, a cache from before it is of no use.
    switch = source.decoder.typical.rope.short_context
    prompt = length - min(STEPS, length - 1 - switch * (switch < length))
    return [ids[:prompt], *([token] for token in ids[prompt:])]
