"""Define the known pre-tokenizers of byte-level BPE, and identify one by how it splits text."""

import itertools
from functools import cache

from tokenizers import Regex, Tokenizer, pre_tokenizers

# As in GPT-2's `bytes_to_unicode`, a byte-level vocabulary writes a visible Latin-1 byte as itself,
# and the other bytes as characters from U+0100 on. The table maps those back.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
CHAR_TO_BYTE = dict(enumerate((byte for byte in range(256) if byte not in _VISIBLE), start=0x100))

_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEADING, _WHITESPACE = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _letter_run_pattern(digits: str, letter: str = r"\p{L}") -> str:
    punctuation = rf" ?[^\s{letter.strip('[]')}\p{{N}}]+[\r\n]*"
    return f"(?i:{_CONTRACTIONS})|{_LEADING}{letter}+|{digits}|{punctuation}|{_WHITESPACE}"


def _case_change_pattern(suffix: str, digits: str) -> str:
    words = [_LEADING + word + suffix for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _WHITESPACE])


_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# A pre-tokenizer's patterns are applied in order. Each must be character for character as its
# authors published it, since onnxruntime-genai recognises patterns by their text.
PRE_TOKENIZERS = {
    "GPT-2": (_GPT2,),
    "SmolLM": (r"\p{N}", _GPT2),
    "Llama 3": (_letter_run_pattern(r"\p{N}{1,3}"),),
    "Qwen2": (_letter_run_pattern(r"\p{N}"),),
    "Qwen3.5": (_letter_run_pattern(r"\p{N}", r"[\p{L}\p{M}]"),),
    "GPT-4o": (_case_change_pattern(f"(?i:{_CONTRACTIONS})?", r"\p{N}{1,3}"),),
    "Tekken": (_case_change_pattern("", r"\p{N}"),),
    "DeepSeek-Coder": ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}"),
}


def make_pre_tokenizer(name: str, alternating: bool = False) -> pre_tokenizers.PreTokenizer:
    """Build a known pre-tokenizer.

    `alternating` sets `invert` on every other pattern, which does not change the splits.
    """
    steps = [
        pre_tokenizers.Split(Regex(pattern), "isolated", invert=alternating and index % 2 == 1)
        for index, pattern in enumerate(PRE_TOKENIZERS[name])
    ]
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*steps, byte_level])


def identify_pre_tokenizer(backend: Tokenizer) -> str | None:
    """Return the name of the known pre-tokenizer that splits text as this one does, if any."""
    if not backend.pre_tokenizer:
        return None
    splits = [_split(backend.pre_tokenizer, text) for text in probe_texts()]
    return next((name for name in PRE_TOKENIZERS if _expected_splits(name) == splits), None)


def split_alike(first: Tokenizer, second: Tokenizer) -> bool:
    """Return whether two tokenizers normalize and pre-tokenize text into the same words.

    A space at the start of a text is not compared, since `match_engines_spacing` decides that.
    """

    def words(backend: Tokenizer, text: str) -> list[str]:
        text = backend.normalizer.normalize_str(text) if backend.normalizer else text
        return _split(backend.pre_tokenizer, text) if backend.pre_tokenizer else [text]

    return all(words(first, f"a{text}") == words(second, f"a{text}") for text in probe_texts())


def _split(pre_tokenizer: pre_tokenizers.PreTokenizer, text: str) -> list[str]:
    return [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]


@cache
def _expected_splits(name: str) -> list[list[str]]:
    pre_tokenizer = make_pre_tokenizer(name)
    return [_split(pre_tokenizer, text) for text in probe_texts()]


def probe_texts() -> list[str]:
    """Return texts that tell pre-tokenizers apart.

    They have every triple of character classes, the English contractions, long runs of one
    character, and the first 768 code points.
    """
    characters = "aZÉ中あ한\u0301 \n\r\t\u30007²'./$🙂"
    suffixes = _CONTRACTIONS.split("|")
    return [
        "".join(itertools.chain(*itertools.product(characters, repeat=3))),
        *(f"it{suffix}o" for suffix in (*suffixes, *map(str.upper, suffixes))),
        *(character * 70 for character in characters),
        "a".join(map(chr, range(0x300))),
    ]
