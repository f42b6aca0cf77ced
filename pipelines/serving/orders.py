"""From a request to what the engine is asked, with all that can only be checked beside it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import inf
from typing import Any

from converters.errors import InputError
from converters.running.codec import TextCodec, render, spelled_ids, text_ids
from converters.tokenizer.template import OWN_VARIABLES, MessagesRefusedError
from pipelines.serving.dialects import HERMES, ArgumentReader, Dialect, json_arguments
from pipelines.serving.grammars import arguments_schema, calls_grammar, json_grammar, json_rule
from pipelines.serving.guide import Guide, Vocabulary
from pipelines.serving.parts import END_THINK, THINK, Form
from pipelines.serving.prompts import chat_ids, chat_stop_words
from pipelines.serving.replies import Ask, Speaker, make_room, no_memory_for
from pipelines.serving.requests import (
    ApiError,
    ApiRequest,
    ChatRequest,
    Function,
    TextRequest,
    Tool,
)
from pipelines.serving.sampling import SamplerOptions
from pipelines.serving.tagged import TaggedRules, tagged_arguments
from pipelines.serving.tools import ToolStyle, for_template, tool_style

REPEAT_REACH = 64  # llama.cpp's and Ollama's, whose name `repeat_penalty` is
ENDING_TOKENS = 16  # of a prompt, in which a thought may have been opened or closed


@dataclass
class Host:
    """A speaker, and what is found out about it once."""

    speaker: Speaker

    @cached_property
    def style(self) -> ToolStyle:
        return tool_style(partial(render, self.speaker.codec))

    @cached_property
    def pieces(self) -> list[bytes]:
        """The marks of calls and thoughts print, also where they are special tokens."""
        codec = self.speaker.codec
        pieces = list(codec.pieces)
        dialect = self.style.dialect
        marks = " ".join([dialect.trigger, dialect.between, dialect.after, THINK, END_THINK])
        for spelling, special in codec.specials.items():
            if spelling in marks:
                pieces[special.id] = spelling.encode()
        return pieces

    @cached_property
    def think_ids(self) -> list[int]:
        """The ids that open a thought, in a model whose template knows of thoughts."""
        if THINK not in (self.speaker.codec.template or ""):
            return []
        return [index for index, piece in enumerate(self.pieces) if piece == THINK.encode()]

    def ends_with(self, ids: list[int], mark: str) -> bool:
        ending = b"".join(self.pieces[index] for index in ids[-ENDING_TOKENS:])
        return ending.rstrip().endswith(mark.encode())

    @cached_property
    def stop_words(self) -> list[str]:
        return chat_stop_words(self.speaker.codec)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.pieces, self.speaker.codec.stops)

    @cached_property
    def longest_piece(self) -> int:
        return max(map(len, self.speaker.codec.pieces))


@dataclass(frozen=True)
class ReplyOrder:
    ask: Ask
    form: Form | None = None  # None: plain text
    read_arguments: ArgumentReader = json_arguments


def order_of(request: ApiRequest, host: Host) -> ReplyOrder:
    codec, words = host.speaker.codec, list(filter(None, request.stop))
    sampling = _sampling(request, codec)
    if isinstance(request, ChatRequest):
        tools, ids = _callable(request), _chat_prompt(request, host)
        dialect = host.style.dialect if tools else None
        form = Form(host.ends_with(ids, THINK), dialect, tuple(tools))
        openers = [] if host.ends_with(ids, END_THINK) else host.think_ids
        if _must_not_think(request):  # not every template has a switch
            banned = dict.fromkeys(openers, -inf)
            sampling, openers = replace(sampling, logit_bias={**sampling.logit_bias, **banned}), []
        guide = _guide(request, host, form, tools, openers)
        likeliest = request.top_logprobs if request.logprobs or request.top_logprobs else None
        ask = Ask(ids, stop_words=words + host.stop_words, guide=guide, pieces=host.pieces)
        order = ReplyOrder(replace(ask, likeliest=likeliest), form)
        if dialect and dialect.tags:
            schemas = {name: arguments_schema(tool.parameters) for name, tool in tools.items()}
            reader = partial(tagged_arguments, schemas, host.vocabulary.matches)
            order = replace(order, read_arguments=reader)
    else:
        assert isinstance(request, TextRequest)
        ids = _fitting(host, "prompt", [request.prompt], partial(text_ids, codec, request.prompt))
        guide = _guide(request, host, Form(), {}, openers=[])
        order = ReplyOrder(
            Ask(ids, stop_words=words, trim=False, guide=guide, likeliest=request.logprobs)
        )
    most = request.max_completion_tokens or request.max_tokens
    # A cache that another request filled rounds differently, which a seed must not show.
    reuse = request.seed is None
    ask = replace(order.ask, sampling=sampling, most_tokens=most, reuse=reuse)
    return replace(order, ask=ask)


@contextmanager
def blamed_on(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ApiError(400, str(error), key) from None


def _chat_prompt(request: ChatRequest, host: Host) -> list[int]:
    for index, message in enumerate(request.messages):
        if message.content is None and not (message.tool_calls or message.role == "assistant"):
            raise ApiError(400, "A message needs content.", f"messages.{index}.content")
    if taken := sorted(request.chat_template_kwargs.keys() & OWN_VARIABLES):
        raise ApiError(400, f"{taken[0]} is set by the server.", "chat_template_kwargs")
    messages = [{"content": ""} | each.model_dump(exclude_none=True) for each in request.messages]
    listed = [tool.model_dump() for tool in request.tools if request.tool_choice != "none"]
    codec, arranged = host.speaker.codec, partial(for_template, host.style)

    def prompt(enough: int) -> list[int]:
        variables = _effort_variables(codec, request.reasoning_effort)
        variables |= request.chat_template_kwargs
        ids = chat_ids(codec, messages, listed, variables, arranged, enough)
        if _must_not_think(request) and host.ends_with(ids, THINK):
            return ids + spelled_ids(codec, f"\n{END_THINK}\n\n")
        return ids

    return _fitting(host, "messages", [message["content"] for message in messages], prompt)


def _must_not_think(request: ChatRequest) -> bool:
    switched_on = request.chat_template_kwargs.get("enable_thinking")
    return request.reasoning_effort == "none" and not switched_on


def _effort_variables(codec: TextCodec, effort: str) -> dict[str, Any]:
    """Return the template's variables for a `reasoning_effort`. Few templates know of levels, and
    those that do may refuse some of OpenAI's."""
    if effort in ("", "none"):
        return {"enable_thinking": False} if effort else {}
    with suppress(MessagesRefusedError):
        variables = {"enable_thinking": True, "reasoning_effort": effort}
        render(codec, [{"role": "user", "content": "?"}], variables=variables)
        return variables
    return {"enable_thinking": True}


