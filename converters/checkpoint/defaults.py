"""Keys that a config.json omits, and for which transformers has a default."""

from converters.checkpoint.shards import Folder, stored_tensors
from converters.config import Config
from converters.families.family import Family
from quantizers.model.decoder import Decoder
from quantizers.model.layers.attention import Attention

KV_HEADS = "num_key_value_heads"
# A wrong value of any other key shows in the tensors' shapes.
UNCHECKED = ("max_position_embeddings", "rms_norm_eps", "num_experts_per_tok")


def with_defaults(config: Config, family: Family) -> Config:
    filled = config.with_defaults(**family.defaults)
    if (
        KV_HEADS in family.defaults
        and filled.count("num_attention_heads") % family.defaults[KV_HEADS]
    ):
        return config.with_defaults(**{**family.defaults, KV_HEADS: None})
    return filled


def with_saved_kv_heads(config: Config, family: Family, decoder: Decoder, base: Folder) -> Config:
    """Older configs omit the key when there is one for each attention head, whatever the class's
    default is. So the tensors decide."""
    if KV_HEADS in config.values or KV_HEADS not in family.defaults:
        return config
    heads, stored = decoder.common(Attention, "heads"), stored_tensors(base) or {}
    keys = (tensor for name, tensor in stored.items() if ".self_attn.k_proj.weight" in name)
    rows = {(heads * layer.head_size,) for layer in decoder.layers(Attention)}
    if any(tuple(tensor.shape[:1]) in rows for tensor in keys):
        return config.with_defaults(**{KV_HEADS: heads})
    return config


def default_warnings(config: Config, family: Family) -> list[str]:
    return [
        f"config.json has no {key}, so it is {family.defaults[key]}, as in transformers."
        for key in UNCHECKED
        if key in family.defaults and key not in config.values
    ]
