"""Which tensors a GGUF file holds, and the type of each."""

from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.gguf import architectures, presets
from converters.gguf.blocks import FLOATS
from converters.gguf.codebooks import CODEBOOK_QTYPES
from converters.gguf.network import rope_tables
from quantizers.model.decoder import Decoder, block_shapes
from quantizers.model.features import features
from quantizers.model.layers.attention import Attention
from quantizers.model.layers.mlp import MLP_ROLES
from quantizers.model.layers.moe import MoE

NARROWER_BLOCKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    **dict.fromkeys(("IQ4_XS", *CODEBOOK_QTYPES), "IQ4_NL"),
}


NAMES = {
    "attn_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "q": "attn_q",
    "k": "attn_k",
    "v": "attn_v",
    "q k v": "attn_qkv",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "gate up": "ffn_up",
    "o": "attn_output",
    "down": "ffn_down",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "attn_post_norm": "post_attention_norm",
    "ffn_post_norm": "post_ffw_norm",
    "router": "ffn_gate_inp",
    "shared_router": "ffn_gate_inp_shexp",
    **{f"shared_{part}": f"ffn_{part}_shexp" for part in MLP_ROLES},
    "qkv": "attn_qkv",
    "z": "attn_gate",
    **{part: f"ssm_{part}" for part in ("alpha", "beta", "out")},
    "conv": "ssm_conv1d",
    "state_norm": "ssm_norm",
}
# By the decoder's tensors that are stacked in each. A file keeps the stacks of its checkpoint.
BLOCK_TENSORS = {
    tuple(part + suffix for part in parts.split()): f"{name}.{kind}"
    for parts, name in NAMES.items()
    for suffix, kind in (("", "weight"), ("_bias", "bias"))
} | {("alpha_bias",): "ssm_dt.bias", ("decay",): "ssm_a"}


def unsupported_features(source: Source) -> list[str]:
    """Name what llama.cpp's graph for the model's family would leave out or get wrong."""
    decoder, layers = source.decoder, source.decoder.layers(Attention)
    if not (architecture := architectures.ARCHITECTURES.get(source.family.name)):
        return [f"{source.family.name} architecture"]
    applies = {
        architectures.PARTIAL_ROPE: any(0 < a.rope.size < a.head_size for a in layers),
        architectures.HEAD_DIM: any(a.hidden != a.heads * a.head_size for a in layers),
        architectures.ROPE_FREQS: "rope_freqs.weight" in rope_tables(decoder.global_rope),
        architectures.UNTIED: not decoder.tied,
        "lack of attention": not layers,
    }
    needed = features(decoder) | {name for name in applies if applies[name]}
    if mismatch := architecture.mismatch(decoder):
        needed.add(mismatch)
    needed -= architectures.COMMON_FEATURES
    return sorted(needed.difference(architecture.features, architecture.built_in))


def file_tensors(source: Source) -> dict[str, list[str]]:
    """GGUF's names, and the decoder's tensors that are stacked in each."""
    decoder, renamed = source.decoder, architectures.architecture_of(source).renamed
    stacks = [parts for parts in BLOCK_TENSORS if parts in source.family.tensors.values()]
    named = {"token_embd.weight": ["embedding"]}
    for index, block in enumerate(decoder.blocks):
        shapes = block_shapes(block)
        for parts in (each for each in stacks if each[0] in shapes):
            name = renamed.get(BLOCK_TENSORS[parts], BLOCK_TENSORS[parts])
            if decoder.experts_in(f"{index}.{parts[0]}"):
                name = name.replace(".", "_exps.")
            named[f"blk.{index}.{name}"] = [f"{index}.{part}" for part in parts]
    named["output_norm.weight"] = ["final_norm"]
    named |= {} if decoder.tied else {"output.weight": ["head"]}
    if nameless := decoder.shapes().keys() - {part for parts in named.values() for part in parts}:
        raise InputError(f"GGUF has no name for {min(nameless)} here. Choose another format.")
    return named


def preset_types(source: Source, preset: str) -> dict[str, tuple[int, str, str]]:
    """For each matrix: its row length, the type that the preset wants, and the one that fits."""
    matrices = source.decoder.matrices()
    types: dict[str, tuple[int, str, str]] = {}
    for parts in file_tensors(source).values():
        if parts[0] in matrices:
            columns, wanted = matrices[parts[0]][1], _wanted(source.decoder, preset, parts[-1])
            types |= dict.fromkeys(parts, (columns, wanted, _fitting(wanted, columns)))
    return types


def _wanted(decoder: Decoder, preset: str, name: str) -> str:
    if name == decoder.head:
        return presets.head_type(preset, decoder.hidden)
    blocks = len(decoder.blocks)
    experts = max((layer.num_experts for layer in decoder.layers(MoE)), default=0)
    sharing = decoder.common(Attention, "heads") // decoder.common(Attention, "kv_heads")
    match name.split("."):
        case ["embedding"]:
            return presets.embedding_type(preset)
        case [_, "k" | "v"] if experts == 8 and preset not in presets.FLOAT_PRESETS:
            return "Q4_K" if preset in presets.RAISED else "Q8_0"
        case [index, "v" | "qkv"]:
            return presets.value_type(preset, int(index), blocks, sharing, experts)
        case [_, "q" | "k"]:
            return presets.query_or_key_type(preset)
        case [index, "gate" | "up" | "shared_gate" | "shared_up"]:
            return presets.gate_or_up_type(preset, int(index), blocks)
        case [index, "down" | "shared_down"]:
            return presets.down_type(preset, int(index), blocks, experts)
        case [_, "o"]:
            return presets.attention_output_type(preset, experts)
    return presets.PRESETS[preset]


def _fitting(wanted: str, columns: int) -> str:
    if wanted in FLOATS:
        return wanted
    if columns % 32:
        return "F16"
    return NARROWER_BLOCKS.get(wanted, wanted) if columns % 256 else wanted
