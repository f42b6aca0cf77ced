"""Phi-3 and Phi-3.5 mini and medium: Llama with fused tensors and a sliding window."""

from converters.config import Config
from converters.families import llama
from converters.families.family import Family
from quantizers.model.description import Decoder, with_blocks


def describe(config: Config) -> Decoder:
    decoder = llama.describe(config)
    window = config.count("sliding_window", decoder.context)
    return with_blocks(decoder, window=window if window < decoder.context else None)


PHI3 = Family(
    name="phi3",
    model_type="phi3",
    describe=describe,
    tensors={
        **llama.SHARED_TENSORS,
        "model.layers.{}.self_attn.qkv_proj.weight": ("q", "k", "v"),
        "model.layers.{}.mlp.gate_up_proj.weight": ("gate", "up"),
    },
    architecture="phi3",
    stop_tokens=("<|end|>", "<|assistant|>", "<|endoftext|>"),
)
