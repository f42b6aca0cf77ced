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

from quantizers.grids.feedback import SLAB_ELEMENTS, factorize, round_with_feedback
from quantizers.grids.grid import Grid, Stored, is_coarse, stack_rows
from quantizers.grids.nearest import round_searched
from quantizers.kernels.products import rough_layers, slabs
from quantizers.methods.balancing import norm_scales
from quantizers.methods.gptq.dense import round_sublayer
from quantizers.methods.gptq.experts import round_experts
from quantizers.methods.gptq.steps import balance
from quantizers.methods.method import Activations, Calibrated, Method, Rounded
from quantizers.model.description import BlockSpec, Decoder
from quantizers.model.forward import EXPERTS, Weights, load_block, sublayers

HEAD_DAMPING = 0.3


def round_block(
    spec: BlockSpec,
    weights: Weights,
    grids: Mapping[str, Grid],
    activations: Activations,
    smooth: bool = True,
) -> Rounded:
    block = load_block(spec, weights, activations.dtype)
    results: dict[str, Stored] = {}
    with rough_layers(is_coarse(grids.values())):
        for sublayer in sublayers(spec):
            if sublayer is EXPERTS:
                results |= round_experts(spec, block, weights, grids, activations, smooth)
            else:
                results |= round_sublayer(
                    spec, block, sublayer, weights, grids, activations, smooth
                )
    return results


@torch.no_grad()
def round_head(
    decoder: Decoder, weights: Weights, grid: Grid, hessian: Tensor, smooth: bool = True
) -> Rounded:
    """A tied head is not balanced, since that would change the embedding."""
    head = weights(decoder.head)
    scales = norm_scales(hessian.diagonal(), [head], smooth and not decoder.tied)
    factor = factorize(balance(hessian, scales), grid, HEAD_DAMPING)
    parts = slabs(len(head), decoder.hidden, SLAB_ELEMENTS)
    rounded = stack_rows([round_with_feedback(head[s] * scales, grid, factor) for s in parts])
    return {decoder.head: rounded, "final_norm": weights("final_norm") / scales}


def _calibrated(smooth: bool) -> Calibrated:
    block, head = partial(round_block, smooth=smooth), partial(round_head, smooth=smooth)
    return Calibrated(block, head, streams=2, keeps_inputs=True, feedback=True)


GPTQ = Method(round_searched, _calibrated(smooth=True), unsmoothed=_calibrated(smooth=False))
