"""What sets one family of checkpoints apart from the others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from converters.config import Config
from quantizers.model.description import Decoder

MOST_BLOCKS = 1024


@dataclass(frozen=True)
class Family:
    name: str
    model_type: str
    describe: Callable[[Config], Decoder]
    # Checkpoint names and the decoder's tensors that each holds, stacked by rows. {} is the block.
    tensors: Mapping[str, tuple[str, ...]]
    architecture: str  # what llama.cpp and onnxruntime-genai call it
    plain_type: str | None = None  # a model_type with no remote code, if not the architecture
    stop_tokens: tuple[str, ...] = ()  # those in the vocabulary end a reply, whatever configs say
    extra_tokens: tuple[str, ...] = ()  # special tokens that follow the base vocabulary
    prefix: tuple[str, ...] | None = None  # starts every input; None: as the tokenizer's files say
    templates: Mapping[str, str] = field(default_factory=dict)  # that a recipe can name
    respelled: Callable[[str], str] = str  # a chat template, in our spelling of the tokens
