"""One record of a data set, in any of the usual forms, as the text that a model would read."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from converters.errors import InputError
from converters.tokenizer.tokenizer import Tokenizer

CHATS = ("messages", "conversations", "conversation")
ANSWERS = ("output", "response", "completion", "answer")
QUESTIONS = ("instruction", "prompt", "question")
COLUMNS = (
    *("text", "content", "role", "system", "system_prompt", "input", "context", "history"),
    *CHATS,
    *QUESTIONS,
    *ANSWERS,
)
FORMS = "text, content, messages, conversations, or instruction and output"
ROLES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "bard", "bing"), "assistant"),
}

Fields = dict[str, Any]


def column_name(name: str) -> str:
    return name.strip().lower()


def has_text(names: Sequence[str]) -> bool:
    def among(wanted: Sequence[str]) -> bool:
        return any(name in names for name in wanted)

    return among(("text", "content", *CHATS)) or (among((*QUESTIONS, "input")) and among(ANSWERS))


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def document(record: Any, tokenizer: Tokenizer) -> str:
    """Empty for a record whose fields are. A refusal goes after the record's place."""
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return _text(record, tokenizer).encode(errors="replace").decode()


def _text(record: Any, tokenizer: Tokenizer) -> str:
    if isinstance(record, str):
        return record
    if isinstance(record, list):
        return _chat(record, tokenizer)
    named = {column_name(k): v for k, v in record.items()} if isinstance(record, dict) else {}
    if not has_text(list(named)):
        raise InputError(f"It has no text. Give it the fields {FORMS}.")
    # pandas writes a missing value as NaN.
    fields = {
        key: value for key, value in named.items() if value not in (None, "") and value == value
    }
    if "text" in fields:
        return _string(fields["text"])
    system = _first(fields, ("system", "system_prompt"))
    opening = [{"role": "system", "content": system}] if system else []
    if turns := _first(fields, CHATS):
        turns = _listed(turns)
        own = any(_message(turn)["role"] == "system" for turn in turns[:1])
        return _chat([*opening * (not own), *turns], tokenizer)
    if has_text([name for name in named if name not in ("text", "content", *CHATS)]):
        return _exchange(fields, opening, tokenizer)
    if "role" in named:
        raise InputError("It is a single message. Put each conversation's in one list, `messages`.")
    return _string(fields.get("content", ""))


def _exchange(fields: Fields, opening: list[Fields], tokenizer: Tokenizer) -> str:
    """Alpaca's form, and its relatives."""
    question, answer = _first(fields, QUESTIONS), _first(fields, ANSWERS)
    if isinstance(question, list):
        return _chat([*question, *_listed(answer or [])], tokenizer)
    if "prompt" in fields and "completion" in fields:  # laid out already, as trainers take these
        return _string(fields["prompt"]) + _string(answer)
    parts = (question, _first(fields, ("input", "context")))
    asked = "\n\n".join(_string(part) for part in parts if part)
    pairs = [*map(_listed, _listed(fields.get("history", []))), [asked, _string(answer)]]
    turns = opening + [
        {"role": role, "content": _string(content)}
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=False)
        if content
    ]
    if tokenizer.template is None:
        return "\n\n".join(_string(turn["content"]) for turn in turns)
    return _chat(turns, tokenizer)


def _chat(turns: list[Any], tokenizer: Tokenizer) -> str:
    messages = list(map(_message, turns))
    if not messages:
        return ""
    # Templates pass over roles that they do not know, and may trim or quote what they print.
    marked = [message | {"content": f"turn{i}mark"} for i, message in enumerate(messages)]
    printed = tokenizer.chat(marked, prompt=False)
    for message, mark in zip(messages, marked, strict=True):
        if message["content"] and mark["content"] not in printed:
            raise InputError(
                f"The chat template leaves out its message of the role {message['role']!r:.40}. "
                "Give that the role user or assistant, or remove it."
            )
    return tokenizer.chat(messages, prompt=False)


def _message(turn: Any) -> Fields:
    """Parquet gives each message the keys of all, with nulls."""
    if not is_message(turn):
        raise InputError("A message needs role and content, or from and value. Give it those.")
    given = {key: value for key, value in turn.items() if value is not None}
    role = _string(given.pop("role", None) or given.pop("from", "")).strip().lower()
    names = [key for key in ("content", "value", "text", "parts") if key in given]
    if not role or not (names or "content" in turn or "tool_calls" in given):
        raise InputError("A message needs role and content, or from and value. Give it those.")
    content = given.pop(names[0]) if names else ""
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return given | {"role": ROLES.get(role, role), "content": "".join(map(_string, texts))}


def _first(fields: Fields, names: Sequence[str]) -> Any:
    return next((fields[name] for name in names if name in fields), "")


def _string(value: Any) -> str:
    """A spreadsheet stores an answer such as 42 as a number."""
    if type(value) not in (str, int, float):
        raise InputError("A field that should be text holds something else. Make it a string.")
    return str(value)


def _listed(value: Any) -> list[Any]:
    """A table's cell holds a list as JSON."""
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, list):
        raise InputError("Its messages are not a list. Write them as one, in JSON.")
    return value
