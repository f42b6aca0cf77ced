"""Decide whether GGUF can hold a model, which tensors its file has, and the type of each."""

from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.gguf import architectures, presets
from converters.gguf.blocks import FLOATS, QTYPES
from converters.gguf.codebooks import CODEBOOK_QTYPES
from converters.gguf.network import rope_tables
from quantizers.model.decoder import Decoder, block_shapes
from quantizers.model.features import features
from quantizers.model.layers import MLP_ROLES, Attention, MoE, ShortConv, per_layer_input
from quantizers.qtypes.qtype import QuantType

# llama-quantize falls back to these types where super-blocks of 256 do not divide a row.
FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
FALLBACKS |= dict.fromkeys(("IQ4_XS", *CODEBOOK_QTYPES), "IQ4_NL")

# This gives llama.cpp's name for each role, or for several roles that one tensor stacks. It is also
# the order of a block's tensors in the file.
NAMES = {
    **{role: role for role in ("attn_norm", "ffn_norm")},
    **{role: f"attn_{role}" for role in ("q", "k", "v")},
    "q k v": "attn_qkv",
    **{role: f"ffn_{role}" for role in ("gate", "up")},
    "gate up": "ffn_up",
    "o": "attn_output",
    "down": "ffn_down",
    **{role: f"attn_{role}" for role in ("q_norm", "k_norm")},
    "attn_post_norm": "post_attention_norm",
    "ffn_post_norm": "post_ffw_norm",
    "router": "ffn_gate_inp",
    "shared_router": "ffn_gate_inp_shexp",
    **{f"shared_{role}": f"ffn_{role}_shexp" for role in MLP_ROLES},
    "qkv": "attn_qkv",
    "z": "attn_gate",
    **{role: f"ssm_{role}" for role in ("alpha", "beta", "out")},
    "conv": "ssm_conv1d",
    "state_norm": "ssm_norm",
    "conv_in": "shortconv.in_proj",
    "conv_out": "shortconv.out_proj",
    "shared_norm": "ffn_norm",
    "shared_post_norm": "post_ffw_norm_1",
    "sum_norm": "post_ffw_norm",
    "per_layer_gate": "inp_gate",
    "per_layer_out": "proj",
    "per_layer_post_norm": "post_norm",
    "sinks": "attn_sinks",
    "output_scale": "layer_output_scale",
}
BLOCK_TENSORS = {
    tuple(role + suffix for role in roles.split()): f"{name}.{parameter}"
    for roles, name in NAMES.items()
    for suffix, parameter in (("", "weight"), ("_bias", "bias"))
} | {("alpha_bias",): "ssm_dt.bias", ("decay",): "ssm_a"}
BLOCK_TENSORS[("router_scale",)] = "ffn_gate_inp.scale"
BLOCK_TENSORS[("expert_scale",)] = "ffn_down_exps.scale"
ACROSS_BLOCKS = {
    per_layer_input.TABLE: "per_layer_token_embd.weight",
    per_layer_input.PROJECTION: "per_layer_model_proj.weight",
    per_layer_input.NORM_WEIGHT: "per_layer_proj_norm.weight",
}


def unsupported_features(source: Source) -> list[str]:
    """Name what llama.cpp's graph for the model's family would leave out or get wrong."""
    decoder, layers = source.decoder, source.decoder.layers(Attention)
    if not (architecture := architectures.ARCHITECTURES.get(source.family.name)):
        return [f"{source.family.name} architecture"]
    applies = {
        architectures.PARTIAL_ROPE: any(0 < a.rope.size < a.head_size for a in layers),
        architectures.HEAD_DIM: any(a.hidden != a.heads * a.head_size for a in layers),
        architectures.ROPE_FREQS: "rope_freqs.weight" in rope_tables(architecture.rope(decoder)),
        architectures.UNTIED: not decoder.tied,
        "lack of attention": not layers,
    }
    needed = features(decoder) | {name for name in applies if applies[name]}
    if mismatch := architecture.mismatch(decoder):
        needed.add(mismatch)
    needed -= architectures.COMMON_FEATURES
    return sorted(needed.difference(architecture.features, architecture.built_in))


