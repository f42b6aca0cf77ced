"""`method: gptq` is GPTQ, with each matrix aimed at the float model's output.

Two residual streams pass through the model: the float model's, and that of the model as it is
quantized so far. Let X and Y be their inputs to a matrix W. If W is an output projection, let D be
the float stream minus the quantized one where W adds to it, and otherwise zero. GPTQ, with the
Hessian H = YᵀY, then quantizes not W but the target

    T = W + drift · (H + ridge·m·I)⁻¹,  where  drift = W(X − Y)ᵀY + DᵀY

and m is the median of diag(H). So each matrix also corrects the error that it inherits from earlier
ones, as in GPTAQ (arXiv 2504.02692). If a norm follows W, W cannot undo D, and D is left out. In
an output projection's sums, tokens are weighted by `token_weights`. The head gets no drift.

- `dense.py` collects these statistics for one layer, and `experts.py` for a mixture of experts.
- `projections.py` turns them into targets, and folds the smoothing scales in.
- `quantizers/qtypes/error_feedback.py` is GPTQ itself, for one matrix.
- `row_feedback.py` adds error feedback between the rows of the query and key projections.
"""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from quantizers.kernels.matmul import chunks, layer_matmul
from quantizers.methods.gptq.dense import quantize_layer
from quantizers.methods.gptq.experts import quantize_experts
from quantizers.methods.gptq.projections import smooth_in_place
from quantizers.methods.method import Activations, Calibrated, Method, QuantizedBlock
from quantizers.methods.smoothing_scales import norm_scales
from quantizers.model.decoder import Block, Decoder
from quantizers.model.forward import Weights, load_block
from quantizers.model.layers import MoE
from quantizers.qtypes.error_feedback import CHUNK_ELEMENTS, factorize, quantize_gptq
from quantizers.qtypes.nearest import quantize_with_search
from quantizers.qtypes.qtype import QuantType, is_coarse, stack_rows

HEAD_DAMPING = 0.3  # a multiple of the median of diag(H), as `projections.MIN_DAMPING` is


def quantize_block(
    block: Block,
    weights: Weights,
    qtypes: Mapping[str, QuantType],
    activations: Activations,
    smooth: bool = True,
) -> QuantizedBlock:
    matmul = layer_matmul(int8=is_coarse(qtypes.values()))
    params = load_block(block, weights, activations.dtype, matmul)
    results: QuantizedBlock = {}
    for layer in block:
        if isinstance(layer, MoE):
            results |= quantize_experts(layer, params, weights, qtypes, activations, smooth)
        else:
            results |= quantize_layer(layer, params, weights, qtypes, activations, smooth)
    return results


@torch.no_grad()
def quantize_head(
    decoder: Decoder, weights: Weights, qtype: QuantType, hessian: Tensor, smooth: bool = True
) -> QuantizedBlock:
    """Quantize the head by plain GPTQ. A tied head is the embedding too, so it is not smoothed."""
    head = weights(decoder.head)
    scales = norm_scales(hessian.diagonal(), [head], smooth and not decoder.tied)
    factor = factorize(smooth_in_place(hessian, scales), qtype, HEAD_DAMPING)
    row_chunks = chunks(len(head), decoder.hidden, CHUNK_ELEMENTS)
    matrix = stack_rows([quantize_gptq(head[rows] * scales, qtype, factor) for rows in row_chunks])
    return {decoder.head: matrix, "final_norm": weights("final_norm") / scales}


def _calibrated(smooth: bool) -> Calibrated:
    block, head = partial(quantize_block, smooth=smooth), partial(quantize_head, smooth=smooth)
    return Calibrated(block, head, streams=2, keeps_inputs=True, feedback=True)


GPTQ = Method(quantize_with_search, _calibrated(smooth=True), unsmoothed=_calibrated(smooth=False))
