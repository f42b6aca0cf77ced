"""Choose the preset that labels a GGUF file, in its header and in its name on the Hub."""

from collections import Counter
from collections.abc import Iterable, Mapping
from math import prod

from converters.checkpoint.source import Source
from converters.gguf import GgufTarget
from converters.gguf.plan import preset_qtypes
from converters.gguf.presets import PRESETS, QUANTIZED_PRESETS
from converters.gguf.writer import matrix_types, tensor_bytes
from quantizers.model.decoder import Decoder
from quantizers.model.names import in_block
from quantizers.qtypes.qtype import QuantType


def label(source: Source, target: GgufTarget, qtypes: Mapping[str, QuantType]) -> str:
    """Return the preset that the target names, or else the one nearest in size.

    A `type` no longer names the file once pins have changed the type of its median weight.
    """
    if target.size_preset:
        return target.size_preset
    if target.type:
        unpinned = preset_qtypes(source, target.type)
        if _median_type(source.decoder, qtypes) == _median_type(source.decoder, unpinned):
            return target.type
        others = [preset for preset in (*QUANTIZED_PRESETS, "f16") if preset != target.type]
        return nearest_preset(source, qtypes, others)
    return nearest_preset(source, qtypes)


def nearest_preset(
    source: Source, qtypes: Mapping[str, QuantType], presets: Iterable[str] = QUANTIZED_PRESETS
) -> str:
    """Return the one of the presets whose file is nearest in size.

    Substituted types give several presets one size. Of those, the one whose default type holds the
    most of this file's weights wins.
    """
    if not qtypes:
        return "f16"
    decoder, shapes = source.decoder, source.decoder.matrices()
    size, weights = _matrix_bytes(decoder, qtypes), Counter[str]()
    for name, type_name in matrix_types(decoder, "f16", qtypes).items():
        weights[type_name] += prod(shapes[name])

    def distance(preset: str) -> tuple[int, int]:
        preset_size = _matrix_bytes(decoder, preset_qtypes(source, preset))
        return abs(preset_size - size), -weights[PRESETS[preset]]

    return min(presets, key=distance)


def _matrix_bytes(decoder: Decoder, qtypes: Mapping[str, QuantType]) -> int:
    types = matrix_types(decoder, "f16", qtypes)
    return sum(tensor_bytes(shape, types[name]) for name, shape in decoder.matrices().items())


def _median_type(decoder: Decoder, qtypes: Mapping[str, QuantType]) -> str:
    """Return the type of the median weight in the blocks.

    The embedding and the head do not count, since in a small model they are most of the weights.
    """
    sizes = {name: prod(shape) for name, shape in decoder.matrices().items() if in_block(name)}
    types, total = matrix_types(decoder, "f16", qtypes), sum(sizes.values())
    cumulative = 0
    for name in sorted(sizes, key=lambda name: tensor_bytes((256,), types[name])):
        cumulative += sizes[name]
        if 2 * cumulative >= total:
            break
    return types[name]
