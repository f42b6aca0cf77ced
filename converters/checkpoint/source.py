"""The one checked value that the rest of the pipeline knows a checkpoint by."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from converters.checkpoint.adapter import Update
from converters.checkpoint.config import Config, read_config
from converters.checkpoint.sampling import Sampling, read_sampling
from converters.checkpoint.settings import read_settings
from converters.checkpoint.shards import Folder
from converters.checkpoint.tokenizer import Tokenizer
from converters.checkpoint.tokenizer_files import read_tokenizer
from converters.checkpoint.weights import Weights, read_weights
from converters.errors import InputError, Noting
from converters.families import family_of
from converters.families.family import Family
from quantizers.decoder import Decoder

MOST_BLOCKS = 1024
MOST_TOKENS = 1 << 20


@dataclass(frozen=True)
class Source:
    name: str
    family: Family
    decoder: Decoder
    tokenizer: Tokenizer
    tensors: Mapping[str, Tensor]  # views of mapped files: never write to them
    updates: Mapping[str, Update]  # an adapter's
    files: tuple[Path, ...]  # that decide the weights
    warnings: tuple[str, ...]
    sampling: Sampling

    def weight(self, name: str) -> Tensor:
        tensor = self.tensors[name]
        if name in self.updates:
            return self.updates[name].merged(tensor)
        return tensor.float() if tensor.dtype == torch.float64 else tensor


def describe(config: Config, settings: Mapping[str, Any] | None = None) -> tuple[Family, Decoder]:
    """Refuse a model that cannot be converted. The tokenizer's settings may tell a family apart."""
    family = family_of(config, settings)
    decoder = family.describe(config)
    if decoder.heads % decoder.kv_heads:
        raise config.refuse("the attention heads do not divide among the key/value heads")
    if not 0 < decoder.rope.size <= decoder.head_size or decoder.rope.size % 2:
        raise config.refuse(f"{decoder.rope.size} channels of a head cannot be rotated in pairs")
    if decoder.blocks > MOST_BLOCKS or decoder.vocab > MOST_TOKENS:
        raise config.refuse(f"it has more than {MOST_BLOCKS} layers or {MOST_TOKENS:,} tokens")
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
    weights = Weights(decoder)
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
    held = (weights.tensors, weights.updates, weights.files)
    notes = (*warnings, *weights.warnings)
    return Source(name, family, decoder, tokenizer, *held, notes, read_sampling(folders))
