"""The one checked value that the rest of the pipeline knows a checkpoint by."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from converters.checkpoint.card import Card
from converters.checkpoint.coded import Coded, decoded
from converters.checkpoint.defaults import default_warnings, with_defaults, with_saved_kv_heads
from converters.checkpoint.sampling import Sampling, read_sampling
from converters.checkpoint.schemes import read_schemes
from converters.checkpoint.shards import Folder
from converters.checkpoint.tokenizer_files import read_tokenizer
from converters.checkpoint.weights import SavedWeights, read_weights
from converters.config import Config, read_config
from converters.errors import InputError, Noting
from converters.families import family_of, language_model, may_tie
from converters.families.family import Family
from converters.tokenizer.settings import read_settings
from converters.tokenizer.tokenizer import Tokenizer
from quantizers.model.decoder import Decoder
from quantizers.model.layers.attention import Attention
from quantizers.model.layers.moe import MoE
from quantizers.model.names import role_of, unsliced

MOST_TOKENS = 1 << 20
MOST_EXPERTS_IN_ALL = 1 << 16
TEXT_ONLY = "Only the language model is converted. Vision is left out, so the files take no images."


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
    multimodal: bool = False  # and this is only its language model
    card: Card = field(default_factory=Card)

    @property
    def quantization(self) -> str:
        """How the checkpoint is stored, such as "FP8" or "int4". It is empty for float weights."""
        return " and ".join(dict.fromkeys(scheme.name for scheme in self.saved.schemes))

    @property
    def adapted(self) -> frozenset[str]:
        """The keys of `saved.tensors` that an adapter changes."""
        return frozenset((*self.saved.updates, *self.saved.replaced))

    @property
    def without_adapter(self) -> "Source":
        tensors = {**self.saved.tensors, **self.saved.replaced}
        return replace(self, saved=replace(self.saved, tensors=tensors, updates={}, replaced={}))

    def weight(self, name: str) -> Tensor:
        """A tensor or a piece of one. It may be a view of a mapped file: never write to it."""
        if name not in self.saved.tensors:
            return torch.cat([self._piece(each) for each in self.decoder.slices_of(name)])
        return self._piece(name)

    def _piece(self, name: str) -> Tensor:
        tensor = decoded(self.saved.tensors[name])
        if name in self.saved.updates:
            tensor = self.saved.updates[name].merged(tensor)
        if rewrite := self.family.rewrites.get(role_of(name)):
            tensor = rewrite(self.decoder, tensor)
        return tensor.float() if tensor.dtype == torch.float64 else tensor

    def derived_matrices(self) -> dict[str, torch.Size]:
        """Those that `weight` computes anew each time."""
        matrices = self.decoder.matrices()
        return {
            name: tensor.shape
            for name, tensor in self.saved.tensors.items()
            if unsliced(name) in matrices
            and (
                isinstance(tensor, Coded)
                or name in self.saved.updates
                or role_of(name) in self.family.rewrites
            )
        }


def describe(config: Config, settings: Mapping[str, Any] | None = None) -> tuple[Family, Decoder]:
    """Refuse a model that cannot be converted. The tokenizer's settings may tell a family apart."""
    config = language_model(config)
    family = family_of(config, settings)
    read_schemes(config)
    decoder = family.describe(with_defaults(config, family))
    for layer in set(decoder.layers(Attention)):
        if layer.heads % layer.kv_heads:
            raise config.refuse("the attention heads do not divide among the key/value heads")
        if (size := layer.rope.size) > layer.head_size or size % 2 or not decoder.global_rope.size:
            raise config.refuse(f"{size} channels of a head cannot be rotated in pairs")
    if decoder.vocab > MOST_TOKENS:
        raise config.refuse(f"it has more than {MOST_TOKENS:,} tokens")
    if sum(layer.num_experts for layer in decoder.layers(MoE)) > MOST_EXPERTS_IN_ALL:
        raise config.refuse(f"it has more than {MOST_EXPERTS_IN_ALL:,} experts in all")
    return family, decoder


def read_source(
    base: Folder,
    adapter: Folder | None,
    name: str,
    chat_template: str | None,
    noting: Noting = nullcontext,
) -> Source:
    """Where `noting` lets faulty weights pass, the source has none, and serves for other checks."""
    whole = read_config(base.path)
    config = language_model(whole)
    folders = [folder.path for folder in (base, adapter) if folder]
    settings = {key: value for folder in folders for key, value in read_settings(folder).items()}
    family, decoder = describe(config, settings)
    weights = SavedWeights(decoder)
    with noting():
        _, decoder = describe(with_saved_kv_heads(config, family, decoder, base), settings)
        weights = read_weights(base, adapter, family, decoder, read_schemes(config), may_tie(whole))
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
    multimodal, sampling = config is not whole, read_sampling(folders)
    notes = (
        *[TEXT_ONLY] * multimodal,
        *default_warnings(config, family),
        *warnings,
        *weights.warnings,
    )
    return Source(name, config, family, decoder, tokenizer, weights, notes, sampling, multimodal)
