"""A `Family` says how to read one kind of Hugging Face checkpoint. It knows no file format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from converters.config import Config
from quantizers.model.decoder import Decoder

MAX_BLOCKS = 1024
SIZE_KEYS = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
SIZE_KEYS += ["num_attention_heads", "max_position_embeddings", "rms_norm_eps"]

Rewrite = Callable[[Decoder, Tensor], Tensor]


@dataclass(frozen=True)
class Family:
    name: str
    model_type: str
    describe: Callable[[Config], Decoder]
    # This maps each name in a checkpoint to the roles of the tensors that it stacks by rows. The
    # first {} stands for the block, and a second one for the expert.
    tensors: Mapping[str, tuple[str, ...]]
    hf_class: str  # the class in transformers, without "ForCausalLM"
    # That class assumes these values for keys that config.json omits. `describe` may know more.
    defaults: Mapping[str, float] = field(default_factory=dict)
    plain_type: str | None = None  # that class's model_type, if it differs from the family's
    own_keys: tuple[str, ...] = ()  # the config keys that the class reads and Llama's does not
    # This gives further keys for an exported graph's config.json, where copies would not do.
    exported_keys: Callable[[Decoder], Mapping[str, Any]] = lambda _: {}
    # These are other names of its modules. One that maps to "" is left out of a tensor's name.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # These convert a saved tensor, by its role, to the form that our layers compute with.
    rewrites: Mapping[str, Rewrite] = field(default_factory=dict)
    stop_tokens: tuple[str, ...] = ()  # tokens that end a reply, even if no config lists them
    extra_tokens: tuple[str, ...] = ()  # special tokens that follow the base vocabulary
    rowless_tokens: tuple[str, ...] = ()  # tokens to drop if the embedding has no row for them
    splitting: str | None = None  # the pre-tokenizer's name, if the vocabulary is a tiktoken file
    prefix: tuple[str, ...] | None = None  # tokens that start every input; None: as the files say
    templates: Mapping[str, str] = field(default_factory=dict)  # chat templates, for recipes
    renamed_tokens: Callable[[str], str] = str  # a correction of the checkpoint's chat template
    has_draft: bool = False  # its checkpoints may hold a draft head
    chat_only: bool = False  # with a chat template, it predicts text well only within a reply


def size_defaults(*values: float, **others: float) -> dict[str, float]:
    """Return the defaults of a config class. The positional values are those of SIZE_KEYS."""
    return dict(zip(SIZE_KEYS, values, strict=True)) | others


def plus_one(decoder: Decoder, weight: Tensor) -> Tensor:
    """Convert the weight of a norm that multiplies by 1 + w."""
    return 1 + weight.float()
