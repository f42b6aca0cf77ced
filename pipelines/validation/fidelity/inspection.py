"""One pass compares a file's tensors with the source's, and runs our decoder on them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil

import torch
from torch import Tensor

from converters.checkpoint.source import Source
from converters.readback.contents import Contents, FileTensor
from pipelines.validation.fidelity.adapter import Projection, project, sample_rows
from pipelines.validation.fidelity.comparison import Comparison, compare_block, compare_table
from pipelines.validation.fidelity.misplaced import error_ratios, misplaced_rows
from quantizers.kernels.matmul import CHUNK_ELEMENTS, linear
from quantizers.model.decoder import Block, Decoder
from quantizers.model.forward import Tick, block_weights, initial_state, run_block, scale_and_cap
from quantizers.model.kld import mean_kld
from quantizers.model.params import Params, rms_norm
from quantizers.model.state import BlockState
from quantizers.qtypes.qtype import grouped, integer_qtype


@dataclass(frozen=True)
class Replay:
    """These are the ids that an engine was fed, and its logits for the last of them."""

    ids: Tensor
    logits: Tensor


@dataclass
class Inspection:
    """This is what the pass over a file measured."""

    # Each comparison comes with the prefix of its tensors' names, such as "3.".
    comparisons: list[tuple[str, Comparison]] = field(default_factory=list)
    projections: dict[str, list[Projection]] = field(default_factory=dict)  # by adapted matrix
    logits: list[Tensor] = field(default_factory=list)  # our decoder's, for each replay
    int8_kld: float = 0.0  # what int8 inputs to every matmul cost on the first replay


def shape_errors(decoder: Decoder, contents: Contents) -> Iterator[str]:
    """Describe each tensor that is missing, is surplus, or has the wrong shape."""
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
    """Make the pass over a file that has no `shape_errors`. It ticks once for each block."""
    decoder, tensors, result = source.decoder, contents.tensors, Inspection()
    adapted, base, min_bits = source.adapted, source.without_adapter, contents.min_bits
    embeddings = (tensors["embedding"].select_rows(each.ids.numpy()).values() for each in replays)
    pairs = zip(replays, embeddings, strict=True)
    states = [initial_state(decoder, each.ids[None], rows[None]) for each, rows in pairs]
    int8_state = states[0] if states else None
    for index, block in enumerate(decoder.blocks):
        stored, params = {}, Params({})
        for layer in block:
            for role in layer.shapes():
                stored[role], slices = tensors[f"{index}.{role}"], layer.slices_of(role)
                params.update(zip(slices, stored[role].values().chunk(len(slices)), strict=True))
        weights = block_weights(source.weight, index)
        comparison = compare_block(block, params, weights, stored, min_bits)
        result.comparisons.append((f"{index}.", comparison))
        for role in comparison.errors:
            if (name := f"{index}.{role}") in adapted:
                matrices = (params[role], weights(role), base.weight(name))
                result.projections[name] = [project(*map(sample_rows, matrices))]
        states = [run_block(block, params, state) for state in states]
        if int8_state is not None:
            int8_state = _run_block_in_int8(block, params, stored, int8_state)
        del params
        tick()

    norm = tensors["final_norm"].values()
    ends = [s.residual[0, -len(each.logits) :] for s, each in zip(states, replays, strict=True)]
    head_inputs = [rms_norm(each, norm, decoder.epsilon) for each in ends]
    if int8_state is not None:
        normed = rms_norm(int8_state.residual[0], norm, decoder.epsilon)
        head_inputs.append(_round_to_int8(normed, tensors["head"].activation_group))
    for _ in _compare_in_chunks("embedding", {}, source, contents, result):
        pass
    # The head is dequantized only once, so each chunk also gives its part of the logits.
    logits = [torch.empty(len(each), decoder.vocab) for each in head_inputs]
    for rows, head in _compare_in_chunks("head", {"final_norm": norm}, source, contents, result):
        for x, output in zip(head_inputs, logits, strict=True):
            output[:, rows] = linear(x, head)
    result.logits = [scale_and_cap(decoder, each) for each in logits]
    if replays:
        result.int8_kld = mean_kld(result.logits[0], result.logits.pop())
    return result


def _compare_in_chunks(
    name: str, norms: dict[str, Tensor], source: Source, contents: Contents, result: Inspection
) -> Iterator[tuple[slice, Tensor]]:
    """Compare the embedding or the head, adding to `result`. Yield each chunk's rows and values."""
    decoder, stored, min_bits = source.decoder, contents.tensors[name], contents.min_bits
    source_name = decoder.head if name == "head" else name
    table, ids = source.weight(source_name), torch.arange(decoder.vocab)
    base = source.without_adapter.weight(source_name) if source_name in source.adapted else None
    # A tied embedding may hold the quantized head's values as floats, so the narrower type counts.
    copies = ("embedding", "head") if decoder.tied else (name,)
    narrowest = min((contents.tensors[each] for each in copies), key=lambda each: each.bits)
    ratios = torch.zeros(decoder.vocab)

    def read_rows(index: Tensor) -> Tensor:
        return stored.select_rows(index.numpy()).values()

    # A chunk is every n-th row, since consecutive rows may all be unused tokens.
    stride = ceil(table.numel() / CHUNK_ELEMENTS)
    for rows in (slice(start, None, stride) for start in range(stride)):
        values = read_rows(ids[rows])
        actual = Params(norms | {name: values})
        expected = Params({name: table[rows], "final_norm": source.weight("final_norm")})
        comparison, row_fit, scales = compare_table(name, actual, expected, narrowest, min_bits)
        violations = [
            replace(each, index=int(ids[rows][each.index])) if each.axis == "row" else each
            for each in comparison.violations
        ]
        result.comparisons.append(("", replace(comparison, violations=violations)))
        ratios[rows] = error_ratios(row_fit)
        if base is not None:
            result.projections.setdefault(name, []).append(project(values, table[rows], base[rows]))
        yield rows, values
    misplaced = list(misplaced_rows(name, read_rows, table, scales, ratios))
    result.comparisons.append(("", Comparison({}, {}, misplaced, noise=0)))


def _run_block_in_int8(
    block: Block, params: Params, stored: Mapping[str, FileTensor], state: BlockState
) -> BlockState:
    """Run with int8 activations, as engines do, to learn how far a correct one may be from us."""
    for layer in block:
        group = max(stored[role].activation_group for role in layer.input_projections)
        x = _round_to_int8(layer.normalize(params, state.residual), group)
        inner = layer.inner(params, x, shared := dict(state.shared))
        inner = _round_to_int8(inner, stored[layer.output_projection].activation_group)
        output = layer.output(params, inner)
        state = layer.advance(params, BlockState(state.residual, shared), output)
    return state


def _round_to_int8(x: Tensor, group_size: int) -> Tensor:
    groups = grouped(x, integer_qtype(8, group_size))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((groups / scales).round() * scales).flatten(-2)[..., : x.shape[-1]]
