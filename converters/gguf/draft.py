"""A draft head is a GGUF file's last block, which llama.cpp runs for `--spec-type draft-mtp`.

The model checks each drafted token, so the head's precision affects only the speed. It is rounded
to nearest, without calibration.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from converters.checkpoint.draft import OWN_TENSORS
from converters.checkpoint.source import Source
from converters.export.tensors import Bytes, as_float, raw_bytes
from converters.gguf import GgufTarget
from converters.gguf.blocks import FLOATS, QTYPES, pack
from converters.gguf.network import Keys
from converters.gguf.plan import file_tensors, fit_type
from converters.gguf.presets import FLOAT_PRESETS, PRESETS
from converters.readback.contents import FileTensor
from converters.readback.header import Fields, HeaderField
from quantizers.methods.rtn import rtn
from quantizers.model.names import in_block, role_of

KEY = "nextn_predict_layers"
SAMPLED_ROWS = 32
# Two bits leave a cosine of about 0.9 to the source, and another matrix has one near 0.
MIN_COSINE = 0.7


@dataclass(frozen=True)
class DraftTensor:
    file_name: str
    name: str
    shape: tuple[int, ...]
    type_name: str


def draft_type(source: Source, target: GgufTarget) -> str | None:
    """Return the type of the draft head's matrices, or None if the file has no such head."""
    if not source.draft or source.draft.problem or target.draft is False:
        return None
    return PRESETS[target.type] if target.type in (*FLOAT_PRESETS, "Q8_0") else "Q4_K"


def with_draft_keys(keys: Keys) -> Keys:
    recurrent = "attention.recurrent_layers"
    added = {recurrent: [*keys[recurrent], False]} if recurrent in keys else {}
    return keys | added | {"block_count": keys["block_count"] + 1, KEY: 1}


def draft_tensors(source: Source, type_name: str | None) -> Iterator[DraftTensor]:
    if not (source.draft and type_name):
        return
    head, shapes = source.draft_source, source.draft.shapes()
    names = {file: held[0] for file, held in file_tensors(head).items() if in_block(held[0])}
    names |= {f"blk.0.nextn.{role_of(name)}.weight": name for name in OWN_TENSORS.values()}
    matrices = {*head.decoder.matrices(), "0.eh_proj"}
    for file_name, name in names.items():
        shape = shapes[name]
        if experts := head.decoder.experts_in(name):
            shape = (experts.num_experts, shape[0] // experts.num_experts, shape[1])
        stored = fit_type(type_name, shape[-1]) if name in matrices else "F32"
        numbered = file_name.replace("blk.0.", f"blk.{len(source.decoder.blocks)}.")
        yield DraftTensor(numbered, name, shape, stored)


def draft_data(source: Source, tensor: DraftTensor, final_norm: Tensor) -> Bytes:
    """Return a tensor's bytes, for a file whose final norm has the weights `final_norm`."""
    parts = []
    for name in source.draft_source.decoder.slices_of(tensor.name):
        values = _values(source, name, final_norm)
        if qtype := QTYPES.get(tensor.type_name):
            parts.append(pack(rtn(as_float(name, values, values.dtype), qtype)))
        else:
            parts.append(raw_bytes(as_float(name, values, FLOATS[tensor.type_name])))
    return np.concatenate(parts)


def _values(source: Source, name: str, final_norm: Tensor) -> Tensor:
    """Smoothing moves scales from the final norm to the head, and the draft head meets both."""
    values = source.draft_source.weight(name)
    if name not in ("0.hnorm", "0.shared_head_norm"):
        return values
    scales = (source.weight("final_norm") / final_norm.cpu()).nan_to_num(1, 1, 1)
    scales = scales.where(scales != 0, 1)
    return values * scales if name == "0.hnorm" else values / scales


def draft_fields(source: Source, stored: Mapping[str, FileTensor], final_norm: Tensor) -> Fields:
    """Compare some rows of each tensor of a file's draft head with the source's."""
    for tensor in draft_tensors(source, "F32"):
        first = source.draft_source.decoder.slices_of(tensor.name)[0]
        expected, actual = _values(source, first, final_norm).float(), stored.get(tensor.file_name)
        matches = False
        if actual and actual.shape[-1] == expected.shape[-1] and actual.shape[0] >= len(expected):
            rows = np.arange(len(expected))[:: max(1, len(expected) // SAMPLED_ROWS)]
            values = actual.select_rows(rows).values().flatten()
            matches = bool(
                torch.cosine_similarity(values, expected[rows].flatten(), 0) > MIN_COSINE
            )
        yield HeaderField(f"whether {tensor.file_name} is the source's", matches, True)
