"""Which tensors a GGUF file holds, and the type of each."""

from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.gguf import presets
from converters.gguf.blocks import FLOATS
from quantizers.model.description import Decoder

NARROWER_BLOCKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "IQ4_XS": "IQ4_NL",
}


# By the decoder's tensors that are stacked in each. A file keeps the stacks of its checkpoint.
BLOCK_TENSORS = {
    ("attn_norm",): "attn_norm.weight",
    ("ffn_norm",): "ffn_norm.weight",
    ("q",): "attn_q.weight",
    ("k",): "attn_k.weight",
    ("v",): "attn_v.weight",
    ("q", "k", "v"): "attn_qkv.weight",
    ("q_bias", "k_bias", "v_bias"): "attn_qkv.bias",
    ("gate",): "ffn_gate.weight",
    ("up",): "ffn_up.weight",
    ("gate", "up"): "ffn_up.weight",
    ("o",): "attn_output.weight",
    ("down",): "ffn_down.weight",
}


def file_tensors(source: Source) -> dict[str, list[str]]:
    """GGUF's names, and the decoder's tensors that are stacked in each."""
    decoder, stacks = source.decoder, source.family.tensors.values()
    named = {
        "token_embd.weight": ["embedding"],
        **{
            f"blk.{index}.{name}": [f"{index}.{part}" for part in parts]
            for index, spec in enumerate(decoder.blocks)
            for parts, name in BLOCK_TENSORS.items()
            if parts in stacks and parts[0] in spec.shapes()
        },
        "output_norm.weight": ["final_norm"],
        **({} if decoder.tied else {"output.weight": ["head"]}),
    }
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
    match name.split("."):
        case [index, "v"]:
            sharing = decoder.uniform.heads // decoder.uniform.kv_heads
            return presets.value_type(preset, int(index), len(decoder.blocks), sharing)
        case [index, "down"]:
            return presets.down_type(preset, int(index), len(decoder.blocks))
        case [_, "o"]:
            return presets.attention_output_type(preset)
    return presets.PRESETS[preset]


def _fitting(wanted: str, columns: int) -> str:
    if wanted in FLOATS:
        return wanted
    if columns % 32:
        return "F16"
    return NARROWER_BLOCKS.get(wanted, wanted) if columns % 256 else wanted
