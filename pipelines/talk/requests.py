"""The OpenAI API's requests: what is honoured, ignored and refused."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError
from pydantic_core import from_json

from converters.errors import InputError
from pipelines.talk.prompts import chat_ids, chat_stop_words, text_ids
from pipelines.talk.replies import Ask, Speaker
from pipelines.talk.sampling import SamplerOptions

# These do not change the answer. The last three are Open WebUI's.
IGNORED = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
    *("prompt_cache_retention", "parallel_tool_calls", "chat_id", "session_id", "id"),
)
# These would, unless they have one of these values.
NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "best_of", "repeat_penalty", "repetition_penalty"), (1,)),
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("logprobs", "echo"), (False,)),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "suffix": ("",),
}
COMPLETION_TOKENS = 16  # OpenAI's default


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        kind = {429: "rate_limit_error", 500: "server_error"}.get(status, "invalid_request_error")
        super().__init__(status, message, param, code)  # what pickle makes it again from
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _joined(content: object) -> object:
    if not isinstance(content, list):
        return content
    texts = [
        p.get("text") if isinstance(p, dict) and p.get("type") == "text" else 0 for p in content
    ]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError('only parts like {"type": "text", "text": "..."} are supported')
    return "\n".join(map(str, texts))


def _only_one(prompt: object) -> object:
    return prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt


def _listed(stop: object) -> object:
    return [stop] if isinstance(stop, str) else stop


class Message(BaseModel, strict=True):
    role: Annotated[
        Literal["system", "developer", "user", "assistant"],
        AfterValidator(lambda role: role.replace("developer", "system")),
    ]
    content: Annotated[str, BeforeValidator(_joined)]
    tool_calls: list[Any] | None = Field(None, max_length=0)
    function_call: None = None


class StreamOptions(BaseModel, strict=True):
    include_usage: bool | None = None


class ApiRequest(BaseModel, strict=True, extra="forbid"):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[
        list[Annotated[str, Field(max_length=256)]], BeforeValidator(_listed), Field(max_length=16)
    ] = []
    temperature: float = Field(1, ge=0, le=2)
    top_k: int = Field(0, ge=-1)
    top_p: float = Field(1, ge=0, le=1)
    min_p: float = Field(0, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    seed: int | None = None


class ChatRequest(ApiRequest):
    messages: list[Message] = Field(min_length=1)


class TextRequest(ApiRequest):
    prompt: Annotated[str, BeforeValidator(_only_one)]
    max_tokens: int | None = Field(COMPLETION_TOKENS, ge=1)


def parsed(kind: type[ApiRequest], body: bytes) -> ApiRequest:
    try:
        values = from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not JSON in UTF-8: {error}.") from None
    if not isinstance(values, dict):
        raise ApiError(400, "The body must be a JSON object.")
    given = {k: v for k, v in values.items() if v is not None and k not in IGNORED}
    for key in sorted(given.keys() & NEUTRAL):
        value, allowed = given.pop(key), NEUTRAL[key]
        # `logprobs: 0` asks for something, though it equals False.
        if value not in allowed or (allowed[0] is False and value is not False):
            message = f"{key} is supported only as {json.dumps(allowed[0])}."
            raise ApiError(400, message, key, "unsupported_parameter")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))[:100]
        if first["type"] == "extra_forbidden":
            message = f"{where} is not supported."
            raise ApiError(400, message, where, "unsupported_parameter") from None
        raise ApiError(400, f"{where}: {first['msg']}.", where, "invalid_value") from None


def to_ask(request: ApiRequest, speaker: Speaker) -> Ask:
    codec, words = speaker.codec, list(filter(None, request.stop))
    chats = isinstance(request, ChatRequest)
    key = "messages" if chats else "prompt"
    given = request.model_dump(include={key})[key]
    texts = [message["content"] for message in given] if chats else [given]
    too_long = ApiError(
        400,
        f"The prompt does not fit in the context of {speaker.engine.context} tokens. Shorten it.",
        key,
        "context_length_exceeded",
    )
    # Spares the tokenizer a text that cannot fit.
    longest = max(map(len, codec.pieces))
    if sum(1 + len(text) // longest for text in texts) > speaker.engine.context:
        raise too_long
    try:
        if chats:
            ids = chat_ids(codec, [{"role": m["role"], "content": m["content"]} for m in given])
            words += chat_stop_words(codec)
        else:
            ids = text_ids(codec, given)
    except InputError as error:
        raise ApiError(400, str(error), key) from None
    if len(ids) >= speaker.engine.context:
        raise too_long
    if not ids:
        raise ApiError(400, "The prompt is empty.", key)
    sampling = SamplerOptions(**request.model_dump(include=set(vars(SamplerOptions()))))
    most = request.max_completion_tokens or request.max_tokens
    # A cache that another request filled rounds differently, which a seed must not show.
    return Ask(ids, sampling, most, words, trim=chats, reuse=request.seed is None)
