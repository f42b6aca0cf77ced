"""Test a tokenizer's components in a limited child process, before they run in this one.

A regular expression can backtrack for hours, and a chain of replacements can double a text's length
again and again.
"""

import json
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Encoding, Tokenizer

from converters.errors import InputError
from converters.limits import LimitError, run_limited
from converters.tokenizer.pre_tokenizer import probe_texts

COMPONENTS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
FIX = "Use the tokenizer of the model that this one was made from"
RUN_LENGTH, MAX_GROWTH = 100, 16
_CHECKED: set[str] = set()


def check_components(tokenizer_json: Mapping[str, Any], origin: Path) -> None:
    """Raise `InputError` if the components fail, are too slow, or lengthen texts too much."""
    components = {key: tokenizer_json.get(key) for key in COMPONENTS}
    model = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    serialized = json.dumps({**components, "model": model}, ensure_ascii=False)
    if serialized not in _CHECKED:
        run_limited(f"{origin}: tokenizing a short text", FIX, _run_components, serialized, origin)
        _CHECKED.add(serialized)


def safe_encode(backend: Tokenizer, text: str) -> Encoding:
    """Encode a text without the prefix, and turn a panic in tokenizers into `LimitError`.

    A pattern can still backtrack on a text unlike those that `check_components` used. The regex
    engine then stops at its own retry limit, which tokenizers reports by panicking.
    """
    try:
        return backend.encode(text, add_special_tokens=False)
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # the class cannot be imported
            raise
        raise LimitError(f"The tokenizer fails on {text!r:.60} ({error}). {FIX}.") from None


def _run_components(serialized: str, origin: Path) -> None:
    """Run the components on long runs of one unit followed by a different character.

    That is the kind of text on which a pattern backtracks.
    """
    non_ascii = sorted(set(serialized) - set(string.printable))[:RUN_LENGTH]
    units = (*string.printable, *non_ascii, "é", "中", "ab", "a ", "a1", "Aa", "the quick fox ")
    try:
        backend = Tokenizer.from_str(serialized)
        for text in (*(f"{unit * RUN_LENGTH}\1." for unit in units), *probe_texts()):
            sizes = [len(backend.encode(text))]
            sizes.append(len(backend.normalizer.normalize_str(text)) if backend.normalizer else 0)
            sizes.append(len(backend.decoder.decode([text])) if backend.decoder else 0)
            if max(sizes) > MAX_GROWTH * len(text):
                raise ValueError(f"it makes a text over {MAX_GROWTH} times as long")
    except BaseException as error:  # a pattern that exhausts its retries makes tokenizers panic
        raise InputError(f"{origin} cannot be read ({error!s:.200}). {FIX}.") from None
