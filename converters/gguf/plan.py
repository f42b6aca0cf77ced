"""Which tensors a GGUF file holds, and the type of each."""

from converters.checkpoint.source import Source
from converters.context import with_right_context
from converters.errors import InputError
from converters.gguf import presets
from converters.gguf.blocks import FLOATS, GRIDS
from converters.gguf.modelfile import modelfile_warnings
from converters.gguf.vocabulary import pre_tokenizer, stop_keys
from converters.plan import Plan, substitutions
from quantizers.decoder import Decoder

NARROWER_BLOCKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "IQ4_XS": "IQ4_NL",
}
CONTEXT_STEP = 256  # llama.cpp rounds the context that it allocates up to this
AT_SWITCH = (
    "takes longrope's long factors even for short prompts once its context passes the switch"
)

_SEPARATE = {
    "attn_q.weight": ("q",),
    "attn_k.weight": ("k",),
    "attn_v.weight": ("v",),
    "ffn_gate.weight": ("gate",),
    "ffn_up.weight": ("up",),
}
_FUSED = {
    "attn_qkv.weight": ("q", "k", "v"),
    "attn_qkv.bias": ("q_bias", "k_bias", "v_bias"),
    "ffn_up.weight": ("gate", "up"),
}


def file_tensors(source: Source) -> dict[str, list[str]]:
    """GGUF's names, and the decoder's tensors that are stacked in each."""
    decoder = source.decoder
    block = {
        "attn_norm.weight": ("attn_norm",),
        "ffn_norm.weight": ("ffn_norm",),
        **(_SEPARATE if source.family.architecture == "llama" else _FUSED),
        "attn_output.weight": ("o",),
        "ffn_down.weight": ("down",),
    }
    return {
        "token_embd.weight": ["embedding"],
        **{
            f"blk.{index}.{name}": [f"{index}.{part}" for part in parts]
            for index in range(decoder.blocks)
            for name, parts in block.items()
            if parts[0] in decoder.block_shapes()
        },
        "output_norm.weight": ["final_norm"],
        **({} if decoder.tied else {"output.weight": ["head"]}),
    }


def plan(source: Source, preset: str, long_context: bool) -> Plan:
    decoder = source.decoder
    pre_tokenizer(source.tokenizer)
    stop_keys(source.tokenizer)
    if decoder.relu:
        raise InputError(
            "llama.cpp would compute SiLU for this ReLU model. Choose powerinfer or another format."
        )
    if source.family.architecture == "llama" and decoder.rope.size != decoder.head_size:
        raise InputError("llama.cpp rotates the whole of a Llama head. Choose another format.")
    if source.family.architecture == "llama" and decoder.rope.long_divisors:
        raise InputError("GGUF has no longrope for a Llama model. Choose another format.")
    if source.family.architecture == "phi3" and decoder.hidden != decoder.heads * decoder.head_size:
        raise InputError("llama.cpp cannot load a Phi-3 with this head_dim. Choose another format.")
    if decoder.rope.long_divisors and decoder.rope.short_context % CONTEXT_STEP:
        raise InputError(
            f"llama.cpp allocates contexts in steps of {CONTEXT_STEP} tokens, so it cannot change "
            f"longrope's factors at {decoder.rope.short_context}. Choose another format."
        )

    types = preset_types(source, preset)
    warnings = [*substitutions(types), *modelfile_warnings(source.tokenizer)]
    if len(prefix := source.tokenizer.prefix) > 1:
        spelled = "".join(map(source.tokenizer.spelling, prefix))
        warnings.append(
            f"llama.cpp cannot add {spelled} itself: outside chat, start prompts with it."
        )
    grids = {name: GRIDS[stored] for name, (_, _, stored) in types.items() if stored in GRIDS}
    stored = Plan(grids, tuple(warnings))
    return with_right_context(stored, decoder, "llama.cpp", False, AT_SWITCH, long_context)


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
            sharing = decoder.heads // decoder.kv_heads
            return presets.value_type(preset, int(index), decoder.blocks, sharing)
        case [index, "down"]:
            return presets.down_type(preset, int(index), decoder.blocks)
        case [_, "o"]:
            return presets.attention_output_type(preset)
    return presets.PRESETS[preset]


def _fitting(wanted: str, columns: int) -> str:
    if wanted in FLOATS:
        return wanted
    if columns % 32:
        return "F16"
    return NARROWER_BLOCKS.get(wanted, wanted) if columns % 256 else wanted
