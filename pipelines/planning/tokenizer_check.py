"""This module checks a format's tokenizer on its engine, without weights, before the long work."""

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
from pipelines.store.hashes import build_version
from pipelines.validation.text_checks import text_inputs, tokenizer_checks
from pipelines.validation.text_probe import Failure

# Our own files must also get these right, which validation does not ask of other tools' files.
EXTRA_TEXTS = ("columns   1\n\n2  30\t\t400", "5 km², ½ off")
EXTRA_CHATS = (
    [{"role": "system", "content": "Be brief. /no_think"}, *CHAT],
    [CHAT[0], {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nA model."}, CHAT[2]],
)
MAX_WORDS = 64


def check_tokenizer(model: Model, name: str) -> None:
    """Refuse the format if its engine would tokenize text differently from the source."""
    inputs = ("tokenizer", name, model.tokenizer_digest, build_version())
    try:
        errors = cached_json(model.cache, "checks", inputs, lambda: find_faults(model.source, name))
    except child.KilledError:
        return  # validation checks the tokenizer again
    except child.ChildError as error:
        errors = [str(error).rstrip(".")]
    if errors:
        raise InputError(
            f"{FORMATS[name].runs_on} would get the text of {model.source.name} wrong: "
            f"{errors[0]}. Choose another format than {name}."
        )


def find_faults(source: Source, name: str) -> list[str]:
    tokenizer, converter = source.tokenizer, FORMATS[name].converter
    with step(f"Trying the tokenizer for {name}"), tempfile.TemporaryDirectory() as folder:
        if not converter.write_tokenizer(Path(folder), source):
            return []
        probes = text_inputs(tokenizer, converter.text_limits(tokenizer))
        probes = replace(probes, texts=[*probes.texts, *EXTRA_TEXTS, *_unmerged_words(tokenizer)])
        probes = replace(probes, chats=[*probes.chats, *filter(tokenizer.accepts, EXTRA_CHATS)])
        function = "pipelines.validation.text_probe:observe_files"
        (result,) = child.iterate(function, FORMATS[name], Path(folder), probes)
    if isinstance(result, Failure):
        return [f"it cannot load the tokenizer ({result.reason})"]
    checks = tokenizer_checks(tokenizer, probes, result)
    return [f"its {each.name} check fails ({each.detail})" for each in checks if not each.passed]


def _unmerged_words(tokenizer: Tokenizer) -> list[str]:
    """Return words that tokenize differently by vocabulary lookup than by BPE merges."""
    unmerged = unmerged_ids(tokenizer.backend)[:MAX_WORDS] if tokenizer.pre_tokenizer_name else []
    words = (tokenizer.token_bytes[index].decode(errors="ignore") for index in unmerged)
    return list(filter(None, words))
