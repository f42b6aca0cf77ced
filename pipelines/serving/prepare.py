"""This module turns an API request into a `GenerationRequest`: token ids, sampling and grammars.

It also makes the checks that need the model, such as whether the prompt fits in the context.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import inf
from typing import Any

from converters.errors import InputError
from converters.runtime.codec import TextCodec, encode_with_specials, render, text_ids
from converters.tokenizer.template import RESERVED_VARIABLES, MessagesRefusedError
from pipelines.serving.constrained_decoding import GrammarCompiler, GrammarConstraint
from pipelines.serving.grammars import arguments_schema, json_grammar, json_rule, tool_call_grammar
from pipelines.serving.output_parser import OutputFormat, reasoning_tags
from pipelines.serving.prompts import chat_ids, chat_stop_words
from pipelines.serving.replies import OUT_OF_MEMORY, GenerationRequest, TextGenerator
from pipelines.serving.requests import ApiError, ApiRequest, ChatRequest, Function, Tool
from pipelines.serving.sampling import SamplerOptions
from pipelines.serving.tool_parsers import HERMES, ArgumentParser, ToolFormat, parse_json_arguments
from pipelines.serving.tool_prompts import ToolSupport, detect_tool_support
from pipelines.serving.xml_arguments import XmlRuleBuilder, parse_xml_arguments

DEFAULT_REPEAT_LAST_N = 64  # the default of llama.cpp and Ollama, which define `repeat_penalty`
PROMPT_TAIL_TOKENS = 16  # how much of a prompt's end is searched for the tags of reasoning


class ServedModel:
    """This holds a generator, and what the server derives once from its template and vocabulary."""

    def __init__(self, generator: TextGenerator) -> None:
        self.generator, self.codec = generator, generator.codec
        self.max_token_bytes = max(map(len, self.codec.pieces))
        self.tags = reasoning_tags(self.codec.template or "")

    @cached_property
    def tool_support(self) -> ToolSupport:
        return detect_tool_support(partial(render, self.codec))

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """Return each token's bytes, including the special tokens of tool calls and reasoning."""
        token_bytes = list(self.codec.pieces)
        fmt = self.tool_support.tool_format
        delimiters = " ".join([fmt.trigger, fmt.infix, fmt.suffix, self.tags.start, self.tags.end])
        for string, special in self.codec.specials.items():
            if string in delimiters:
                token_bytes[special.id] = string.encode()
        return token_bytes

    @cached_property
    def think_ids(self) -> list[int]:
        """Return the ids that start reasoning, if the chat template has that tag."""
        if (token := self.tags.token) not in (self.codec.template or ""):
            return []
        return [index for index, data in enumerate(self.token_bytes) if data == token.encode()]

    @cached_property
    def stop_words(self) -> list[str]:
        return chat_stop_words(self.codec)

    @cached_property
    def compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self.token_bytes, self.codec.stops)

    def ends_with(self, ids: list[int], tag: str) -> bool:
        tail = b"".join(self.token_bytes[index] for index in ids[-PROMPT_TAIL_TOKENS:])
        return tail.rstrip().endswith(tag.encode())


@dataclass(frozen=True)
class PreparedRequest:
    """This says what to generate, and how to parse the completion."""

    generation: GenerationRequest
    output_format: OutputFormat | None = None  # None for a text completion
    parse_arguments: ArgumentParser = parse_json_arguments


def prepare_request(request: ApiRequest, model: ServedModel) -> PreparedRequest:
    common = GenerationRequest(
        prompt=[],
        sampling=_sampling_params(request, model.codec),
        max_tokens=request.max_completion_tokens or request.max_tokens,
        stop_words=list(filter(None, request.stop)),
        # A KV cache that another request filled gives slightly different logits.
        cache_prompt=request.seed is None,
    )
    if isinstance(request, ChatRequest):
        return _prepare_chat(request, model, common)
    tokenize = partial(text_ids, model.codec, request.prompt)
    ids = _tokenize_within_context(model, "prompt", [request.prompt], tokenize)
    constraint = _constraint_factory(request, model, OutputFormat(), think_ids=[])
    common = replace(common, prompt=ids, make_constraint=constraint, top_logprobs=request.logprobs)
    return PreparedRequest(replace(common, lstrip=False))


