"""This module runs one layer of the float model, and gathers what all targets share of it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantizers.kernels.hessian import add_gram, mirrored
from quantizers.kernels.matmul import layer_matmul
from quantizers.model.forward import Weights, batches, load_block
from quantizers.model.layers import Layer, MoE
from quantizers.model.params import Params
from quantizers.model.state import BlockState

# This is a multiple of the median token's norm. All tokens attend to one that has massive
# activations, so it still counts for more than the others.
MAX_TOKEN_NORM = 4.0


@dataclass(frozen=True)
class InputSums:
    """These are sums over the calibration tokens of a matrix's inputs x."""

    hessian: Tensor  # Σ xxᵀ; for an output projection, each x is multiplied by its `token_weights`
    squares: Tensor  # Σ x²
    magnitude: Tensor  # Σ |x|, without each sequence's first token, which has massive activations

    @classmethod
    def zeros(cls, width: int, device: torch.device, has_hessian: bool) -> "InputSums":
        hessian = torch.zeros(2 * [width if has_hessian else 0], device=device)
        return cls(hessian, *torch.zeros(2, width, device=device))

    def add(self, x: Tensor, weights: Tensor | None = None) -> None:
        """Add sequences [sequences, tokens, width]. This overwrites them."""
        if len(self.hessian):
            weighted = x if weights is None else x * weights.to(x.dtype)
            add_gram(self.hessian, weighted.flatten(0, 1))
        self.magnitude.add_(x.abs_()[:, 1:].sum((0, 1)))
        self.squares.add_(x.square_().sum((0, 1)))


@dataclass(frozen=True)
class FloatLayer:
    """This is a layer of the float model on the calibration text. Methods only read it."""

    layer: Layer
    weights: Weights  # by role, as the checkpoint stores them
    params: Params  # the same, in the type for matmuls
    before: BlockState  # the float stream as it enters the layer
    after: BlockState
    inputs: InputSums  # of the input projections
    inner: InputSums  # of the output projection; empty in an MoE, where each expert has its own
    outputs: Tensor  # of the output projection; empty unless a norm follows it
    scratch: Tensor  # flat space for what a method keeps of each token while it serves one target

    @property
    def tokens(self) -> int:
        return self.before.residual.shape[:2].numel()

    @property
    def device(self) -> torch.device:
        return self.layer.like(self.params).device

    def own_params(self, int8: bool) -> Params:
        """Return `params` with a new matmul, whose noise does not depend on other targets."""
        return Params(self.params, layer_matmul(int8))

    def buffers(self, *widths: int) -> list[Tensor]:
        """Cut a [sequences, tokens, width] tensor from `scratch` for each width."""
        flat = self.scratch[: self.tokens * sum(widths)].split([self.tokens * w for w in widths])
        shape = self.before.residual.shape[:2]
        return [each.view(*shape, width) for each, width in zip(flat, widths, strict=True)]


def run_float_layer(
    layer: Layer,
    weights: Weights,
    before: BlockState,
    after: BlockState,
    buffer: Tensor,
    hessians: bool,
) -> FloatLayer:
    """Compute `after` from `before`. Unless `hessians` is set, they stay empty.

    The matmuls run in `buffer`'s type, or in int8 where that is faster, whatever the targets are.
    """
    params = load_block((layer,), weights, buffer.dtype, layer_matmul(int8=True))
    device, shape = layer.like(params).device, before.residual.shape[:2]
    has_inner = not isinstance(layer, MoE)
    input_sums = InputSums.zeros(layer.hidden, device, hessians)
    inner_sums = InputSums.zeros(layer.inner_width() if has_inner else 0, device, hessians)
    width = layer.hidden if layer.post_norm else 0
    outputs, scratch = buffer.tensor_split([shape.numel() * width])
    outputs = outputs.view(*shape, width)
    for batch in batches(before.residual, device):
        state, normed, inner, output = layer.forward(params, before[batch].to(device))
        after[batch] = state
        if layer.post_norm:
            outputs[batch].copy_(output)
        if has_inner:
            inner_sums.add(inner, token_weights(state.residual))
        input_sums.add(normed)
    mirrored(input_sums.hessian)
    mirrored(inner_sums.hessian)
    sums = input_sums, inner_sums
    return FloatLayer(layer, weights, params, before, after, *sums, outputs, scratch)


def token_norm_limit(vectors: Tensor) -> Tensor:
    return MAX_TOKEN_NORM * torch.linalg.vector_norm(vectors, dim=-1).median()


def token_weights(vectors: Tensor, limit: Tensor | None = None) -> Tensor:
    """Return the factors that clip each token's norm to `limit`, to weight it in a Hessian.

    The residual stream is normalized wherever it is read, so only relative errors matter. Without
    these weights, an output projection would spend all its columns on correcting the few tokens
    that have massive activations. And where quantization has given a token such activations by
    mistake, the correction would remove them from the tokens that need them too.
    """
    limit = token_norm_limit(vectors) if limit is None else limit
    norms = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return (limit / norms).nan_to_num_(1.0).clamp_(max=1)
