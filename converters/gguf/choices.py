"""List the types that each tensor of a GGUF file may take, with their bytes and their speed."""

from collections.abc import Set
from itertools import chain

from converters.checkpoint.source import Source
from converters.export.decoding_time import QuantTypes, decoding_time
from converters.export.plan import Choices, Options
from converters.gguf.blocks import QTYPES, TYPE_NAMES
from converters.gguf.plan import file_tensors, preset_qtypes
from converters.gguf.writer import aligned, file_bytes, tensor_bytes
from quantizers.qtypes.qtype import QuantType

# These decoding times were measured on two cores with AVX-512. llama.cpp repacks only the first
# four types when it loads a file.
PICOSECONDS_PER_WEIGHT = (
    {"Q2_K": 17, "Q4_K": 19, "IQ4_NL": 19, "Q4_0": 20}
    | {"Q3_K": 27, "Q6_K": 28, "Q4_1": 30, "IQ4_XS": 31, "Q5_K": 31}
    | {"Q5_0": 33, "Q8_0": 33, "Q5_1": 34, "F16": 59}
    | {"IQ1_M": 35, "IQ1_S": 37, "IQ2_S": 37, "IQ2_XS": 50, "IQ3_XXS": 50}
    | {"IQ2_XXS": 55, "IQ3_S": 77}
)
# A mix is kept about as fast as these presets are at its size.
BASELINE_PRESETS = ["IQ1_M", "IQ2_XXS", "IQ2_M", "Q2_K", "Q3_K_M", "Q4_K_S", "Q4_K_M"]
BASELINE_PRESETS += ["Q5_K_M", "Q6_K", "Q8_0", "f16"]
MAX_SLOWDOWN, TIME_WORTH = 1.02, 1.0  # see `decoding_time`


def choices(
    source: Source, device: str, pinned: Set[str] = frozenset(), draft: str | None = None
) -> Choices:
    matrices = source.decoder.matrices()
    options = {
        tuple(names): _sizes(sum(matrices[name][0] for name in names), matrices[names[0]][1])
        for names in file_tensors(source).values()
        if names[0] in matrices
    }
    float_size = file_bytes(source, dict.fromkeys(matrices, "F16"), draft)
    fixed = float_size - sum(sizes[None] for sizes in options.values())
    if device != "cpu":
        return Choices(_fast_on_cuda(options, pinned), fixed)

    def preset_file(preset: str) -> tuple[int, QuantTypes]:
        qtypes = preset_qtypes(source, preset)
        return fixed + sum(options[names][qtypes.get(names[0])] for names in options), qtypes

    files = map(preset_file, BASELINE_PRESETS)
    speed = decoding_time(source.decoder, options, _picoseconds, files, MAX_SLOWDOWN, TIME_WORTH)
    return Choices(options, fixed, speed)


def _fast_on_cuda(options: Options, pinned: Set[str]) -> Options:
    """Keep the options for which llama.cpp takes its fast CUDA paths. Pinned matrices keep all.

    It fuses gate and up into one kernel only if they have one type (ggml_cuda_should_fuse_mul_mat).
    IQ1_M alone has no int8 matmul for prompts, and is dequantized first (ggml_cuda_should_use_mmq).
    """
    groups: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    kept = {names: sizes for names, sizes in options.items() if not pinned.isdisjoint(names)}
    for names in (names for names in options if names not in kept):
        gate = (names[0].removesuffix("up") + "gate",)
        groups.setdefault(gate if names[0].endswith("up") else names, []).append(names)
    return kept | {
        tuple(chain(*group)): {
            qtype: sum(options[names][qtype] for names in group)
            for qtype in options[group[0]]
            if qtype != QTYPES["IQ1_M"]
        }
        for group in groups.values()
    }


def _sizes(rows: int, columns: int) -> dict[QuantType | None, int]:
    """Return the bytes of a matrix in each type that fits its rows."""
    sizes: dict[QuantType | None, int] = {None: aligned(tensor_bytes((rows, columns), "F16"))}
    for type_name, qtype in QTYPES.items():
        if columns % (qtype.super_block or qtype.width(columns)) == 0:
            sizes[qtype] = aligned(tensor_bytes((rows, columns), type_name))
    return sizes


def _picoseconds(qtype: QuantType | None) -> int:
    return PICOSECONDS_PER_WEIGHT[TYPE_NAMES[qtype] if qtype else "F16"]
