"""The grid of each matrix in an ONNX model."""

from converters.errors import InputError
from converters.plan import Plan, grid_name, substitutions
from quantizers.decoder import Decoder
from quantizers.grids import Grid, integer_grid

SMALLEST_GROUP = 16


def plan(decoder: Decoder, kind: str, group: int, symmetric: bool, provider: str) -> Plan:
    if decoder.head_size % 8:
        raise InputError(
            f"onnxruntime's attention needs a head size that is a multiple of 8, not "
            f"{decoder.head_size}. Choose another format."
        )
    warnings = []
    if decoder.window and provider == "dml":
        warnings.append(
            f"DirectML has no sliding window: past {decoder.window} tokens it attends further "
            "back than the source."
        )
    if kind not in ("int4", "int8"):
        return Plan({}, tuple(warnings))

    grids, changes = {}, {}
    for name, (_, columns) in decoder.matrices().items():
        if provider == "dml" and name == "embedding" and not decoder.tied:
            continue
        # At 4 bits a head would cause about as much error as all the blocks together.
        bits = 8 if kind == "int8" or name == decoder.head else 4
        wanted = integer_grid(bits, group, symmetric)
        stored = for_directml(wanted, columns) if provider == "dml" else wanted
        changes[name] = (columns, grid_name(wanted), grid_name(stored) if stored else "fp16")
        if stored:
            grids[name] = stored
    if provider == "dml" and decoder.tied:
        warnings.append(
            "DirectML cannot look up quantized rows: the embedding is also kept in fp16."
        )
    return Plan(grids, (*substitutions(changes), *warnings))


def rotates_apart(decoder: Decoder, provider: str) -> bool:
    """Whether RoPE needs nodes of its own, and so `position_ids`, as attention cannot do it."""
    return provider == "dml" or bool(decoder.rope.size % 16 or decoder.head_size % 16)


def for_directml(grid: Grid, columns: int) -> Grid | None:
    """It allows no padding, neither of the last group nor of a row's 4-bit zero points."""
    group = grid.width(columns)
    while columns % (group * 8 // grid.bits):
        group //= 2
        if group < SMALLEST_GROUP:
            return None
    return Grid(grid.levels, group, grid.offset)
