"""Trying the steps around a tokenizer's model within limits, before they run in our own process.

A regular expression may backtrack for hours, and a chain of replacements may double a text over and
over.
"""

import json
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Encoding, Tokenizer

from converters.errors import InputError
from converters.limits import LimitError, limited
from converters.tokenizer.splitting import probe_texts

STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
CURE = "Use the tokenizer of the model that this one was made from"
RUN, MOST_GROWTH = 100, 16
_PASSED: set[str] = set()


def try_steps(saved: Mapping[str, Any], origin: Path) -> None:
    """`saved` has the steps as tokenizer.json spells them."""
    steps = {key: saved.get(key) for key in STEPS}
    model = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    spec = json.dumps({**steps, "model": model}, ensure_ascii=False)
    if spec not in _PASSED:
        limited(f"{origin}: preparing a short text", CURE, _run_steps, spec, str(origin))
        _PASSED.add(spec)


def encoded(codec: Tokenizer, text: str) -> Encoding:
    """Encode with no prefix. On a text that the trial had nothing like, a pattern is stopped
    by its engine's own limit on retries, which tokenizers reports by a panic."""
    try:
        return codec.encode(text, add_special_tokens=False)
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # it cannot be imported
            raise
        raise LimitError(f"The tokenizer fails on {text!r:.60} ({error}). {CURE}.") from None


def _run_steps(spec: str, origin: str) -> None:
    """Backtracking shows on a run of what a pattern repeats, followed by something else."""
    own = sorted(set(spec) - set(string.printable))[:RUN]
    units = (*string.printable, *own, "é", "中", "ab", "a ", "a1", "Aa", "the quick fox ")
    try:
        codec = Tokenizer.from_str(spec)
        for text in (*(f"{unit * RUN}\1." for unit in units), *probe_texts()):
            sizes = [len(codec.encode(text))]
            sizes.append(len(codec.normalizer.normalize_str(text)) if codec.normalizer else 0)
            sizes.append(len(codec.decoder.decode([text])) if codec.decoder else 0)
            if max(sizes) > MOST_GROWTH * len(text):
                raise ValueError(f"it makes a text over {MOST_GROWTH} times as long")
    except BaseException as error:  # a pattern that exhausts its retries makes tokenizers panic
        raise InputError(f"{origin} cannot be read ({error!s:.200}). {CURE}.") from None
