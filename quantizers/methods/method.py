"""This is the interface of a quantization method, and the loop that runs one over the blocks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantizers.kernels.hessian import add_gram, mirrored
from quantizers.model.decoder import Block, Decoder, block_shapes
from quantizers.model.forward import Allocate, Weights, batches, block_weights, in_memory
from quantizers.model.layers import Layer, MoE
from quantizers.model.params import rms_norm
from quantizers.model.state import BlockState
from quantizers.qtypes.qtype import Quantized, QuantType, Stored

HEAD_HESSIAN = "head_hessian"

# These are the tensors to store. Those that are not quantized may have changed too, by smoothing.
QuantizedBlock = dict[str, Stored]


@dataclass(frozen=True)
class Activations:
    """This is the calibration text as it enters a block. A method advances it in place."""

    states: Sequence[BlockState]  # one for each stream; the head is calibrated on the last
    dtype: torch.dtype  # for matmuls
    buffer: Tensor  # flat scratch space, for what the method keeps of each token

    def buffers(self, *widths: int) -> list[Tensor]:
        """Cut a [sequences, tokens, width] tensor from `buffer` for each width."""
        shape = self.states[0].residual.shape[:2]
        sizes = [shape.numel() * width for width in widths]
        flat = self.buffer[: sum(sizes)].split(sizes)
        return [each.view(*shape, width) for each, width in zip(flat, widths, strict=True)]


@dataclass(frozen=True)
class Calibrated:
    """This is how a method quantizes with calibration text. Within a block, names are roles."""

    quantize_block: Callable[[Block, Weights, Mapping[str, QuantType], Activations], QuantizedBlock]
    # The last argument is the Hessian of the head's inputs.
    quantize_head: Callable[[Decoder, Weights, QuantType, Tensor], QuantizedBlock]
    streams: int = 1  # how many copies of the residual stream it advances
    keeps_inputs: bool = False  # it stores an output projection's inputs for the whole text
    feedback: bool = False  # later columns compensate for a column's error, as in GPTQ

    def buffer_width(self, decoder: Decoder) -> int:
        """Count the most values that it keeps for a token at any one time."""

        def width(layer: Layer) -> int:
            # Experts are quantized one by one, so their shared inputs are kept.
            kept = layer.hidden if isinstance(layer, MoE) else 0
            if self.keeps_inputs:
                kept += layer.inner_width() + (layer.hidden if layer.post_norm else 0)
            return kept

        return max(map(width, set(decoder.all_layers)))


@dataclass(frozen=True)
class Method:
    # This quantizes one matrix alone. The last argument is each column's importance, if known.
    quantize_matrix: Callable[[Tensor, QuantType, Tensor | None], Quantized]
    calibrated: Calibrated | None = None
    unsmoothed: Calibrated | None = None  # the variant of `calibrated` without smoothing


def uncalibrated_layers(decoder: Decoder) -> list[str]:
    """Name the layer kinds that have a matrix whose inputs calibration does not observe."""
    return sorted(
        {
            type(layer).__name__
            for layer in decoder.all_layers
            if not isinstance(layer, MoE)
            if layer.matrices().keys() - {*layer.input_projections, layer.output_projection}
        }
    )


@torch.no_grad()
def quantize_blocks(
    method: Calibrated,
    decoder: Decoder,
    weights: Weights,
    qtypes: Mapping[str, QuantType],
    states: Sequence[BlockState],
    dtype: torch.dtype,
    allocate: Allocate = in_memory,
    first: int = 0,
) -> Iterator[QuantizedBlock]:
    """Yield each quantized block from `first` on, which `states` enter, then the head's Hessian."""
    residual = states[-1].residual
    buffer = allocate((residual[..., 0].numel() * method.buffer_width(decoder),), dtype)
    activations = Activations(states, dtype, buffer)
    for index, block in enumerate(decoder.blocks[first:], first):
        names = {role: f"{index}.{role}" for role in block_shapes(block)}
        by_role = {role: qtypes[name] for role, name in names.items() if name in qtypes}
        results = method.quantize_block(block, block_weights(weights, index), by_role, activations)
        # Popping leaves the caller with the only references, so that it can free the block.
        yield {names[role]: results.pop(role) for role in list(results)}

    final_norm = weights("final_norm").to(dtype)
    hessian = torch.zeros(decoder.hidden, decoder.hidden, device=final_norm.device)
    for batch in batches(residual):
        normed = rms_norm(residual[batch].to(final_norm.device), final_norm, decoder.epsilon)
        add_gram(hessian, normed.flatten(0, 1))
    yield {HEAD_HESSIAN: mirrored(hessian)}
