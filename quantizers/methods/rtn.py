"""`method: rtn` rounds each weight to its nearest level, and needs no calibration text."""

from torch import Tensor

from quantizers.methods.method import Method
from quantizers.qtypes.nearest import quantize_nearest, quantize_with_search
from quantizers.qtypes.qtype import Quantized, QuantType


def rtn(weight: Tensor, qtype: QuantType, importance: Tensor | None = None) -> Quantized:
    """K-quants and non-uniform types get a search for their scales, as absmax suits them badly."""
    absmax = qtype.uniform and not qtype.super_block
    return quantize_nearest(weight, qtype) if absmax else quantize_with_search(weight, qtype)


RTN = Method(rtn)
