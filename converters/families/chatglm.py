"""ChatGLM2 and ChatGLM3 have a QKV bias, and apply RoPE to half of each head.

Only their Python code names their special tokens. They share a model_type and a vocabulary, but
not the prompt or the meaning of rope_ratio. The release of GLM-4-9B that has this model_type too
is ChatGLM3's network with another vocabulary.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from converters.config import Config
from converters.families.family import MAX_BLOCKS, Family
from quantizers.model.decoder import Decoder, with_layers
from quantizers.model.layers import MLP, Attention
from quantizers.model.rope import Rope

# These templates give the prompts that the models' own code builds.
GLM3_TEMPLATE = (
    "[gMASK]<sop>{% for message in messages %}"
    "{{ '<|' + message['role'] + '|>\n ' + message['content'] }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
UNSPACED = GLM3_TEMPLATE.replace("|>\n ", "|>\n")
ROUNDS = (
    "[gMASK]<sop>{% for message in messages %}"
    "{% if message['role'] != ('user' if loop.index0 % 2 == 0 else 'assistant') %}"
    "{{ raise_exception('ChatGLM2 takes user and assistant turns in alternation') }}"
    "{% elif message['role'] == 'user' %}"
    "{{ '[Round ' ~ (loop.index0 // 2 + 1) ~ ']\n\n问：' ~ message['content'] ~ '\n\n答：' }}"
    "{% else %}{{ message['content'] + '\n\n' }}{% endif %}{% endfor %}"
)


def renamed_tokens(template: str) -> str:
    """Make a published template match the model's code, and write its `sop` token as `<sop>`."""
    # ChatGLM3's first published template has a space that its code does not add.
    if "[gMASK]sop<|{{ message['role'] }}|> \n " in template:
        template = template.replace("|> \n ", "|>\n ")
    return re.sub(r"""(?<=\[gMASK\])sop|(?<=['"])sop(?=['"])""", "<sop>", template)


def describe(config: Config) -> Decoder:
    if "position_encoding_2d" in config.values:
        raise config.error(
            "this is the first ChatGLM-6B, whose architecture differs from ChatGLM2 and 3",
            "Convert it with a tool that has it, such as chatglm.cpp",
        )
    config.require(
        rmsnorm=True,
        post_layer_norm=True,
        add_bias_linear=False,
        apply_residual_connection_post_layernorm=False,
        pre_seq_len=None,
    )
    heads, head_size = config.count("num_attention_heads"), config.count("kv_channels")
    grouped = config.flag("multi_query_attention", False)
    hidden, epsilon = config.count("hidden_size"), config.number("layernorm_epsilon")
    attention = Attention(
        hidden=hidden,
        epsilon=epsilon,
        heads=heads,
        kv_heads=config.count("multi_query_group_num") if grouped else heads,
        head_size=head_size,
        rope=Rope(10000 * config.number("rope_ratio", 1.0), head_size // 2, interleaved=True),
        qkv_bias=config.flag("add_qkv_bias", False),
    )
    mlp = MLP(hidden=hidden, epsilon=epsilon, intermediate=config.count("ffn_hidden_size"))
    blocks = ((attention, mlp),) * config.count("num_layers", maximum=MAX_BLOCKS)
    return Decoder(config.count("padded_vocab_size"), config.count("seq_length"), blocks)


def describe_chatglm2(config: Config) -> Decoder:
    """Describe ChatGLM2, whose rope_ratio divides the positions and leaves the RoPE base alone."""
    decoder, ratio = describe(config), config.number("rope_ratio", 1.0)
    rope = decoder.global_rope
    divisors = (ratio,) * (rope.size // 2) if ratio != 1 else None
    return with_layers(decoder, Attention, rope=replace(rope, base=10000.0, divisors=divisors))


_LAYER = "transformer.encoder.layers.{}."
# The model's own token strings are `sop` and `eop`, which would match inside words.
_SPECIAL_TOKENS = ("[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>")

CHATGLM3 = Family(
    name="chatglm3",
    model_type="chatglm",
    describe=describe,
    tensors={
        "transformer.embedding.word_embeddings.weight": ("embedding",),
        _LAYER + "input_layernorm.weight": ("attn_norm",),
        _LAYER + "self_attention.query_key_value.weight": ("q", "k", "v"),
        _LAYER + "self_attention.query_key_value.bias": ("q_bias", "k_bias", "v_bias"),
        _LAYER + "self_attention.dense.weight": ("o",),
        _LAYER + "post_attention_layernorm.weight": ("ffn_norm",),
        _LAYER + "mlp.dense_h_to_4h.weight": ("gate", "up"),
        _LAYER + "mlp.dense_4h_to_h.weight": ("down",),
        "transformer.encoder.final_layernorm.weight": ("final_norm",),
        "transformer.output_layer.weight": ("head",),
    },
    hf_class="Glm",
    plain_type="glm",
    stop_tokens=("</s>", "<|user|>", "<|observation|>"),
    extra_tokens=(*_SPECIAL_TOKENS, "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
    prefix=("[gMASK]", "<sop>"),
    templates={"chatglm3": GLM3_TEMPLATE},
    renamed_tokens=renamed_tokens,
)
CHATGLM2 = replace(
    CHATGLM3,
    name="chatglm2",
    describe=describe_chatglm2,
    stop_tokens=("</s>",),
    extra_tokens=_SPECIAL_TOKENS,
    templates={"chatglm2": ROUNDS},
)
CHATGLM4 = replace(
    CHATGLM3,
    name="chatglm4",
    stop_tokens=("<|endoftext|>", "<|user|>", "<|observation|>"),
    extra_tokens=(),
    splitting="Llama 3",
    templates={"chatglm4": UNSPACED},
)
GLM4_VOCAB = 151552


def chatglm_family(config: Config, settings: Mapping[str, Any] | None) -> Family:
    """Tell apart the three families whose model_type is `chatglm`.

    GLM-4 is known by its vocabulary. The others are known by the original model's name, where the
    files keep it, or else by ChatGLM3's role tokens. `settings` is tokenizer_config.json. Without
    it, the result is good only for checking the config.
    """
    if config.values.get("padded_vocab_size") == GLM4_VOCAB or "ChatGLM4Tokenizer" in str(settings):
        return CHATGLM4
    keys = ("auto_map", "name_or_path", "_name_or_path")
    for name in (str(file.get(key)) for key in keys for file in (config.values, settings or {})):
        is_v2 = bool(re.search("chatglm2|codegeex2", name, re.IGNORECASE))
        if is_v2 != ("chatglm3" in name.lower()):
            return CHATGLM2 if is_v2 else CHATGLM3
    has_roles = "<|assistant|>" in str(settings)
    if settings is not None and not has_roles and config.number("rope_ratio", 1.0) != 1:
        raise config.error(
            "ChatGLM2 and ChatGLM3 apply rope_ratio differently, and no file says which this is",
            "Set _name_or_path to the model that it was made from, such as THUDM/chatglm2-6b-32k",
        )
    return CHATGLM3
