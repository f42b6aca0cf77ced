"""Qwen2 and 2.5 have a bias on q, k and v. Qwen3 normalizes each head of q and k instead."""

from dataclasses import replace

from converters.config import Config
from converters.families import llama
from converters.families.family import Family, size_defaults
from quantizers.model.decoder import Decoder, with_layers
from quantizers.model.layers import Attention


def _with_window(decoder: Decoder, config: Config) -> Decoder:
    """Apply the sliding window if it is turned on. Every config names one, and few use it."""
    if not config.flag("use_sliding_window", False):
        return decoder
    config = config.with_defaults(sliding_window=4096)
    key = "max_window_layers"  # the first block that has the window
    first = 0 if config.values.get(key) == 0 else config.count(key, 28)
    default = [index >= first for index in range(len(decoder.blocks))]
    return llama.with_window(decoder, config, llama.sliding_blocks(config, default))


def describe_qwen2(config: Config) -> Decoder:
    return _with_window(with_layers(llama.describe_base(config), Attention, qkv_bias=True), config)


def describe_qwen3(config: Config) -> Decoder:
    decoder = llama.describe(config.with_defaults(head_dim=128))
    return _with_window(with_layers(decoder, Attention, qk_norm=True), config)


def describe_qwen3_vl(config: Config) -> Decoder:
    """Describe Qwen3-VL's language model. For text, its three axes of position are all equal."""
    decoder = llama.describe(config.with_defaults(head_dim=128, rope_theta=5e5))
    return with_layers(decoder, Attention, qk_norm=True)


def describe_moe(config: Config) -> Decoder:
    config.require(decoder_sparse_step=1, mlp_only_layers=[], use_sliding_window=False)
    decoder = with_layers(llama.describe(config), Attention, qk_norm=True)
    width = config.count("moe_intermediate_size")
    raw = not config.flag("norm_topk_prob", False)
    return llama.with_experts(decoder, config, intermediate=width, raw_routing_weights=raw)


QWEN2 = Family(
    name="qwen2",
    model_type="qwen2",
    describe=describe_qwen2,
    tensors=llama.TENSORS,
    hf_class="Qwen2",
    defaults=size_defaults(151936, 4096, 22016, 32, 32, 32768, 1e-6, num_key_value_heads=32),
    own_keys=("use_sliding_window", "sliding_window", "max_window_layers", "layer_types"),
    stop_tokens=("<|im_end|>", "<|endoftext|>"),
)
QWEN3 = replace(QWEN2, name="qwen3", model_type="qwen3", describe=describe_qwen3, hf_class="Qwen3")
QWEN3_VL = replace(
    QWEN3,
    name="qwen3-vl",
    model_type="qwen3_vl_text",
    describe=describe_qwen3_vl,
    plain_type="qwen3",
    defaults={**QWEN3.defaults, "max_position_embeddings": 128000},
    own_keys=(),
)
QWEN3_MOE = replace(
    QWEN3,
    name="qwen3-moe",
    model_type="qwen3_moe",
    describe=describe_moe,
    tensors=llama.moe_tensors("mlp", gate="gate_proj", up="up_proj", down="down_proj"),
    hf_class="Qwen3Moe",
    defaults=size_defaults(151936, 2048, 6144, 24, 32, 32768, 1e-6, num_key_value_heads=4)
    | {"moe_intermediate_size": 768, "num_local_experts": 128, "num_experts_per_tok": 8},
    own_keys=(*llama.MOE_KEYS, "norm_topk_prob", "intermediate_size", "moe_intermediate_size"),
)
