"""ChatGLM3: a QKV bias, half of each head rotated, and special tokens that only its code names."""

from converters.checkpoint.config import Config
from converters.families.family import Family
from quantizers.decoder import Decoder, Rope

# The published template has a space before the newline, which is not what the model was trained on.
TEMPLATE = (
    "[gMASK]<sop>{% for message in messages %}"
    "{{ '<|' + message['role'] + '|>\n ' + message['content'] }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def describe(config: Config) -> Decoder:
    config.require(
        rmsnorm=True,
        post_layer_norm=True,
        add_bias_linear=False,
        apply_residual_connection_post_layernorm=False,
        quantization_bit=0,
        pre_seq_len=None,
    )
    heads, head_size = config.count("num_attention_heads"), config.count("kv_channels")
    grouped = config.flag("multi_query_attention", False)
    return Decoder(
        vocab=config.count("padded_vocab_size"),
        hidden=config.count("hidden_size"),
        ffn=config.count("ffn_hidden_size"),
        blocks=config.count("num_layers"),
        heads=heads,
        kv_heads=config.count("multi_query_group_num") if grouped else heads,
        head_size=head_size,
        context=config.count("seq_length"),
        epsilon=config.number("layernorm_epsilon"),
        rope=Rope(10000 * config.number("rope_ratio", 1.0), head_size // 2, interleaved=True),
        qkv_bias=config.flag("add_qkv_bias", False),
    )


_LAYER = "transformer.encoder.layers.{}."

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
    architecture="chatglm",
    stop_tokens=("</s>", "<|user|>", "<|observation|>"),
    # The model's own spellings are `sop` and `eop`, which would match inside words.
    extra_tokens=(
        *("[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"),
        *("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
    ),
    prefix=("[gMASK]", "<sop>"),
    templates={"chatglm3": TEMPLATE},
    replaces_template=True,
)
