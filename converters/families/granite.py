"""Granite 3, and the dense Granite 4 with the same model_type, are Llama with four multipliers."""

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
