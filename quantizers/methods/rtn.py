"""`method: rtn`: each weight goes to its nearest level, with no text."""

from torch import Tensor

from quantizers.methods.method import Method
from quantizers.qtypes.nearest import quantize_nearest, quantize_with_search
from quantizers.qtypes.qtype import Quantized, QuantType


def rtn(weight: Tensor, qtype: QuantType, importance: Tensor | None = None) -> Quantized:
    """Nested and uneven grids suit the plain fit badly, so they get a search."""
    plain = qtype.uniform and not qtype.super_block
    return quantize_nearest(weight, qtype) if plain else quantize_with_search(weight, qtype)


RTN = Method(rtn)
