"""Correct known mistakes in published tokenizers."""

from collections.abc import Collection
from hashlib import sha256

from tokenizers import Tokenizer

from converters.tokenizer.pre_tokenizer import identify_pre_tokenizer, make_pre_tokenizer
from converters.tokenizer.vocabulary import token_strings, without_added

# These identify Mistral's Tekken vocabulary. They skip the special tokens, which vary by model.
TEKKEN_IDS = range(1000, 1 << 17)
TEKKEN_DIGEST = "8b671978c0f6af659382c0ee6f7cb01f20c4eaf3f02d8fbb7bc1764980aba056"
TEKKEN_WARNING = (
    "tokenizer.json has Mistral's Tekken vocabulary with Llama 3's pre-tokenizer, by a mistake of "
    "its publisher. The artifacts get Tekken's pre-tokenizer, as in Mistral's own tokenizer."
)


def fix_tekken_pre_tokenizer(backend: Tokenizer) -> list[str]:
    """Fix, in place, a Tekken vocabulary that has Llama 3's pre-tokenizer. Return warnings."""
    if backend.get_vocab_size(with_added_tokens=False) != TEKKEN_IDS.stop:
        return []
    vocabulary = " ".join(token_strings(backend, TEKKEN_IDS))
    is_tekken = sha256(vocabulary.encode()).hexdigest() == TEKKEN_DIGEST
    if not is_tekken or identify_pre_tokenizer(backend) != "Llama 3":
        return []
    backend.pre_tokenizer = make_pre_tokenizer("Tekken")
    return [TEKKEN_WARNING]


def drop_unembedded(backend: Tokenizer, tokens: Collection[str], embedding_rows: int) -> Tokenizer:
    """Drop the tokens that have no embedding row, if all of them are among `tokens`.

    They are the last ids, so no other id changes.
    """
    overflow = token_strings(backend, range(embedding_rows, backend.get_vocab_size()))
    return without_added(backend, overflow) if set(overflow) <= set(tokens) else backend
