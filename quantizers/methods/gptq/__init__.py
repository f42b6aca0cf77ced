"""`method: gptq`: error feedback, with each layer aimed at the float model's output.

Two residual streams pass through the model, one float and one quantized so far. With X and Y
their inputs to a layer W, and D the first stream minus the second where the layer adds to it,
what gets rounded is

    T = W + [W(X − Y)ᵀY + DᵀY] (YᵀY + ridge·m·I)⁻¹

so each layer also repairs the error that it inherits (as in GPTAQ, arXiv 2504.02692). Behind a
norm a layer's output cannot undo D, which is then left out.

With `smooth`, the `balancing` scales are folded in first, wherever the file has a place for them.
"""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from quantizers.kernels.matmul import chunks, rough_layers
from quantizers.methods.balancing import norm_scales
from quantizers.methods.gptq.dense import round_sublayer
from quantizers.methods.gptq.experts import round_experts
from quantizers.methods.gptq.steps import balance
from quantizers.methods.method import Activations, Calibrated, Method, QuantizedBlock
from quantizers.model.description import BlockSpec, Decoder
from quantizers.model.forward import EXPERTS, Weights, load_block, sublayers
from quantizers.qtypes.error_feedback import CHUNK_ELEMENTS, factorize, quantize_gptq
from quantizers.qtypes.nearest import quantize_with_search
from quantizers.qtypes.qtype import QuantType, Stored, is_coarse, stack_rows

HEAD_DAMPING = 0.3


def quantize_block(
    spec: BlockSpec,
    weights: Weights,
    qtypes: Mapping[str, QuantType],
    activations: Activations,
    smooth: bool = True,
) -> QuantizedBlock:
    block = load_block(spec, weights, activations.dtype)
    results: dict[str, Stored] = {}
    with rough_layers(is_coarse(qtypes.values())):
        for sublayer in sublayers(spec):
            if sublayer is EXPERTS:
                results |= round_experts(spec, block, weights, qtypes, activations, smooth)
            else:
                results |= round_sublayer(
                    spec, block, sublayer, weights, qtypes, activations, smooth
                )
    return results


@torch.no_grad()
def quantize_head(
    decoder: Decoder, weights: Weights, qtype: QuantType, hessian: Tensor, smooth: bool = True
) -> QuantizedBlock:
    """A tied head is not balanced, since that would change the embedding."""
    head = weights(decoder.head)
    scales = norm_scales(hessian.diagonal(), [head], smooth and not decoder.tied)
    factor = factorize(balance(hessian, scales), qtype, HEAD_DAMPING)
    parts = chunks(len(head), decoder.hidden, CHUNK_ELEMENTS)
    rounded = stack_rows([quantize_gptq(head[s] * scales, qtype, factor) for s in parts])
    return {decoder.head: rounded, "final_norm": weights("final_norm") / scales}


def _calibrated(smooth: bool) -> Calibrated:
    block, head = partial(quantize_block, smooth=smooth), partial(quantize_head, smooth=smooth)
    return Calibrated(block, head, streams=2, keeps_inputs=True, feedback=True)


GPTQ = Method(quantize_with_search, _calibrated(smooth=True), unsmoothed=_calibrated(smooth=False))
