"""Trying a format's tokenizer on its engine with no weights, before the long work."""

import tempfile
from dataclasses import replace
from pathlib import Path

from converters import child
from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.registry import FORMATS
from converters.tokenizer.tokenizer import CHAT, Tokenizer
from converters.tokenizer.vocabulary import unmerged_ids
from pipelines.inputs.model import Model
from pipelines.progress import step
from pipelines.store.cache import cached_json
from pipelines.store.hashes import whole_version
from pipelines.validation.text_checks import text_questions, tokenizer_checks
from pipelines.validation.text_probe import Failure

# Our files are held to more than validation asks of any tool's.
FURTHER_TEXTS = ("columns   1\n\n2  30\t\t400", "5 km², ½ off")
FURTHER_CHATS = (
    [{"role": "system", "content": "Be brief. /no_think"}, *CHAT],
    [CHAT[0], {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nA model."}, CHAT[2]],
)
MOST_WORDS = 64


def try_tokenizer(model: Model, kind: str) -> None:
    inputs = ("tokenizer", kind, model.tokenizer_digest, whole_version())
    try:
        faults = cached_json(model.cache, "checks", inputs, lambda: find_faults(model.source, kind))
    except child.KilledError:
        return  # validation asks again
    except child.ChildError as error:
        faults = [str(error).rstrip(".")]
    if faults:
        raise InputError(
            f"{FORMATS[kind].runs_on} would get the text of {model.source.name} wrong: "
            f"{faults[0]}. Choose another format than {kind}."
        )


def find_faults(source: Source, kind: str) -> list[str]:
    tokenizer, converter = source.tokenizer, FORMATS[kind].converter
    with step(f"Trying the tokenizer for {kind}"), tempfile.TemporaryDirectory() as folder:
        if not converter.write_tokenizer(Path(folder), source):
            return []
        asked = text_questions(tokenizer, converter.text_limits(tokenizer))
        asked = replace(asked, texts=[*asked.texts, *FURTHER_TEXTS, *_whole_words(tokenizer)])
        asked = replace(asked, chats=[*asked.chats, *filter(tokenizer.takes, FURTHER_CHATS)])
        probe = "pipelines.validation.text_probe:observe_files"
        (seen,) = child.stream(probe, FORMATS[kind], Path(folder), asked)
    if isinstance(seen, Failure):
        return [f"it cannot load the tokenizer ({seen.reason})"]
    checks = tokenizer_checks(tokenizer, asked, seen)
    return [f"its {each.name} check fails ({each.detail})" for each in checks if not each.passed]


def _whole_words(tokenizer: Tokenizer) -> list[str]:
    """Those on which engines that look a word up whole differ from engines that merge it."""
    unmerged = unmerged_ids(tokenizer.codec)[:MOST_WORDS] if tokenizer.rule else []
    words = (tokenizer.pieces[index].decode(errors="ignore") for index in unmerged)
    return list(filter(None, words))
