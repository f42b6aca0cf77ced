"""Holding a reply to a grammar, by llguidance. Reasoning, and text before a call, stay free."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import llguidance
import numpy as np
from numpy.typing import NDArray

from converters.running.stack import with_stack_for
from pipelines.serving.dialects import calls_start
from pipelines.serving.parts import Form, thought_and_answer
from pipelines.serving.schemas import unenforceable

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

    def matcher(self, grammar: str) -> llguidance.LLMatcher:
        def compiled() -> llguidance.LLMatcher:
            limits = llguidance.LLParserLimits(verbose_errors=False)
            matcher = llguidance.LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)
            matcher.compute_logit_bias()
            return matcher

        # llguidance recurses for each reference and property, up to its limit on a schema's size.
        matcher = with_stack_for(len(grammar), compiled)
        if matcher.is_error():
            raise unenforceable(matcher.get_error())
        return matcher

    def matches(self, grammar: str, text: str) -> bool:
        matcher = self.matcher(grammar)
        return matcher.consume_tokens(self.ids_of(text.encode())) and matcher.is_accepting()


class Guide:
    """For one reply. Unless the grammars are `forced`, they take over where the calls start.

    The reply may follow any of them. They cannot be one grammar, whose lexer would take the start
    of a JSON answer for that of a call and never go back.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        fresh: Sequence[llguidance.LLMatcher],
        form: Form,
        forced: bool,
        openers: list[int],
    ) -> None:
        """`openers` are the ids with which the model may open a thought."""
        self.vocabulary, self.fresh, self.form, self.forced = vocabulary, fresh, form, forced
        self.openers, self.said = openers, b""
        self.matchers = self._after("") if forced and not form.thinking else []

    def allowed(self) -> NDArray[np.bool_] | None:
        count, stops = len(self.vocabulary.pieces), self.vocabulary.stops
        if not self.matchers and not self.forced:
            return None
        if not self.matchers:  # a thought must be followed by the answer
            mask = np.ones(count, np.bool_)
            mask[stops] = False
            return mask
        mask = np.zeros(count, np.bool_)
        for matcher in self.matchers:
            mask |= np.frombuffer(matcher.compute_logit_bias(), np.uint8, count) > 0
            if matcher.is_error():
                raise unenforceable(matcher.get_error())
        mask[stops] = any(matcher.is_accepting() for matcher in self.matchers)
        mask[self.openers] |= not self.said
        if not mask.any():
            raise unenforceable("the model has no token that fits it.")
        return mask

    def accept(self, token: int) -> bool:
        """Returns whether the reply is complete."""
        opens = token in self.openers and not self.said
        self.said += self.vocabulary.pieces[token]
        if self.matchers and not opens:
            # If all have failed they stay, so that the next step reports why.
            self.matchers = [m for m in self.matchers if m.consume_token(token)] or self.matchers
        else:
            self.matchers = self._taking_over()
        done = (matcher.is_stopped() and not matcher.is_error() for matcher in self.matchers)
        return bool(self.matchers) and all(done)

    def _taking_over(self) -> list[llguidance.LLMatcher]:
        _, answer = thought_and_answer(self.form, self.said.decode(errors="surrogateescape"))
        if answer is None:
            return []
        if self.forced:
            return self._after(answer)
        assert self.form.dialect
        start = calls_start(self.form.dialect, self.form.tools, answer)
        return [] if start is None else self._after(answer[start:])

    def _after(self, text: str) -> list[llguidance.LLMatcher]:
        """Return new matchers for the grammars that take this start."""
        ids = self.vocabulary.ids_of(text.encode(errors="surrogateescape"))
        copies = (matcher.deep_copy() for matcher in self.fresh)
        return [matcher for matcher in copies if matcher.consume_tokens(ids)]
