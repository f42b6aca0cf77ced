"""gpt-oss saves a block's experts together, and the rows of `gate` and `up` alternate.

Float matrices are transposed. MXFP4 ones are `_blocks` of 32 codes, and `_scales` of one byte.
"""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from converters.families.llama import MAX_EXPERTS

_FUSED = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(|_bias|_blocks|_scales)")
# This gives the last part of an expert's own tensor's name, and the number of axes of the stack.
_PARTS = {"": ("weight", 3), "_bias": ("bias", 2)}
_PARTS |= {"_blocks": ("weight", 4), "_scales": ("weight_scale", 3)}


def split_interleaved(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors with views for each expert, named as in other families."""
    tensors = {}
    for name, tensor in stored.items():
        match = _FUSED.fullmatch(name)
        if not match or tensor.ndim != _PARTS[match[3]][1]:
            tensors[name] = tensor
            continue
        module, roles, suffix = match[1], match[2].split("_"), match[3]
        if suffix == "_scales" and tensor.dtype == torch.uint8:
            tensor = tensor.view(torch.float8_e8m0fnu)
        stack = tensor.flatten(2) if suffix == "_blocks" else tensor if suffix else tensor.mT
        for expert, rows in enumerate(stack[:MAX_EXPERTS]):
            for start, role in enumerate(roles):
                own = f"{module}.{expert}.{role}_proj.{_PARTS[suffix][0]}"
                tensors[own] = rows[start :: len(roles)]
    return tensors
