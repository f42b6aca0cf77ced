"""Build the config.json of an exported graph, for a class that is built into transformers."""

from functools import partial
from typing import Any

from converters.checkpoint.source import Source
from converters.config import Config
from converters.export.tokenizer_files import rope_switch, special_ids
from converters.families.rope import rope_sections
from quantizers.model.decoder import Decoder
from quantizers.model.layers import MLP, Attention


def model_config(source: Source) -> dict[str, Any]:
    decoder, family = source.decoder, source.family
    model_type = family.plain_type or family.model_type
    config: dict[str, Any] = {"architectures": [f"{family.hf_class}ForCausalLM"]}
    config |= {"model_type": model_type, "sliding_window": decoder.window}
    if "rope_parameters" not in family.own_keys:
        rope, head_size = decoder.global_rope, decoder.global_attention.head_size
        plain = {"rope_theta": rope.base, "partial_rotary_factor": rope.size / head_size}
        config["rope_parameters"] = _rope_scaling(decoder, source.config) | plain
    config |= network_keys(source)
    config |= {"max_position_embeddings": decoder.context, "tie_word_embeddings": decoder.tied}
    if model_type == "phi3":
        # Otherwise Phi-3's class assumes a longrope switch at 4,096, and optimum-intel acts on it.
        config["original_max_position_embeddings"] = decoder.context
    return config | rope_switch(source) | special_ids(source)


def network_keys(source: Source) -> dict[str, Any]:
    """Return the config keys for the network's sizes, and the family's own keys as published."""
    decoder, published = source.decoder, source.config.values
    attention, mlp = partial(decoder.common, Attention), partial(decoder.common, MLP)
    return {
        "vocab_size": decoder.vocab,
        "hidden_size": decoder.hidden,
        "intermediate_size": mlp("intermediate"),
        "num_hidden_layers": len(decoder.blocks),
        "num_attention_heads": attention("heads"),
        "num_key_value_heads": decoder.global_attention.kv_heads,
        "head_dim": decoder.global_attention.head_size,
        "hidden_act": mlp("activation"),
        "attention_bias": attention("qkv_bias"),
        "mlp_bias": mlp("ffn_bias"),
        "rms_norm_eps": decoder.epsilon,
        **{key: published[key] for key in source.family.own_keys if key in published},
        **source.family.exported_keys(decoder),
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
            # Its default depends on the context length, which may have been shortened.
            "attention_factor": rope.amplitude,
        }
    if rope.linear_factor and not rope.yarn:
        return {"rope_type": "linear", "factor": rope.linear_factor}
    if not rope.divisors:
        return {"rope_type": "default"}
    # The settings of llama3 and YaRN cannot be recovered from the divisors, so they are copied.
    scaling = {k: v for section in rope_sections(published) for k, v in section.values.items()}
    if rope.yarn:  # the defaults of these two depend on the context length
        scaling["factor"], scaling["original_max_position_embeddings"] = rope.yarn
    return scaling | {"rope_type": "yarn" if rope.yarn else "llama3"}
