"""A preset, such as Q4_K_M, gives each tensor the type that `llama-quantize` would give it.

Some of llama.cpp's rules depend on whether it has an importance matrix. These are the rules without
one, except for IQ1 to IQ3, which require one.
"""

import re

_NAMES = (
    "f32 f16 bf16 Q8_0 Q6_K Q5_K_M Q5_K_S Q5_1 Q5_0 Q4_K_M Q4_K_S Q4_1 Q4_0 IQ4_NL IQ4_XS Q3_K_L "
    "Q3_K_M Q3_K_S IQ3_M IQ3_XS IQ3_S IQ3_XXS Q2_K IQ2_M IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S"
)
# This maps each preset to its default type, which a tensor takes if no rule below picks another.
# That is the type of the same name, without a K-quant's _S, _M or _L, except for four i-quants.
PRESETS = {name: re.sub("_K_[SML]", "_K", name.upper()) for name in _NAMES.split()}
PRESETS |= {"IQ3_M": "IQ3_S", "IQ3_XS": "IQ3_S", "IQ2_M": "IQ2_S", "IQ2_S": "IQ2_XS"}
# The IQ1 and IQ2 presets have rules of their own, which raise some tensors to these types.
LOW_BIT_UPGRADES = {"IQ2_M": "IQ3_S", "IQ2_S": "IQ3_S"}
LOW_BIT_UPGRADES |= dict.fromkeys(("IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"), "Q2_K")
ALIASES = {"Q5_K": "Q5_K_M", "Q4_K": "Q4_K_M", "Q3_K": "Q3_K_M"}
FLOAT_PRESETS = ("f32", "f16", "bf16")
QUANTIZED_PRESETS = tuple(name for name in PRESETS if name not in FLOAT_PRESETS)


def _use_more_bits(index: int, blocks: int) -> bool:
    """Pick the first and the last eighth of the blocks, and every third block between them."""
    return index < blocks // 8 or index >= 7 * blocks // 8 or (index - blocks // 8) % 3 == 2


def value_type(preset: str, index: int, blocks: int, gqa: int, experts: int) -> str:
    """Return the type of `attn_v` or a fused `attn_qkv`. `gqa` query heads share a value head."""
    if preset in LOW_BIT_UPGRADES:
        return "Q4_K" if max(gqa, experts) >= 4 else LOW_BIT_UPGRADES[preset]
    chosen = PRESETS[preset]
    match preset:
        case "Q2_K":
            chosen = "Q4_K" if gqa >= 4 else "Q3_K"
        case "IQ3_XXS" | "IQ3_XS" | "IQ3_S" if gqa >= 4:
            chosen = "Q4_K"
        case "IQ3_M":
            chosen = "Q4_K"
        case "Q3_K_M":
            chosen = "Q5_K" if index < 2 else "Q4_K"
        case "Q3_K_L":
            chosen = "Q5_K"
        case "IQ4_NL" | "IQ4_XS" if gqa >= 4:
            chosen = "Q5_K"
        case "Q4_K_M" | "Q5_K_M" if _use_more_bits(index, blocks):
            chosen = "Q6_K"
        case "Q4_K_S" if index < 4:
            chosen = "Q5_K"
    is_70b = blocks == 80 and gqa > 1
    return "Q5_K" if is_70b and chosen in ("Q3_K", "Q4_K") else chosen


def query_or_key_type(preset: str) -> str:
    return {"IQ3_XS": "IQ3_XXS", "IQ3_XXS": "IQ2_S"}.get(preset, PRESETS[preset])


def gate_or_up_type(preset: str, index: int, blocks: int) -> str:
    middle = blocks // 8 <= index < 7 * blocks // 8
    return "IQ3_XXS" if preset == "IQ3_XS" and middle else PRESETS[preset]


def down_type(preset: str, index: int, blocks: int, experts: int) -> str:
    if preset in LOW_BIT_UPGRADES and index < blocks // 8:
        return LOW_BIT_UPGRADES[preset]
    match preset:
        case "IQ3_M" if index < blocks // 8 or (experts == 8 and _use_more_bits(index, blocks)):
            return "Q4_K"
        case "Q2_K":
            return "Q3_K"
        case "Q3_K_M":
            return "Q5_K" if index < blocks // 16 else "Q4_K"
        case "Q3_K_L":
            return "Q5_K"
        case "Q4_K_M" | "Q5_K_M" if _use_more_bits(index, blocks):
            return "Q6_K"
        case "IQ4_NL" | "IQ4_XS" | "Q4_K_S" if index < blocks // 8:
            return "Q5_K"
    return PRESETS[preset]


def attention_output_type(preset: str, experts: int) -> str:
    if experts == 8:
        raised = preset in ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M") or preset[:2] == "IQ"
        return "Q5_K" if raised else PRESETS[preset]
    wider = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K", "IQ3_M": "Q4_K"}
    wider |= dict.fromkeys(("IQ3_XXS", "IQ2_M", "IQ2_S"), "IQ3_S")
    wider |= dict.fromkeys(("IQ1_M", "IQ1_S"), "IQ2_XXS")
    return wider.get(preset, PRESETS[preset])


def embedding_type(preset: str) -> str:
    """Return the type of an embedding that is not tied to the head."""
    return "IQ3_S" if preset == "IQ3_XXS" else LOW_BIT_UPGRADES.get(preset, PRESETS[preset])


def head_type(preset: str, columns: int) -> str:
    if preset in FLOAT_PRESETS:
        return PRESETS[preset]
    if preset == "Q8_0" or columns % 256:
        return "Q8_0"
    return "Q5_K" if preset in LOW_BIT_UPGRADES or preset == "IQ3_XXS" else "Q6_K"
