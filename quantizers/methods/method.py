"""What a method is, and running one over a model's blocks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantizers.kernels.hessian import add_gram, mirrored
from quantizers.methods.transforms import Transform
from quantizers.model.description import BlockSpec, Decoder
from quantizers.model.forward import Allocate, Weights, batches, block_weights, in_memory, sublayers
from quantizers.model.layers import rms_norm
from quantizers.qtypes.qtype import Quantized, QuantType, Stored

HEAD_HESSIAN = "head_hessian"

QuantizedBlock = dict[str, Stored]


@dataclass(frozen=True)
class Activations:
    """The calibration text as it enters a block. The method moves it on, in place."""

    streams: Sequence[Tensor]  # all that one block hands to the next; the last is the head's
    dtype: torch.dtype  # for products
    room: Tensor  # flat, for what the method keeps of each token

    def rooms(self, *widths: int) -> list[Tensor]:
        """Side by side in `room`, each [windows, tokens, width]."""
        shape = self.streams[0].shape[:2]
        sizes = [shape.numel() * width for width in widths]
        parts = zip(self.room[: sum(sizes)].split(sizes), widths, strict=True)
        return [part.view(*shape, width) for part, width in parts]


@dataclass(frozen=True)
class Calibrated:
    """What a method needs of a text, and how it rounds with that. Names are a block's parts."""

    quantize_block: Callable[
        [BlockSpec, Weights, Mapping[str, QuantType], Activations], QuantizedBlock
    ]
    quantize_head: Callable[
        [Decoder, Weights, QuantType, Tensor], QuantizedBlock
    ]  # given its inputs' Hessian
    streams: int = 1
    keeps_inputs: bool = False
    feedback: bool = False  # later columns make up for a column's error

    def room(self, decoder: Decoder) -> int:
        """The most values that it keeps of a token: a writer's inputs, its outputs if they are
        normalised, and the inputs of experts, which are rounded one by one."""

        def kept(spec: BlockSpec) -> int:
            mixed = spec.shapes()[sublayers(spec)[0].writer][1]
            inner = max(mixed, spec.active_neurons)
            own = self.keeps_inputs * (inner + spec.hidden * spec.post_norms)
            return own + spec.hidden * bool(spec.experts)

        return max(map(kept, set(decoder.blocks)))


@dataclass(frozen=True)
class Method:
    # One matrix by itself, with each column's importance if that is known.
    quantize_matrix: Callable[[Tensor, QuantType, Tensor | None], Quantized]
    calibrated: Calibrated | None = None
    transforms: tuple[Transform, ...] = ()  # it sees the weights after these
    unsmoothed: Calibrated | None = None  # replaces `calibrated`, if that one smooths


@torch.no_grad()
def quantize_blocks(
    method: Calibrated,
    decoder: Decoder,
    weights: Weights,
    qtypes: Mapping[str, QuantType],
    streams: Sequence[Tensor],
    dtype: torch.dtype,
    allocate: Allocate = in_memory,
    first: int = 0,
) -> Iterator[QuantizedBlock]:
    """Yield each block from `first` on, which `streams` enter, and last the head's Hessian."""
    room = allocate((streams[0][..., 0].numel() * method.room(decoder),), dtype)
    for index, spec in enumerate(decoder.blocks[first:], first):
        names = {part: f"{index}.{part}" for part in spec.shapes()}
        own = {part: qtypes[name] for part, name in names.items() if name in qtypes}
        activations = Activations(streams, dtype, room)
        rounded = method.quantize_block(spec, block_weights(weights, index), own, activations)
        yield {names[part]: rounded.pop(part) for part in list(rounded)}  # ours to hold no longer

    gain = weights("final_norm").to(dtype)
    hessian = torch.zeros(decoder.hidden, decoder.hidden, device=gain.device)
    for batch in batches(streams[-1]):
        states = rms_norm(streams[-1][batch].to(gain.device), gain, decoder.epsilon)
        add_gram(hessian, states.flatten(0, 1))
    yield {HEAD_HESSIAN: mirrored(hessian)}
