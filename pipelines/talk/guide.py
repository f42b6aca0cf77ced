"""Holding a reply to a grammar, by llguidance. Reasoning, and text before a call, stay free."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import llguidance
import numpy as np
from numpy.typing import NDArray

from converters.errors import InputError
from pipelines.talk.dialects import calls_start
from pipelines.talk.parts import THINK, Form, thought_and_answer

SPECIAL = b"\xff"  # llguidance's mark of a token that no text matches


@dataclass
class _Tokens:
    """As llguidance's wrapper reads them. After the model's come one for each byte, and an end."""

    tokens: list[bytes]
    first_byte: int
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, data: bytes) -> list[int]:
        return [self.first_byte + byte for byte in data]


class Vocabulary:
    def __init__(self, pieces: Sequence[bytes], stops: Collection[int]) -> None:
        self.pieces, self.stops = pieces, sorted(stop for stop in stops if stop < len(pieces))
        tokens = [
            piece if piece and index not in stops else SPECIAL + b"<%d>" % index
            for index, piece in enumerate(pieces)
        ]
        tokens += [*(bytes([byte]) for byte in range(256)), SPECIAL + b"<end>"]
        self.ids_of = _Tokens(tokens, len(pieces), len(tokens) - 1)
        self.tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self.ids_of))
        self.think = [index for index, piece in enumerate(pieces) if piece == THINK.encode()]

    def matcher(self, grammar: str) -> llguidance.LLMatcher:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_logit_bias()
        if matcher.is_error():
            raise InputError(f"The schema cannot be enforced: {matcher.get_error():.300}")
        return matcher


class Guide:
    """For one reply. Unless the grammar is `forced`, it takes over where the calls start."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        fresh: llguidance.LLMatcher,
        form: Form,
        forced: bool,
        may_think: bool,
    ) -> None:
        self.vocabulary, self.fresh, self.form, self.forced = vocabulary, fresh, form, forced
        self.openers, self.said = vocabulary.think * may_think, b""
        self.matcher = fresh.deep_copy() if forced and not form.thinking else None

    def allowed(self) -> NDArray[np.bool_] | None:
        count, stops = len(self.vocabulary.pieces), self.vocabulary.stops
        if not self.matcher and not self.forced:
            return None
        if not self.matcher:  # a thought must be followed by the answer
            mask = np.ones(count, np.bool_)
            mask[stops] = False
            return mask
        mask = np.frombuffer(self.matcher.compute_logit_bias(), np.uint8, count) > 0
        mask[stops] = self.matcher.is_accepting()
        mask[self.openers] |= not self.said
        if self.matcher.is_error() or not mask.any():
            raise InputError(f"The schema cannot be enforced: {self.matcher.get_error():.300}")
        return mask

    def accept(self, token: int) -> bool:
        """Returns whether the reply is complete."""
        opens = token in self.openers and not self.said
        self.said += self.vocabulary.pieces[token]
        if self.matcher and not opens:
            self.matcher.consume_token(token)
        else:
            self.matcher = self._taking_over()
        return bool(self.matcher and self.matcher.is_stopped() and not self.matcher.is_error())

    def _taking_over(self) -> llguidance.LLMatcher | None:
        _, answer = thought_and_answer(self.form, self.said.decode(errors="surrogateescape"))
        if answer is None:
            return None
        start = calls_start(self.form.dialect, answer) if self.form.dialect else None
        if start is None and not self.forced:
            return None
        matcher = self.fresh.deep_copy()
        so_far = answer[0 if self.forced else start :].encode(errors="surrogateescape")
        return matcher if matcher.consume_tokens(self.vocabulary.ids_of(so_far)) else None