@contextmanager
def as_bad_request(param: str) -> Iterator[None]:
    """Turn an `InputError` into a 400 that names this parameter."""
    try:
        yield
    except InputError as error:
        raise ApiError(400, str(error), param) from None


def _prepare_chat(
    request: ChatRequest, model: ServedModel, common: GenerationRequest
) -> PreparedRequest:
    tools = _allowed_tools(request)
    ids = _chat_prompt(request, model)
    fmt = model.tool_support.tool_format if tools else None
    tags = model.tags
    output = OutputFormat(model.ends_with(ids, tags.start), fmt, tuple(tools), tags)
    think_ids = [] if model.ends_with(ids, tags.skip or tags.end) else model.think_ids
    logit_bias = dict(common.sampling.logit_bias)
    if _reasoning_disabled(request):  # not every template has a switch for it
        logit_bias |= dict.fromkeys(think_ids, -inf)
        think_ids = []
    generation = replace(
        common,
        prompt=ids,
        sampling=replace(common.sampling, logit_bias=logit_bias),
        make_constraint=_constraint_factory(request, model, output, think_ids),
        stop_words=[*common.stop_words, *model.stop_words],
        token_bytes=model.token_bytes,
        top_logprobs=request.top_logprobs if request.logprobs or request.top_logprobs else None,
    )
    if not (fmt and fmt.xml_arguments):
        return PreparedRequest(generation, output)
    schemas = {name: arguments_schema(tool.parameters) for name, tool in tools.items()}
    parse_arguments = partial(parse_xml_arguments, schemas, model.compiler)
    return PreparedRequest(generation, output, parse_arguments)


def _chat_prompt(request: ChatRequest, model: ServedModel) -> list[int]:
    for index, message in enumerate(request.messages):
        if message.content is None and not (message.tool_calls or message.role == "assistant"):
            raise ApiError(400, "A message needs content.", f"messages.{index}.content")
    if reserved := sorted(request.chat_template_kwargs.keys() & RESERVED_VARIABLES):
        raise ApiError(400, f"{reserved[0]} is set by the server.", "chat_template_kwargs")
    messages = [{"content": ""} | m.model_dump(exclude_none=True) for m in request.messages]
    tools = [tool.model_dump() for tool in request.tools if request.tool_choice != "none"]

    def tokenize(limit: int) -> list[int]:
        variables = _reasoning_variables(model.codec, request.reasoning_effort)
        variables |= request.chat_template_kwargs
        ids = chat_ids(model.codec, messages, tools, variables, model.tool_support, limit)
        tags = model.tags
        if _reasoning_disabled(request) and (tags.skip or model.ends_with(ids, tags.start)):
            return ids + encode_with_specials(model.codec, tags.skip or f"\n{tags.end}\n\n")
        return ids

    return _tokenize_within_context(model, "messages", [m["content"] for m in messages], tokenize)


def _reasoning_disabled(request: ChatRequest) -> bool:
    enable_thinking = request.chat_template_kwargs.get("enable_thinking")
    return request.reasoning_effort == "none" and not enable_thinking


def _reasoning_variables(codec: TextCodec, effort: str) -> dict[str, Any]:
    """Return the chat template's variables for a `reasoning_effort`.

    Few templates know of levels, and those that do may refuse some of OpenAI's.
    """
    if effort in ("", "none"):
        return {"enable_thinking": False} if effort else {}
    with suppress(MessagesRefusedError):
        variables = {"enable_thinking": True, "reasoning_effort": effort}
        render(codec, [{"role": "user", "content": "?"}], variables=variables)
        return variables
    return {"enable_thinking": True}


