"""One window past where a model changes its ways: its sliding window, and longrope's switch."""

from itertools import cycle, islice

import torch

from converters.checkpoint.files import read_text
from converters.checkpoint.source import Source
from pipelines import child
from pipelines.artifacts import Artifact
from pipelines.validation.inspection import Replay
from pipelines.validation.reference import KINDS, SHIPPED

# The last ids are read one by one, and compared.
STEPS = 32
# Past the sliding window by so much of it, for the tokens beyond its reach to weigh enough.
OVERSHOOT = 0.5


def long_length(source: Source, declared: int) -> int:
    """0 if nothing changes within the context that the file declares."""
    decoder = source.decoder
    ends = {decoder.window: OVERSHOOT, decoder.rope.short_context: 0.0}
    crossed = [
        end + int(share * end) + STEPS for end, share in ends.items() if end and end < declared
    ]
    return min(max(crossed, default=0), declared, decoder.context)


def long_replay(artifact: Artifact, source: Source, length: int) -> Replay:
    tokenizer = source.tokenizer
    text = tokenizer.encode("".join(read_text(SHIPPED / f"{kind}.txt") for kind in KINDS))
    ids = [*tokenizer.prefix, *islice(cycle(text), length)][:length]
    # Past longrope's switch, a cache from before it is of no use.
    switch = source.decoder.rope.short_context
    steps = min(STEPS, length - 1 - switch * (switch < length))
    (logits,) = child.stream("pipelines.validation.probe:read_long", artifact, ids, steps)
    return Replay(torch.tensor(ids), torch.from_numpy(logits))
