"""Reading a PowerInfer file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from converters.errors import InputError
from converters.families.family import MOST_BLOCKS
from converters.gguf.contents import file_tensor
from converters.gguf.reader import MALFORMED, RawTensor, read_gguf
from converters.powerinfer.library import threshold_override
from converters.powerinfer.plan import file_tensors
from converters.powerinfer.writer import THRESHOLD_KEY
from quantizers.model.decoder import Decoder
from quantizers.model.layers.attention import Attention
from quantizers.model.layers.mlp import MLP
from quantizers.model.rope import Rope


@dataclass(frozen=True)
class SparseFile:
    keys: Mapping[str, Any]
    decoder: Decoder
    tensors: Mapping[str, RawTensor]  # by our names

    @property
    def threshold(self) -> float:
        chosen = threshold_override()
        return float(self.keys.get(THRESHOLD_KEY, 0)) if chosen is None else chosen

    def weight(self, name: str) -> Tensor:
        """In float32, with q and k in the file's order of rows."""
        values = file_tensor(self.tensors[name]).values()
        return values.T if name.endswith(".down") else values


def read_file(path: Path) -> SparseFile:
    try:
        keys, stored = read_gguf(path)
        decoder = _decoder(keys)
        tensors = {ours: stored[name] for name, ours in file_tensors(len(decoder.blocks)).items()}
    except MALFORMED:
        raise InputError(
            f"{path} is cut short, or is not a Llama model for PowerInfer. Build or download it "
            "again."
        ) from None
    return SparseFile(keys, decoder, tensors)


def _decoder(keys: Mapping[str, Any]) -> Decoder:
    own = {key.removeprefix("llama."): value for key, value in keys.items()}
    hidden, heads = own["embedding_length"], own["attention.head_count"]
    factor = own["rope.scaling.factor"] if own.get("rope.scaling.type") == "linear" else 1.0
    size = hidden // heads
    epsilon = own["attention.layer_norm_rms_epsilon"]
    attention = Attention(
        hidden=hidden,
        epsilon=epsilon,
        heads=heads,
        kv_heads=own.get("attention.head_count_kv", heads),
        head_size=size,
        rope=Rope(own.get("rope.freq_base", 10000.0), size, True, (factor,) * (size // 2)),
    )
    mlp = MLP(
        hidden=hidden, epsilon=epsilon, intermediate=own["feed_forward_length"], activation="relu"
    )
    blocks = ((attention, mlp),) * min(own["block_count"], MOST_BLOCKS)
    return Decoder(len(keys["tokenizer.ggml.tokens"]), own["context_length"], blocks)
