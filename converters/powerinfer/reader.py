"""This module reads a PowerInfer file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from converters.errors import InputError
from converters.families.family import MAX_BLOCKS
from converters.gguf.contents import file_tensor
from converters.gguf.reader import MALFORMED, RawTensor, read_gguf
from converters.powerinfer.library import threshold_override
from converters.powerinfer.plan import file_tensors
from converters.powerinfer.writer import THRESHOLD_KEY
from quantizers.model.decoder import Decoder
from quantizers.model.layers import MLP, Attention
from quantizers.model.rope import Rope


@dataclass(frozen=True)
class SparseFile:
    keys: Mapping[str, Any]
    decoder: Decoder
    tensors: Mapping[str, RawTensor]  # by our names

    @property
    def threshold(self) -> float:
        override = threshold_override()
        return float(self.keys.get(THRESHOLD_KEY, 0)) if override is None else override

    def weight(self, name: str) -> Tensor:
        """Return a tensor in float32. The rows of q and k stay in the file's order."""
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
    config = {key.removeprefix("llama."): value for key, value in keys.items()}
    hidden, heads = config["embedding_length"], config["attention.head_count"]
    factor = config["rope.scaling.factor"] if config.get("rope.scaling.type") == "linear" else 1.0
    size = hidden // heads
    epsilon, ffn = config["attention.layer_norm_rms_epsilon"], config["feed_forward_length"]
    attention = Attention(
        hidden=hidden,
        epsilon=epsilon,
        heads=heads,
        kv_heads=config.get("attention.head_count_kv", heads),
        head_size=size,
        rope=Rope(config.get("rope.freq_base", 10000.0), size, True, (factor,) * (size // 2)),
    )
    mlp = MLP(hidden=hidden, epsilon=epsilon, intermediate=ffn, activation="relu")
    blocks = ((attention, mlp),) * min(config["block_count"], MAX_BLOCKS)
    return Decoder(len(keys["tokenizer.ggml.tokens"]), config["context_length"], blocks)
