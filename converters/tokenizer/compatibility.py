"""Adjust a tokenizer and its chat templates, so that the engines give chats the source's ids.

The engines differ from the tokenizers library in three ways, and a change to the template can make
up for each:

- Some add the prefix (usually BOS) to a chat prompt, and some do not.
- They have two ways to add leading spaces, where tokenizer.json has four.
- Most ignore `lstrip` and `rstrip`, by which a special token absorbs the whitespace next to it.
"""

import re
from dataclasses import replace
from functools import partial

import tokenizers

from converters.tokenizer.sentencepiece_model import space_like_sentencepiece
from converters.tokenizer.template import RenderError, run_on_template
from converters.tokenizer.tokenizer import Tokenizer

_PRINTED_CONTENT = re.compile(r"""(\[['"]content['"]\]|\.content\b)(?=\s*(\+|-?\}\}))""")
# Named templates such as tool_use and rag fail to render without these variables.
_SAMPLE_INPUTS = (
    "{% set tools = [{'type': 'function', 'function': {'name': 'f', 'description': 'F.', "
    "'parameters': {'type': 'object', 'properties': {}}}}] %}"
    "{% set documents = [{'title': 'T', 'text': 'Text.'}] %}"
)


def adjust_for_engines(tokenizer: Tokenizer) -> Tokenizer:
    """Return the tokenizer with its default and named templates adjusted for the engines."""
    result = _adjust_default(tokenizer)
    named = tokenizer.named_templates.items()
    adjusted = {name: _adjust_named(result, tokenizer.backend, text) for name, text in named}
    return replace(result, named_templates=adjusted) if adjusted else result


def _adjust_named(tokenizer: Tokenizer, unadjusted: tokenizers.Tokenizer, template: str) -> str:
    """Adjust a named template without changing how `tokenizer` treats leading spaces.

    That was decided for the default template, and all templates share one vocabulary.
    """
    with_inputs = _SAMPLE_INPUTS + template
    as_default = replace(tokenizer, template=with_inputs, original_template=with_inputs)
    try:
        result = _adjust_default(replace(as_default, backend=unadjusted))
        if result.adds_prefix_space != tokenizer.adds_prefix_space:
            result = _adjust_default(replace(as_default, original_backend=None))
    except RenderError:  # it needs other variables, which only its users know
        return template
    return str(result.template).replace(_SAMPLE_INPUTS, "", 1)


def _adjust_default(tokenizer: Tokenizer) -> Tokenizer:
    if not tokenizer.sample_chats:
        return tokenizer
    return _strip_in_template(_match_leading_spaces(_add_prefix(tokenizer)))


def has_original_ids(tokenizer: Tokenizer) -> bool:
    """Return whether chats encode to the same ids as in the checkpoint, apart from the prefix."""
    for chat in tokenizer.sample_chats:
        adjusted, original = tokenizer.chat_encodings(chat)
        if adjusted not in (original, [*tokenizer.prefix, *original]):
            return False
    return True


def _add_prefix(tokenizer: Tokenizer) -> Tokenizer:
    """Make the template print the prefix, unless it already does."""
    first_ids = tokenizer.encode(tokenizer.render_chat(tokenizer.sample_chats[0]))[:3]
    if not tokenizer.prefix or tokenizer.prefix[0] in first_ids:
        return tokenizer
    prefix_text = "".join(map(tokenizer.token_string, tokenizer.prefix))
    expression = "bos_token" if tokenizer.prefix == (tokenizer.bos,) else repr(prefix_text)
    return replace(tokenizer, template=f"{{{{ {expression} }}}}{tokenizer.template}")


def _match_leading_spaces(tokenizer: Tokenizer) -> Tokenizer:
    """Handle a checkpoint that adds a space at the very start only, not after special tokens.

    The tokenizer then adds no spaces, and the template prints the first one if it is needed.
    """
    may_differ = tokenizer.original_backend and tokenizer.adds_prefix_space
    if not may_differ or has_original_ids(tokenizer):
        return tokenizer
    backend = type(tokenizer.backend).from_str(tokenizer.backend.to_str())
    space_like_sentencepiece(backend, add_prefix_space=False)
    template, original = str(tokenizer.template), str(tokenizer.original_template)
    spaced = template.removesuffix(original) + "{{ ' ' }}" + original
    candidates = (replace(tokenizer, backend=backend, template=text) for text in (template, spaced))
    return next(filter(has_original_ids, candidates), tokenizer)


def _strip_in_template(tokenizer: Tokenizer) -> Tokenizer:
    """Make the template omit the whitespace that its special tokens would absorb."""
    before = [re.escape(token.content) for token in tokenizer.chat_special_tokens if token.lstrip]
    after = [re.escape(token.content) for token in tokenizer.chat_special_tokens if token.rstrip]
    if not (before or after) or tokenizer.strips_like_phi3:
        return tokenizer
    template, gap = str(tokenizer.template), r"(?:\s|\\n)+"
    gaps = "|".join([*(f"{gap}(?={m})" for m in before), *(f"(?<={m}){gap}" for m in after)])
    without_gaps = partial(run_on_template, partial(re.compile(gaps).sub, ""))

    def prompts(candidate: Tokenizer) -> list[str]:
        return list(map(candidate.render_chat, tokenizer.sample_chats))

    expected = list(map(tokenizer.encode, prompts(tokenizer)))
    for text in (template, without_gaps(template)):
        for strip_call in ("", ".lstrip()", ".rstrip()", ".strip()"):
            candidate = replace(tokenizer, template=_PRINTED_CONTENT.sub(rf"\1{strip_call}", text))
            new = prompts(candidate)
            if list(map(without_gaps, new)) == new and list(map(tokenizer.encode, new)) == expected:
                return candidate
    return tokenizer
