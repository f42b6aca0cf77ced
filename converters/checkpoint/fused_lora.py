"""LoRA factors on fused experts (PEFT's `target_parameters`), split into a pair for each expert."""

import re
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from converters.config import Config
from converters.errors import InputError
from quantizers.model.decoder import Decoder
from quantizers.model.layers.moe import MoE

# PEFT wraps the experts once for each parameter, and the keys do not say which wrapper has which.
_FACTOR_A = re.compile(r"(.+\.experts)(\.base_layer)?\.lora_A(\.default)?\.weight")


def split_fused_factors(
    stored: Mapping[str, Tensor], config: Config, decoder: Decoder, origin: Path
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors as if each expert's projections had been adapted as modules, and for each
    such module the name of the fused parameter that was trained."""
    tensors, trained_as = dict(stored), {}
    for key in stored:
        found, other = _FACTOR_A.fullmatch(key), key.replace(".lora_A", ".lora_B")
        if not (found and decoder.layers(MoE) and other in stored):
            continue
        a, b, count = tensors.pop(key), tensors.pop(other), decoder.common(MoE, "num_experts")
        width = decoder.common(MoE, "intermediate")
        shapes = {"gate_up": (2 * width, decoder.hidden), "down": (decoder.hidden, width)}
        paired = a.ndim == b.ndim == 2 and len(a) == b.shape[1] and len(a) % count == 0
        shape = (len(b), a.shape[1]) if paired else ()
        fused = next((name for name, own in shapes.items() if own in (shape, shape[::-1])), None)
        if not fused:
            raise InputError(
                f"{origin}: {key:.200} and its lora_B have shapes {list(a.shape)} and "
                f"{list(b.shape)}, which do not fit the base's {count} experts. Use the base that "
                "it was trained on."
            )
        # A holds one expert's rows after another's, but in B the experts' columns alternate.
        downs, ups = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)
        if shape != shapes[fused] or (shape[0] == shape[1] and _before_0_19(config)):
            downs, ups = ups.mT, downs.mT
        parts = fused.split("_")
        for expert, (down, up) in enumerate(zip(downs, ups, strict=True)):
            for part, rows in zip(parts, up.chunk(len(parts)), strict=True):
                module = f"{found[1]}.{expert}.{part}_proj"
                if f"{module}.lora_A.weight" in tensors:
                    raise InputError(f"{origin} adapts {module:.200} twice. Save it again.")
                tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": rows}
                trained_as[module] = f"{found[1]}.{fused}_proj"
    return tensors, trained_as


def _before_0_19(config: Config) -> bool:
    """Those versions of PEFT factor the transpose, which a square matrix's shape does not show."""
    numbers = re.findall(r"\d{1,9}", config.text("peft_version", "0"))
    return tuple(map(int, numbers[:2])) < (0, 19)
