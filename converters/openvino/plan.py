"""Choose the type of each matrix in an OpenVINO model, within what its device supports."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from math import prod

from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.export.modules import Modules, linear_modules
from converters.export.plan import FilePlan, qtype_name, substitutions
from converters.export.value_heads import group_span
from converters.families.llama import LLAMA
from converters.openvino import OpenVinoTarget
from quantizers.model.decoder import Decoder
from quantizers.model.layers import Attention, GatedDeltaNet, MoE
from quantizers.model.names import in_block
from quantizers.qtypes.qtype import QuantType, integer_qtype

# The matrices that do not get 4 bits have this type, as in NNCF's default backup mode.
BACKUP = integer_qtype(8, None, symmetric=False)
# The NPU plugin unpacks 4-bit codes 64 at a time.
MIN_GROUP = {"cpu": 16, "npu": 64}
# With fewer blocks, the NPU plugin does not fold them into one function, and fails to compile.
MIN_NPU_BLOCKS = 5


def matmul_names(source: Source, target: OpenVinoTarget) -> Modules:
    """Return the modules that become one MatMul each, and the names by which adapters find them."""
    if target.device == "npu" and (not target.type or target.ratio < 1 or target.tensors):
        # When the blocks differ in type, the NPU plugin computes such MatMuls wrongly.
        return {}
    modules = linear_modules(source)
    if not source.vision:
        return modules
    if source.family is LLAMA:  # in Idefics3
        return {names: m.replace("model.", "model.text_model.", 1) for names, m in modules.items()}
    # Adapters for a multimodal model have one of two prefixes, by transformers' version.
    return {
        names: f"language_model.{module}|{module.replace('model.', 'model.language_model.', 1)}"
        for names, module in modules.items()
    }


def ratio_defining(decoder: Decoder, all_layers: bool) -> dict[str, int]:
    """Count the weights of each matrix that may take 4 bits. NNCF calls these ratio-defining."""
    matrices = decoder.matrices()
    return {name: prod(matrices[name]) for name in matrices if all_layers or in_block(name)}


def typed_plan(decoder: Decoder, target: OpenVinoTarget) -> FilePlan:
    """Plan the target's type. A `ratio` moves some 4-bit matrices to BACKUP afterwards."""
    if target.device == "npu" and (problem := _npu_problem(decoder)):
        raise InputError(f"OpenVINO's NPU plugin {problem}. Remove device: npu.")
    symmetric = target.symmetric is not False
    if target.type == "int4":
        return _int4_plan(decoder, target, integer_qtype(4, target.group, symmetric))
    quantized = decoder.matrices() if target.type == "int8" else ()
    return FilePlan(dict.fromkeys(quantized, integer_qtype(8, None, symmetric)))


def _npu_problem(decoder: Decoder) -> str | None:
    """Say why the NPU plugin cannot run the model, as the rest of a sentence about the plugin."""
    if decoder.layers(MoE):
        return "does not compile these experts"
    if decoder.layers(GatedDeltaNet):
        return "has not been tried with the states of a Gated DeltaNet"
    # Attention with a soft cap is not fused, so the plugin does not rewrite its masks.
    windows = {layer.window for layer in decoder.layers(Attention) if not layer.score_cap}
    spans = {min(window or decoder.context, decoder.context) for window in windows}
    if len(spans) > 1:
        return (
            f"goes wrong on prompts of over {decoder.window:,} tokens "
            "when only some blocks have a sliding window"
        )
    if len(decoder.blocks) < MIN_NPU_BLOCKS:
        return f"needs at least {MIN_NPU_BLOCKS} blocks, and this model has {len(decoder.blocks)}"
    return None


def _int4_plan(decoder: Decoder, target: OpenVinoTarget, requested: QuantType) -> FilePlan:
    matrices, device = decoder.matrices(), target.device
    qtypes, changes = dict.fromkeys(matrices, BACKUP), {}
    for name in ratio_defining(decoder, target.all_layers):
        columns = group_span(decoder, name, matrices[name][1])
        stored = fit_qtype(requested, columns, device)
        if not stored and not requested.group:
            raise InputError(
                f"OpenVINO's NPU plugin needs 4-bit rows that are multiples of "
                f"{MIN_GROUP[device]}, not {columns}. Remove group_size, or set type: int8."
            )
        qtypes[name] = stored or BACKUP
        changes[name] = (columns, qtype_name(requested), qtype_name(qtypes[name]))
    return FilePlan(qtypes, substitutions(changes))


def fit_qtype(qtype: QuantType, columns: int, device: str) -> QuantType | None:
    """Halve a 4-bit type's group size until it divides a row, or return None if none does.

    Groups are an axis of the stored tensor, so the last one cannot be padded.
    """
    smallest = MIN_GROUP[device]
    if not qtype.group:
        return None if device == "npu" and columns % smallest else qtype
    sizes = (qtype.group >> halvings for halvings in range(qtype.group.bit_length()))
    dividing = (size for size in sizes if size >= smallest and columns % size == 0)
    return next((replace(qtype, group=size) for size in dividing), None)


def weight_fractions(
    decoder: Decoder, types: Mapping[str, str], all_layers: bool
) -> dict[str, dict[str, float]]:
    """Return the fractions of INT4 and INT8 weights, in all matrices and in the ratio-defining."""
    fractions = {}
    for scope, with_embeddings in (("all", True), ("ratio_defining", all_layers)):
        counts = Counter[str]()
        for name, count in ratio_defining(decoder, with_embeddings).items():
            counts[types[name].partition("_")[0]] += count
        fractions[scope] = {dtype: counts[dtype] / counts.total() for dtype in ("int4", "int8")}
    return fractions
