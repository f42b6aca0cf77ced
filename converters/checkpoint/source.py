"""The one checked value that the rest of the pipeline knows a checkpoint by."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from converters.checkpoint.sampling import Sampling, read_sampling
from converters.checkpoint.shards import Folder
from converters.checkpoint.tokenizer_files import read_tokenizer
from converters.checkpoint.weights import SavedWeights, read_weights
from converters.config import Config, read_config
from converters.errors import InputError, Noting
from converters.families import family_of
from converters.families.family import Family
from converters.tokenizer.settings import read_settings
from converters.tokenizer.tokenizer import Tokenizer
from quantizers.model.description import Decoder

MOST_TOKENS = 1 << 20


@dataclass(frozen=True)
class Source:
    name: str
    config: Config
    family: Family
    decoder: Decoder
    tokenizer: Tokenizer
    saved: SavedWeights
    warnings: tuple[str, ...]
    sampling: Sampling

    def weight(self, name: str) -> Tensor:
        """It may be a view of a mapped file: never write to it."""
        tensor = self.saved.tensors[name]
        if name in self.saved.updates:
            return self.saved.updates[name].merged(tensor)
        return tensor.float() if tensor.dtype == torch.float64 else tensor


def describe(config: Config, settings: Mapping[str, Any] | None = None) -> tuple[Family, Decoder]:
    """Refuse a model that cannot be converted. The tokenizer's settings may tell a family apart."""
    family = family_of(config, settings)
    decoder = family.describe(config)
    for spec in decoder.blocks:
        if spec.heads % spec.kv_heads:
            raise config.refuse("the attention heads do not divide among the key/value heads")
        if not 0 < spec.rope.size <= spec.head_size or spec.rope.size % 2:
            raise config.refuse(f"{spec.rope.size} channels of a head cannot be rotated in pairs")
    if decoder.vocab > MOST_TOKENS:
        raise config.refuse(f"it has more than {MOST_TOKENS:,} tokens")
    return family, decoder


def read_source(
    base: Folder,
    adapter: Folder | None,
    name: str,
    chat_template: str | None,
    noting: Noting = nullcontext,
) -> Source:
    """Where `noting` lets faulty weights pass, the source has none, and serves for other checks."""
    config = read_config(base.path)
    folders = [folder.path for folder in (base, adapter) if folder]
    settings = {key: value for folder in folders for key, value in read_settings(folder).items()}
    family, decoder = describe(config, settings)
    weights = SavedWeights(decoder)
    with noting():
        weights = read_weights(base, adapter, family, decoder)
    decoder = weights.decoder
    tokenizer, warnings = read_tokenizer(
        folders, settings, config, family, decoder.vocab, chat_template
    )
    if tokenizer.size > decoder.vocab and (weights.tensors or not adapter):
        cure = ", and save the adapter with save_embedding_layers=True" if adapter else ""
        raise InputError(
            f"{folders[-1]}: the tokenizer has {tokenizer.size} tokens but the embedding only "
            f"{decoder.vocab} rows. Use the tokenizer that the model was trained with{cure}."
        )
    notes, sampling = (*warnings, *weights.warnings), read_sampling(folders)
    return Source(name, config, family, decoder, tokenizer, weights, notes, sampling)
