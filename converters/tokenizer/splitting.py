"""The rules by which byte-level vocabularies cut text into words, known by what they do."""

import itertools
from functools import cache

from tokenizers import Regex, Tokenizer, pre_tokenizers

# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
HIDDEN_BYTES = dict(enumerate((byte for byte in range(256) if byte not in _VISIBLE), start=0x100))

_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _GAPS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_letters(digits: str, letter: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letter.strip('[]')}\p{{N}}]+[\r\n]*"
    return "|".join([f"(?i:{_ENDINGS})", f"{_LEAD}{letter}+", digits, signs, _GAPS])


def _by_case(ending: str, digits: str) -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _GAPS])


# Each pattern cuts the pieces that the one before it left. They are spelled as their makers spell
# them, since onnxruntime-genai knows them by their spelling.
RULES = {
    "GPT-2": (_GPT2,),
    "SmolLM": (r"\p{N}", _GPT2),
    "Llama 3": (_by_letters(r"\p{N}{1,3}"),),
    "Qwen2": (_by_letters(r"\p{N}"),),
    "Qwen3.5": (_by_letters(r"\p{N}", r"[\p{L}\p{M}]"),),
    "GPT-4o": (_by_case(f"(?i:{_ENDINGS})?", r"\p{N}{1,3}"),),
    "Tekken": (_by_case("", r"\p{N}"),),
    "DeepSeek-Coder": (
        *("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+"),
        *("[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", r"\p{N}"),
    ),
}


def splitter_for(rule: str, alternating: bool = False) -> pre_tokenizers.PreTokenizer:
    """`alternating` inverts every other pattern, which changes no cut."""
    steps = [
        pre_tokenizers.Split(Regex(pattern), "isolated", invert=alternating and index % 2 == 1)
        for index, pattern in enumerate(RULES[rule])
    ]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*steps, as_bytes])


def rule_of(codec: Tokenizer) -> str | None:
    if not codec.pre_tokenizer:
        return None
    words = _words(codec.pre_tokenizer)
    return next((rule for rule in RULES if _known_words(rule) == words), None)


def split_alike(one: Tokenizer, other: Tokenizer) -> bool:
    """Whether both give their models the same words. A space at the start of a text is left out
    of it, since `match_engines_spacing` settles that."""

    def words(codec: Tokenizer, text: str) -> list[str]:
        text = codec.normalizer.normalize_str(text) if codec.normalizer else text
        cut = codec.pre_tokenizer.pre_tokenize_str(text) if codec.pre_tokenizer else [(text, 0)]
        return [word for word, _ in cut]

    return all(words(one, f"a{text}") == words(other, f"a{text}") for text in probe_texts())


@cache
def _known_words(rule: str) -> list[list[str]]:
    return _words(splitter_for(rule))


def _words(splitter: pre_tokenizers.PreTokenizer) -> list[list[str]]:
    return [[word for word, _ in splitter.pre_tokenize_str(text)] for text in probe_texts()]


def probe_texts() -> list[str]:
    """Return every three kinds of character in a row, and what rules count or spell out."""
    kinds = "aZÉ中あ한\u0301 \n\r\t\u30007²'./$🙂"
    endings = _ENDINGS.split("|")
    return [
        "".join(itertools.chain(*itertools.product(kinds, repeat=3))),
        *(f"it{ending}o" for ending in (*endings, *map(str.upper, endings))),
        *(character * 70 for character in kinds),
        "a".join(map(chr, range(0x300))),
    ]
