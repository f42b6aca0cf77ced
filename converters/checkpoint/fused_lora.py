"""Split LoRA factors on fused experts (PEFT's `target_parameters`) into a pair per expert."""

import re
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from converters.config import Config
from converters.errors import InputError
from quantizers.model.decoder import Decoder
from quantizers.model.layers import MoE
from quantizers.model.layers.clamped_moe import ClampedMoE

# PEFT wraps the experts once for each parameter, and the keys do not say which wrapper has which.
# GraniteMoE had a module for each of the two parameters.
_FACTOR_A = re.compile(
    r"(.+)\.(experts|input_linear|output_linear)(\.base_layer)?\.lora_A(\.default)?\.weight"
)


def split_fused_factors(
    stored: Mapping[str, Tensor], config: Config, decoder: Decoder, origin: Path
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors as if each expert's projections had been adapted as separate modules.

    The second result maps each such module to the fused parameter that was trained.
    """
    tensors, trained_as = dict(stored), {}
    for key in stored:
        match, b_key = _FACTOR_A.fullmatch(key), key.replace(".lora_A", ".lora_B")
        if not (match and decoder.layers(MoE) and b_key in stored):
            continue
        if decoder.layers(ClampedMoE):
            raise InputError(
                f"{origin} adapts gpt-oss's experts, which cannot be merged here. Merge it with "
                "PEFT's merge_and_unload, and convert the result."
            )
        a, b, count = tensors.pop(key), tensors.pop(b_key), decoder.common(MoE, "num_experts")
        width = decoder.common(MoE, "intermediate")
        shapes = {"gate_up": (2 * width, decoder.hidden), "down": (decoder.hidden, width)}
        paired = a.ndim == b.ndim == 2 and len(a) == b.shape[1] and len(a) % count == 0
        shape = (len(b), a.shape[1]) if paired else ()
        fused = next((name for name in shapes if shapes[name] in (shape, shape[::-1])), None)
        if not fused:
            raise InputError(
                f"{origin}: {key:.200} and its lora_B have shapes {list(a.shape)} and "
                f"{list(b.shape)}, which do not fit the base's {count} experts. Use the base that "
                "it was trained on."
            )
        # In A each expert's rows are contiguous, but in B the experts' columns are interleaved.
        a_slices = a.unflatten(0, (count, -1))
        b_slices = b.unflatten(1, (-1, count)).permute(2, 0, 1)
        if shape != shapes[fused] or (shape[0] == shape[1] and _is_peft_before_0_19(config)):
            a_slices, b_slices = b_slices.mT, a_slices.mT
        roles = fused.split("_")
        trained = f"experts.{fused}_proj" if match[2] == "experts" else match[2]
        for expert, (a_slice, b_slice) in enumerate(zip(a_slices, b_slices, strict=True)):
            for role, rows in zip(roles, b_slice.chunk(len(roles)), strict=True):
                module = f"{match[1]}.experts.{expert}.{role}_proj"
                if f"{module}.lora_A.weight" in tensors:
                    raise InputError(f"{origin} adapts {module:.200} twice. Save it again.")
                tensors |= {f"{module}.lora_A.weight": a_slice, f"{module}.lora_B.weight": rows}
                trained_as[module] = f"{match[1]}.{trained}"
    return tensors, trained_as


def _is_peft_before_0_19(config: Config) -> bool:
    """Return whether PEFT factored the transpose, which a square matrix's shape does not show."""
    numbers = re.findall(r"\d{1,9}", config.text("peft_version", "0"))
    return tuple(map(int, numbers[:2])) < (0, 19)
