"""This is the one pass over a model's layers that serves all targets.

Each layer is loaded once, and the float stream goes through it once. Each target's method then
quantizes it, from shared statistics where it can. Results are handed on at once, so the pass holds
one layer of one target at a time, however many targets there are.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantizers.kernels.hessian import add_gram, mirrored
from quantizers.methods.float_layer import FloatLayer, run_float_layer
from quantizers.methods.method import Calibrated, LayerRequest, QuantizedLayer
from quantizers.model.decoder import Decoder
from quantizers.model.forward import Allocate, Weights, batches, block_weights, in_memory
from quantizers.model.layers import Layer, MoE
from quantizers.model.params import rms_norm
from quantizers.model.state import BlockState
from quantizers.qtypes.error_feedback import order_widths
from quantizers.qtypes.qtype import QuantType


@dataclass(frozen=True, eq=False)
class PassTarget:
    """This is what the pass knows of a target."""

    method: Calibrated
    qtypes: Mapping[str, QuantType]
    blocks: Collection[int]  # those that are to be quantized
    stream: BlockState | None = None  # its quantized stream, as it enters the first of `blocks`
    kept: Collection[str] = ()  # float matrices that the pass does not change, and need not return


def buffer_width(decoder: Decoder, streams: bool) -> int:
    """Count the most values that the pass keeps for a token, with or without quantized streams."""

    def width(layer: Layer) -> int:
        # Experts are quantized one by one, so their shared inputs are kept.
        kept = layer.hidden * (isinstance(layer, MoE) + layer.post_norm)
        return kept + layer.inner_width() if streams else kept

    return max(map(width, set(decoder.all_layers)))


class LayerwisePass:
    """This holds the float stream, and moves it through the blocks in their order."""

    def __init__(
        self,
        decoder: Decoder,
        weights: Weights,
        targets: Sequence[PassTarget],
        state: BlockState,
        dtype: torch.dtype,
        allocate: Allocate = in_memory,
    ) -> None:
        self.decoder, self.weights, self.targets, self.state = decoder, weights, targets, state
        self._spare = state.map(lambda tensor: allocate(tensor.shape, tensor.dtype))
        width = buffer_width(decoder, any(target.stream for target in targets))
        self._buffer = allocate((state.residual.shape[:2].numel() * width,), dtype)

    @torch.no_grad()
    def quantize_block(self, index: int) -> Iterator[tuple[PassTarget, int, QuantizedLayer]]:
        """Yield each layer for each target that needs it, with the layer's place in the block."""
        weights = block_weights(self.weights, index)
        targets = [target for target in self.targets if index in target.blocks]
        hessians = not all(target.stream for target in targets)  # a stream has Hessians of its own
        for place, layer in enumerate(self.decoder.blocks[index]):
            self._spare, self.state = self.state, self._spare
            streams = self._spare, self.state
            observed = run_float_layer(layer, weights, *streams, self._buffer, hessians)
            for target, result in _quantize_layer(observed, index, targets):
                for role in [role for role in result if f"{index}.{role}" in target.kept]:
                    del result[role]
                # Popping leaves the caller with the only references, so that it can free them.
                yield target, place, {f"{index}.{role}": result.pop(role) for role in list(result)}
            del observed

    @torch.no_grad()
    def head_hessian(self) -> Tensor:
        """Return the Hessian of the head's inputs, once the stream has passed all the blocks."""
        residual, norm = self.state.residual, self.weights("final_norm").to(self._buffer.dtype)
        hessian = torch.zeros(self.decoder.hidden, self.decoder.hidden, device=norm.device)
        for batch in batches(residual, norm.device):
            normed = rms_norm(residual[batch].to(norm.device), norm, self.decoder.epsilon)
            add_gram(hessian, normed.flatten(0, 1))
        return mirrored(hessian)


def _pass_through(observed: FloatLayer, stream: BlockState | None) -> QuantizedLayer:
    """Advance a target's stream through a layer that has nothing to quantize."""
    if stream:
        params = observed.own_params(int8=False)
        for rows in batches(stream.residual, observed.device):
            stream[rows] = observed.layer.forward(params, stream[rows].to(observed.device)).state
    return {}


def _quantize_layer(
    observed: FloatLayer, index: int, targets: Sequence[PassTarget]
) -> Iterator[tuple[PassTarget, QuantizedLayer]]:
    """Give each method the requests of all its targets at once, so that it can share its work."""
    if not observed.layer.matrices():
        yield from ((target, _pass_through(observed, target.stream)) for target in targets)
        return
    names = {role: f"{index}.{role}" for role in observed.layer.shapes()}

    def request(target: PassTarget) -> LayerRequest:
        qtypes = {role: target.qtypes[n] for role, n in names.items() if n in target.qtypes}
        return LayerRequest(qtypes, target.stream)

    def output_order(target: PassTarget) -> tuple[int, ...]:
        out = observed.layer.output_projection
        qtype = target.qtypes.get(names[out])
        return order_widths(qtype, observed.layer.shapes()[out][1], shared=True) if qtype else ()

    for method in dict.fromkeys(target.method for target in targets):
        # Targets that can share the largest Cholesky factor follow each other.
        own = sorted((target for target in targets if target.method == method), key=output_order)
        yield from zip(own, method.quantize_layer(observed, list(map(request, own))), strict=True)
