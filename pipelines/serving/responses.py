"""This module builds the OpenAI API's responses, either complete or as server-sent events."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from pipelines.serving.json_schema import Json
from pipelines.serving.replies import Logprob
from pipelines.serving.requests import ApiError, ApiRequest, ChatRequest


@dataclass
class Delta:
    """A delta holds what was added to the choice `index` since its previous delta."""

    index: int
    content: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)  # the name and arguments of each
    logprobs: list[Logprob] | None = None
    finish_reason: str | None = None


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


Events = AsyncIterator[Delta | Usage | ApiError]


def full_response(request: ApiRequest, model: str, deltas: Sequence[Delta], usage: Usage) -> Json:
    choices = []
    for index in range(request.n):
        parts = [delta for delta in deltas if delta.index == index]
        merged = replace(parts[-1], content="".join(part.content for part in parts))
        merged.reasoning = "".join(part.reasoning for part in parts)
        if merged.logprobs is not None:
            merged.logprobs = [logprob for part in parts for logprob in part.logprobs or ()]
        choices.append(_choice(request, merged, text_offset=0))
    return _envelope(request, model) | {"choices": choices, "usage": _usage(usage)}


async def stream_response(request: ApiRequest, model: str, events: Events) -> AsyncIterator[str]:
    include_usage = request.stream_options.include_usage
    envelope = _envelope(request, model) | ({"usage": None} if include_usage else {})
    if isinstance(request, ChatRequest):
        role = {"delta": {"role": "assistant", "content": ""}}
        for index in range(request.n):
            yield _sse(envelope | {"choices": [_choice(request, Delta(index), 0) | role]})
    offsets = [0] * request.n
    async for event in events:
        if isinstance(event, Delta):
            yield _sse(envelope | {"choices": [_choice(request, event, offsets[event.index])]})
            offsets[event.index] += sum(len(_text(logprob)) for logprob in event.logprobs or ())
        elif isinstance(event, ApiError):
            yield _sse(event.body)
        elif include_usage:
            yield _sse(envelope | {"choices": [], "usage": _usage(event)})
    yield "data: [DONE]\n\n"


def _envelope(request: ApiRequest, model: str) -> Json:
    prefix, object_type = "cmpl", "text_completion"
    if isinstance(request, ChatRequest):
        prefix = "chatcmpl"
        object_type = "chat.completion.chunk" if request.stream else "chat.completion"
    response_id = f"{prefix}-{secrets.token_hex(12)}"
    return {"id": response_id, "object": object_type, "created": int(time.time()), "model": model}


def _choice(request: ApiRequest, delta: Delta, text_offset: int) -> Json:
    choice = {"index": delta.index, "finish_reason": delta.finish_reason}
    if not isinstance(request, ChatRequest):
        logprobs = None if delta.logprobs is None else _text_logprobs(delta.logprobs, text_offset)
        return choice | {"text": delta.content, "logprobs": logprobs}
    calls = [
        _tool_call(call) | ({"index": index} if request.stream else {})
        for index, call in enumerate(delta.tool_calls)
    ]
    fields = {"content": delta.content, "reasoning_content": delta.reasoning, "tool_calls": calls}
    fields = {key: value for key, value in fields.items() if value}
    message = {"role": "assistant", "content": None if calls else ""} | fields
    body = {"delta": fields} if request.stream else {"message": message}
    logprobs = None if delta.logprobs is None else _chat_logprobs(delta.logprobs)
    return choice | body | {"logprobs": logprobs}


def _tool_call(function: Json) -> Json:
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _text(logprob: Logprob) -> str:
    return logprob.token.decode(errors="replace")


def _chat_logprobs(logprobs: Sequence[Logprob]) -> Json:
    def entry(item: Logprob) -> Json:
        return {"token": _text(item), "logprob": item.logprob, "bytes": list(item.token)}

    content = [entry(p) | {"top_logprobs": list(map(entry, p.top_logprobs))} for p in logprobs]
    return {"content": content}


def _text_logprobs(logprobs: Sequence[Logprob], text_offset: int) -> Json:
    tokens = list(map(_text, logprobs))
    return {
        "tokens": tokens,
        "token_logprobs": [item.logprob for item in logprobs],
        # They are reversed so that, of two tokens with the same text, the more likely one is kept.
        "top_logprobs": [{_text(t): t.logprob for t in p.top_logprobs[::-1]} for p in logprobs],
        "text_offset": list(accumulate(map(len, tokens), initial=text_offset))[:-1],
    }


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _sse(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"
