"""gpt-oss has attention sinks, a window in every other block, biases, and experts in MXFP4."""

from dataclasses import replace

from converters.config import Config
from converters.families import llama
from converters.families.family import Family, size_defaults
from converters.families.rope import rope_sections
from quantizers.model.decoder import Decoder, map_layers, with_layers
from quantizers.model.layers import Attention, MoE
from quantizers.model.layers.clamped_moe import LIMIT, ClampedMoE, Mxfp4MoE

ROPE = {"rope_type": "yarn", "factor": 32, "truncate": False}
ROPE |= {"original_max_position_embeddings": 4096}


def describe(config: Config) -> Decoder:
    config.require(swiglu_limit=LIMIT, attention_bias=True)
    if not rope_sections(config):
        config = replace(config, values={**config.values, "rope_parameters": ROPE})
    config = config.with_defaults(head_dim=64, sliding_window=128, rope_theta=1.5e5)
    decoder = llama.with_experts(llama.describe_base(config), config)
    decoder = with_layers(decoder, Attention, qkv_bias=True, o_bias=True, sinks=True)
    local = llama.sliding_blocks(config, [index % 2 == 0 for index in range(len(decoder.blocks))])
    settings = config.section("quantization_config")
    mxfp4 = bool(settings and settings.values.get("quant_method") == "mxfp4")
    return with_stored_experts(llama.with_window(decoder, config, local), mxfp4)


def with_stored_experts(decoder: Decoder, mxfp4: bool) -> Decoder:
    """A fine-tune has float experts, which are quantized like any other matrix."""
    kind = Mxfp4MoE if mxfp4 else ClampedMoE
    sizes = ("hidden", "epsilon", "intermediate", "num_experts", "top_k")
    return map_layers(decoder, MoE, lambda moe: kind(**{key: getattr(moe, key) for key in sizes}))


GPT_OSS = Family(
    name="gpt-oss",
    model_type="gpt_oss",
    describe=describe,
    tensors={
        **llama.moe_tensors("mlp", "gate_proj", "up_proj", "down_proj", router="router"),
        "model.layers.{}.self_attn.sinks": ("sinks",),
    },
    hf_class="GptOss",
    defaults=size_defaults(201088, 2880, 2880, 36, 64, 131072, 1e-5, num_key_value_heads=8)
    | {"num_local_experts": 128, "num_experts_per_tok": 4},
    stop_tokens=("<|return|>", "<|call|>", "<|endoftext|>"),
)
