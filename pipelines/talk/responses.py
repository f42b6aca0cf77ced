"""The OpenAI API's responses, whole and in chunks."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from pipelines.talk.replies import Ask, Reply
from pipelines.talk.requests import ApiError, ApiRequest, ChatRequest

# What the engine reports after the Ask: pieces of text, and then how it ended.
Events = AsyncIterator[str | Reply | ApiError]


def whole(request: ApiRequest, model: str, ask: Ask, reply: Reply) -> dict[str, Any]:
    chats = isinstance(request, ChatRequest)
    message = {"role": "assistant", "content": reply.text}
    choices = _choices({"message": message} if chats else {"text": reply.text}, reply.finish)
    return _envelope(request, model) | choices | {"usage": _usage(ask, reply)}


async def chunks(request: ApiRequest, model: str, ask: Ask, events: Events) -> AsyncIterator[str]:
    chats, counted = isinstance(request, ChatRequest), request.stream_options.include_usage
    envelope = _envelope(request, model) | ({"usage": None} if counted else {})
    if chats:
        yield _event(envelope | _choices({"delta": {"role": "assistant", "content": ""}}))
    async for event in events:
        if isinstance(event, str):
            piece = {"delta": {"content": event}} if chats else {"text": event}
            yield _event(envelope | _choices(piece))
        elif isinstance(event, Reply):
            yield _event(
                envelope | _choices({"delta": {}} if chats else {"text": ""}, event.finish)
            )
            if counted:
                yield _event(envelope | {"choices": [], "usage": _usage(ask, event)})
        else:
            yield _event(event.body)
    yield "data: [DONE]\n\n"


def _envelope(request: ApiRequest, model: str) -> dict[str, Any]:
    kind, short = "text_completion", "cmpl"
    if isinstance(request, ChatRequest):
        kind, short = "chat.completion" + ".chunk" * request.stream, "chatcmpl"
    name = f"{short}-{secrets.token_hex(12)}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": model}


def _choices(content: dict[str, Any], finish: str | None = None) -> dict[str, Any]:
    return {"choices": [{"index": 0, **content, "logprobs": None, "finish_reason": finish}]}


def _usage(ask: Ask, reply: Reply) -> dict[str, Any]:
    return {
        "prompt_tokens": len(ask.prompt),
        "completion_tokens": reply.tokens,
        "total_tokens": len(ask.prompt) + reply.tokens,
        "prompt_tokens_details": {"cached_tokens": reply.reused_tokens},
    }


def _event(value: dict[str, Any]) -> str:
    return f"data: {json.dumps(value)}\n\n"
