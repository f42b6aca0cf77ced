"""Copy gpt-oss's MXFP4 experts into a GGUF file. Only the order of their codes changes."""

import numpy as np
import torch

from converters.checkpoint.prequantized import Prequantized
from converters.checkpoint.source import Source
from converters.export.tensors import Bytes, pack_bits
from quantizers.model.decoder import Decoder
from quantizers.model.layers import MLP_ROLES
from quantizers.model.layers.clamped_moe import Mxfp4MoE

TYPE = "MXFP4"


def copied_types(decoder: Decoder) -> dict[str, str]:
    blocks = (i for i, block in enumerate(decoder.blocks) if isinstance(block[-1], Mxfp4MoE))
    return {f"{index}.{role}": TYPE for index in blocks for role in MLP_ROLES}


def copied_data(source: Source, name: str) -> Bytes:
    """A block is its scale's exponent, and then the codes j and j + 16 in each byte."""
    experts = []
    for each in source.decoder.slices_of(name):
        saved = source.saved.tensors[each]
        assert isinstance(saved, Prequantized)
        pairs, exponents = saved.tensors["weight"].numpy(), saved.tensors["scale"].view(torch.uint8)
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(-1, 32)
        experts.append(np.hstack([exponents.numpy().reshape(-1, 1), pack_bits(codes, 4, 16)]))
    return np.concatenate(experts)
