"""GLM-4 as transformers has it. The 9B is ChatGLM3's network, and the 0414 models add two norms."""

from dataclasses import replace

from converters.config import Config
from converters.families import llama
from converters.families.family import Family, size_defaults
from quantizers.model.decoder import Decoder, with_layers
from quantizers.model.layers.attention import Attention
from quantizers.model.layers.base import Layer


def describe(config: Config) -> Decoder:
    decoder = llama.unbiased(config.with_defaults(head_dim=128, partial_rotary_factor=0.5))
    rope = replace(decoder.global_rope, interleaved=True)
    return with_layers(decoder, Attention, rope=rope, qkv_bias=config.flag("attention_bias", True))


GLM = Family(
    name="glm4",
    model_type="glm",
    describe=describe,
    tensors=llama.ATTENTION_TENSORS | llama.FUSED_GATE,
    plain_class="Glm",
    defaults=size_defaults(151552, 4096, 13696, 40, 32, 131072, 1.5625e-7, num_key_value_heads=2),
    stop_tokens=("<|endoftext|>", "<|user|>", "<|observation|>"),
    prefix=("[gMASK]", "<sop>"),
)
GLM_0414 = replace(
    GLM,
    name="glm4-0414",
    model_type="glm4",
    describe=lambda config: with_layers(describe(config), Layer, post_norm=True),
    tensors={
        **GLM.tensors,
        **llama.layer_tensors(
            attn_post_norm="post_self_attn_layernorm", ffn_post_norm="post_mlp_layernorm"
        ),
    },
    plain_class="Glm4",
)