def file_tensors(source: Source) -> dict[str, list[str]]:
    """Map the name of each tensor in the file to the decoder's tensors that it stacks.

    Tensors that the checkpoint fuses, such as Phi-3's qkv_proj, stay fused.
    """
    decoder, renamed = source.decoder, architectures.architecture_of(source).renamed
    stacks = [roles for roles in BLOCK_TENSORS if roles in source.family.tensors.values()]
    tensors = {"token_embd.weight": ["embedding"]}
    for index, shapes in enumerate(map(block_shapes, decoder.blocks)):
        for role in filter(shapes.__contains__, ACROSS_BLOCKS):
            tensors.setdefault(ACROSS_BLOCKS[role], []).append(f"{index}.{role}")
        for roles in (each for each in stacks if each[0] in shapes):
            name = f"{renamed[roles[0]]}.weight" if roles[0] in renamed else BLOCK_TENSORS[roles]
            if decoder.experts_in(f"{index}.{roles[0]}"):
                name = name.replace(".", "_exps.")
            tensors[f"blk.{index}.{name}"] = [f"{index}.{role}" for role in roles]
    tensors[f"{renamed.get('final_norm', 'output_norm')}.weight"] = ["final_norm"]
    if not decoder.tied:
        tensors["output.weight"] = ["head"]
    if unnamed := set(decoder.shapes()).difference(*tensors.values()):
        raise InputError(f"GGUF has no name for {min(unnamed)} here. Choose another format.")
    return tensors


def preset_types(source: Source, preset: str) -> dict[str, tuple[int, str, str]]:
    """Return each matrix's row length, the type that the preset asks for, and the one that fits."""
    matrices = source.decoder.matrices()
    types: dict[str, tuple[int, str, str]] = {}
    for names in file_tensors(source).values():
        if names[0] in matrices:
            columns, ideal = matrices[names[0]][1], _preset_type(source.decoder, preset, names[-1])
            types |= dict.fromkeys(names, (columns, ideal, fit_type(ideal, columns)))
    return types


def preset_qtypes(source: Source, preset: str) -> dict[str, QuantType]:
    """Return the type of each matrix that the preset quantizes."""
    types = preset_types(source, preset)
    return {name: QTYPES[stored] for name, (*_, stored) in types.items() if stored in QTYPES}


def _preset_type(decoder: Decoder, preset: str, name: str) -> str:
    is_table = name.endswith("embedding")
    if name == decoder.head or (is_table and decoder.tied):
        return presets.head_type(preset, decoder.hidden)
    if is_table:
        return presets.embedding_type(preset)
    blocks = len(decoder.blocks)
    experts = max((layer.num_experts for layer in decoder.layers(MoE)), default=0)
    first = decoder.layers(Attention)[0]
    # llama.cpp goes by the first block, and a convolution has no heads.
    gqa = 0 if isinstance(decoder.blocks[0][0], ShortConv) else first.heads // first.kv_heads
    match name.split("."):
        case [_, "k" | "v"] if experts == 8 and preset not in presets.FLOAT_PRESETS:
            return "Q4_K" if preset in presets.LOW_BIT_UPGRADES else "Q8_0"
        case [index, "v" | "qkv"]:
            # llama.cpp counts only the blocks that have such a tensor.
            has = [any({"v", "qkv"} & {*a.input_projections} for a in b) for b in decoder.blocks]
            return presets.value_type(preset, sum(has[: int(index)]), sum(has), gqa, experts)
        case [_, "q" | "k"]:
            return presets.query_or_key_type(preset)
        case [index, "gate" | "up" | "shared_gate" | "shared_up"]:
            return presets.gate_or_up_type(preset, int(index), blocks)
        case [index, "down" | "shared_down"]:
            return presets.down_type(preset, int(index), blocks, experts)
        case [_, "o"]:
            return presets.attention_output_type(preset, experts)
    return presets.PRESETS[preset]


def fit_type(requested: str, columns: int) -> str:
    """Return the requested type, or its fallback if the type's blocks do not divide a row."""
    if requested in FLOATS:
        return requested
    if columns % 32:
        return "F16"
    return FALLBACKS.get(requested, requested) if columns % 256 else requested
