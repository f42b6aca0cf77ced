"""Make a `Source` from config.json alone, which is enough to plan size, memory and time."""

from dataclasses import replace
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from converters.checkpoint.draft import describe_draft
from converters.checkpoint.generation_config import read_sampling
from converters.checkpoint.shards import Folder
from converters.checkpoint.source import Source, describe
from converters.checkpoint.vision import NO_PROCESSOR, describe_vision
from converters.checkpoint.weights import SavedWeights
from converters.config import read_config
from converters.families.multimodal import language_model
from converters.tokenizer.tokenizer import Tokenizer

WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx"}
WARNINGS = (
    "There are no weights here, so this plan uses config.json alone, and leaves out the "
    "tokenizer. A build needs the whole checkpoint.",
)


def is_config_only(folder: Folder) -> bool:
    suffixes = {suffix for name in folder.names() for suffix in Path(name).suffixes}
    return suffixes.isdisjoint(WEIGHT_SUFFIXES)


def config_only_source(folder: Folder, name: str) -> Source:
    full_config = read_config(folder.path)
    config = language_model(full_config)
    family, decoder = describe(full_config)
    tokenizer, weights = _placeholder_tokenizer(), SavedWeights(decoder)
    sampling = read_sampling([folder.path])
    vision = describe_vision(full_config, [folder.path], decoder.hidden)
    vision = vision and replace(vision, warnings=tuple({*vision.warnings} - {NO_PROCESSOR}))
    parts = vision, describe_draft(config, family, decoder)
    return Source(name, config, family, decoder, tokenizer, weights, WARNINGS, sampling, *parts)


def _placeholder_tokenizer() -> Tokenizer:
    """Return a tokenizer with one token for each byte, and an EOS token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>"])
    return Tokenizer(backend, (), (len(alphabet),), None, None, None, None)
