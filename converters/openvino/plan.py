"""The grid of each matrix in an OpenVINO model."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod

from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.export.modules import Modules, linear_modules
from converters.export.plan import FilePlan, qtype_name, substitutions
from converters.openvino import OpenVinoTarget
from quantizers.model.decoder import Decoder
from quantizers.model.layers.attention import Attention
from quantizers.model.layers.moe import MoE
from quantizers.model.names import in_block
from quantizers.qtypes.qtype import QuantType, integer_qtype

# What NNCF, too, gives the matrices that do not get 4 bits.
BACKUP = integer_qtype(8, None, symmetric=False)
# The NPU plugin unpacks 4-bit codes 64 at a time.
SMALLEST_GROUP = {"cpu": 16, "npu": 64}
# With fewer it does not fold the blocks into one function, and then fails to compile them.
FEWEST_NPU_BLOCKS = 5


def matmul_names(source: Source, target: OpenVinoTarget) -> Modules:
    """Return the modules that become one MatMul each, and the names by which adapters find them."""
    if target.device == "npu" and (not target.type or target.ratio < 1 or target.tensors):
        # When the blocks differ in type, the NPU plugin computes such MatMuls wrongly.
        return {}
    modules = linear_modules(source)
    if not source.multimodal:
        return modules
    # Adapters for a multimodal model have one of two prefixes, by transformers' version.
    return {
        names: f"language_model.{module}|{module.replace('model.', 'model.language_model.', 1)}"
        for names, module in modules.items()
    }


def ratio_defining(decoder: Decoder, all_layers: bool) -> dict[str, int]:
    """The matrices that may take 4 bits, and their sizes."""
    matrices = decoder.matrices()
    return {name: prod(matrices[name]) for name in matrices if all_layers or in_block(name)}


def typed_plan(decoder: Decoder, target: OpenVinoTarget) -> FilePlan:
    """With 4 bits for every matrix that may take them; a ratio moves some to BACKUP afterwards."""
    if target.device == "npu" and (fault := _npu_fault(decoder)):
        raise InputError(f"OpenVINO's NPU plugin {fault}. Remove device: npu.")
    symmetric = target.symmetric is not False
    if target.type == "int4":
        wanted = integer_qtype(4, target.group, symmetric)
        return _narrow_qtypes(decoder, wanted, target.all_layers, target.device)
    wide = decoder.matrices() if target.type == "int8" else ()
    return FilePlan(dict.fromkeys(wide, integer_qtype(8, None, symmetric)))


def _npu_fault(decoder: Decoder) -> str | None:
    if decoder.layers(MoE):
        return "does not compile these experts"
    # Attention with a cap is written out, so the plugin leaves its masks alone.
    windows = {layer.window for layer in decoder.layers(Attention) if not layer.score_cap}
    reaches = {min(window or decoder.context, decoder.context) for window in windows}
    if len(reaches) > 1:
        return (
            f"goes wrong on prompts of over {decoder.window:,} tokens "
            "when only some blocks have a sliding window"
        )
    if len(decoder.blocks) < FEWEST_NPU_BLOCKS:
        return (
            f"compiles models of at least {FEWEST_NPU_BLOCKS} blocks, "
            f"and this one has {len(decoder.blocks)}"
        )
    return None


def _narrow_qtypes(decoder: Decoder, wanted: QuantType, all_layers: bool, device: str) -> FilePlan:
    matrices = decoder.matrices()
    qtypes, changes = dict.fromkeys(matrices, BACKUP), {}
    for name in ratio_defining(decoder, all_layers):
        columns = matrices[name][1]
        stored = fitted(wanted, columns, device)
        if not stored and not wanted.group:
            raise InputError(
                f"OpenVINO's NPU plugin needs 4-bit rows that are multiples of "
                f"{SMALLEST_GROUP[device]}, not {columns}. Remove group_size, or set type: int8."
            )
        qtypes[name] = stored or BACKUP
        changes[name] = (columns, qtype_name(wanted), qtype_name(qtypes[name]))
    return FilePlan(qtypes, substitutions(changes))


def fitted(qtype: QuantType, columns: int, device: str) -> QuantType | None:
    """For 4 bits. Groups are an axis of the stored tensor, so they must divide the row."""
    smallest = SMALLEST_GROUP[device]
    if not qtype.group:
        return None if device == "npu" and columns % smallest else qtype
    sizes = (qtype.group >> halvings for halvings in range(qtype.group.bit_length()))
    dividing = (size for size in sizes if size >= smallest and columns % size == 0)
    return next((replace(qtype, group=size) for size in dividing), None)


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
