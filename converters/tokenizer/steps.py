"""Trying the steps around a tokenizer's model within limits, before they run in our own process.

A regular expression may backtrack for hours, and a chain of replacements may double a text over and
over.
"""

import json
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from converters.errors import InputError
from converters.limits import limited

STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
CURE = "Use the tokenizer of the model that this one was made from"
RUN, MOST_GROWTH = 100, 16


def try_steps(saved: Mapping[str, Any], origin: Path) -> None:
    """`saved` has the steps as tokenizer.json spells them."""
    steps = {key: saved.get(key) for key in STEPS}
    limited(f"{origin}: preparing a short text", CURE, _run_steps, steps, str(origin))


def _run_steps(steps: dict[str, Any], origin: str) -> None:
    """Backtracking shows on a run of what a pattern repeats, followed by something else."""
    own = sorted(set(json.dumps(steps, ensure_ascii=False)) - set(string.printable))[:RUN]
    units = (*string.printable, *own, "é", "中", "ab", "a ", "a1", "Aa", "the quick fox ")
    model = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    try:
        codec = Tokenizer.from_str(json.dumps({**steps, "model": model}))
        for text in (f"{unit * RUN}\1." for unit in units):
            sizes = [len(codec.encode(text))]
            sizes.append(len(codec.normalizer.normalize_str(text)) if codec.normalizer else 0)
            sizes.append(len(codec.decoder.decode([text])) if codec.decoder else 0)
            if max(sizes) > MOST_GROWTH * len(text):
                raise ValueError(f"it makes a text over {MOST_GROWTH} times as long")
    except BaseException as error:  # a pattern that exhausts its retries makes tokenizers panic
        raise InputError(f"{origin} cannot be read ({error!s:.200}). {CURE}.") from None
