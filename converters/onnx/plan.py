"""The grid of each matrix in an ONNX model."""

from converters.context import STALE_CACHE, with_right_context
from converters.errors import InputError
from converters.plan import Plan, grid_name, substitutions
from quantizers.decoder import Decoder
from quantizers.grids import Grid, integer_grid

SMALLEST_GROUP = 16


def plan(
    decoder: Decoder, kind: str, group: int, symmetric: bool, provider: str, long_context: bool
) -> Plan:
    if decoder.head_size % 8:
        raise InputError(
            f"onnxruntime's attention needs a head size that is a multiple of 8, not "
            f"{decoder.head_size}. Choose another format."
        )
    stored = _grids(decoder, kind, group, symmetric, provider) if "int" in kind else Plan({})
    engine = "DirectML" if provider == "dml" else "onnxruntime-genai"
    return with_right_context(stored, decoder, engine, provider != "dml", STALE_CACHE, long_context)


def _grids(decoder: Decoder, kind: str, group: int, symmetric: bool, provider: str) -> Plan:
    grids, changes = {}, {}
    for name, (_, columns) in decoder.matrices().items():
        if provider == "dml" and name == "embedding" and not decoder.tied:
            continue
        # At 4 bits a head would cause about as much error as all the blocks together.
        bits = 8 if kind == "int8" or name == decoder.head else 4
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
    return Plan(grids, tuple(warnings))


def rotates_apart(decoder: Decoder, provider: str) -> bool:
    """Whether RoPE needs nodes of its own, and so `position_ids`, as attention cannot do it."""
    return provider == "dml" or bool(decoder.rope.size % 16 or decoder.head_size % 16)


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
