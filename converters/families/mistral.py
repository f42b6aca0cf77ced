"""Mistral 7B, Nemo and Small are Llama, and the first has a sliding window. Mixtral has experts.

Ministral 3 sharpens its attention at far positions.
"""

from dataclasses import replace

from converters.config import Config
from converters.families import llama
from converters.families.family import Family, size_defaults
from converters.families.rope import rope_sections
from quantizers.model.decoder import Decoder, with_layers
from quantizers.model.layers import Attention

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
MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "llama_4_scaling_beta": 0.1}
MINISTRAL_ROPE |= {"original_max_position_embeddings": 16384, "mscale": 1, "mscale_all_dim": 1}


def describe(config: Config) -> Decoder:
    config.require(layer_types=None)  # transformers' Mistral would ignore them
    config = config.with_defaults(sliding_window=4096)
    return llama.with_window(llama.describe_base(config), config)


def describe_ministral(config: Config) -> Decoder:
    if not rope_sections(config):
        config = replace(config, values={**config.values, "rope_parameters": MINISTRAL_ROPE})
    decoder = describe(config.with_defaults(sliding_window=None, head_dim=128))
    rope = rope_sections(config)[-1]
    if not rope.values.get("llama_4_scaling_beta"):
        return decoder
    temperature = (
        rope.number("llama_4_scaling_beta"),
        rope.count("original_max_position_embeddings"),
    )
    return with_layers(decoder, Attention, temperature=temperature)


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
MINISTRAL3 = replace(
    MISTRAL,
    name="ministral3",
    model_type="ministral3",
    describe=describe_ministral,
    hf_class="Ministral3",
    defaults=size_defaults(131072, 4096, 14336, 34, 32, 262144, 1e-5, num_key_value_heads=8),
    own_keys=("rope_parameters", "rope_scaling"),
    templates={},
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
