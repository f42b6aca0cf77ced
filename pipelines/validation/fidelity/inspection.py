"""One pass over a file's tensors: each is held against the source, and our decoder runs on them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil

import torch
from torch import Tensor

from converters.checkpoint.source import Source
from converters.readback.contents import Contents, FileTensor
from pipelines.validation.fidelity.adapter import Projection, project, sampled_rows
from pipelines.validation.fidelity.likeness import Likeness, block_likeness, table_likeness
from pipelines.validation.fidelity.misplaced import misplaced_rows, suspicion
from quantizers.kernels.matmul import CHUNK_ELEMENTS, linear
from quantizers.model.decoder import Block, Decoder
from quantizers.model.forward import Tick, block_weights, initial_state, run_block, scale_and_cap
from quantizers.model.params import Params, rms_norm
from quantizers.model.state import BlockState
from quantizers.qtypes.qtype import grouped, integer_qtype

TABLES = ("embedding", "head")


@dataclass(frozen=True)
class Replay:
    """Ids that an engine has read, and its logits for the last of them."""

    ids: Tensor
    logits: Tensor


@dataclass(frozen=True)
class Inspection:
    likenesses: list[tuple[str, Likeness]]  # each with the start of its tensors' names
    projections: dict[str, list[Projection]]  # of each matrix that an adapter changes
    logits: list[Tensor]  # ours, for each replay
    coarse_logits: Tensor | None  # for the first, with every product's inputs rounded to 8 bits


def misfits(decoder: Decoder, contents: Contents) -> Iterator[str]:
    shapes = replace(decoder, tied=False).shapes()
    for name in shapes | dict.fromkeys(contents.tensors):
        if name not in contents.tensors:
            yield f"{name} is missing"
        elif name not in shapes:
            yield f"the source has no {name}"
        elif (shape := contents.tensors[name].shape) != shapes[name]:
            yield f"{name} has the shape {list(shape)}, not {list(shapes[name])}"


@torch.no_grad()
def inspect(
    source: Source, contents: Contents, replays: Sequence[Replay], tick: Tick
) -> Inspection:
    """The contents have no `misfits`. Ticks for each block."""
    decoder, tensors, likenesses = source.decoder, contents.tensors, []
    adapted, base, coarsest = source.adapted, source.without_adapter, contents.least_bits
    projections: dict[str, list[Projection]] = {}
    looked_up = (tensors["embedding"].taking(each.ids.numpy()).values() for each in replays)
    streams = [initial_state(decoder, each[None]) for each in looked_up]
    coarse = streams[:1]
    for index, layers in enumerate(decoder.blocks):
        stored, block = {}, Params({})
        for layer in layers:
            for role in layer.shapes():
                stored[role], slices = tensors[f"{index}.{role}"], layer.slices_of(role)
                block.update(zip(slices, stored[role].values().chunk(len(slices)), strict=True))
        weights = block_weights(source.weight, index)
        likeness = block_likeness(layers, block, weights, stored, coarsest)
        likenesses.append((f"{index}.", likeness))
        for piece in likeness.errors:
            if (name := f"{index}.{piece}") in adapted:
                matrices = (block[piece], weights(piece), base.weight(name))
                projections[name] = [project(*map(sampled_rows, matrices))]
        streams = [run_block(layers, block, stream) for stream in streams]
        coarse = [_run_coarsely(layers, block, stored, stream) for stream in coarse]
        del block
        tick()

    gain, head = tensors["final_norm"].values(), tensors["head"]
    ends = [s.residual[0, -len(each.logits) :] for s, each in zip(streams, replays, strict=True)]
    states = [rms_norm(stream, gain, decoder.epsilon) for stream in ends]
    states += [
        _in_8_bits(rms_norm(stream.residual[0], gain, decoder.epsilon), head.run)
        for stream in coarse
    ]
    logits = [torch.empty(len(each), decoder.vocab) for each in states]
    for name, norms in (("embedding", {}), ("head", {"final_norm": gain})):
        for rows, found in _compared_table(name, norms, source, contents, likenesses, projections):
            for each, into in zip(states, logits, strict=True) if norms else ():
                into[:, rows] = linear(each, found)
    logits = [scale_and_cap(decoder, each) for each in logits]
    coarse_logits = logits[-1] if coarse else None
    return Inspection(likenesses, projections, logits[: len(replays)], coarse_logits)


def _compared_table(
    name: str,
    norms: dict[str, Tensor],
    source: Source,
    contents: Contents,
    likenesses: list[tuple[str, Likeness]],
    projections: dict[str, list[Projection]],
) -> Iterator[tuple[slice, Tensor]]:
    """Yield the rows of the embedding or head in runs, and add what comparing them shows."""
    decoder, stored = source.decoder, contents.tensors[name]
    saved = decoder.head if norms else name
    table, ids = source.weight(saved), torch.arange(decoder.vocab)
    base = source.without_adapter.weight(saved) if saved in source.adapted else None
    # A tied embedding may hold the quantized head's values as floats.
    twins = [contents.tensors[each] for each in TABLES] if decoder.tied else [stored]
    as_stored = min(twins, key=lambda each: each.bits)
    suspicions, coarsest = torch.zeros(decoder.vocab), contents.least_bits

    def decoded(index: Tensor) -> Tensor:
        return stored.taking(index.numpy()).values()

    # Every so-manyth row, since a run of them may be all unused tokens.
    stride = ceil(table.numel() / CHUNK_ELEMENTS)
    for rows in (slice(start, None, stride) for start in range(stride)):
        found = decoded(ids[rows])
        original = {name: table[rows], "final_norm": source.weight("final_norm")}
        likeness, fitted, scales = table_likeness(
            name, norms | {name: found}, original, as_stored, coarsest
        )
        outliers = [
            replace(each, index=int(ids[rows][each.index])) if each.axis == "row" else each
            for each in likeness.outliers
        ]
        likenesses.append(("", replace(likeness, outliers=outliers)))
        suspicions[rows] = suspicion(fitted)
        if base is not None:
            projections.setdefault(name, []).append(project(found, table[rows], base[rows]))
        yield rows, found
    misplaced = list(misplaced_rows(name, decoded, table, scales, suspicions))
    likenesses.append(("", Likeness({}, {}, misplaced, noise=0)))


def _run_coarsely(
    block: Block, params: Params, stored: Mapping[str, FileTensor], state: BlockState
) -> BlockState:
    """Run with int8 inputs, as engines do, to learn how far a sound one may be from our pass."""
    for layer in block:
        group = max(stored[role].run for role in layer.input_projections)
        x, shared = _in_8_bits(layer.normalize(params, state.residual), group), dict(state.shared)
        inner = _in_8_bits(layer.inner(params, x, shared), stored[layer.output_projection].run)
        state = BlockState(
            state.residual + layer.update(params, layer.output(params, inner)), shared
        )
    return state


def _in_8_bits(x: Tensor, run: int) -> Tensor:
    runs = grouped(x, integer_qtype(8, run))
    steps = runs.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((runs / steps).round() * steps).flatten(-2)[..., : x.shape[-1]]
