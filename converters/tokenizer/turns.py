"""Find the text that a chat template puts around each turn, by rendering placeholders."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from os.path import commonprefix

from converters.tokenizer.template import Messages, RenderError

Render = Callable[[Messages], str]
# If a template has no system role, this joins the system message to the first user message.
SYSTEM_SEPARATOR = "\n\n"
_PLACEHOLDER = "QUANTKILN-TURN"


@dataclass(frozen=True)
class TurnLayout:
    opening: str  # before the first user message, if there is no system message
    before_system: str
    after_user: str
    after_assistant: str


def has_system_role(render: Render) -> bool:
    return len(_text_around_messages(render, "system", "user")) == 3


def infer_turn_layout(render: Render) -> TurnLayout | None:
    """Return the template's turn layout, or None if the text around the turns varies."""
    texts = _text_around_messages(render, "user", "assistant", "user", "assistant", "user")
    if len(texts) != 6 or texts[1:3] != texts[3:5]:
        return None
    opening, after_user, after_assistant, *_, ending = texts
    if not has_system_role(render):
        return TurnLayout(opening, opening, after_user, after_assistant)
    before, _, *rest = _text_around_messages(render, "system", "user", "assistant", "user")
    same = rest == [after_user, after_assistant, ending]
    return TurnLayout(opening, before, after_user, after_assistant) if same else None


def ends_with_stop(layout: TurnLayout, stop_tokens: Collection[str]) -> bool:
    """Return whether a stop token ends the assistant's turn.

    gpt-oss ends it with <|return|>. Its template writes <|end|> there, which also ends reasoning.
    """
    return any(token in layout.after_assistant or token == "<|return|>" for token in stop_tokens)


def stop_words(layout: TurnLayout | None, stop_tokens: Collection[str]) -> list[str]:
    """Return the text that starts the next turn, if no stop token ends the assistant's turn."""
    if not layout or ends_with_stop(layout, stop_tokens):
        return []
    turn_starts = [layout.after_assistant.strip(), layout.after_user.strip()]
    common = commonprefix(turn_starts).strip()  # noqa: RUF071  (these are not paths)
    word = common if len(common) > 2 else turn_starts[0]
    return [word] if word else []


def _text_around_messages(render: Render, *roles: str) -> list[str]:
    messages = [{"role": role, "content": f"{_PLACEHOLDER}-{i}"} for i, role in enumerate(roles)]
    try:
        return re.split(rf"{_PLACEHOLDER}-\d", render(messages))
    except RenderError:
        return []
