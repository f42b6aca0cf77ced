"""Gemma 2 and 3 have four norms of 1 + w in a block, a GELU gate, and mostly sliding windows."""

from dataclasses import replace

from converters.config import Config
from converters.families import llama
from converters.families.family import Family, plus_one
from converters.families.rope import read_rope
from quantizers.model.decoder import Decoder, with_layers
from quantizers.model.layers import MLP, Attention

GELU = "gelu_pytorch_tanh"
# Their configs omit every value that equals its default.
DEFAULTS = {"hidden_size": 2304, "intermediate_size": 9216, "rms_norm_eps": 1e-6}
DEFAULTS |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
DEFAULTS |= {"num_hidden_layers": 26, "sliding_window": 4096, "tie_word_embeddings": True}


def _describe_shared(config: Config, period: int) -> tuple[Decoder, list[bool]]:
    """Return what Gemma 2 and 3 share, and for each block whether it is local (sliding-window)."""
    config.require(hidden_activation=GELU, use_bidirectional_attention=False)
    config = config.with_defaults(**DEFAULTS)
    decoder = llama.describe(replace(config, values={**config.values, "hidden_act": None}))
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    decoder = with_layers(decoder, Attention, attention_scale=scale, post_norm=True)
    decoder = with_layers(decoder, MLP, activation=GELU, post_norm=True)
    cap = soft_cap(config, "final_logit_softcapping")
    decoder = replace(decoder, embedding_scale=decoder.hidden**0.5, logit_cap=cap)
    local = llama.sliding_blocks(config, [(i + 1) % period for i in range(len(decoder.blocks))])
    return llama.with_window(decoder, config, local), local


def soft_cap(config: Config, key: str) -> float | None:
    return config.number(key) if config.has(key) else None


def describe_gemma2(config: Config) -> Decoder:
    config = config.with_defaults(attn_logit_softcapping=50, final_logit_softcapping=30)
    config = config.with_defaults(vocab_size=256000, max_position_embeddings=8192)
    decoder, _ = _describe_shared(config, period=2)
    return with_layers(decoder, Attention, score_cap=soft_cap(config, "attn_logit_softcapping"))


def describe_gemma3(config: Config) -> Decoder:
    """Describe Gemma 3, whose local blocks have their own RoPE and ignore `rope_scaling`."""
    config = config.with_defaults(vocab_size=262208, max_position_embeddings=131072, rope_theta=1e6)
    ropes = config.section("rope_parameters") or replace(config, values={})
    global_keys = {**config.values, "rope_parameters": ropes.values.get(llama.FULL)}
    local_keys = {"rope_parameters": ropes.values.get(llama.SLIDING)}
    local_keys["rope_theta"] = config.number("rope_local_base_freq", 1e4)
    period = config.count("sliding_window_pattern", 6)
    decoder, local = _describe_shared(replace(config, values=global_keys), period)
    head_size = decoder.common(Attention, "head_size")
    rope = read_rope(replace(config, values=local_keys), head_size, decoder.context)
    return with_layers(with_layers(decoder, Attention, qk_norm=True), Attention, local, rope=rope)


NORMS = {"attn_post_norm": "post_attention_layernorm", "ffn_norm": "pre_feedforward_layernorm"}
NORMS["ffn_post_norm"] = "post_feedforward_layernorm"
SCALE_KEYS = ("query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping")
ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta", "rope_local_base_freq")
GEMMA2 = Family(
    name="gemma2",
    model_type="gemma2",
    describe=describe_gemma2,
    tensors=llama.TENSORS | llama.layer_tensors(**NORMS),
    hf_class="Gemma2",
    own_keys=(*SCALE_KEYS, "sliding_window", "layer_types"),
    rewrites=dict.fromkeys((*NORMS, "attn_norm", "q_norm", "k_norm", "final_norm"), plus_one),
    stop_tokens=("<eos>", "<end_of_turn>"),
)
GEMMA3 = replace(
    GEMMA2,
    name="gemma3",
    model_type="gemma3_text",
    describe=describe_gemma3,
    hf_class="Gemma3",
    own_keys=(*GEMMA2.own_keys, "sliding_window_pattern", *ROPE_KEYS),
    rowless_tokens=("<image_soft_token>",),
)
