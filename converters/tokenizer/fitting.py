"""Fitting a tokenizer and its chat template to the engines, so that chat keeps the source's ids.

Engines add a prefix to chat prompts or do not, know two ways to put leading spaces where
tokenizer.json has four, and mostly ignore that a marker swallows whitespace. A template can make
up for each.
"""

import itertools
import re
from dataclasses import replace
from functools import partial

import tokenizers

from converters.errors import InputError
from converters.limits import LimitError
from converters.tokenizer.sentencepiece_model import space_like_sentencepiece
from converters.tokenizer.template import on_template
from converters.tokenizer.tokenizer import Tokenizer

_PRINTED_CONTENT = re.compile(r"""(\[['"]content['"]\]|\.content\b)(?=\s*(\+|-?\}\}))""")
# Templates such as tool_use and rag fail without these.
_SAMPLE_INPUTS = (
    "{% set tools = [{'type': 'function', 'function': {'name': 'f', 'description': 'F.', "
    "'parameters': {'type': 'object', 'properties': {}}}}] %}"
    "{% set documents = [{'title': 'T', 'text': 'Text.'}] %}"
)


def fitted(tokenizer: Tokenizer) -> Tokenizer:
    result = _with_fitted_template(tokenizer)
    named = tokenizer.named_templates.items()
    fitting = {name: _fitted_named(result, tokenizer.codec, text) for name, text in named}
    return replace(result, named_templates=fitting) if fitting else result


def _fitted_named(tokenizer: Tokenizer, unfitted: tokenizers.Tokenizer, template: str) -> str:
    """The default template has already decided how `tokenizer` treats spaces."""
    given = _SAMPLE_INPUTS + template
    alone = replace(tokenizer, template=given, saved_template=given)
    try:
        result = _with_fitted_template(replace(alone, codec=unfitted))
        if result.adds_space != tokenizer.adds_space:
            result = _with_fitted_template(replace(alone, as_saved=None))
    except LimitError:
        raise
    except InputError:  # it needs other inputs, which only its users know
        return template
    return str(result.template).replace(_SAMPLE_INPUTS, "", 1)


def _with_fitted_template(tokenizer: Tokenizer) -> Tokenizer:
    if not tokenizer.sample_chats:
        return tokenizer
    return _swallowing_in_template(_with_spaces_as_saved(_with_prefix(tokenizer)))


def has_saved_ids(tokenizer: Tokenizer) -> bool:
    """Whether chat has the ids of the checkpoint's own files, apart from the prefix."""
    for chat in tokenizer.sample_chats:
        ours, saved = tokenizer.chat_readings(chat)
        if ours not in (saved, [*tokenizer.prefix, *saved]):
            return False
    return True


def _with_prefix(tokenizer: Tokenizer) -> Tokenizer:
    opening = tokenizer.encode(tokenizer.chat(tokenizer.sample_chats[0]))[:3]
    if not tokenizer.prefix or tokenizer.prefix[0] in opening:
        return tokenizer
    spelled = "".join(map(tokenizer.spelling, tokenizer.prefix))
    printed = "bos_token" if tokenizer.prefix == (tokenizer.bos,) else repr(spelled)
    return replace(tokenizer, template=f"{{{{ {printed} }}}}{tokenizer.template}")


def _with_spaces_as_saved(tokenizer: Tokenizer) -> Tokenizer:
    """Where the files put no space after a marker, the template spells the one at the start."""
    if not (tokenizer.as_saved and tokenizer.adds_space) or has_saved_ids(tokenizer):
        return tokenizer
    codec = type(tokenizer.codec).from_str(tokenizer.codec.to_str())
    space_like_sentencepiece(codec, leading=False)
    template, saved = str(tokenizer.template), str(tokenizer.saved_template)
    spaced = template.removesuffix(saved) + "{{ ' ' }}" + saved
    choices = (replace(tokenizer, codec=codec, template=text) for text in (template, spaced))
    return next(filter(has_saved_ids, choices), tokenizer)


def _swallowing_in_template(tokenizer: Tokenizer) -> Tokenizer:
    """The template leaves out the whitespace that its markers would swallow."""
    before = [re.escape(marker.content) for marker in tokenizer.markers if marker.lstrip]
    after = [re.escape(marker.content) for marker in tokenizer.markers if marker.rstrip]
    if not (before or after) or tokenizer.swallows_like_phi3:
        return tokenizer
    template, gap = str(tokenizer.template), r"(?:\s|\\n)+"
    gaps = "|".join([*(f"{gap}(?={m})" for m in before), *(f"(?<={m}){gap}" for m in after)])
    without_gaps = partial(on_template, partial(re.compile(gaps).sub, ""))

    def does_it(choice: Tokenizer) -> bool:
        texts = [(choice.chat(chat), tokenizer.chat(chat)) for chat in tokenizer.sample_chats]
        return all(
            without_gaps(new) == new and tokenizer.encode(new) == tokenizer.encode(old)
            for new, old in texts
        )

    choices = (
        replace(tokenizer, template=_PRINTED_CONTENT.sub(rf"\1{stripping}", text))
        for text, stripping in itertools.product(
            (template, without_gaps(template)), ("", ".lstrip()", ".rstrip()", ".strip()")
        )
    )
    return next(filter(does_it, choices), tokenizer)
