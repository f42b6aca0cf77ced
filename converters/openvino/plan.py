"""The grid of each matrix in an OpenVINO model."""

from collections.abc import Mapping
from math import prod

from converters.plan import Plan, grid_name, substitutions
from quantizers.decoder import Decoder, in_block
from quantizers.grids import integer_grid

# What NNCF, too, gives the matrices that do not get 4 bits.
BACKUP = integer_grid(8, None, symmetric=False)
SMALLEST_GROUP = 16


def ratio_defining(decoder: Decoder, all_layers: bool) -> dict[str, int]:
    """The matrices that may take 4 bits, and their sizes."""
    matrices = decoder.matrices()
    return {name: prod(matrices[name]) for name in matrices if all_layers or in_block(name)}


def plan(decoder: Decoder, kind: str, group: int | None, symmetric: bool, all_layers: bool) -> Plan:
    """With 4 bits for every matrix that may take them; a ratio moves some to BACKUP afterwards."""
    warnings = []
    if decoder.window:
        warnings.append(
            f"openvino-genai's paged attention ignores the sliding window: past {decoder.window} "
            "tokens it attends further back than the source, unless ATTENTION_BACKEND is SDPA."
        )
    matrices = decoder.matrices()
    if kind != "int4":
        grids = dict.fromkeys(matrices, integer_grid(8, None, symmetric)) if kind == "int8" else {}
        return Plan(grids, tuple(warnings))

    grids, changes = dict.fromkeys(matrices, BACKUP), {}
    wanted = integer_grid(4, group, symmetric)
    for name in ratio_defining(decoder, all_layers):
        columns = matrices[name][1]
        fitting = dividing_group(group, columns) if group else None
        if fitting or not group:
            grids[name] = integer_grid(4, fitting, symmetric)
        changes[name] = (columns, grid_name(wanted), grid_name(grids[name]))
    return Plan(grids, (*substitutions(changes), *warnings))


def dividing_group(group: int, columns: int) -> int | None:
    """Groups are an axis of the stored tensor, so they must divide the row."""
    sizes = (group >> halvings for halvings in range(group.bit_length()))
    return next((size for size in sizes if size >= SMALLEST_GROUP and columns % size == 0), None)


def shares(
    decoder: Decoder, types: Mapping[str, str], all_layers: bool
) -> dict[str, dict[str, float]]:
    """The INT4 and INT8 shares of the weights: of all matrices, and of the ratio-defining ones."""

    def among(sizes: Mapping[str, int]) -> dict[str, float]:
        return {
            kind: sum(size for name, size in sizes.items() if types[name].startswith(kind))
            / sum(sizes.values())
            for kind in ("int4", "int8")
        }

    return {
        "all": among(ratio_defining(decoder, all_layers=True)),
        "ratio_defining": among(ratio_defining(decoder, all_layers)),
    }
