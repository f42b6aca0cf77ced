"""Rewrite a chat template's substring tests and `replace` calls in terms of `split`.

onnxruntime-genai's Jinja has no `replace`, and its `in` never finds a substring. Without the
rewrite it would keep Qwen3's earlier reasoning in the prompt, and fail on a system message for
SmolLM3.
"""

import re

from jinja2 import Environment, TemplateSyntaxError

from converters.tokenizer.template import expand_trim_blocks

_LEXER = Environment(keep_trailing_newline=True)
# These patterns must match only code. So non-empty strings, comments and plain text are first
# replaced with numbered placeholders, which this pattern matches.
_LITERAL = r"\0\d+\0"
_VALUE = r"[A-Za-z_]\w*(?:\.\w+(?:\([^()]*\))?|\[[^][]*\])*?"
_REPLACE = rf"""\.replace\(\s*({_LITERAL})\s*,\s*({_LITERAL}|''|"")\s*\)"""
_REPLACE_CHAIN = re.compile(rf"(?<![\w.])({_VALUE})((?:{_REPLACE})+)")
# This matches only where the operators on both sides bind less tightly than `in`.
_SUBSTRING_TEST = re.compile(
    rf"((?:\b(?:if|elif|and|or|not)|\()\s*)({_LITERAL})\s+(not )?in\s+({_VALUE})"
    r"(?=\s*(?:\)|-?%\}|-?\}\})|\s+(?:and|or|else)\b)"
)


def make_portable(template: str) -> str:
    """Return an equivalent template that onnxruntime-genai and OpenVINO GenAI render correctly."""
    try:
        return expand_trim_blocks(rewrite_with_split(template))
    except TemplateSyntaxError:  # one broken named template must not stop the others
        return template


def rewrite_with_split(template: str) -> str:
    code, literals = [], list[str]()
    for _, token_type, text in _LEXER.lex(template):
        if token_type in ("data", "comment") or (token_type == "string" and len(text) > 2):
            code.append(f"\0{len(literals)}\0")
            literals.append(text)
        else:
            code.append(text)
    rewritten = _SUBSTRING_TEST.sub(_rewrite_substring_test, "".join(code))
    rewritten = _REPLACE_CHAIN.sub(_rewrite_replace_chain, rewritten)
    return re.sub(_LITERAL, lambda match: literals[int(match[0][1:-1])], rewritten)


def _rewrite_substring_test(match: re.Match[str]) -> str:
    before, substring, negation, value = match.groups("")
    by_split = f"(({value}.split({substring}) | length) > 1)"
    test = f"({by_split} if {value} is string else ({substring} in {value}))"
    return f"{before}(not {test})" if negation else before + test


def _rewrite_replace_chain(match: re.Match[str]) -> str:
    value = match[1]
    for old, new in re.findall(_REPLACE, match[2]):
        value = f"({value}.split({old}) | join({new}))"
    return value
