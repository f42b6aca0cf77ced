"""The text that stands for a network in a manifest's fingerprint."""

from dataclasses import fields, is_dataclass
from typing import Any

from quantizers.model.description import Decoder, features

ROPE_KEYS = "base size interleaved divisors long_divisors short_context amplitude"


def network_text(decoder: Decoder) -> str:
    """Schema 1 fixes this spelling, by which stored builds know their model. Whatever it has no
    word for is added at its end."""
    spec = decoder.blocks[0]
    rope = {key: getattr(spec.rope, key) for key in ROPE_KEYS.split()}
    text = (
        f"Decoder(vocab={decoder.vocab}, hidden={spec.hidden}, ffn={spec.ffn}, "
        f"blocks={len(decoder.blocks)}, heads={spec.heads}, kv_heads={spec.kv_heads}, "
        f"head_size={spec.head_size}, context={decoder.context}, epsilon={spec.epsilon}, "
        f"rope=Rope({', '.join(f'{key}={value}' for key, value in rope.items())}), "
        f"tied={decoder.tied}, qkv_bias={spec.qkv_bias}, relu={spec.activation == 'relu'}, "
        f"window={spec.window})"
    )
    spelled = {"window", "qkv_bias", "activation relu", *(f"rope.{key}" for key in rope)}
    return text + ("" if features(decoder) <= spelled else _stated(decoder))


def _stated(value: Any) -> str:
    """Without what is at its default, so that a new field changes no model's text."""
    if is_dataclass(value):
        pairs = ((key, getattr(value, key.name)) for key in fields(value))
        return _stated(tuple(f"{key.name}={_stated(v)}" for key, v in pairs if v != key.default))
    return f"({', '.join(map(_stated, value))})" if isinstance(value, tuple) else str(value)
