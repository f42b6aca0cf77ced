"""A template's searches in text, spelled with `split`.

onnxruntime-genai's Jinja has no `replace`, and its `in` never finds a word in a text. So it would
keep Qwen3's earlier thoughts in the prompt, and fail on a system message for SmolLM3.
"""

import re

from jinja2 import Environment, TemplateSyntaxError

from converters.tokenizer.template import trimmed

_LEXER = Environment(keep_trailing_newline=True)
# The patterns see only code: each string but the empty one, and all other text, is a number.
_WORD = r"\0\d+\0"
_VALUE = r"[A-Za-z_]\w*(?:\.\w+(?:\([^()]*\))?|\[[^][]*\])*?"
_REPLACE = rf"""\.replace\(\s*({_WORD})\s*,\s*({_WORD}|''|"")\s*\)"""
_REPLACES = re.compile(rf"(?<![\w.])({_VALUE})((?:{_REPLACE})+)")
# Only between neighbours that bind less tightly than `in`.
_SEARCH = re.compile(
    rf"((?:\b(?:if|elif|and|or|not)|\()\s*)({_WORD})\s+(not )?in\s+({_VALUE})"
    r"(?=\s*(?:\)|-?%\}|-?\}\})|\s+(?:and|or|else)\b)"
)


def portable(template: str) -> str:
    """Return an equal template that onnxruntime-genai and OpenVINO GenAI render as Jinja does."""
    try:
        return trimmed(searching_by_split(template))
    except TemplateSyntaxError:  # a named template need not be sound for the others to work
        return template


def searching_by_split(template: str) -> str:
    code, texts = [], list[str]()
    for _, kind, text in _LEXER.lex(template):
        if kind in ("data", "comment") or (kind == "string" and len(text) > 2):
            code.append(f"\0{len(texts)}\0")
            texts.append(text)
        else:
            code.append(text)
    respelled = _REPLACES.sub(_joined, _SEARCH.sub(_counted, "".join(code)))
    return re.sub(_WORD, lambda found: texts[int(found[0][1:-1])], respelled)


def _counted(search: re.Match[str]) -> str:
    before, word, negation, value = search.groups("")
    found = (
        f"((({value}.split({word}) | length) > 1) if {value} is string else ({word} in {value}))"
    )
    return f"{before}(not {found})" if negation else before + found


def _joined(replaces: re.Match[str]) -> str:
    value = replaces[1]
    for old, new in re.findall(_REPLACE, replaces[2]):
        value = f"({value}.split({old}) | join({new}))"
    return value
