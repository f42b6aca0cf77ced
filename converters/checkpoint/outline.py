"""A source of which there is only config.json: enough to plan its size, memory and time."""

from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from converters.checkpoint.sampling import read_sampling
from converters.checkpoint.shards import Folder
from converters.checkpoint.source import Source, describe
from converters.checkpoint.weights import SavedWeights
from converters.config import read_config
from converters.families import language_model
from converters.tokenizer.tokenizer import Tokenizer

WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx"}
CONFIG_ONLY = (
    "There are no weights here, so this plan goes by config.json alone, and leaves out the "
    "tokenizer. A build needs the whole checkpoint."
)


def is_outline(folder: Folder) -> bool:
    suffixes = {suffix for name in folder.names() for suffix in Path(name).suffixes}
    return suffixes.isdisjoint(WEIGHT_SUFFIXES)


def outlined_source(folder: Folder, name: str) -> Source:
    whole = read_config(folder.path)
    config, (family, decoder) = language_model(whole), describe(whole)
    weights, sampling = SavedWeights(decoder), read_sampling([folder.path])
    tokenizer, notes, multimodal = _bytewise_tokenizer(), (CONFIG_ONLY,), config is not whole
    return Source(name, config, family, decoder, tokenizer, weights, notes, sampling, multimodal)


def _bytewise_tokenizer() -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    codec = tokenizers.Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    codec.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    codec.decoder = decoders.ByteLevel()
    codec.add_special_tokens(["<|endoftext|>"])
    return Tokenizer(codec, (), (len(alphabet),), None, None, None, None)
