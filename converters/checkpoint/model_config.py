"""The config.json beside an exported graph, in the keys of a class that transformers has."""

from typing import Any

from converters.checkpoint.config import Config
from converters.checkpoint.export import rope_switch, special_ids
from converters.checkpoint.source import Source
from quantizers.decoder import Decoder

# Aquila's and ChatGLM3's own types need their remote code. These compute the same.
MODEL_TYPES = {"llama": "llama", "phi3": "phi3", "chatglm": "glm"}


def model_config(source: Source, published: Config) -> dict[str, Any]:
    """`published` is the checkpoint's own config."""
    decoder, model_type = source.decoder, MODEL_TYPES[source.family.architecture]
    return {
        "architectures": [f"{model_type.capitalize()}ForCausalLM"],
        "model_type": model_type,
        "vocab_size": decoder.vocab,
        "hidden_size": decoder.hidden,
        "intermediate_size": decoder.ffn,
        "num_hidden_layers": decoder.blocks,
        "num_attention_heads": decoder.heads,
        "num_key_value_heads": decoder.kv_heads,
        "head_dim": decoder.head_size,
        "hidden_act": "relu" if decoder.relu else "silu",
        "attention_bias": decoder.qkv_bias,
        "rms_norm_eps": decoder.epsilon,
        "max_position_embeddings": decoder.context,
        "sliding_window": decoder.window,
        "tie_word_embeddings": decoder.tied,
        "rope_parameters": {
            **_rope_scaling(decoder, published),
            "rope_theta": decoder.rope.base,
            "partial_rotary_factor": decoder.rope.size / decoder.head_size,
        },
        # Without it Phi-3's class assumes a switch at 4,096, and optimum-intel acts on that.
        **({"original_max_position_embeddings": decoder.context} if model_type == "phi3" else {}),
        **rope_switch(source),
        **special_ids(source),
    }


def _rope_scaling(decoder: Decoder, published: Config) -> dict[str, Any]:
    rope = decoder.rope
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
    if rope.linear_factor and rope.amplitude == 1:
        return {"rope_type": "linear", "factor": rope.linear_factor}
    if not rope.divisors:
        return {"rope_type": "default"}
    # The other kinds' settings cannot be told from their divisors.
    sections = filter(None, map(published.section, ("rope_parameters", "rope_scaling")))
    *earlier, last = (section.values for section in sections)
    kind = last.get("rope_type") or last["type"]
    return {**(earlier[0] if earlier else {}), **last, "rope_type": kind}