def _fitting(
    host: Host, key: str, texts: list[str], prompt: Callable[[int], list[int]]
) -> list[int]:
    context = host.speaker.context_sizes[-1]
    message = f"The prompt does not fit in the context of {context} tokens. Shorten it."
    too_long = ApiError(400, message, key, "context_length_exceeded")
    # Spares the tokenizer a text that cannot fit.
    if sum(1 + len(text) // host.longest_piece for text in texts) > context:
        raise too_long
    with blamed_on(key):
        ids = prompt(context)
    if len(ids) >= context:
        raise too_long
    if not ids:
        raise ApiError(400, "The prompt is empty.", key)
    make_room(host.speaker, len(ids))
    if len(ids) >= host.speaker.engine.context:
        raise ApiError(400, no_memory_for(len(ids)), key, "context_length_exceeded")
    return ids


def _callable(request: ChatRequest) -> dict[str, Function]:
    tools = {tool.function.name: tool.function for tool in request.tools}
    if len(tools) < len(request.tools):
        raise ApiError(400, "Two tools have one name.", "tools")
    if isinstance(choice := request.tool_choice, Tool):
        tools = {name: tool for name, tool in tools.items() if name == choice.function.name}
    if not tools and choice not in ("none", "auto"):
        raise ApiError(400, "tool_choice asks for a tool that is not in tools.", "tool_choice")
    return {} if choice == "none" else tools


def _guide(
    request: ApiRequest, host: Host, form: Form, tools: Mapping[str, Function], openers: list[int]
) -> Callable[[], Guide] | None:
    wanted, given = request.response_format, request.response_format.json_schema
    if wanted.type == "json_schema" and not given:
        raise ApiError(400, "json_schema.schema is missing.", "response_format")
    schema = given.definition if given else {"type": "object"}
    choice = request.tool_choice if isinstance(request, ChatRequest) else "none"
    must_call = choice not in ("none", "auto")
    in_json = wanted.type != "text" and not must_call
    if not (in_json or tools):
        return None
    parallel = isinstance(request, ChatRequest) and request.parallel_tool_calls
    parallel &= not isinstance(choice, Tool)
    fresh = []
    if form.dialect:
        with blamed_on("tools"):
            rules = _tools_grammar(host.vocabulary, form.dialect, tools, parallel)
            fresh.append(host.vocabulary.matcher(rules))
    if in_json:
        with blamed_on("response_format"):
            rules = json_grammar(schema, strict=bool(given and given.enforced))
            fresh.append(host.vocabulary.matcher(rules))
    return partial(Guide, host.vocabulary, fresh, form, in_json or must_call, openers)


def _tools_grammar(
    vocabulary: Vocabulary, dialect: Dialect, tools: Mapping[str, Function], parallel: bool
) -> str:
    schemas = {name: (arguments_schema(t.parameters), t.enforced) for name, t in tools.items()}
    as_json = {name: json_rule(*each, indented=dialect.bare) for name, each in schemas.items()}
    if not dialect.tags:
        return calls_grammar(dialect, as_json, parallel)
    # llguidance checks the schemas before we take them apart.
    vocabulary.matcher(calls_grammar(HERMES, as_json, parallel))
    tagged = TaggedRules()
    in_tags = {name: tagged.arguments(*each) for name, each in schemas.items()}
    return calls_grammar(dialect, in_tags, parallel, tagged.terminals())


def _sampling(request: ApiRequest, codec: TextCodec) -> SamplerOptions:
    bias = {int(token): amount for token, amount in request.logit_bias.items()}
    if max(bias, default=0) >= len(codec.pieces):
        raise ApiError(400, f"This model's ids end at {len(codec.pieces) - 1}.", "logit_bias")
    options = request.model_dump(include=set(vars(SamplerOptions())))
    options["logit_bias"] = bias
    if request.repeat_penalty != 1 and request.repeat_penalty >= 0.01:  # 0 also means off
        options |= {"repetition_penalty": request.repeat_penalty, "reach": REPEAT_REACH}
    if request.repeat_last_n is not None:
        options["reach"] = None if request.repeat_last_n < 0 else request.repeat_last_n
    return SamplerOptions(**options)
