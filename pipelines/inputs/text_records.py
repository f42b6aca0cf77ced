"""Convert a dataset record, in any of the common formats, to the text that a model reads."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from converters.errors import InputError
from converters.tokenizer.tokenizer import Tokenizer

CHAT_COLUMNS = ("messages", "conversations", "conversation")
TEXT_COLUMNS = ("text", "content", *CHAT_COLUMNS)  # each of these holds a whole text
QUESTION_COLUMNS = ("instruction", "prompt", "question")
ANSWER_COLUMNS = ("output", "response", "completion", "answer")
OTHER_COLUMNS = ("role", "system", "system_prompt", "input", "context", "history")
COLUMNS = (*TEXT_COLUMNS, *QUESTION_COLUMNS, *ANSWER_COLUMNS, *OTHER_COLUMNS)
EXPECTED = "text, content, messages, conversations, or instruction and output"  # in error messages
ROLE_ALIASES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "bard", "bing"), "assistant"),
}

Fields = dict[str, Any]


def column_name(name: str) -> str:
    return name.strip().lower()


def has_text(names: Collection[str]) -> bool:
    """Return whether a record with these columns holds a text, a chat or an instruction."""
    return any(name in names for name in TEXT_COLUMNS) or _has_instruction(names)


def _has_instruction(names: Collection[str]) -> bool:
    has_question = any(name in names for name in (*QUESTION_COLUMNS, "input"))
    return has_question and any(name in names for name in ANSWER_COLUMNS)


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def record_text(record: Any, tokenizer: Tokenizer) -> str:
    """Return a record's text, which is empty if its fields are.

    An error's message is worded to follow the record's position.
    """
    if isinstance(record, str):
        return record
    if isinstance(record, list):
        return _format_chat(record, tokenizer)
    named = {column_name(k): v for k, v in record.items()} if isinstance(record, dict) else {}
    if not has_text(named):
        raise InputError(f"It has no text. Give it the fields {EXPECTED}.")
    # pandas writes a missing value as NaN, which is not equal to itself.
    fields = {k: v for k, v in named.items() if v not in (None, "") and v == v}
    if "text" in fields:
        return _as_string(fields["text"])
    system = _first(fields, ("system", "system_prompt"))
    system_turn = [{"role": "system", "content": system}] if system else []
    if turns := _first(fields, CHAT_COLUMNS):
        turns = _as_list(turns)
        has_system = turns and _normalize_message(turns[0])["role"] == "system"
        return _format_chat(turns if has_system else system_turn + turns, tokenizer)
    if _has_instruction(named):
        return _format_instruction(fields, system_turn, tokenizer)
    if "role" in named:
        raise InputError("It is a single message. Put each conversation's in one list, `messages`.")
    return _as_string(fields.get("content", ""))


def _format_instruction(fields: Fields, system_turn: list[Fields], tokenizer: Tokenizer) -> str:
    """Format a record in Alpaca's instruction format, or a similar one."""
    question, answer = _first(fields, QUESTION_COLUMNS), _first(fields, ANSWER_COLUMNS)
    if isinstance(question, list):
        return _format_chat([*question, *_as_list(answer or [])], tokenizer)
    if "prompt" in fields and "completion" in fields:  # trainers use these as they are
        return _as_string(fields["prompt"]) + _as_string(answer)
    parts = (question, _first(fields, ("input", "context")))
    user_text = "\n\n".join(_as_string(part) for part in parts if part)
    pairs = [*map(_as_list, _as_list(fields.get("history", []))), [user_text, _as_string(answer)]]
    turns = system_turn + [
        {"role": role, "content": _as_string(content)}
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=False)
        if content
    ]
    if tokenizer.template is None:
        return "\n\n".join(_as_string(turn["content"]) for turn in turns)
    return _format_chat(turns, tokenizer)


def _format_chat(turns: list[Any], tokenizer: Tokenizer) -> str:
    messages = list(map(_normalize_message, turns))
    if not messages:
        return ""
    # Templates silently skip roles that they do not know. Placeholders reveal that, where the real
    # content might be trimmed or quoted.
    placeholders = [message | {"content": f"turn{i}mark"} for i, message in enumerate(messages)]
    rendered = tokenizer.render_chat(placeholders, add_generation_prompt=False)
    for message, placeholder in zip(messages, placeholders, strict=True):
        if message["content"] and placeholder["content"] not in rendered:
            raise InputError(
                f"The chat template leaves out its message of the role {message['role']!r:.40}. "
                "Give that the role user or assistant, or remove it."
            )
    return tokenizer.render_chat(messages, add_generation_prompt=False)


def _normalize_message(turn: Any) -> Fields:
    """Convert a message in OpenAI's, ShareGPT's or Gemini's format to a role and a content."""
    # Parquet gives each message the keys of all messages, with nulls.
    fields = {k: v for k, v in turn.items() if v is not None} if is_message(turn) else {}
    role = _as_string(fields.pop("role", None) or fields.pop("from", "")).strip().lower()
    names = [key for key in ("content", "value", "text", "parts") if key in fields]
    if not role or not (names or "content" in turn or "tool_calls" in fields):
        raise InputError("A message needs role and content, or from and value. Give it those.")
    content = fields.pop(names[0]) if names else ""
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    content = "".join(map(_as_string, texts))
    return fields | {"role": ROLE_ALIASES.get(role, role), "content": content}


def _first(fields: Fields, names: Sequence[str]) -> Any:
    return next((fields[name] for name in names if name in fields), "")


def _as_string(value: Any) -> str:
    """Return a field as text. A spreadsheet stores an answer such as 42 as a number."""
    if type(value) not in (str, int, float):
        raise InputError("A field that should be text holds something else. Make it a string.")
    return str(value)


def _as_list(value: Any) -> list[Any]:
    """Return a field as a list. A table's cell holds a list as JSON."""
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, list):
        raise InputError("Its messages are not a list. Write them as one, in JSON.")
    return value
