"""Choose the type of each matrix in an ONNX model, within what its provider supports."""

from math import gcd

from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.export.plan import FilePlan, qtype_name, substitutions
from converters.export.value_heads import group_span
from converters.onnx import OnnxTarget
from converters.target import DEFAULT_GROUP
from quantizers.model.decoder import Decoder
from quantizers.model.layers import Attention, GatedDeltaNet, MoE
from quantizers.qtypes.qtype import QuantType, integer_qtype

MIN_GROUP = 16
# These are onnxruntime-genai's model types, by family. Any other family is a plain `decoder`: the
# runtime refuses some names, and expects images under others. Under `phi3` it also processes a
# sequence again when longrope switches its factors.
MODEL_TYPES = dict.fromkeys(("llama", "aquila", "mistral", "mixtral"), "llama") | {"phi3": "phi3"}
MODEL_TYPES |= dict.fromkeys(("chatglm2", "chatglm3", "chatglm4", "glm4"), "chatglm")


def model_type(source: Source) -> str:
    return MODEL_TYPES.get(source.family.name, "decoder")


def check_provider(decoder: Decoder, provider: str) -> None:
    head_sizes = {layer.head_size for layer in decoder.layers(Attention)}
    if head_size := next((size for size in head_sizes if size % 8), None):
        raise InputError(
            f"onnxruntime's attention needs a head size that is a multiple of 8, not "
            f"{head_size}. Choose another format."
        )
    fix = "Choose provider: cpu or cuda, or another format."
    if provider == "dml" and decoder.layers(MoE):
        raise InputError(f"DirectML has no operator for this model's experts. {fix}")
    if provider == "dml" and decoder.layers(GatedDeltaNet):
        raise InputError(f"DirectML has no operator for this model's Gated DeltaNet. {fix}")
    if provider == "dml" and len(head_sizes) > 1:
        raise InputError(f"DirectML's release has one cache shape for all of the blocks. {fix}")
    if provider == "dml" and any(layer.score_cap for layer in decoder.layers(Attention)):
        raise InputError(f"DirectML's attention ignores this model's soft cap on its scores. {fix}")


def integer_plan(decoder: Decoder, target: OnnxTarget) -> FilePlan:
    """Plan an int4 or int8 target, with a warning for each fallback to another type."""
    provider = target.provider
    qtypes, changes, expert_changes, head_changes = {}, {}, set(), set[tuple[str, str]]()
    group, symmetric = target.group_size or DEFAULT_GROUP, target.symmetric is not False
    for name, (_, columns) in decoder.matrices().items():
        if provider == "dml" and name == "embedding" and not decoder.tied:
            continue
        # At 4 bits a head would cause about as much error as all the blocks together.
        bits = 8 if target.type == "int8" or name == decoder.head else 4
        requested = integer_qtype(bits, group, symmetric)
        stored = fit_qtype(requested, decoder, name, columns, provider)
        change = qtype_name(requested), qtype_name(stored) if stored else "fp16"
        if group_span(decoder, name, columns) < columns:
            head_changes.update([change] if stored != requested else [])
        elif not decoder.experts_in(name):
            changes[name] = (columns, *change)
        elif stored != requested:
            expert_changes.add(change)
        if stored:
            qtypes[name] = stored
    reason = f" On {provider}, a row needs whole groups, and an even number of them at 4 bits."
    warnings = [warning + reason for warning in substitutions(changes)]
    warnings += [
        f"QMoE on {provider} does not support {requested} for experts of this shape: "
        f"they take {fallback} instead."
        for requested, fallback in sorted(expert_changes)
    ]
    warnings += [
        f"{requested} does not fit a Gated DeltaNet's heads: its `out` takes {fallback} instead."
        for requested, fallback in head_changes
    ]
    if provider == "dml" and decoder.tied:
        warnings.append("DirectML cannot gather quantized rows, so the embedding is also in fp16.")
    return FilePlan(qtypes, tuple(warnings))


def needs_rope_nodes(decoder: Decoder, provider: str) -> bool:
    """Return whether GroupQueryAttention cannot apply RoPE, which then needs `position_ids`."""
    layers = decoder.layers(Attention)
    return provider == "dml" or any(each.rope.size % 16 or each.head_size % 16 for each in layers)


def has_fp32_residual(decoder: Decoder, provider: str) -> bool:
    """Return whether a float16 graph keeps its residual stream in float32.

    The weights of Gemma's post-norms take its residual stream past float16's range.
    """
    return provider != "cpu" and any(layer.post_norm for layer in decoder.all_layers)


def needs_zero_points(name: str, provider: str) -> bool:
    """Return whether a symmetric matrix stores zero points, though all are the middle code.

    For a long time, CUDA's GatherBlockQuantized took absent zero points to be 0.
    """
    return provider == "dml" or (provider, name) == ("cuda", "embedding")


def fit_qtype(
    qtype: QuantType, decoder: Decoder, name: str, columns: int, provider: str
) -> QuantType | None:
    """Return the type with a group size that the provider supports, or None if there is none.

    DirectML allows no padding, neither of the last group nor of a row's 4-bit zero points. CUDA's
    GatherBlockQuantized, too, reads the zero points as one unpadded run.
    """
    if moe := decoder.experts_in(name):
        return _fit_to_experts(qtype, moe, provider)
    if (span := group_span(decoder, name, columns)) < columns:
        return _shrink(qtype, qtype.width(columns), span, 1, MIN_GROUP)
    if provider != "dml" and (provider, name, qtype.bits) != ("cuda", "embedding", 4):
        return qtype
    return _shrink(qtype, qtype.width(columns), columns, 8 // qtype.bits, MIN_GROUP)


def _fit_to_experts(qtype: QuantType, moe: MoE, provider: str) -> QuantType | None:
    """Fit a type to QMoE, where gate, up and down share it, and its groups must divide all rows.

    Otherwise the CPU provider dequantizes an expert for each token.
    """
    columns = gcd(moe.hidden, moe.intermediate)
    group = qtype.width(columns)
    if provider == "cpu":
        return _shrink(qtype, group, columns, 1, MIN_GROUP)
    # CUDA has tiles of 64 columns, groups of 32 to 128, and zero points from 64 on.
    minimum, run = (64, 8 // qtype.bits) if qtype.offset else (32, 1)
    group = min(max(group, minimum), 128)
    return None if columns % 64 else _shrink(qtype, group, columns, run, minimum)


def _shrink(qtype: QuantType, group: int, columns: int, run: int, minimum: int) -> QuantType | None:
    """Halve `group` until runs of `run` groups divide a row. Return None if it falls too low."""
    while columns % (group * run):
        group //= 2
        if group < minimum:
            return None
    return QuantType(qtype.levels, group, qtype.offset)
