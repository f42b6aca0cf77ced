"""How long an engine takes to decode a token on a CPU, which bytes alone do not tell."""

from collections.abc import Callable, Iterable, Mapping
from math import prod

import numpy as np

from converters.export.plan import DecodingTime
from quantizers.model.decoder import Decoder
from quantizers.qtypes.qtype import QuantType

PICOSECONDS_A_BLOCK = 45_000_000  # for all but its matrices
QuantTypes = Mapping[str, QuantType | None]


def decoding_time(
    decoder: Decoder,
    options: Mapping[tuple[str, ...], Iterable[QuantType | None]],
    picoseconds_a_weight: Callable[[QuantType | None], int],
    usual_files: Iterable[tuple[int, QuantTypes]],
    most_slowdown: float,
    worth: float,
) -> DecodingTime:
    """A mix is held to the speed of the vendor's usual files, given with their bytes."""
    multiplied = {name: prod(shape) for name, shape in decoder.matrices().items()}
    for name in multiplied:
        if experts := decoder.experts_in(name):
            multiplied[name] = multiplied[name] // experts.num_experts * experts.top_k
    if not decoder.tied:
        multiplied["embedding"] = 0
    overhead = len(decoder.blocks) * PICOSECONDS_A_BLOCK // len(options)

    def time(parts: tuple[str, ...], qtype: QuantType | None) -> int:
        return overhead + picoseconds_a_weight(qtype) * sum(multiplied[part] for part in parts)

    times = {
        parts: {qtype: time(parts, qtype) for qtype in qtypes} for parts, qtypes in options.items()
    }
    usual = sorted(
        (size, sum(time(p, qtypes.get(p[0])) for p in options)) for size, qtypes in usual_files
    )
    sizes, totals = zip(*usual, strict=True)
    return DecodingTime(
        times, lambda size: most_slowdown * float(np.interp(size, sizes, totals)), worth
    )
