"""The grid of each matrix in an ONNX model."""

from converters.export.plan import FilePlan, grid_name, substitutions
from converters.onnx import OnnxTarget
from converters.target import DEFAULT_GROUP
from quantizers.grids.grid import Grid, integer_grid
from quantizers.model.description import BlockSpec, Decoder

SMALLEST_GROUP = 16


def integer_plan(decoder: Decoder, target: OnnxTarget) -> FilePlan:
    grids, changes, provider = {}, {}, target.provider
    group, symmetric = target.group_size or DEFAULT_GROUP, target.symmetric is not False
    for name, (_, columns) in decoder.matrices().items():
        if provider == "dml" and name == "embedding" and not decoder.tied:
            continue
        # At 4 bits a head would cause about as much error as all the blocks together.
        bits = 8 if target.type == "int8" or name == decoder.head else 4
        wanted = integer_grid(bits, group, symmetric)
        stored = fitted(wanted, name, columns, provider)
        changes[name] = (columns, grid_name(wanted), grid_name(stored) if stored else "fp16")
        if stored:
            grids[name] = stored
    warnings = list(substitutions(changes))
    if provider == "dml" and decoder.tied:
        warnings.append(
            "DirectML cannot look up quantized rows: the embedding is also kept in fp16."
        )
    return FilePlan(grids, tuple(warnings))


def rotates_apart(spec: BlockSpec, provider: str) -> bool:
    """Whether RoPE needs nodes of its own, and so `position_ids`, as attention cannot do it."""
    return provider == "dml" or bool(spec.rope.size % 16 or spec.head_size % 16)


def states_zero_points(name: str, provider: str) -> bool:
    """Even where they are all the middle code. CUDA's lookup long took absent ones as 0."""
    return provider == "dml" or (provider, name) == ("cuda", "embedding")


def fitted(grid: Grid, name: str, columns: int, provider: str) -> Grid | None:
    """DirectML allows no padding, neither of the last group nor of a row's 4-bit zero points.

    CUDA's lookup, too, reads the zero points as one unpadded run.
    """
    if provider != "dml" and (provider, name, grid.bits) != ("cuda", "embedding", 4):
        return grid
    group = grid.width(columns)
    while columns % (group * 8 // grid.bits):
        group //= 2
        if group < SMALLEST_GROUP:
            return None
    return Grid(grid.levels, group, grid.offset)
