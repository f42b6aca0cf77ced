"""These models validate the OpenAI API's requests. A parameter is honoured, ignored or refused."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, Field
from pydantic_core import ValidationError, from_json

from pipelines.serving.json_schema import Json

# These parameters of OpenAI, Open WebUI, Ollama and llama-server cannot change a completion here.
IGNORED = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
    *("prompt_cache_retention", "verbosity", "prediction"),
    *("chat_id", "session_id", "id", "keep_alive", "num_ctx", "num_keep", "num_batch"),
    *("num_gpu", "num_thread", "use_mmap", "use_mlock", "cache_prompt"),
)
# Where a route does not support one of these parameters, it accepts only these no-op values.
NO_OP_VALUES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "parallel_tool_calls": (True, False),
    "best_of": (1,),
    "echo": (False,),
    "top_logprobs": (0,),
    "modalities": (["text"],),
    "suffix": ("",),
}
DEFAULT_MAX_TOKENS = 16  # OpenAI's default for a text completion
MAX_CHOICES, MAX_LOGPROBS, MAX_TOOLS = 16, 20, 128
MAX_PROPERTIES = 5000  # per object, as at OpenAI; llguidance's time grows with their square
ERROR_TYPES = {429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        error_type = ERROR_TYPES.get(status, "invalid_request_error")
        super().__init__(status, message, param, code)  # pickle rebuilds the error from these
        self.status = status
        error = {"message": message, "type": error_type, "param": param, "code": code}
        self.body = {"error": error}


def _join_text_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    texts = [p.get("text") for p in content if isinstance(p, dict) and p.get("type") == "text"]
    if len(texts) < len(content) or not all(isinstance(text, str) for text in texts):
        raise ValueError('only parts like {"type": "text", "text": "..."} are supported')
    return "\n".join(map(str, texts))


def _unwrap_single(prompt: object) -> object:
    return prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt


def _to_list(stop: object) -> object:
    return [stop] if isinstance(stop, str) else stop


def _parse_arguments(arguments: object) -> object:
    return from_json(arguments or "{}") if isinstance(arguments, str) else arguments


def _drop_nulls(data: object) -> object:
    return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


def _check_schema(schema: Json) -> Json:
    """Check the keywords that the server reads itself. llguidance checks the rest."""
    if not isinstance(schema.get("properties", {}), dict):
        raise ValueError("properties must be an object")
    if not isinstance(schema.get("required", []), list):
        raise ValueError("required must be a list")
    return schema


def _check_size(value: Any) -> Any:
    if isinstance(value, dict):
        lists = (value.get(key) for key in ("properties", "required"))
        if any(isinstance(keys, dict | list) and len(keys) > MAX_PROPERTIES for keys in lists):
            raise ValueError(f"an object may have at most {MAX_PROPERTIES} properties")
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            _check_size(child)
    return value


BoundedSchema = Annotated[Json, AfterValidator(_check_size)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
Parameters = Annotated[BoundedSchema, AfterValidator(_check_schema)]
StopWord = Annotated[str, Field(max_length=256)]
Role = Literal["system", "developer", "user", "assistant", "tool"]
DropNulls = BeforeValidator(_drop_nulls)


class FunctionCall(BaseModel, strict=True):
    name: str
    arguments: Annotated[Json, BeforeValidator(_parse_arguments)] = {}


class ToolCall(BaseModel, strict=True):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(BaseModel, strict=True):
    role: Annotated[Role, AfterValidator(lambda role: role.replace("developer", "system"))]
    content: Annotated[str | None, BeforeValidator(_join_text_parts)] = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None


class Function(BaseModel, strict=True):
    name: ToolName
    description: str = ""
    parameters: Parameters = {"type": "object", "properties": {}}
    strict: bool = Field(False, exclude=True)  # left out of the prompt


class Tool(BaseModel, strict=True):
    type: Literal["function"]
    function: Annotated[Function, DropNulls]


class JsonSchema(BaseModel, strict=True):
    definition: BoundedSchema = Field(alias="schema")
    strict: bool = False


class ResponseFormat(BaseModel, strict=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Annotated[JsonSchema | None, DropNulls] = None


class StreamOptions(BaseModel, strict=True):
    include_usage: bool | None = None


class BaseRequest(BaseModel, strict=True, extra="forbid"):
    """These parameters are shared by chat completions and text completions."""

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[list[StopWord], BeforeValidator(_to_list), Field(max_length=16)] = []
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


class ChatRequest(BaseRequest):
    messages: list[Message] = Field(min_length=1)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    chat_template_kwargs: Json = {}


class TextRequest(BaseRequest):
    prompt: Annotated[str, BeforeValidator(_unwrap_single)]
    max_tokens: int | None = Field(DEFAULT_MAX_TOKENS, ge=1)
    logprobs: Annotated[
        int | None, BeforeValidator(lambda count: None if count is False else count)
    ] = Field(None, ge=0, le=MAX_LOGPROBS)


ApiRequest = ChatRequest | TextRequest


def parse_request(request_class: type[ApiRequest], body: bytes) -> ApiRequest:
    try:
        values = from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not JSON in UTF-8: {error}.") from None
    if not isinstance(values, dict):
        raise ApiError(400, "The body must be a JSON object.")
    params = {k: v for k, v in values.items() if v is not None and k not in IGNORED}
    for key in sorted(params.keys() & NO_OP_VALUES.keys() - request_class.model_fields.keys()):
        if params.pop(key) not in (allowed := NO_OP_VALUES[key]):
            message = f"{key} is supported only as {json.dumps(allowed[0])}."
            raise ApiError(400, message, key, "unsupported_parameter")
    try:
        return request_class.model_validate(params)
    except ValidationError as error:
        first = error.errors()[0]
        # pydantic's path also names the member of a union, which is not a key of the body.
        param = ".".join(str(key) for key in first["loc"] if "[" not in str(key))[:100]
        if first["type"] == "extra_forbidden":
            message = f"{param} is not supported."
            raise ApiError(400, message, param, "unsupported_parameter") from None
        raise ApiError(400, f"{param}: {first['msg']}.", param, "invalid_value") from None
