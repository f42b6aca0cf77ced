"""Mistral 7B, Nemo and Small: Llama, at first with a sliding window. Mixtral has experts."""

from dataclasses import replace

from converters.config import Config
from converters.families import llama
from converters.families.family import Family, size_defaults
from quantizers.model.decoder import Decoder

# What mistral-common builds for plain chat from its version 7 on. A tekken.json has no template.
V7_TEKKEN = (
    "{{ bos_token }}{% for message in messages %}{% if message['role'] == 'system' %}"
    "{{ '[SYSTEM_PROMPT]' + message['content'] + '[/SYSTEM_PROMPT]' }}"
    "{% elif message['role'] == 'user' %}{{ '[INST]' + message['content'] + '[/INST]' }}"
    "{% elif message['role'] == 'assistant' %}"
    "{{ message['content'].rstrip(' ') + eos_token }}"
    "{% else %}{{ raise_exception('This template has no tools') }}{% endif %}{% endfor %}"
)


def describe(config: Config) -> Decoder:
    config.require(layer_types=None)  # its class would ignore them
    return llama.with_window(llama.unbiased(config), config.with_defaults(sliding_window=4096))


def describe_experts(config: Config) -> Decoder:
    decoder = describe(config.with_defaults(sliding_window=None, rope_theta=1e6))
    return llama.with_experts(decoder, config)


MISTRAL = Family(
    name="mistral",
    model_type="mistral",
    describe=describe,
    tensors=llama.TENSORS,
    plain_class="Mistral",
    defaults=size_defaults(32000, 4096, 14336, 32, 32, 131072, 1e-6, num_key_value_heads=8),
    wrapper="mistral3",
    stop_tokens=("</s>", "<|im_end|>"),
    templates={"mistral-v7-tekken": V7_TEKKEN},
)
MIXTRAL = replace(
    MISTRAL,
    name="mixtral",
    model_type="mixtral",
    describe=describe_experts,
    tensors={
        **llama.ATTENTION_TENSORS,
        **llama.layer_tensors(
            router="block_sparse_moe.gate",
            gate="block_sparse_moe.experts.{}.w1",
            up="block_sparse_moe.experts.{}.w3",
            down="block_sparse_moe.experts.{}.w2",
        ),
    },
    plain_class="Mixtral",
    defaults={
        **MISTRAL.defaults,
        "rms_norm_eps": 1e-5,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    own_keys=("num_experts", "num_local_experts", "num_experts_per_tok"),
    wrapper=None,
    templates={},
    aliases={"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"},
)
