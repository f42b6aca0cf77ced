"""Constrained decoding masks the tokens that a grammar forbids, with llguidance.

Reasoning, and any text before a tool call, are not constrained.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from converters.runtime.stack import call_with_large_stack
from pipelines.serving.json_schema import schema_error
from pipelines.serving.output_parser import OutputFormat, split_reasoning
from pipelines.serving.tool_parsers import find_tool_calls

SPECIAL_PREFIX = b"\xff"  # llguidance matches no text to a token that starts with this


@dataclass
class _ByteTokenizer:
    """This is the tokenizer that llguidance sees. It encodes any text as one token per byte.

    Its vocabulary is the model's tokens, then a token for each byte, and then an EOS token.
    """

    tokens: list[bytes]
    first_byte_id: int
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, data: bytes) -> list[int]:
        return [self.first_byte_id + byte for byte in data]


class GrammarCompiler:
    """A compiler turns grammars into llguidance matchers for one model's vocabulary."""

    def __init__(self, token_bytes: Sequence[bytes], stops: Collection[int]) -> None:
        self.token_bytes = token_bytes
        self.stops = sorted(stop for stop in stops if stop < len(token_bytes))
        tokens = [
            data if data and index not in stops else SPECIAL_PREFIX + b"<%d>" % index
            for index, data in enumerate(token_bytes)
        ]
        tokens += [*(bytes([byte]) for byte in range(256)), SPECIAL_PREFIX + b"<end>"]
        self.encode = _ByteTokenizer(tokens, len(token_bytes), len(tokens) - 1)
        self.tokenizer = LLTokenizer(TokenizerWrapper(self.encode))

    def compile(self, grammar: str) -> LLMatcher:
        def build_matcher() -> LLMatcher:
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)
            matcher.compute_logit_bias()
            return matcher

        # llguidance recurses for each reference and property, up to its limit on a schema's size.
        matcher = call_with_large_stack(len(grammar), build_matcher)
        if matcher.is_error():
            raise schema_error(matcher.get_error())
        return matcher

    def matches(self, grammar: str, text: str) -> bool:
        matcher = self.compile(grammar)
        return matcher.consume_tokens(self.encode(text.encode())) and matcher.is_accepting()


@dataclass
class GrammarConstraint:
    """A constraint makes one completion follow any one of several grammars.

    They cannot be merged into one grammar, because its lexer would take the start of JSON content
    for the start of a tool call, and never backtrack.
    """

    compiler: GrammarCompiler
    grammars: Sequence[LLMatcher]  # in their initial state; only copies are advanced
    output_format: OutputFormat
    required: bool  # if false, the grammars apply only once the model starts a tool call
    think_ids: list[int]  # the tokens with which the model may start to reason

    def __post_init__(self) -> None:
        self.generated = b""
        applies_at_once = self.required and not self.output_format.starts_in_reasoning
        self.matchers = self._matchers_after("") if applies_at_once else []

    def allowed_tokens(self) -> NDArray[np.bool_] | None:
        """Return the mask of the tokens that may come next, or None if all of them may."""
        vocab_size, stops = len(self.compiler.token_bytes), self.compiler.stops
        if not self.matchers and not self.required:
            return None
        if not self.matchers:  # the model is reasoning, and must not stop before the content
            mask = np.ones(vocab_size, np.bool_)
            mask[stops] = False
            return mask
        mask = np.zeros(vocab_size, np.bool_)
        for matcher in self.matchers:
            mask |= np.frombuffer(matcher.compute_logit_bias(), np.uint8, vocab_size) > 0
            if matcher.is_error():
                raise schema_error(matcher.get_error())
        mask[stops] = any(matcher.is_accepting() for matcher in self.matchers)
        if not self.generated:
            mask[self.think_ids] = True
        if not mask.any():
            raise schema_error("the model has no token that fits it.")
        return mask

    def advance(self, token: int) -> bool:
        """Consume a sampled token, and return whether the completion is now finished."""
        starts_reasoning = token in self.think_ids and not self.generated
        self.generated += self.compiler.token_bytes[token]
        if self.matchers and not starts_reasoning:
            # If all of them fail they are kept, so that the next step can report why.
            self.matchers = [m for m in self.matchers if m.consume_token(token)] or self.matchers
        else:
            self.matchers = self._start_matchers()
        done = (matcher.is_stopped() and not matcher.is_error() for matcher in self.matchers)
        return bool(self.matchers) and all(done)

    def _start_matchers(self) -> list[LLMatcher]:
        """Return matchers if the text so far has reached the part that the grammars constrain."""
        output = self.output_format
        _, content = split_reasoning(output, self.generated.decode(errors="surrogateescape"))
        if content is None:
            return []
        if self.required:
            return self._matchers_after(content)
        assert output.tool_format
        start = find_tool_calls(output.tool_format, output.tool_names, content)
        return [] if start is None else self._matchers_after(content[start:])

    def _matchers_after(self, text: str) -> list[LLMatcher]:
        """Return a matcher, advanced past `text`, for each grammar that can start with it."""
        ids = self.compiler.encode(text.encode(errors="surrogateescape"))
        copies = (matcher.deep_copy() for matcher in self.grammars)
        return [matcher for matcher in copies if matcher.consume_tokens(ids)]
