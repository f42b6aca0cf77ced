"""What sets one family of checkpoints apart from the others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from converters.config import Config
from quantizers.model.decoder import Decoder

MOST_BLOCKS = 1024

Rewrite = Callable[[Decoder, Tensor], Tensor]


@dataclass(frozen=True)
class Family:
    name: str
    model_type: str
    describe: Callable[[Config], Decoder]
    # Checkpoint names and the decoder's tensors that each holds, stacked by rows. The first {} is
    # the block, and a second the expert.
    tensors: Mapping[str, tuple[str, ...]]
    plain_class: str  # in transformers, less ForCausalLM
    # What that class assumes for keys that config.json omits, beyond those that `describe` knows.
    defaults: Mapping[str, float] = field(default_factory=dict)
    plain_type: str | None = None  # that class's model_type, if not the family's
    own_keys: tuple[str, ...] = ()  # of config.json, which that class reads beyond Llama's
    wrapper: str | None = None  # the model_type of multimodal models around it
    aliases: Mapping[str, str] = field(default_factory=dict)  # other spellings within names
    rewrites: Mapping[str, Rewrite] = field(default_factory=dict)  # from a part as saved, to ours
    stop_tokens: tuple[str, ...] = ()  # those in the vocabulary end a reply, whatever configs say
    extra_tokens: tuple[str, ...] = ()  # special tokens that follow the base vocabulary
    rowless_tokens: tuple[str, ...] = ()  # left out where the embedding ends before them
    splitting: str | None = None  # the rule in its code, if its vocabulary is a tiktoken list
    prefix: tuple[str, ...] | None = None  # starts every input; None: as the tokenizer's files say
    templates: Mapping[str, str] = field(default_factory=dict)  # that a recipe can name
    respelled: Callable[[str], str] = str  # a chat template, in our spelling of the tokens


def size_defaults(*values: float, **others: float) -> dict[str, float]:
    """Name a class's defaults, which come in this order."""
    keys = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    more = ("num_attention_heads", "max_position_embeddings", "rms_norm_eps")
    return dict(zip(keys + more, values, strict=True)) | others


def plus_one(decoder: Decoder, gain: Tensor) -> Tensor:
    """For norms that multiply by 1 + w."""
    return 1 + gain.float()
