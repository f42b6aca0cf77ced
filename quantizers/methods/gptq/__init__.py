"""`method: gptq` is GPTQ, with each matrix aimed at the float model's output.

Two residual streams pass through the model: the float model's, which all targets share, and that of
the target as it is quantized so far. Let X and Y be their inputs to a matrix W. If W is an output
projection, let D be the float stream minus the quantized one where W adds to it, and otherwise
zero. GPTQ, with the Hessian H = YᵀY, then quantizes not W but the adjusted weights

    W + drift · (H + ridge·m·I)⁻¹,  where  drift = W(X − Y)ᵀY + DᵀY

and m is the median of diag(H). So each matrix also corrects the error that it inherits from earlier
ones, as in GPTAQ (arXiv 2504.02692). If a norm follows W, W cannot undo D, and D is left out. In
an output projection's sums, tokens are weighted by `token_weights`.

The head, and a target without a quantized stream, have no drift. They use H = XᵀX, which they share
with other targets. A drift cannot be solved with that H: the correction overshoots wherever Y has
directions that X lacks, and the stream diverges.

- `dense.py` collects these statistics for one layer, and `experts.py` for a mixture of experts.
- `projections.py` adjusts the weights, and folds the smoothing scales in.
- `quantizers/qtypes/error_feedback.py` is GPTQ itself, for one matrix.
- `row_feedback.py` adds error feedback between the rows of the query and key projections.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from quantizers.kernels.matmul import chunks
from quantizers.methods.float_layer import FloatLayer
from quantizers.methods.gptq.dense import quantize_dense
from quantizers.methods.gptq.experts import quantize_experts
from quantizers.methods.method import Calibrated, LayerRequest, Method, QuantizedLayer
from quantizers.methods.smoothing_scales import norm_scales
from quantizers.model.decoder import Decoder
from quantizers.model.forward import Weights
from quantizers.model.layers import MoE
from quantizers.qtypes.error_feedback import CHUNK_ELEMENTS, factorize, quantize_gptq
from quantizers.qtypes.nearest import quantize_with_search
from quantizers.qtypes.qtype import QuantType, stack_rows

HEAD_DAMPING = 0.3  # a multiple of the median of diag(H), as `projections.MIN_DAMPING` is


def quantize_layer(
    observed: FloatLayer, requests: Sequence[LayerRequest], smooth: bool = True
) -> Iterator[QuantizedLayer]:
    quantize = quantize_experts if isinstance(observed.layer, MoE) else quantize_dense
    return quantize(observed, requests, smooth)


@torch.no_grad()
def quantize_head(
    decoder: Decoder, weights: Weights, qtype: QuantType, hessian: Tensor, smooth: bool = True
) -> QuantizedLayer:
    """Quantize the head by plain GPTQ. A tied head is the embedding too, so it is not smoothed."""
    head = weights(decoder.head)
    scales = norm_scales(hessian.diagonal(), [head], smooth and not decoder.tied)
    factor = factorize(hessian, qtype, HEAD_DAMPING, scales)
    row_chunks = chunks(len(head), decoder.hidden, CHUNK_ELEMENTS)
    matrix = stack_rows([quantize_gptq(head[rows] * scales, qtype, factor) for rows in row_chunks])
    return {decoder.head: matrix, "final_norm": weights("final_norm") / scales}


def _calibrated(smooth: bool) -> Calibrated:
    layer, head = partial(quantize_layer, smooth=smooth), partial(quantize_head, smooth=smooth)
    return Calibrated(layer, head, feedback=True)


GPTQ = Method(quantize_with_search, _calibrated(smooth=True), unsmoothed=_calibrated(smooth=False))
