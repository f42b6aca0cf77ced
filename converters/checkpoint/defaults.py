"""Fill in the keys that a config.json omits with the defaults of transformers."""

from converters.checkpoint.shards import Folder, stored_tensors
from converters.config import Config
from converters.families.family import Family
from quantizers.model.decoder import Decoder
from quantizers.model.layers import Attention

KV_HEADS = "num_key_value_heads"
# The default of one of these gets a warning. A wrong default for any other key is caught by the
# tensors' shapes.
UNCHECKED = ("max_position_embeddings", "rms_norm_eps", "num_experts_per_tok")


def with_defaults(config: Config, family: Family) -> Config:
    """Apply the family's defaults, except a number of KV heads that does not divide the heads."""
    filled, kv_heads = config.with_defaults(**family.defaults), family.defaults.get(KV_HEADS)
    if kv_heads and filled.count("num_attention_heads") % kv_heads:
        return config.with_defaults(**{**family.defaults, KV_HEADS: None})
    return filled


def with_saved_kv_heads(config: Config, family: Family, decoder: Decoder, base: Folder) -> Config:
    """Take an omitted `num_key_value_heads` from the shape of `k_proj`.

    Older configs omit the key when it equals the number of attention heads, whatever the default of
    their class is now.
    """
    if KV_HEADS in config.values or KV_HEADS not in family.defaults:
        return config
    stored = stored_tensors(base) or {}
    rows = {tuple(t.shape[:1]) for name, t in stored.items() if ".self_attn.k_proj.weight" in name}
    for layer in decoder.layers(Attention):
        if (layer.heads * layer.head_size,) in rows:
            return config.with_defaults(**{KV_HEADS: layer.heads})
    return config


def default_warnings(config: Config, family: Family) -> list[str]:
    return [
        f"config.json has no {key}, so it is {family.defaults[key]}, as in transformers."
        for key in UNCHECKED
        if key in family.defaults and key not in config.values
    ]
