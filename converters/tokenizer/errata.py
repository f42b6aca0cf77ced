"""Mistakes in published vocabularies."""

from collections.abc import Collection
from hashlib import sha256

from tokenizers import Tokenizer

from converters.tokenizer.splitting import rule_of, splitter_for
from converters.tokenizer.vocabulary import spellings_of, without_added

# Mistral's Tekken vocabulary, less the special tokens, which each model names anew.
TEKKEN_IDS = range(1000, 1 << 17)
TEKKEN_DIGEST = "8b671978c0f6af659382c0ee6f7cb01f20c4eaf3f02d8fbb7bc1764980aba056"
WRONG_RULE = (
    "tokenizer.json has Mistral's Tekken vocabulary with Llama 3's rule for splitting text, a "
    "mistake of its publisher. The artifacts get Tekken's rule, as Mistral's own tokenizer has it."
)


def mend_splitting(codec: Tokenizer) -> list[str]:
    """Returns warnings."""
    if codec.get_vocab_size(with_added_tokens=False) != TEKKEN_IDS.stop:
        return []
    words = " ".join(spellings_of(codec, TEKKEN_IDS))
    if sha256(words.encode()).hexdigest() != TEKKEN_DIGEST or rule_of(codec) != "Llama 3":
        return []
    codec.pre_tokenizer = splitter_for("Tekken")
    return [WRONG_RULE]


def without_rowless(codec: Tokenizer, spellings: Collection[str], rows: int) -> Tokenizer:
    """Less those of these tokens that lie past the embedding's end. No other id moves."""
    last = spellings_of(codec, range(rows, codec.get_vocab_size()))
    return without_added(codec, last) if set(last) <= set(spellings) else codec