def _tokenize_within_context(
    model: ServedModel, param: str, texts: list[str], tokenize: Callable[[int], list[int]]
) -> list[int]:
    """Tokenize the prompt and grow the context to hold it, or refuse it as too long.

    `tokenize` takes the number of ids at which it may give up. `texts` are the prompt's contents.
    """
    context = model.generator.context_sizes[-1]
    message = f"The prompt does not fit in the context of {context} tokens. Shorten it."
    too_long = ApiError(400, message, param, "context_length_exceeded")
    # This lower bound on the length spares the tokenizer a text that cannot fit.
    if sum(1 + len(text) // model.max_token_bytes for text in texts) > context:
        raise too_long
    with as_bad_request(param):
        ids = tokenize(context)
    if len(ids) >= context:
        raise too_long
    if not ids:
        raise ApiError(400, "The prompt is empty.", param)
    model.generator.grow_context(len(ids))
    if len(ids) >= model.generator.engine.context:
        raise ApiError(400, OUT_OF_MEMORY.format(len(ids)), param, "context_length_exceeded")
    return ids


def _allowed_tools(request: ChatRequest) -> dict[str, Function]:
    """Return the tools that `tool_choice` lets the model call, by name."""
    tools = {tool.function.name: tool.function for tool in request.tools}
    if len(tools) < len(request.tools):
        raise ApiError(400, "Two tools have the same name.", "tools")
    if isinstance(choice := request.tool_choice, Tool):
        tools = {name: tool for name, tool in tools.items() if name == choice.function.name}
    if not tools and choice not in ("none", "auto"):
        raise ApiError(400, "tool_choice asks for a tool that is not in tools.", "tool_choice")
    return {} if choice == "none" else tools


def _constraint_factory(
    request: ApiRequest, model: ServedModel, output: OutputFormat, think_ids: list[int]
) -> Callable[[], GrammarConstraint] | None:
    """Compile the request's grammars, and return a function that makes one choice's constraint."""
    spec = request.response_format.json_schema
    if request.response_format.type == "json_schema" and not spec:
        raise ApiError(400, "json_schema.schema is missing.", "response_format")
    matchers, must_call = [], False
    if isinstance(request, ChatRequest) and output.tool_format:
        must_call = request.tool_choice != "auto"
        with as_bad_request("tools"):
            grammar = _tools_grammar(request, model.compiler, output.tool_format)
            matchers.append(model.compiler.compile(grammar))
    wants_json = request.response_format.type != "text"
    if wants_json and not must_call:
        with as_bad_request("response_format"):
            schema = spec.definition if spec else {"type": "object"}
            grammar = json_grammar(schema, strict=bool(spec and spec.strict))
            matchers.append(model.compiler.compile(grammar))
    if not matchers:
        return None
    required = wants_json or must_call
    return partial(GrammarConstraint, model.compiler, matchers, output, required, think_ids)


def _tools_grammar(request: ChatRequest, compiler: GrammarCompiler, fmt: ToolFormat) -> str:
    tools = _allowed_tools(request)
    parallel = request.parallel_tool_calls and not isinstance(request.tool_choice, Tool)
    schemas = {name: (arguments_schema(t.parameters), t.strict) for name, t in tools.items()}
    rules = {name: json_rule(*s, indented=fmt.bare_json) for name, s in schemas.items()}
    if not fmt.xml_arguments:
        return tool_call_grammar(fmt, rules, parallel)
    # Compiling the JSON rules makes llguidance validate the schemas, which the builder relies on.
    compiler.compile(tool_call_grammar(HERMES, rules, parallel))
    builder = XmlRuleBuilder()
    rules = {name: builder.arguments_rule(*schema) for name, schema in schemas.items()}
    return tool_call_grammar(fmt, rules, parallel, builder.terminals())


def _sampling_params(request: ApiRequest, codec: TextCodec) -> SamplerOptions:
    bias = {int(token): amount for token, amount in request.logit_bias.items()}
    if max(bias, default=0) >= len(codec.pieces):
        raise ApiError(400, f"This model's ids end at {len(codec.pieces) - 1}.", "logit_bias")
    params = request.model_dump(include=set(vars(SamplerOptions())))
    params["logit_bias"] = bias
    if request.repeat_penalty != 1 and request.repeat_penalty >= 0.01:  # 0 also means off
        params["repetition_penalty"] = request.repeat_penalty
        if request.repeat_last_n is None:
            params["repeat_last_n"] = DEFAULT_REPEAT_LAST_N
    if request.repeat_last_n == -1:
        params["repeat_last_n"] = None
    return SamplerOptions(**params)
