"""`method: gptq`: error feedback, with each layer aimed at the float model's output.

Two residual streams pass through the model, one float and one quantized so far. With X and Y
their inputs to a layer W, and D the first stream minus the second where the layer adds to it,
what gets rounded is

    T = W + [W(X − Y)ᵀY + DᵀY] (YᵀY + ridge·m·I)⁻¹

so each layer also repairs the error that it inherits (as in GPTAQ, arXiv 2504.02692). Behind a
norm a layer's output cannot undo D, which is then left out.

Wherever the file has a place for them, `balancing` scales are folded in before rounding.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from quantizers.grids.feedback import SLAB_ELEMENTS, factorize, round_with_feedback
from quantizers.grids.grid import Grid, Stored, is_coarse, stack_rows
from quantizers.grids.nearest import round_searched
from quantizers.kernels.products import rough_layers, slabs
from quantizers.methods.balancing import balancing_scales, column_sizes
from quantizers.methods.gptq.dense import round_sublayer
from quantizers.methods.gptq.experts import round_experts
from quantizers.methods.gptq.steps import balance
from quantizers.methods.method import Activations, Calibrated, Method, Rounded
from quantizers.model.description import BlockSpec, Decoder
from quantizers.model.forward import EXPERTS, Weights, load_block, sublayers

HEAD_DAMPING = 0.3


def round_block(
    spec: BlockSpec, weights: Weights, grids: Mapping[str, Grid], activations: Activations
) -> Rounded:
    block = load_block(spec, weights, activations.dtype)
    results: dict[str, Stored] = {}
    with rough_layers(is_coarse(grids.values())):
        for sublayer in sublayers(spec):
            if sublayer is EXPERTS:
                results |= round_experts(spec, block, weights, grids, activations)
            else:
                results |= round_sublayer(spec, block, sublayer, weights, grids, activations)
    return results


@torch.no_grad()
def round_head(decoder: Decoder, weights: Weights, grid: Grid, hessian: Tensor) -> Rounded:
    """A tied head is not balanced, since that would change the embedding."""
    head, scales = weights(decoder.head), torch.ones_like(hessian.diagonal())
    if not decoder.tied:
        scales = balancing_scales(hessian.diagonal(), column_sizes([head]))
    factor = factorize(balance(hessian, scales), grid, HEAD_DAMPING)
    parts = slabs(len(head), decoder.hidden, SLAB_ELEMENTS)
    rounded = stack_rows([round_with_feedback(head[s] * scales, grid, factor) for s in parts])
    return {decoder.head: rounded, "final_norm": weights("final_norm") / scales}


GPTQ = Method(
    round_searched, Calibrated(round_block, round_head, streams=2, keeps_inputs=True, feedback=True)
)
