"""Phi-3, 3.5 and 4 (mini and medium) are Llama with fused tensors and a sliding window."""

from converters.config import Config
from converters.families import llama
from converters.families.family import Family, size_defaults
from converters.families.rope import rope_sections
from quantizers.model.decoder import Decoder


def describe(config: Config) -> Decoder:
    if any(section.has("long_factor") for section in rope_sections(config)):
        config = config.with_defaults(original_max_position_embeddings=4096)
    return llama.with_window(llama.describe_base(config), config)


FUSED_QKV_TENSORS = {"model.layers.{}.self_attn.qkv_proj.weight": ("q", "k", "v")}
PHI3 = Family(
    name="phi3",
    model_type="phi3",
    describe=describe,
    tensors=llama.SHARED_TENSORS | FUSED_QKV_TENSORS | llama.FUSED_MLP_TENSORS,
    hf_class="Phi3",
    defaults=size_defaults(32064, 3072, 8192, 32, 32, 4096, 1e-5),
    stop_tokens=("<|end|>", "<|assistant|>", "<|endoftext|>"),
)
