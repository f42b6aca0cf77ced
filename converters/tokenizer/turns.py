"""The text that a chat template puts around the turns, found by rendering it with marks."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from os.path import commonprefix

from converters.errors import InputError
from converters.limits import LimitError
from converters.tokenizer.template import Messages

Render = Callable[[Messages], str]
# Between a system message and the first question, where a template has no place for the former.
SYSTEM_BREAK = "\n\n"
_MARK = "QUANTKILN-TURN"


@dataclass(frozen=True)
class TurnLayout:
    opening: str  # before the first question, with no system message
    before_system: str
    after_system: str
    after_user: str
    after_assistant: str
    ending: str  # after the last question


def takes_system(render: Render) -> bool:
    return len(_between(render, "system", "user")) == 3


def layout_of(render: Render) -> TurnLayout | None:
    """None if a conversation is not these same pieces, over and over."""
    texts = _between(render, "user", "assistant", "user", "assistant", "user")
    if len(texts) != 6 or texts[1:3] != texts[3:5]:
        return None
    opening, after_user, after_assistant, *_, ending = texts
    if not takes_system(render):
        return TurnLayout(opening, opening, SYSTEM_BREAK, after_user, after_assistant, ending)
    before, after, *rest = _between(render, "system", "user", "assistant", "user")
    same = rest == [after_user, after_assistant, ending]
    return TurnLayout(opening, before, after, after_user, after_assistant, ending) if same else None


def stop_words(layout: TurnLayout | None, stop_spellings: Collection[str]) -> list[str]:
    """Where no stop token ends a reply, the text that opens the next turn does."""
    if not layout or any(spelling in layout.after_assistant for spelling in stop_spellings):
        return []
    openers = [layout.after_assistant.strip(), layout.after_user.strip()]
    either = commonprefix(openers).strip()  # noqa: RUF071  (these are no paths)
    word = either if len(either) > 2 else openers[0]
    return [word] if word else []


def _between(render: Render, *roles: str) -> list[str]:
    messages = [{"role": role, "content": f"{_MARK}-{i}"} for i, role in enumerate(roles)]
    try:
        return re.split(rf"{_MARK}-\d", render(messages))
    except LimitError:
        raise
    except InputError:
        return []
