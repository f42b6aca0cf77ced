"""The one checked value that the rest of the pipeline knows a checkpoint by."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from converters.checkpoint.config import Config, read_config
from converters.checkpoint.shards import decoder_tensors, map_shard, weight_files
from converters.checkpoint.tokenizer import Tokenizer, read_tokenizer
from converters.errors import InputError
from converters.families import family_of
from converters.families.family import Family
from converters.tensors import all_finite
from quantizers.decoder import Decoder, Tick

MOST_BLOCKS = 1024


@dataclass(frozen=True)
class Source:
    name: str
    family: Family
    decoder: Decoder
    tokenizer: Tokenizer
    tensors: Mapping[str, Tensor]  # views of mapped files: never write to them
    files: tuple[Path, ...]  # that hold the weights
    warnings: tuple[str, ...]

    def weight(self, name: str) -> Tensor:
        return self.tensors[name]


def check_values(source: Source, tick: Tick) -> None:
    """Rounding would turn a NaN into an ordinary code, and the file would look sound."""
    for name, tensor in source.tensors.items():
        if not all_finite(tensor):
            raise InputError(
                f"{source.name}: {name} has values that are not finite. The checkpoint is "
                "damaged: download or save it again."
            )
        tick()


def describe(config: Config) -> tuple[Family, Decoder]:
    """Refuse, from the config alone, a model that cannot be converted."""
    family = family_of(config)
    decoder = family.describe(config)
    if decoder.heads % decoder.kv_heads:
        raise config.refuse("the attention heads do not divide among the key/value heads")
    if not 0 < decoder.rope.size <= decoder.head_size or decoder.rope.size % 2:
        raise config.refuse(f"{decoder.rope.size} channels of a head cannot be rotated in pairs")
    if decoder.blocks > MOST_BLOCKS:
        raise config.refuse(f"it has more than {MOST_BLOCKS} layers")
    return family, decoder


def open_source(folder: Path, name: str, chat_template: str | None = None) -> Source:
    config = read_config(folder)
    family, decoder = describe(config)
    tokenizer, warnings = read_tokenizer(folder, config, family, decoder.vocab, chat_template)
    if tokenizer.size > decoder.vocab:
        raise InputError(
            f"{folder}: the tokenizer has {tokenizer.size} tokens but the embedding only "
            f"{decoder.vocab} rows. Use the tokenizer that the model was trained with."
        )

    files = weight_files(folder)
    stored = {key: tensor for path in files for key, tensor in map_shard(path).items()}
    stored_as = {parts: key for key, parts in family.tensors.items()}
    head, embedding = stored.get(stored_as["head",]), stored.get(stored_as["embedding",])
    if decoder.tied and head is not None and embedding is not None and not head.equal(embedding):
        decoder = replace(decoder, tied=False)
        warnings.append(
            "config.json ties the head to the embedding, but they differ; both are kept."
        )
    tensors = decoder_tensors(stored, family.tensors, decoder, folder)
    return Source(name, family, decoder, tokenizer, tensors, tuple(files), tuple(warnings))
