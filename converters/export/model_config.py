"""The config.json beside an exported graph, in the keys of a class that transformers has."""

from typing import Any

from converters.checkpoint.source import Source
from converters.config import Config
from converters.export.tokenizer_files import rope_switch, special_ids
from quantizers.model.decoder import Decoder
from quantizers.model.layers.attention import Attention
from quantizers.model.layers.mlp import MLP


def model_config(source: Source) -> dict[str, Any]:
    decoder, family = source.decoder, source.family
    model_type = family.plain_type or family.model_type
    rope = {
        **_rope_scaling(decoder, source.config),
        "rope_theta": decoder.global_rope.base,
        "partial_rotary_factor": decoder.global_rope.size / decoder.common(Attention, "head_size"),
    }
    return {
        "architectures": [f"{family.plain_class}ForCausalLM"],
        "model_type": model_type,
        "sliding_window": decoder.window,
        **({} if "rope_parameters" in family.own_keys else {"rope_parameters": rope}),
        **network_keys(source),
        "max_position_embeddings": decoder.context,
        "tie_word_embeddings": decoder.tied,
        # Without it Phi-3's class assumes a switch at 4,096, and optimum-intel acts on that.
        **({"original_max_position_embeddings": decoder.context} if model_type == "phi3" else {}),
        **rope_switch(source),
        **special_ids(source),
    }


def network_keys(source: Source) -> dict[str, Any]:
    decoder, published = source.decoder, source.config.values
    return {
        "vocab_size": decoder.vocab,
        "hidden_size": decoder.hidden,
        "intermediate_size": decoder.common(MLP, "intermediate"),
        "num_hidden_layers": len(decoder.blocks),
        "num_attention_heads": decoder.common(Attention, "heads"),
        "num_key_value_heads": decoder.common(Attention, "kv_heads"),
        "head_dim": decoder.common(Attention, "head_size"),
        "hidden_act": decoder.common(MLP, "activation"),
        "attention_bias": decoder.common(Attention, "qkv_bias"),
        "mlp_bias": decoder.common(MLP, "ffn_bias"),
        "rms_norm_eps": decoder.epsilon,
        **{key: published[key] for key in source.family.own_keys if key in published},
    }


def _rope_scaling(decoder: Decoder, published: Config) -> dict[str, Any]:
    rope = decoder.global_rope
    if rope.long_divisors:
        return {
            "rope_type": "longrope",
            "original_max_position_embeddings": rope.short_context,
            "short_factor": rope.divisors,
            "long_factor": rope.long_divisors,
            "factor": max(1.0, decoder.context / rope.short_context),
            # Stated, since its default follows the context, which the folder may have shortened.
            "attention_factor": rope.amplitude,
        }
    if rope.linear_factor and not rope.yarn:
        return {"rope_type": "linear", "factor": rope.linear_factor}
    if not rope.divisors:
        return {"rope_type": "default"}
    # The other kinds' settings cannot be told from their divisors.
    sections = filter(None, map(published.section, ("rope_parameters", "rope_scaling")))
    stated = {key: value for section in sections for key, value in section.values.items()}
    if rope.yarn:  # stated, since their defaults follow the context
        stated["factor"], stated["original_max_position_embeddings"] = rope.yarn
    return stated | {"rope_type": "yarn" if rope.yarn else "llama3"}
