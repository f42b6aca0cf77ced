"""The OpenAI API's requests: what is honoured, ignored and refused."""

import json
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
)
from pydantic_core import from_json

# These do not change the answer here: OpenAI's, Open WebUI's, Ollama's and llama-server's.
IGNORED = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
    *("prompt_cache_retention", "verbosity", "prediction"),
    *("chat_id", "session_id", "id", "keep_alive", "num_ctx", "num_keep", "num_batch"),
    *("num_gpu", "num_thread", "use_mmap", "use_mlock", "cache_prompt"),
)
# These would, unless they have one of these values. Each kind of request may know some itself.
NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "parallel_tool_calls": (True, False),
    "best_of": (1,),
    "echo": (False,),
    "top_logprobs": (0,),
    "modalities": (["text"],),
    "suffix": ("",),
}
COMPLETION_TOKENS = 16  # OpenAI's default
MOST_CHOICES, MOST_LOGPROBS, MOST_TOOLS = 16, 20, 128
MOST_PROPERTIES = 5000  # of one object, as at OpenAI; llguidance's time grows with their square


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


def _decoded(arguments: object) -> object:
    return from_json(arguments or "{}") if isinstance(arguments, str) else arguments


def _without_nulls(keys: object) -> object:
    return {k: v for k, v in keys.items() if v is not None} if isinstance(keys, dict) else keys


def _sound_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """As far as we read it ourselves. llguidance checks the rest."""
    if not isinstance(schema.get("properties", {}), dict):
        raise ValueError("properties must be an object")
    if not isinstance(schema.get("required", []), list):
        raise ValueError("required must be a list")
    return schema


def _within_limits(value: Any) -> Any:
    if isinstance(value, dict):
        lists = (value.get(key) for key in ("properties", "required"))
        if any(isinstance(each, dict | list) and len(each) > MOST_PROPERTIES for each in lists):
            raise ValueError(f"an object may have at most {MOST_PROPERTIES} properties")
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            _within_limits(child)
    return value


Object = dict[str, Any]
BoundedSchema = Annotated[Object, AfterValidator(_within_limits)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
Lenient = BeforeValidator(_without_nulls)


class Called(BaseModel, strict=True):
    name: str
    arguments: Annotated[Object, BeforeValidator(_decoded)] = {}


class ToolCall(BaseModel, strict=True):
    id: str = ""
    type: Literal["function"] = "function"
    function: Called


class Message(BaseModel, strict=True):
    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool"],
        AfterValidator(lambda role: role.replace("developer", "system")),
    ]
    content: Annotated[str | None, BeforeValidator(_joined)] = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None


class Function(BaseModel, strict=True):
    name: ToolName
    description: str = ""
    parameters: Annotated[BoundedSchema, AfterValidator(_sound_schema)] = Field(
        default_factory=lambda: {"type": "object", "properties": {}}
    )
    enforced: bool = Field(False, alias="strict", exclude=True)  # the model is not shown it


class Tool(BaseModel, strict=True):
    type: Literal["function"]
    function: Annotated[Function, Lenient]


class JsonSchema(BaseModel, strict=True):
    definition: BoundedSchema = Field(alias="schema")
    enforced: bool = Field(False, alias="strict")


class ResponseFormat(BaseModel, strict=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Annotated[JsonSchema | None, Lenient] = None


class StreamOptions(BaseModel, strict=True):
    include_usage: bool | None = None


class ApiRequest(BaseModel, strict=True, extra="forbid"):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[
        list[Annotated[str, Field(max_length=256)]], BeforeValidator(_listed), Field(max_length=16)
    ] = []
    response_format: ResponseFormat = ResponseFormat(type="text")
    temperature: float = Field(1, ge=0, le=2)
    top_k: int = Field(0, ge=-1)
    top_p: float = Field(1, ge=0, le=1)
    min_p: float = Field(0, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float = Field(1, ge=0.01, le=2)
    repeat_penalty: float = Field(1, ge=0, le=2)
    repeat_last_n: int | None = Field(None, ge=-1, lt=2**31)
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    seed: int | None = None
    reasoning_effort: str = ""


class ChatRequest(ApiRequest):
    messages: list[Message] = Field(min_length=1)
    tools: list[Tool] = Field([], max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    chat_template_kwargs: Object = {}


class TextRequest(ApiRequest):
    prompt: Annotated[str, BeforeValidator(_only_one)]
    max_tokens: int | None = Field(COMPLETION_TOKENS, ge=1)
    logprobs: Annotated[
        int | None, BeforeValidator(lambda count: None if count is False else count)
    ] = Field(None, ge=0, le=MOST_LOGPROBS)


def parsed(kind: type[ApiRequest], body: bytes) -> ApiRequest:
    try:
        values = from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not JSON in UTF-8: {error}.") from None
    if not isinstance(values, dict):
        raise ApiError(400, "The body must be a JSON object.")
    given = {k: v for k, v in values.items() if v is not None and k not in IGNORED}
    for key in sorted(given.keys() & NEUTRAL.keys() - kind.model_fields.keys()):
        if given.pop(key) not in (allowed := NEUTRAL[key]):
            message = f"{key} is supported only as {json.dumps(allowed[0])}."
            raise ApiError(400, message, key, "unsupported_parameter")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        # The alternatives of a union are no place in the body.
        where = ".".join(str(key) for key in first["loc"] if "[" not in str(key))[:100]
        if first["type"] == "extra_forbidden":
            message = f"{where} is not supported."
            raise ApiError(400, message, where, "unsupported_parameter") from None
        raise ApiError(400, f"{where}: {first['msg']}.", where, "invalid_value") from None
