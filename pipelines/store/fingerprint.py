"""A manifest's fingerprint hashes this description of the network, beside the weights.

Stored and published builds know their model by it, so manifest schema 1 fixes its spelling: a block
is one flat list of the keys below. A layer's field that schema 1 lacks is added under its own name,
and only when it is not at its default, so a new field changes no model's fingerprint.
"""

from dataclasses import fields, is_dataclass
from typing import Any

from quantizers.model.decoder import Block, Decoder
from quantizers.model.features import features
from quantizers.model.layers import MLP, Attention, GatedDeltaNet, MoE

ROPE_KEYS = "base size interleaved divisors long_divisors short_context amplitude"
BLOCK_KEYS = (
    "hidden epsilon heads kv_heads head_size rope ffn window qkv_bias activation o_bias ffn_bias "
    "qk_norm post_norms attention_scale score_cap output_gate residual_scale experts recurrence"
)
STORED_NAMES = {"intermediate": "ffn", "post_norm": "post_norms", "conv_kernel": "reach"}
STORED_NAMES |= {"num_experts": "count", "top_k": "used", "shared_expert": "shared"}
STORED_NAMES |= {"raw_routing_weights": "raw_shares"}
# These kinds keep their own fields under one key.
NESTED = {MoE: "experts", GatedDeltaNet: "recurrence"}


def network_text(decoder: Decoder) -> str:
    """Describe the first block, and then every block if the model has more than Llama's keys."""
    first = _block_keys(decoder, decoder.blocks[0])
    sizes = ", ".join(f"{key}={first.get(key)}" for key in ("heads", "kv_heads", "head_size"))
    rope = {key: getattr(first.get("rope"), key, None) for key in ROPE_KEYS.split()}
    text = (
        f"Decoder(vocab={decoder.vocab}, hidden={decoder.hidden}, ffn={first.get('ffn')}, "
        f"blocks={len(decoder.blocks)}, {sizes}, context={decoder.context}, "
        f"epsilon={first['epsilon']}, rope=Rope{_text(rope, nested=False)}, "
        f"tied={decoder.tied}, qkv_bias={'qkv_bias' in first}, "
        f"relu={first.get('activation') == 'relu'}, window={first.get('window')})"
    )
    covered = {"window", "qkv_bias", "activation relu", *(f"rope.{key}" for key in rope)}
    if features(decoder) <= covered:
        return text
    blocks = tuple(_block_keys(decoder, block) for block in decoder.blocks)
    return text + _text(_changed(decoder) | {"blocks": blocks})


def _block_keys(decoder: Decoder, block: Block) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for layer in block:
        own = _changed(layer)
        if isinstance(layer, GatedDeltaNet):  # schema 1 gives such a block the model's attention
            keys |= _changed(decoder.layers(Attention)[0])
        if type(layer) in NESTED:
            inherited = _changed(layer, fields(type(layer).__bases__[0]))
            own = inherited | {NESTED[type(layer)]: {k: own[k] for k in own if k not in inherited}}
        elif type(layer) not in (Attention, MLP):
            own = {"epsilon": layer.epsilon, type(layer).__name__: own}
        keys |= own
    return {key: keys[key] for key in BLOCK_KEYS.split() if key in keys} | keys


def _changed(value: Any, chosen: Any = None) -> dict[str, Any]:
    """Return the fields of a dataclass that are not at their defaults, by their stored names."""
    pairs = ((field, getattr(value, field.name)) for field in chosen or fields(value))
    return {STORED_NAMES.get(f.name, f.name): each for f, each in pairs if each != f.default}


def _text(value: Any, nested: bool = True) -> str:
    if is_dataclass(value):
        value = _changed(value)
    if isinstance(value, dict):
        value = tuple(f"{key}={_text(each) if nested else each}" for key, each in value.items())
    return f"({', '.join(map(_text, value))})" if isinstance(value, tuple) else str(value)
