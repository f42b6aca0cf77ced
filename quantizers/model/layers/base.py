"""A layer describes itself, so that no other code has to work out the architecture.

Every layer is one residual step:

    residual += output_projection(inner(norm(residual)))

`inner` applies the input projections, and then whatever makes the layer what it is: attention, a
gated activation, a recurrence. The input projections share one input, and so one Hessian.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from math import prod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from quantizers.model.names import Shapes
from quantizers.model.params import Params, rms_norm
from quantizers.model.state import BlockState, Shared


@dataclass(frozen=True)
class ScalePair:
    """The model is unchanged if each channel of the `producer` is divided by a scale, and the
    matching column of the `consumers` is multiplied by it."""

    producer: str  # a norm, or a matrix whose rows are the channels
    consumers: tuple[str, ...]
    # If attention lies between them, these are the producer's and the consumers' numbers of heads.
    heads: tuple[int, int] | None = None
    consumer_rows: bool = False  # the consumers' rows are multiplied, not their columns

    def for_consumers(self, channels: Tensor) -> Tensor:
        """Repeat a value of each producer's channel for the query heads that share its head."""
        if not self.heads:
            return channels
        kv_heads, heads = self.heads
        return channels.view(kv_heads, -1).repeat_interleave(heads // kv_heads, dim=0).flatten()


class LayerOutputs(NamedTuple):
    state: BlockState  # after the layer
    normed: Tensor  # the input of the input projections
    inner: Tensor  # the input of the output projection
    output: Tensor  # the output of the output projection


@dataclass(frozen=True, kw_only=True)
class Layer(ABC):
    """A field that has a default is a feature: a format that does not list it refuses the model."""

    # These are the roles of its tensors. Roles must be unique within a block.
    norm: ClassVar[str]
    output_projection: ClassVar[str]
    float_matrices: ClassVar[tuple[str, ...]] = ()  # too small and sensitive to be quantized
    tables: ClassVar[tuple[str, ...]] = ()  # matrices whose rows are looked up by token
    pre_norm: ClassVar[bool] = True  # if not, it has no `norm`, and must have a post-norm

    hidden: int
    epsilon: float  # of its norms
    post_norm: bool = False  # the output is normalized before it joins the residual stream
    residual_scale: float = 1.0  # multiplies what joins the residual stream
    output_scale: bool = False  # a weight of that name multiplies the whole stream afterwards

    @property
    @abstractmethod
    def input_projections(self) -> tuple[str, ...]: ...

    @abstractmethod
    def own_shapes(self) -> Shapes:
        """Return the shapes of its tensors, apart from the norms before and after it."""

    @abstractmethod
    def inner(self, params: Params, x: Tensor, shared: Shared, cache: Any = None) -> Tensor:
        """Map the normalized input [sequences, tokens, hidden] to the output projection's input.

        It may read `shared`, and assign the entries that `shared_widths` names. Given a `cache`,
        x is the one token that follows those in the cache, and is added to it.
        """

    def shared_widths(self) -> dict[str, int]:
        """Name the tensors that it leaves for later layers, with their values for one token."""
        return {}

    def new_cache(self, sequences: int, length: int, like: Tensor) -> Any:
        """Return an empty cache for decoding, with the device and type of `like`."""
        return None

    def cache_bytes(self, length: int, dtype: torch.dtype) -> int:
        """Return the size of the cache for one sequence."""
        return 0

    def scale_pairs(self) -> list[ScalePair]:
        """List the pairs that can take a scale for each channel. The norm's pair is first."""
        return [ScalePair(self.norm, self.input_projections)]

    def inner_scale_producers(self) -> list[str]:
        """List the projections, such as `up`, whose rows scale the output projection's inputs."""
        out = (self.output_projection,)
        return [p.producer for p in self.scale_pairs() if p.consumers == out and not p.heads]

    def score_heads(self) -> dict[str, int]:
        """Count the heads of each projection that matters only through attention scores."""
        return {}

    def slices_of(self, role: str) -> list[str]:
        """List the expert slices of a stacked tensor. Any other tensor is its own only slice."""
        return [role]

    def output_slices(self) -> list[str]:
        """List the matrices whose outputs join the residual stream."""
        return [self.output_projection]

    def inner_width(self) -> int:
        """Count the inputs of the output projection that one token uses."""
        return self.shapes()[self.output_projection][1]

    def flops(self, context: int) -> int:
        """Count the mean operations for a token, in a sequence of `context` tokens."""
        return 2 * sum(prod(s) for role, s in self.matrices().items() if role not in self.tables)

    @property
    def output_norm(self) -> str:
        return self.norm.replace("_norm", "_post_norm")

    def shapes(self) -> Shapes:
        shapes: Shapes = {self.norm: (self.hidden,)} if self.pre_norm else {}
        shapes |= self.own_shapes()
        shapes |= {self.output_norm: (self.hidden,)} if self.post_norm else {}
        return shapes | {"output_scale": (1,)} if self.output_scale else shapes

    def sliced_shapes(self) -> Shapes:
        """Return `shapes`, with each stacked tensor as its expert slices."""
        sliced: Shapes = {}
        for role, (rows, *rest) in self.shapes().items():
            names = self.slices_of(role)
            sliced |= dict.fromkeys(names, (rows // len(names), *rest))
        return sliced

    def matrices(self) -> Shapes:
        """Return the shapes of the tensors that may be quantized."""
        shapes = self.shapes().items()
        return {role: s for role, s in shapes if len(s) == 2 and role not in self.float_matrices}

    def like(self, params: Params) -> Tensor:
        """Return a tensor that has the device and the type in which the layer computes."""
        return params[self.norm if self.pre_norm else self.output_norm]

    def normalize(self, params: Params, residual: Tensor) -> Tensor:
        if not self.pre_norm:
            return residual.to(self.like(params), copy=True)
        return rms_norm(residual, params[self.norm], self.epsilon)

    def inputs(
        self, params: Params, state: BlockState, cache: Any = None
    ) -> tuple[Tensor, Tensor, Shared]:
        """Return the inputs of its input and output projections, and the shared tensors now."""
        normed, shared = self.normalize(params, state.residual), dict(state.shared)
        return normed, self.inner(params, normed, shared, cache), shared

    def output(self, params: Params, inner: Tensor) -> Tensor:
        return params.project(self.output_projection, inner)

    def update(self, params: Params, output: Tensor) -> Tensor:
        """Return what the output projection's output adds to the residual stream."""
        if self.post_norm:
            output = rms_norm(output, params[self.output_norm], self.epsilon)
        return output if self.residual_scale == 1 else output.float() * self.residual_scale

    def add(self, params: Params, state: BlockState, update: Tensor) -> BlockState:
        residual = state.residual + update
        if self.output_scale:
            residual = residual * params["output_scale"]
        return replace(state, residual=residual)

    def advance(self, params: Params, state: BlockState, output: Tensor) -> BlockState:
        """Return the state after the layer, given the output projection's output."""
        return self.add(params, state, self.update(params, output))

    def forward(self, params: Params, state: BlockState, cache: Any = None) -> LayerOutputs:
        normed, inner, shared = self.inputs(params, state, cache)
        output = self.output(params, inner)
        after = self.advance(params, BlockState(state.residual, shared), output)
        return LayerOutputs(after, normed, inner, output)
