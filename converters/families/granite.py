"""Granite 3, and the dense Granite 4 of its type: Llama with four multipliers."""

from dataclasses import replace

from converters.config import Config
from converters.families import llama
from converters.families.family import Architecture, Family
from quantizers.model.description import Decoder, with_blocks

KEYS = ("attention_multiplier", "residual_multiplier", "embedding_multiplier", "logits_scaling")


def describe(config: Config) -> Decoder:
    scores, residual, embedding, logits = (config.number(key, 1.0) for key in KEYS)
    decoder = with_blocks(llama.describe(config), attention_scale=scores, residual_scale=residual)
    return replace(decoder, embedding_scale=embedding, logit_divisor=logits)


GRANITE = Family(
    name="granite",
    model_type="granite",
    describe=describe,
    tensors=llama.TENSORS,
    architecture=Architecture("granite", interleaved=True).also(
        *("attention_scale", "residual_scale", "embedding_scale", "logit_divisor"),
        *("o_bias", "ffn_bias", "rope table"),
    ),
    plain_class="Granite",
    defaults=llama.LLAMA.defaults,
    own_keys=KEYS,
    stop_tokens=("<|end_of_text|>",),
)
