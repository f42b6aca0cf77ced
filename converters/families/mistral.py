"""Mistral 7B, Nemo and Small are Llama, and the first has a sliding window. Mixtral has experts."""

from dataclasses import replace

from converters.config import Config
from converters.families import llama
from converters.families.family import Family, size_defaults
from quantizers.model.decoder import Decoder

# A tekken.json has no chat template. This is what mistral-common builds for plain chat, from
# version 7 of its format on.
V7_TEKKEN = (
    "{{ bos_token }}{% for message in messages %}{% if message['role'] == 'system' %}"
    "{{ '[SYSTEM_PROMPT]' + message['content'] + '[/SYSTEM_PROMPT]' }}"
    "{% elif message['role'] == 'user' %}{{ '[INST]' + message['content'] + '[/INST]' }}"
    "{% elif message['role'] == 'assistant' %}"
    "{{ message['content'].rstrip(' ') + eos_token }}"
    "{% else %}{{ raise_exception('This template has no tools') }}{% endif %}{% endfor %}"
)


def describe(config: Config) -> Decoder:
    config.require(layer_types=None)  # transformers' Mistral would ignore them
    config = config.with_defaults(sliding_window=4096)
    return llama.with_window(llama.describe_base(config), config)


def describe_moe(config: Config) -> Decoder:
    decoder = describe(config.with_defaults(sliding_window=None, rope_theta=1e6))
    return llama.with_experts(decoder, config)


MISTRAL = Family(
    name="mistral",
    model_type="mistral",
    describe=describe,
    tensors=llama.TENSORS,
    hf_class="Mistral",
    defaults=size_defaults(32000, 4096, 14336, 32, 32, 131072, 1e-6, num_key_value_heads=8),
    stop_tokens=("</s>", "<|im_end|>"),
    templates={"mistral-v7-tekken": V7_TEKKEN},
)
MIXTRAL = replace(
    MISTRAL,
    name="mixtral",
    model_type="mixtral",
    describe=describe_moe,
    tensors=llama.moe_tensors("block_sparse_moe", gate="w1", up="w3", down="w2"),
    hf_class="Mixtral",
    defaults=size_defaults(32000, 4096, 14336, 32, 32, 131072, 1e-5, num_key_value_heads=8)
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    own_keys=llama.MOE_KEYS,
    templates={},
    aliases={"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"},
)
