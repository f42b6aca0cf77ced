"""One window past where a model changes its ways: its sliding window, and longrope's switch."""

from itertools import cycle, islice

from converters.checkpoint.source import Source
from converters.files import read_text
from pipelines.validation.probe import LONG_STEPS
from pipelines.validation.reference import KINDS, SHIPPED
from quantizers.kernels.matmul import chunks

# Some engines give logits for every id of a piece, and those could fill the memory.
PIECE_TOKENS = 128
# Past the sliding window by so much of it, for the tokens beyond its reach to weigh enough.
OVERSHOOT = 0.5


def long_length(source: Source, declared: int) -> int:
    """0 if nothing changes within the context that the file declares."""
    decoder = source.decoder
    ends = {decoder.window: OVERSHOOT, decoder.global_rope.short_context: 0.0}
    crossed = [
        end + int(share * end) + LONG_STEPS for end, share in ends.items() if end and end < declared
    ]
    return min(max(crossed, default=0), declared, decoder.context)


def long_pieces(source: Source, length: int) -> list[list[int]]:
    """As chat reads: a prompt, and then id by id."""
    if not length:
        return []
    tokenizer = source.tokenizer
    text = tokenizer.encode("".join(read_text(SHIPPED / f"{kind}.txt") for kind in KINDS))
    ids = [*tokenizer.prefix, *islice(cycle(text), length)][:length]
    # Past longrope's switch, a cache from before it is of no use.
    switch = source.decoder.global_rope.short_context
    prompt = length - min(LONG_STEPS, length - 1 - switch * (switch < length))
    runs = chunks(prompt, 1, prompt if 0 < switch < length else PIECE_TOKENS)
    return [*(ids[run] for run in runs), *([token] for token in ids[prompt:])]
