"""From a request to what the engine is asked, with all that can only be checked beside it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from converters.errors import InputError
from converters.running.codec import TextCodec, render, text_ids
from converters.tokenizer.template import OWN_VARIABLES
from pipelines.talk.dialects import HERMES, Schema
from pipelines.talk.grammars import grammar
from pipelines.talk.guide import Guide, Vocabulary
from pipelines.talk.parts import END_THINK, THINK, Form
from pipelines.talk.prompts import chat_ids, chat_stop_words
from pipelines.talk.replies import Ask, Speaker, make_room
from pipelines.talk.requests import ApiError, ApiRequest, ChatRequest, TextRequest, Tool
from pipelines.talk.sampling import SamplerOptions
from pipelines.talk.tools import ToolStyle, for_template, tool_style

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
        for mark in {self.style.dialect.trigger, THINK, END_THINK} & codec.specials.keys():
            pieces[codec.specials[mark].id] = mark.encode()
        return pieces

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
    tools: Mapping[str, Schema] = field(default_factory=dict)  # that may be called


def order_of(request: ApiRequest, host: Host) -> ReplyOrder:
    codec, words = host.speaker.codec, list(filter(None, request.stop))
    if isinstance(request, ChatRequest):
        tools, ids = _callable(request), _chat_prompt(request, host)
        ending = b"".join(host.pieces[i] for i in ids[-ENDING_TOKENS:]).rstrip()
        form = Form(ending.endswith(THINK.encode()), host.style.dialect if tools else None)
        may_think = THINK in (codec.template or "") and not ending.endswith(END_THINK.encode())
        guide = _guide(request, host, form, tools, may_think)
        likeliest = request.top_logprobs if request.logprobs or request.top_logprobs else None
        ask = Ask(ids, stop_words=words + host.stop_words, guide=guide, pieces=host.pieces)
        order = ReplyOrder(replace(ask, likeliest=likeliest), form, tools)
    else:
        assert isinstance(request, TextRequest)
        ids = _fitting(host, "prompt", [request.prompt], lambda: text_ids(codec, request.prompt))
        guide = _guide(request, host, Form(), {}, may_think=False)
        order = ReplyOrder(
            Ask(ids, stop_words=words, trim=False, guide=guide, likeliest=request.logprobs)
        )
    most = request.max_completion_tokens or request.max_tokens
    # A cache that another request filled rounds differently, which a seed must not show.
    reuse = request.seed is None
    ask = replace(order.ask, sampling=_sampling(request, codec), most_tokens=most, reuse=reuse)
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
    arranged, keys = partial(for_template, host.style), request.chat_template_kwargs
    prompt = partial(chat_ids, host.speaker.codec, messages, listed, keys, arranged)
    return _fitting(host, "messages", [message["content"] for message in messages], prompt)


def _fitting(host: Host, key: str, texts: list[str], prompt: Callable[[], list[int]]) -> list[int]:
    engine = host.speaker.engine
    context = max(engine.context, engine.longest)
    message = f"The prompt does not fit in the context of {context} tokens. Shorten it."
    too_long = ApiError(400, message, key, "context_length_exceeded")
    # Spares the tokenizer a text that cannot fit.
    if sum(1 + len(text) // host.longest_piece for text in texts) > context:
        raise too_long
    with blamed_on(key):
        ids = prompt()
    if len(ids) >= context:
        raise too_long
    if not ids:
        raise ApiError(400, "The prompt is empty.", key)
    make_room(host.speaker, len(ids))
    return ids


def _callable(request: ChatRequest) -> dict[str, Schema]:
    tools = {tool.function.name: tool.function.parameters for tool in request.tools}
    if len(tools) < len(request.tools):
        raise ApiError(400, "Two tools have one name.", "tools")
    if isinstance(choice := request.tool_choice, Tool):
        tools = {name: schema for name, schema in tools.items() if name == choice.function.name}
    if not tools and choice not in ("none", "auto"):
        raise ApiError(400, "tool_choice asks for a tool that is not in tools.", "tool_choice")
    return {} if choice == "none" else tools


def _guide(
    request: ApiRequest, host: Host, form: Form, tools: Mapping[str, Schema], may_think: bool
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
    strict = bool(given and given.enforced)
    if form.dialect and form.dialect.tags:  # whose grammar takes the schemas apart
        with blamed_on("tools"):
            host.vocabulary.matcher(grammar(None, False, HERMES, tools, parallel))
    rules = grammar(schema if in_json else None, strict, form.dialect, tools, parallel)
    with blamed_on("response_format" if in_json else "tools"):
        fresh = host.vocabulary.matcher(rules)
    return partial(Guide, host.vocabulary, fresh, form, in_json or must_call, may_think)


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
