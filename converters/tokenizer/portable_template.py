"""Rewrite what the engines' Jinja lacks in a chat template, in terms of what it has.

onnxruntime-genai's Jinja has no `replace`, and its `in` never finds a substring. Without the
rewrite it would keep Qwen3's earlier reasoning in the prompt, and fail on a system message for
SmolLM3. OpenVINO GenAI's has no test `undefined`. It also tries a tool call whose content is null,
and invents a format of its own if the template takes the length of that.
"""

import re
from collections.abc import Callable
from string import ascii_lowercase

from jinja2 import Environment, TemplateSyntaxError

from converters.tokenizer.template import expand_trim_blocks, lex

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
_UNDEFINED = re.compile(r"\bis\s+(not\s+)?undefined\b")
_NOT_EMPTY = re.compile(rf"(\b(?:if|elif)\s+)({_VALUE})\s*\|\s*length\s*>\s*0(?=\s*-?%\}})")
_UPPER = re.compile(rf"(?<![\w.|])(?<!\|\s)({_VALUE})\s*\|\s*upper\b(?!\()")
_MAP_UPPER = re.compile(r"""\b(\w+) \| map\(['"]upper['"]\) \| list""")
# In onnxruntime-genai, a variable that a macro sets replaces any of the same name outside it.
_MACRO = re.compile(r"\bmacro\s+(\w+)\(.*?\bendmacro\b", re.DOTALL)
_UPPER_MACRO = (
    "{%- macro to_upper(upper_in) -%}"
    "{%- set upper_ns = namespace(text=upper_in | default('') | string) -%}"
    f"{{%- for upper_from, upper_to in {[[c, c.upper()] for c in ascii_lowercase]} -%}}"
    "{%- set upper_ns.text = upper_ns.text.split(upper_from) | join(upper_to) -%}"
    "{%- endfor -%}{{ upper_ns.text }}{%- endmacro %}"
)


def make_portable(template: str) -> str:
    """Return an equivalent template that onnxruntime-genai and OpenVINO GenAI render correctly."""
    try:
        return expand_trim_blocks(_rewrite_code(rewrite_with_split(template), _rewrite_rest))
    except TemplateSyntaxError:  # one broken named template must not stop the others
        return template


def without_upper(template: str) -> str:
    """Replace the filter `upper`, which Gemma 4 applies to JSON's types, by a macro for ASCII."""
    listed = _MAP_UPPER.sub(r"(to_upper(\1 | join(','))).split(',')", template)
    rewritten = _rewrite_code(listed, lambda code: _UPPER.sub(r"to_upper(\1)", code))
    return template if rewritten == template else _UPPER_MACRO + rewritten


def rewrite_with_split(template: str) -> str:
    def rewrite(code: str) -> str:
        tested = _SUBSTRING_TEST.sub(_rewrite_substring_test, code)
        return _REPLACE_CHAIN.sub(_rewrite_replace_chain, tested)

    return _rewrite_code(template, rewrite)


def _rename_namespaces(macro: re.Match[str]) -> str:
    """Rename the namespaces that a macro makes after that macro."""
    code = macro[0]
    for name in set(re.findall(r"\bset\s+(\w+)\s*=\s*namespace\(", code)):
        code = re.sub(rf"(?<![\w.]){name}\b", f"{name}_{macro[1]}", code)
    return code


def _rewrite_rest(code: str) -> str:
    code = _MACRO.sub(_rename_namespaces, code)
    code = _UNDEFINED.sub(lambda match: "is defined" if match[1] else "is not defined", code)
    return _NOT_EMPTY.sub(r"\1\2 and \2 | length > 0", code)


def _rewrite_code(template: str, rewrite: Callable[[str], str]) -> str:
    code, literals = [], list[str]()
    for token_type, text in lex(_LEXER, template):
        if token_type in ("data", "comment") or (token_type == "string" and len(text) > 2):
            code.append(f"\0{len(literals)}\0")
            literals.append(text)
        else:
            code.append(text)
    rewritten = rewrite("".join(code))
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
