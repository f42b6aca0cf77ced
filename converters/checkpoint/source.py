"""Define `Source`, the validated form of a checkpoint that the rest of the pipeline uses."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from converters.checkpoint.defaults import default_warnings, with_defaults, with_saved_kv_heads
from converters.checkpoint.draft import Draft, describe_draft, with_draft_weights
from converters.checkpoint.generation_config import Sampling, read_sampling
from converters.checkpoint.model_card import Card
from converters.checkpoint.prequantized import Prequantized, dequantize
from converters.checkpoint.quantization_config import read_schemes
from converters.checkpoint.shards import Folder
from converters.checkpoint.tokenizer_files import read_tokenizer
from converters.checkpoint.vision import Vision, describe_vision, with_weights
from converters.checkpoint.weights import SavedWeights, read_weights
from converters.config import Config, read_config
from converters.errors import DeferError, InputError
from converters.families import family_of
from converters.families.family import Family
from converters.families.multimodal import language_model, may_tie
from converters.tokenizer.settings import read_settings
from converters.tokenizer.tokenizer import Tokenizer
from quantizers.model.decoder import Decoder
from quantizers.model.layers import Attention, MoE
from quantizers.model.names import role_of, unsliced

MAX_VOCAB_SIZE = 1 << 20
MAX_TOTAL_EXPERTS = 1 << 16


@dataclass(frozen=True, eq=False)
class Source:
    """This is a validated checkpoint with its adapter, if any. Its weights are read on demand."""

    name: str
    config: Config
    family: Family
    decoder: Decoder
    tokenizer: Tokenizer
    saved: SavedWeights
    warnings: tuple[str, ...]
    sampling: Sampling
    vision: Vision | None = None  # None unless the model is multimodal
    draft: Draft | None = None  # None unless the config has a draft head
    card: Card = field(default_factory=Card)

    @property
    def draft_source(self) -> "Source":
        """Return the draft head's block as a model of its own."""
        assert self.draft
        return replace(self, decoder=self.draft.saved.decoder, saved=self.draft.saved)

    @property
    def quantization(self) -> str:
        """Return how the weights are stored, such as "FP8" or "int4", or "" for floats."""
        return " and ".join(dict.fromkeys(scheme.name for scheme in self.saved.schemes))

    @property
    def adapted(self) -> frozenset[str]:
        """Return the keys of `saved.tensors` that the adapter changes."""
        return frozenset((*self.saved.updates, *self.saved.replaced))

    @property
    def without_adapter(self) -> "Source":
        tensors = {**self.saved.tensors, **self.saved.replaced}
        return replace(self, saved=replace(self.saved, tensors=tensors, updates={}, replaced={}))

    def weight(self, name: str) -> Tensor:
        """Return a tensor or an expert slice, dequantized and with the adapter merged.

        It may be a view of a memory-mapped file, so never write to it.
        """
        if name not in self.saved.tensors:
            return torch.cat([self._load(expert) for expert in self.decoder.slices_of(name)])
        return self._load(name)

    def _load(self, name: str) -> Tensor:
        tensor = dequantize(self.saved.tensors[name])
        if name in self.saved.updates:
            tensor = self.saved.updates[name].merge(tensor)
        if rewrite := self.family.rewrites.get(role_of(name)):
            tensor = rewrite(self.decoder, tensor)
        return tensor.float() if tensor.dtype == torch.float64 else tensor

    def derived_matrices(self) -> dict[str, torch.Size]:
        """Return the shapes of the matrices that `weight` has to compute on every call."""
        matrices = self.decoder.matrices()
        return {
            name: tensor.shape
            for name, tensor in self.saved.tensors.items()
            if isinstance(tensor, Prequantized)
            or (unsliced(name) in matrices and self._is_derived(name))
        }

    def _is_derived(self, name: str) -> bool:
        return name in self.saved.updates or role_of(name) in self.family.rewrites


def describe(config: Config, settings: Mapping[str, Any] | None = None) -> tuple[Family, Decoder]:
    """Return a config's family and decoder, or reject a model that cannot be converted.

    `settings` are the tokenizer's, which some families need to be told apart.
    """
    config = language_model(config)
    family = family_of(config, settings)
    read_schemes(config)  # this rejects a quantization method that cannot be read
    decoder = family.describe(with_defaults(config, family))
    for layer in set(decoder.layers(Attention)):
        if layer.heads % layer.kv_heads:
            raise config.error("the attention heads do not divide among the key/value heads")
        if (size := layer.rope.size) > layer.head_size or size % 2 or not decoder.global_rope.size:
            raise config.error(f"{size} channels of a head cannot be rotated in pairs")
    if decoder.vocab > MAX_VOCAB_SIZE:
        raise config.error(f"it has more than {MAX_VOCAB_SIZE:,} tokens")
    if sum(layer.num_experts for layer in decoder.layers(MoE)) > MAX_TOTAL_EXPERTS:
        raise config.error(f"it has more than {MAX_TOTAL_EXPERTS:,} experts in all")
    return family, decoder


def read_source(
    base: Folder,
    adapter: Folder | None,
    name: str,
    chat_template: str | None,
    defer_error: DeferError = nullcontext,
) -> Source:
    """Read and validate a checkpoint and its adapter.

    If `defer_error` holds back an error in the weights, the source has no weights, and serves only
    to run the remaining checks.
    """
    outer = read_config(base.path)
    config = language_model(outer)  # a multimodal model's config wraps its language model's
    folders = [folder.path for folder in (base, adapter) if folder]
    settings = {key: value for folder in folders for key, value in read_settings(folder).items()}
    family, decoder = describe(config, settings)
    weights = SavedWeights(decoder)
    with defer_error():
        _, decoder = describe(with_saved_kv_heads(config, family, decoder, base), settings)
        weights = read_weights(base, adapter, family, decoder, read_schemes(config), may_tie(outer))
    decoder, rows = weights.decoder, weights.decoder.vocab
    tokenizer, warnings = read_tokenizer(folders, settings, config, family, rows, chat_template)
    if tokenizer.size > rows and (weights.tensors or not adapter):
        fix = ", and save the adapter with save_embedding_layers=True" if adapter else ""
        raise InputError(
            f"{folders[-1]}: the tokenizer has {tokenizer.size} tokens but the embedding only "
            f"{rows} rows. Use the tokenizer that the model was trained with{fix}."
        )
    if vision := describe_vision(outer, folders, decoder.hidden):
        vision = with_weights(vision, base, adapter)
    if draft := describe_draft(config, family, decoder):
        draft = with_draft_weights(draft, base, family, read_schemes(config))
    notes = (*default_warnings(config, family), *warnings, *weights.warnings)
    sampling = read_sampling(folders)
    return Source(name, config, family, decoder, tokenizer, weights, notes, sampling, vision, draft)
