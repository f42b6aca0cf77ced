"""One fixed rule decides which files are smoothed.

Smoothing lowers the quantization error, but it rescales the inputs of the linear layers. A LoRA
that was trained on the source and is applied at run time then reads other inputs than it expects.
That costs the same at every width, while the gain shrinks with the quantization error.
`benchmarks/adapters.py` measures both.
"""

from collections.abc import Mapping
from math import prod

from quantizers.methods.method import Method
from quantizers.model.decoder import Decoder
from quantizers.qtypes.qtype import QuantType

# A file is smoothed if the mean width of its blocks' codes is under this.
SMOOTHED_BELOW_BITS = 5
FLOAT_BITS = 16


def is_smoothed(
    method: Method, decoder: Decoder, qtypes: Mapping[str, QuantType], smoothing: bool | None
) -> bool:
    """`smoothing` is the target's key of that name. None leaves the choice to the rule."""
    if not (method.unsmoothed and qtypes):
        return False
    return mean_bits(decoder, qtypes) < SMOOTHED_BELOW_BITS if smoothing is None else smoothing


def mean_bits(decoder: Decoder, qtypes: Mapping[str, QuantType]) -> float:
    """Return the mean width of a code in the blocks' matrices. Scales are not counted."""
    counts = {name: prod(shape) for name, shape in decoder.projections().items()}
    bits = sum(
        n * (qtypes[name].bits if name in qtypes else FLOAT_BITS) for name, n in counts.items()
    )
    return bits / sum(counts.values())
