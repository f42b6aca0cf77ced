"""In LFM2, most blocks have a short convolution in place of attention. The others have Qwen3's."""

from dataclasses import replace

from converters.config import Config
from converters.families import llama
from converters.families.family import Family
from quantizers.model.decoder import Decoder, map_layers, with_layers
from quantizers.model.layers import Attention, ShortConv

CONV = "conv"


def describe(config: Config) -> Decoder:
    config.require(conv_bias=False)
    keys = {
        "intermediate_size": _intermediate(config),
        "rms_norm_eps": config.number("norm_eps", 1e-5),
    }
    keys["tie_word_embeddings"] = config.flag(
        "tie_embedding", config.flag("tie_word_embeddings", True)
    )
    config = replace(config, values={"rope_theta": 1e6, **config.values, **keys})
    decoder = with_layers(llama.describe_base(config), Attention, qk_norm=True)
    blocks = range(len(decoder.blocks))
    listed = config.values.get("full_attn_idxs")
    default = [llama.FULL if not isinstance(listed, list) or i in listed else CONV for i in blocks]
    types = config.per_block("layer_types", (CONV, llama.FULL), default)
    if llama.FULL not in types:
        raise config.error("none of its blocks has full attention")
    kernel = config.count("conv_L_cache", 3)
    conv = ShortConv(hidden=decoder.hidden, epsilon=decoder.epsilon, conv_kernel=kernel)
    return map_layers(decoder, Attention, lambda _: conv, [each == CONV for each in types])


def _intermediate(config: Config) -> int:
    """The config may state the width that an MLP without a gate would have."""
    width = config.count("block_ff_dim", config.count("intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width = int(2 * width / 3)
    if config.values.get("block_ffn_dim_multiplier", 1) is None:
        return width
    width = int(config.number("block_ffn_dim_multiplier", 1) * width)
    return width + -width % config.count("block_multiple_of", 256)


LFM2 = Family(
    name="lfm2",
    model_type="lfm2",
    describe=describe,
    tensors={
        "model.embed_tokens.weight": ("embedding",),
        **llama.layer_tensors(attn_norm="operator_norm", ffn_norm="ffn_norm"),
        **llama.layer_tensors(**{role: f"self_attn.{role}_proj" for role in "qkv"}),
        **llama.layer_tensors(q_norm="self_attn.q_layernorm", k_norm="self_attn.k_layernorm"),
        **llama.layer_tensors(o="self_attn.out_proj", conv="conv.conv"),
        **llama.layer_tensors(conv_in="conv.in_proj", conv_out="conv.out_proj"),
        **llama.layer_tensors(gate="feed_forward.w1", up="feed_forward.w3", down="feed_forward.w2"),
        "model.embedding_norm.weight": ("final_norm",),
        "lm_head.weight": ("head",),
    },
    hf_class="Lfm2",
    defaults={"vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288}
    | {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    | {"max_position_embeddings": 128000},
    stop_tokens=("<|im_end|>", "<|endoftext|>"),
)
