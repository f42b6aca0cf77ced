"""The grid of each matrix in an ONNX model."""

from math import gcd

from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.export.plan import FilePlan, qtype_name, substitutions
from converters.onnx import OnnxTarget
from converters.target import DEFAULT_GROUP
from quantizers.model.decoder import Decoder
from quantizers.model.layers.attention import Attention
from quantizers.model.layers.moe import MoE
from quantizers.qtypes.qtype import QuantType, integer_qtype

SMALLEST_GROUP = 16
# These are onnxruntime-genai's model types, by family. Any other family is a plain `decoder`: the
# runtime refuses some names, and expects images under others. Under `phi3` it also processes a
# sequence again when longrope switches its factors.
MODEL_TYPES = dict.fromkeys(("llama", "aquila", "mistral", "mixtral"), "llama") | {"phi3": "phi3"}
MODEL_TYPES |= dict.fromkeys(("chatglm2", "chatglm3", "chatglm4", "glm4"), "chatglm")


def model_type(source: Source) -> str:
    return MODEL_TYPES.get(source.family.name, "decoder")


def check_provider(decoder: Decoder, provider: str) -> None:
    if (head_size := decoder.common(Attention, "head_size")) % 8:
        raise InputError(
            f"onnxruntime's attention needs a head size that is a multiple of 8, not "
            f"{head_size}. Choose another format."
        )
    cure = "Choose provider: cpu or cuda, or another format."
    if provider == "dml" and decoder.layers(MoE):
        raise InputError(f"DirectML has no operator for this model's experts. {cure}")
    if provider == "dml" and any(layer.score_cap for layer in decoder.layers(Attention)):
        raise InputError(f"DirectML's attention ignores this model's cap on its scores. {cure}")


def integer_plan(decoder: Decoder, target: OnnxTarget) -> FilePlan:
    qtypes, changes, provider = {}, {}, target.provider
    of_experts = set()
    group, symmetric = target.group_size or DEFAULT_GROUP, target.symmetric is not False
    for name, (_, columns) in decoder.matrices().items():
        if provider == "dml" and name == "embedding" and not decoder.tied:
            continue
        # At 4 bits a head would cause about as much error as all the blocks together.
        bits = 8 if target.type == "int8" or name == decoder.head else 4
        wanted = integer_qtype(bits, group, symmetric)
        stored = fitted(wanted, decoder, name, columns, provider)
        change = qtype_name(wanted), qtype_name(stored) if stored else "fp16"
        if not decoder.experts_in(name):
            changes[name] = (columns, *change)
        elif stored != wanted:
            of_experts.add(change)
        if stored:
            qtypes[name] = stored
    warnings = list(substitutions(changes))
    warnings += [
        f"QMoE on {provider} is not made for {asked} in experts of this shape: "
        f"they take {taken} instead."
        for asked, taken in sorted(of_experts)
    ]
    if provider == "dml" and decoder.tied:
        warnings.append(
            "DirectML cannot look up quantized rows: the embedding is also kept in fp16."
        )
    return FilePlan(qtypes, tuple(warnings))


def rotates_apart(decoder: Decoder, provider: str) -> bool:
    """Whether RoPE needs nodes of its own, and so `position_ids`, as attention cannot do it."""
    layers = decoder.layers(Attention)
    return provider == "dml" or any(each.rope.size % 16 or each.head_size % 16 for each in layers)


def widens_stream(decoder: Decoder, provider: str) -> bool:
    """Whether a float16 graph keeps its residual stream in float32.

    The gains of post-norms take Gemma's past float16's range.
    """
    return provider != "cpu" and any(layer.post_norm for layer in decoder.all_layers)


def states_zero_points(name: str, provider: str) -> bool:
    """Even where they are all the middle code. CUDA's lookup long took absent ones as 0."""
    return provider == "dml" or (provider, name) == ("cuda", "embedding")


def fitted(
    qtype: QuantType, decoder: Decoder, name: str, columns: int, provider: str
) -> QuantType | None:
    """DirectML allows no padding, neither of the last group nor of a row's 4-bit zero points.

    CUDA's lookup, too, reads the zero points as one unpadded run.
    """
    if moe := decoder.experts_in(name):
        return _fitted_to_experts(qtype, moe, provider)
    if provider != "dml" and (provider, name, qtype.bits) != ("cuda", "embedding", 4):
        return qtype
    return _dividing(qtype, qtype.width(columns), columns, 8 // qtype.bits, SMALLEST_GROUP)


def _fitted_to_experts(qtype: QuantType, moe: MoE, provider: str) -> QuantType | None:
    """QMoE has one grid for gate, up and down, whose groups must fill the rows of all three.

    Otherwise the CPU expands an expert for each token.
    """
    columns = gcd(moe.hidden, moe.intermediate)
    group = qtype.width(columns)
    if provider == "cpu":
        return _dividing(qtype, group, columns, 1, SMALLEST_GROUP)
    # CUDA has tiles of 64 columns, groups of 32 to 128, and zero points from 64 on.
    least, together = (64, 8 // qtype.bits) if qtype.offset else (32, 1)
    group = min(max(group, least), 128)
    return None if columns % 64 else _dividing(qtype, group, columns, together, least)


def _dividing(
    qtype: QuantType, group: int, columns: int, together: int, least: int
) -> QuantType | None:
    """With `group` halved until runs of `together` groups fill a row."""
    while columns % (group * together):
        group //= 2
        if group < least:
            return None
    return QuantType(qtype.levels, group, qtype.offset)
