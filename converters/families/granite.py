"""Granite 3, and the dense Granite 4 with the same model_type, are Llama with four multipliers.

GraniteMoE also has experts, which are routed as Mixtral's are.
"""

from dataclasses import replace

from converters.config import Config
from converters.families import llama
from converters.families.family import Family
from quantizers.model.decoder import Decoder, with_layers
from quantizers.model.layers import Attention, Layer

KEYS = ("attention_multiplier", "residual_multiplier", "embedding_multiplier", "logits_scaling")


def describe(config: Config) -> Decoder:
    scores, residual, embedding, logits = (config.number(key, 1.0) for key in KEYS)
    decoder = with_layers(llama.describe(config), Attention, attention_scale=scores)
    decoder = with_layers(decoder, Layer, residual_scale=residual)
    return replace(decoder, embedding_scale=embedding, logit_divisor=logits)


def describe_moe(config: Config) -> Decoder:
    config.require(mlp_bias=False)  # transformers' GraniteMoE would ignore it
    return llama.with_experts(describe(config), config)


GRANITE = Family(
    name="granite",
    model_type="granite",
    describe=describe,
    tensors=llama.TENSORS,
    hf_class="Granite",
    defaults=llama.LLAMA.defaults,
    own_keys=KEYS,
    stop_tokens=("<|end_of_text|>",),
)
GRANITE_MOE = replace(
    GRANITE,
    name="granite-moe",
    model_type="granitemoe",
    describe=describe_moe,
    tensors=llama.moe_tensors("block_sparse_moe", "gate_proj", "up_proj", "down_proj", "router"),
    hf_class="GraniteMoe",
    defaults={**GRANITE.defaults, "num_local_experts": 8, "num_experts_per_tok": 2},
    own_keys=(*KEYS, *llama.MOE_KEYS),
    aliases={"layer": ""},  # Published checkpoints have the router's weight in `router.layer`.
)
