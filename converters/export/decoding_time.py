"""Estimate an engine's time to decode a token on a CPU, which the file's size does not tell."""

from collections.abc import Callable, Iterable, Mapping
from math import prod

import numpy as np

from converters.export.plan import DecodingTime
from quantizers.model.decoder import Decoder
from quantizers.qtypes.qtype import QuantType

PICOSECONDS_PER_BLOCK = 45_000_000  # the time for all but its matmuls
QuantTypes = Mapping[str, QuantType | None]


def decoding_time(
    decoder: Decoder,
    options: Mapping[tuple[str, ...], Iterable[QuantType | None]],
    picoseconds_per_weight: Callable[[QuantType | None], int],
    baselines: Iterable[tuple[int, QuantTypes]],
    max_slowdown: float,
    kld_per_time: float,
) -> DecodingTime:
    """Time each option, and limit a mix to the speed of the vendor's files of the same size.

    `baselines` has the size and the types of each such file, such as llama.cpp's presets. A mix
    may take `max_slowdown` times as long as they do.
    """
    # This counts the weights that one token is multiplied by.
    active = {name: prod(shape) for name, shape in decoder.matrices().items()}
    for name in active:
        if experts := decoder.experts_in(name):
            active[name] = active[name] // experts.num_experts * experts.top_k
    active |= dict.fromkeys([*decoder.tables(), *([] if decoder.tied else ["embedding"])], 0)
    overhead = len(decoder.blocks) * PICOSECONDS_PER_BLOCK // len(options)

    def time(names: tuple[str, ...], qtype: QuantType | None) -> int:
        return overhead + picoseconds_per_weight(qtype) * sum(active[name] for name in names)

    def total_time(qtypes: QuantTypes) -> int:
        return sum(time(names, qtypes.get(names[0])) for names in options)

    times = {names: {qtype: time(names, qtype) for qtype in options[names]} for names in options}
    sizes, totals = np.transpose(sorted((size, total_time(qtypes)) for size, qtypes in baselines))
    return DecodingTime(
        times, lambda n: max_slowdown * float(np.interp(n, sizes, totals)), kld_per_time
    )
