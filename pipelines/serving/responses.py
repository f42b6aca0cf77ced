"""The OpenAI API's responses, whole and in chunks."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from pipelines.serving.dialects import Call
from pipelines.serving.replies import Chance, Chosen
from pipelines.serving.requests import ApiError, ApiRequest, ChatRequest

Json = dict[str, Any]


@dataclass
class Delta:
    """What one choice has gained."""

    index: int
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    chosen: list[Chosen] | None = None
    finish: str | None = None


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


Events = AsyncIterator[Delta | Usage | ApiError]


def whole(request: ApiRequest, model: str, deltas: Sequence[Delta], usage: Usage) -> Json:
    choices = []
    for index in range(request.n):
        own = [delta for delta in deltas if delta.index == index]
        content, reasoning = "".join(d.content for d in own), "".join(d.reasoning for d in own)
        chosen = None if own[-1].chosen is None else [c for d in own for c in d.chosen or ()]
        total = Delta(index, content, reasoning, own[-1].calls, chosen, own[-1].finish)
        choices.append(_choice(request, total, offset=0))
    return _envelope(request, model) | {"choices": choices, "usage": _usage(usage)}


async def chunks(request: ApiRequest, model: str, events: Events) -> AsyncIterator[str]:
    chats, counted = isinstance(request, ChatRequest), request.stream_options.include_usage
    envelope = _envelope(request, model) | ({"usage": None} if counted else {})
    offsets = [0] * request.n
    for index in range(request.n * chats):
        opening = _choice(request, Delta(index), 0) | {
            "delta": {"role": "assistant", "content": ""}
        }
        yield _event(envelope | {"choices": [opening]})
    async for event in events:
        if isinstance(event, Delta):
            yield _event(envelope | {"choices": [_choice(request, event, offsets[event.index])]})
            offsets[event.index] += sum(len(_text(each.taken)) for each in event.chosen or ())
        elif isinstance(event, ApiError):
            yield _event(event.body)
        elif counted:
            yield _event(envelope | {"choices": [], "usage": _usage(event)})
    yield "data: [DONE]\n\n"


def _envelope(request: ApiRequest, model: str) -> Json:
    kind, short = "text_completion", "cmpl"
    if isinstance(request, ChatRequest):
        kind, short = "chat.completion" + ".chunk" * request.stream, "chatcmpl"
    name = f"{short}-{secrets.token_hex(12)}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": model}


def _choice(request: ApiRequest, delta: Delta, offset: int) -> Json:
    choice, chosen = {"index": delta.index, "finish_reason": delta.finish}, delta.chosen
    if not isinstance(request, ChatRequest):
        listed = None if chosen is None else _text_logprobs(chosen, offset)
        return choice | {"text": delta.content, "logprobs": listed}
    calls = [
        _call(call) | ({"index": index} if request.stream else {})
        for index, call in enumerate(delta.calls)
    ]
    said = {"content": delta.content, "reasoning_content": delta.reasoning, "tool_calls": calls}
    said = {key: value for key, value in said.items() if value}
    message = {"role": "assistant", "content": None if calls else ""} | said
    listed = None if chosen is None else {"content": list(map(_chat_logprob, chosen))}
    return (
        choice
        | ({"delta": said} if request.stream else {"message": message})
        | {"logprobs": listed}
    )


def _call(call: Call) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _text(chance: Chance) -> str:
    return chance.piece.decode(errors="replace")


def _chat_logprob(chosen: Chosen) -> Json:
    def entry(chance: Chance) -> Json:
        return {"token": _text(chance), "logprob": chance.logprob, "bytes": list(chance.piece)}

    return entry(chosen.taken) | {"top_logprobs": list(map(entry, chosen.likeliest))}


def _text_logprobs(chosen: Sequence[Chosen], offset: int) -> Json:
    tokens = [_text(each.taken) for each in chosen]
    return {
        "tokens": tokens,
        "token_logprobs": [each.taken.logprob for each in chosen],
        # Of pieces that print alike, the likeliest stays.
        "top_logprobs": [{_text(c): c.logprob for c in each.likeliest[::-1]} for each in chosen],
        "text_offset": list(accumulate(map(len, tokens), initial=offset))[:-1],
    }


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _event(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"
