"""This module splits a chat completion into its reasoning, its content and its tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipelines.serving.tool_parsers import ToolFormat, find_tool_calls


@dataclass(frozen=True)
class ReasoningTags:
    token: str = "<think>"  # reasoning starts with this token
    end: str = "</think>"
    label: str = ""  # the text that follows that token
    skip: str = ""  # a reply without reasoning starts with this

    @property
    def start(self) -> str:
        return self.token + self.label


_FINAL = "<|channel|>final<|message|>"
# These are Gemma 4's, Ministral 3's and gpt-oss's.
_OTHER_TAGS = (
    ReasoningTags("<|channel>", "<channel|>", "thought"),
    ReasoningTags("[THINK]", "[/THINK]"),
    ReasoningTags(
        "<|channel|>", f"<|end|><|start|>assistant{_FINAL}", "analysis<|message|>", _FINAL
    ),
)


def reasoning_tags(template: str) -> ReasoningTags:
    return next((tags for tags in _OTHER_TAGS if tags.token in template), ReasoningTags())


@dataclass(frozen=True)
class OutputFormat:
    starts_in_reasoning: bool = False  # the prompt ends with the start of the reasoning
    tool_format: ToolFormat | None = None  # None if no tool may be called
    tool_names: tuple[str, ...] = ()
    tags: ReasoningTags = ReasoningTags()


@dataclass(frozen=True)
class ParsedOutput:
    """Each field only ever grows as the completion goes on, so that it can be streamed."""

    reasoning: str = ""
    content: str = ""
    tool_call_text: str = ""


def split_reasoning(output: OutputFormat, text: str) -> tuple[str, str | None]:
    """Return the reasoning and the rest. The rest is None until the reasoning has ended."""
    text, tags = text.lstrip(), output.tags
    if text.startswith(tags.token) and any(t.startswith(text) for t in (tags.start, tags.skip)):
        return "", "" if text == tags.skip else None
    if not output.starts_in_reasoning and not text.startswith(tags.start):
        return "", text.removeprefix(tags.skip)
    reasoning, closed, content = text.removeprefix(tags.start).partition(tags.end)
    return reasoning.lstrip(), content.lstrip() if closed else None


def parse_output(output: OutputFormat | None, text: str, finished: bool) -> ParsedOutput:
    """Split the text so far. With no format, all of it is content.

    Until the completion is `finished`, any text that may become a tag or a tool call is held back.
    """
    if not output:
        return ParsedOutput(content=text)
    if not finished and output.tags.token.startswith(text.lstrip()):
        return ParsedOutput()
    reasoning, content = split_reasoning(output, text)
    if content is None:
        return ParsedOutput(
            strip_partial(reasoning, [] if finished else [output.tags.end]).rstrip()
        )
    if not (fmt := output.tool_format):
        return ParsedOutput(reasoning.rstrip(), content)
    calls = ""
    if (start := find_tool_calls(fmt, output.tool_names, content)) is not None:
        # The whitespace goes with the calls, which become content if they cannot be parsed.
        start = len(content[:start].rstrip())
        content, calls = content[:start], content[start:]
    elif not finished:
        content = content[: find_tool_calls(fmt, output.tool_names, content, partial=True)]
        content = strip_partial(content, [fmt.trigger]).rstrip()
    return ParsedOutput(reasoning.rstrip(), content.replace(fmt.trigger, ""), calls)


def strip_partial(text: str, words: Sequence[str]) -> str:
    """Return the text without any ending that could be the start of one of the words."""
    first = max(0, len(text) - max(map(len, words), default=0))
    starts = (i for i in range(first, len(text)) if any(w.startswith(text[i:]) for w in words))
    return text[: next(starts, len(text))]
