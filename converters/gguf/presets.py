"""llama.cpp's presets: the type that `llama-quantize` gives each tensor when it has no imatrix."""

# A preset, and the type of the tensors that no rule singles out.
PRESETS = {
    "f32": "F32",
    "f16": "F16",
    "bf16": "BF16",
    "Q8_0": "Q8_0",
    "Q6_K": "Q6_K",
    "Q5_K_M": "Q5_K",
    "Q5_K_S": "Q5_K",
    "Q5_1": "Q5_1",
    "Q5_0": "Q5_0",
    "Q4_K_M": "Q4_K",
    "Q4_K_S": "Q4_K",
    "Q4_1": "Q4_1",
    "Q4_0": "Q4_0",
    "IQ4_NL": "IQ4_NL",
    "IQ4_XS": "IQ4_XS",
    "Q3_K_L": "Q3_K",
    "Q3_K_M": "Q3_K",
    "Q3_K_S": "Q3_K",
    "Q2_K": "Q2_K",
}
ALIASES = {"Q5_K": "Q5_K_M", "Q4_K": "Q4_K_M", "Q3_K": "Q3_K_M"}
FLOAT_PRESETS = ("f32", "f16", "bf16")


def _favoured(index: int, blocks: int) -> bool:
    return index < blocks // 8 or index >= 7 * blocks // 8 or (index - blocks // 8) % 3 == 2


def value_type(preset: str, index: int, blocks: int, sharing: int) -> str:
    """Of `attn_v` or a fused `attn_qkv`, where `sharing` query heads use each value head."""
    chosen = PRESETS[preset]
    match preset:
        case "Q2_K":
            chosen = "Q4_K" if sharing >= 4 else "Q3_K"
        case "Q3_K_M":
            chosen = "Q5_K" if index < 2 else "Q4_K"
        case "Q3_K_L":
            chosen = "Q5_K"
        case "IQ4_NL" | "IQ4_XS" if sharing >= 4:
            chosen = "Q5_K"
        case "Q4_K_M" | "Q5_K_M" if _favoured(index, blocks):
            chosen = "Q6_K"
        case "Q4_K_S" if index < 4:
            chosen = "Q5_K"
    is_70b = blocks == 80 and sharing > 1
    return "Q5_K" if is_70b and chosen in ("Q3_K", "Q4_K") else chosen


def down_type(preset: str, index: int, blocks: int) -> str:
    match preset:
        case "Q2_K":
            return "Q3_K"
        case "Q3_K_M":
            return "Q5_K" if index < blocks // 16 else "Q4_K"
        case "Q3_K_L":
            return "Q5_K"
        case "Q4_K_M" | "Q5_K_M" if _favoured(index, blocks):
            return "Q6_K"
        case "IQ4_NL" | "IQ4_XS" | "Q4_K_S" if index < blocks // 8:
            return "Q5_K"
    return PRESETS[preset]


def attention_output_type(preset: str, of_eight_experts: bool) -> str:
    if of_eight_experts:
        raised = preset in ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS")
        return "Q5_K" if raised else PRESETS[preset]
    return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(preset, PRESETS[preset])


def head_type(preset: str, columns: int) -> str:
    if preset in FLOAT_PRESETS:
        return PRESETS[preset]
    return "Q8_0" if preset == "Q8_0" or columns % 256 else "Q6_K"
