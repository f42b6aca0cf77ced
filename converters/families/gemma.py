"""Gemma 2 and 3: four norms of 1 + w to a block, a GELU gate, and a window in most blocks."""

from dataclasses import replace

from converters.config import Config
from converters.families import llama
from converters.families.family import Family, plus_one
from converters.families.rope import read_rope
from quantizers.model.decoder import Decoder, with_layers
from quantizers.model.layers.attention import Attention
from quantizers.model.layers.mlp import MLP

GELU = "gelu_pytorch_tanh"
# Their configs leave out whatever equals these.
USUAL = {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "head_dim": 256}
USUAL |= {"num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096}


def _either(config: Config, period: int) -> tuple[Decoder, list[bool]]:
    """And which of its blocks are local."""
    config.require(hidden_activation=GELU, use_bidirectional_attention=False)
    config = config.with_defaults(**USUAL, rms_norm_eps=1e-6, tie_word_embeddings=True)
    decoder = llama.describe(replace(config, values={**config.values, "hidden_act": None}))
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    decoder = with_layers(decoder, Attention, attention_scale=scale, post_norm=True)
    decoder = with_layers(decoder, MLP, activation=GELU, post_norm=True)
    decoder = replace(decoder, embedding_scale=decoder.hidden**0.5)
    decoder = replace(decoder, logit_cap=_cap(config, "final_logit_softcapping"))
    local = llama.sliding_blocks(config, [(i + 1) % period for i in range(len(decoder.blocks))])
    return llama.with_window(decoder, config, local), local


def _cap(config: Config, key: str) -> float | None:
    return config.number(key) if config.has(key) else None


def describe_second(config: Config) -> Decoder:
    config = config.with_defaults(attn_logit_softcapping=50, final_logit_softcapping=30)
    decoder, _ = _either(config.with_defaults(vocab_size=256000, max_position_embeddings=8192), 2)
    return with_layers(decoder, Attention, score_cap=_cap(config, "attn_logit_softcapping"))


def describe_third(config: Config) -> Decoder:
    """Local blocks have a rotation of their own, which `rope_scaling` does not reach."""
    config = config.with_defaults(vocab_size=262208, max_position_embeddings=131072, rope_theta=1e6)
    by_kind = config.section("rope_parameters") or replace(config, values={})
    far = {**config.values, "rope_parameters": by_kind.values.get(llama.FULL)}
    near = {"rope_parameters": by_kind.values.get(llama.SLIDING)}
    near["rope_theta"] = config.number("rope_local_base_freq", 1e4)
    decoder, local = _either(replace(config, values=far), config.count("sliding_window_pattern", 6))
    rope = read_rope(
        replace(config, values=near), decoder.common(Attention, "head_size"), decoder.context
    )
    return with_layers(with_layers(decoder, Attention, qk_norm=True), Attention, local, rope=rope)


NORMS = {"attn_post_norm": "post_attention_layernorm", "ffn_norm": "pre_feedforward_layernorm"}
NORMS["ffn_post_norm"] = "post_feedforward_layernorm"
GEMMA2 = Family(
    name="gemma2",
    model_type="gemma2",
    describe=describe_second,
    tensors=llama.TENSORS | llama.layer_tensors(**NORMS),
    plain_class="Gemma2",
    own_keys=(
        *("query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"),
        *("sliding_window", "layer_types"),
    ),
    rewrites=dict.fromkeys((*NORMS, "attn_norm", "q_norm", "k_norm", "final_norm"), plus_one),
    stop_tokens=("<eos>", "<end_of_turn>"),
)
GEMMA3 = replace(
    GEMMA2,
    name="gemma3",
    model_type="gemma3_text",
    describe=describe_third,
    plain_class="Gemma3",
    own_keys=(
        *(*GEMMA2.own_keys, "sliding_window_pattern"),
        *("rope_parameters", "rope_scaling", "rope_theta", "rope_local_base_freq"),
    ),
    wrapper="gemma3",
    rowless_tokens=("<image_soft_token>",),
)
