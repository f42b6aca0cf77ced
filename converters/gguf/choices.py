"""List the types that each tensor of a GGUF file may take, with their bytes and their speed."""

from collections.abc import Mapping
from math import prod

from converters.checkpoint.source import Source
from converters.export.decoding_time import QuantTypes, decoding_time
from converters.export.plan import Choices
from converters.gguf.blocks import QTYPES, TYPE_NAMES
from converters.gguf.plan import file_tensors, preset_qtypes
from converters.gguf.presets import PRESETS
from converters.gguf.writer import aligned, file_bytes, matrix_types, tensor_bytes
from quantizers.model.decoder import Decoder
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


def choices(source: Source, device: str) -> Choices:
    matrices = source.decoder.matrices()
    options = {
        tuple(names): _sizes(sum(matrices[name][0] for name in names), matrices[names[0]][1])
        for names in file_tensors(source).values()
        if names[0] in matrices
    }
    float_size = file_bytes(source, dict.fromkeys(matrices, "F16"))
    fixed = float_size - sum(sizes[None] for sizes in options.values())
    if device != "cpu":
        return Choices(options, fixed)

    def preset_file(preset: str) -> tuple[int, QuantTypes]:
        qtypes = preset_qtypes(source, preset)
        return fixed + sum(options[names][qtypes.get(names[0])] for names in options), qtypes

    files = map(preset_file, BASELINE_PRESETS)
    speed = decoding_time(source.decoder, options, _picoseconds, files, MAX_SLOWDOWN, TIME_WORTH)
    return Choices(options, fixed, speed)


def _sizes(rows: int, columns: int) -> dict[QuantType | None, int]:
    """Return the bytes of a matrix in each type that fits its rows."""
    sizes: dict[QuantType | None, int] = {None: aligned(tensor_bytes((rows, columns), "F16"))}
    for type_name, qtype in QTYPES.items():
        if columns % (qtype.super_block or qtype.width(columns)) == 0:
            sizes[qtype] = aligned(tensor_bytes((rows, columns), type_name))
    return sizes


def _picoseconds(qtype: QuantType | None) -> int:
    return PICOSECONDS_PER_WEIGHT[TYPE_NAMES[qtype] if qtype else "F16"]


def nearest_preset(decoder: Decoder, qtypes: Mapping[str, QuantType]) -> str:
    """Return the preset of the median weight's type, since a file must name one.

    Only the blocks count. A preset stores the embedding and the head wider than its name says, and
    in a small model they are most of the weights.
    """
    matrices, outside = decoder.matrices(), ("embedding", decoder.head)
    sizes = {name: prod(shape) for name, shape in matrices.items() if name not in outside}
    types = matrix_types(decoder, "f16", qtypes)
    cumulative = 0
    for name in sorted(sizes, key=lambda name: tensor_bytes((256,), types[name])):
        cumulative += sizes[name]
        if 2 * cumulative >= sum(sizes.values()):
            break
    return [preset for preset in PRESETS if PRESETS[preset] == types[name]][-1]
