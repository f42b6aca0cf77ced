"""These are the GLM-4 models in transformers' own layout.

The 9B has ChatGLM3's network, and the 0414 models add a norm after each layer.
"""

from dataclasses import replace

from converters.config import Config
from converters.families import llama
from converters.families.family import Family, size_defaults
from quantizers.model.decoder import Decoder, with_layers
from quantizers.model.layers import Attention, Layer


def describe(config: Config) -> Decoder:
    decoder = llama.describe_base(config.with_defaults(head_dim=128, partial_rotary_factor=0.5))
    rope = replace(decoder.global_rope, interleaved=True)
    return with_layers(decoder, Attention, rope=rope, qkv_bias=config.flag("attention_bias", True))


GLM = Family(
    name="glm4",
    model_type="glm",
    describe=describe,
    tensors=llama.ATTENTION_TENSORS | llama.FUSED_MLP_TENSORS,
    hf_class="Glm",
    defaults=size_defaults(151552, 4096, 13696, 40, 32, 131072, 1.5625e-7, num_key_value_heads=2),
    stop_tokens=("<|endoftext|>", "<|user|>", "<|observation|>"),
    prefix=("[gMASK]", "<sop>"),
)
POST_NORMS = {"attn_post_norm": "post_self_attn_layernorm", "ffn_post_norm": "post_mlp_layernorm"}
GLM_0414 = replace(
    GLM,
    name="glm4-0414",
    model_type="glm4",
    describe=lambda config: with_layers(describe(config), Layer, post_norm=True),
    tensors={**GLM.tensors, **llama.layer_tensors(**POST_NORMS)},
    hf_class="Glm4",
)
