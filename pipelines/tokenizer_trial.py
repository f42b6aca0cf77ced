"""Trying a format's tokenizer on its engine with no weights, before the long work."""

import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import gguf

from converters.checkpoint.export import special_ids, write_json, write_tokenizer
from converters.checkpoint.source import Source
from converters.checkpoint.tokenizer import Tokenizer
from converters.checkpoint.vocabulary import unmerged_ids
from converters.errors import InputError
from converters.gguf.vocabulary import add_vocabulary, model_name
from converters.onnx.tokenizer import tokenizer_spec
from pipelines import child
from pipelines.cache import cached_json
from pipelines.hashes import whole_version
from pipelines.model import Model
from pipelines.progress import step
from pipelines.report.method import ENGINES
from pipelines.validation.text_checks import text_questions, tokenizer_checks
from pipelines.validation.text_probe import Failure

# Our files are held to more than validation asks of any tool's.
FURTHER_TEXTS = ("columns   1\n\n2  30\t\t400", "5 km², ½ off")
MOST_WORDS = 64


def try_tokenizer(model: Model, kind: str) -> None:
    """PowerInfer's one way with text is known at planning."""
    if kind == "powerinfer":
        return
    inputs = ("tokenizer", kind, model.tokenizer_digest, whole_version())
    try:
        faults = cached_json(model.cache, "checks", inputs, lambda: _faults(model.source, kind))
    except child.KilledError:
        return  # validation asks again
    except child.ChildError as error:
        faults = [str(error).rstrip(".")]
    if faults:
        raise InputError(
            f"{ENGINES[kind]} would get the text of {model.source.name} wrong: {faults[0]}. "
            f"Choose another format than {kind}."
        )


def _faults(source: Source, kind: str) -> list[str]:
    tokenizer = source.tokenizer
    with step(f"Trying the tokenizer for {kind}"), tempfile.TemporaryDirectory() as folder:
        asked = text_questions(tokenizer, kind)
        asked = replace(asked, texts=[*asked.texts, *FURTHER_TEXTS, *_whole_words(tokenizer)])
        _write(Path(folder), source, kind)
        (seen,) = child.stream(
            "pipelines.validation.text_probe:observe_files", kind, Path(folder), asked
        )
    if isinstance(seen, Failure):
        return [f"it cannot load the tokenizer ({seen.reason})"]
    checks = tokenizer_checks(tokenizer, asked, seen)
    return [
        f"its {check['name']} check fails ({check['detail']})"
        for check in checks
        if not check["passed"]
    ]


def _whole_words(tokenizer: Tokenizer) -> list[str]:
    """Those on which engines that look a word up whole differ from engines that merge it."""
    unmerged = unmerged_ids(tokenizer.codec)[:MOST_WORDS] if tokenizer.rule else []
    words = (tokenizer.pieces[index].decode(errors="ignore") for index in unmerged)
    return list(filter(None, words))


def _write(folder: Path, source: Source, kind: str) -> None:
    tokenizer = source.tokenizer
    if kind == "gguf":
        with closing(gguf.GGUFWriter(folder / "text.gguf", source.family.architecture)) as writer:
            writer.add_name(model_name(source.name, tokenizer))
            add_vocabulary(writer, tokenizer, source.decoder.vocab)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
    elif kind == "onnx":
        write_tokenizer(folder, source, tokenizer_spec(source))
        described = {"type": source.family.architecture, "context_length": source.decoder.context}
        write_json(folder / "genai_config.json", {"model": described | special_ids(source)})
    else:
        write_tokenizer(folder, source, tokenizer.spec())
        child.call("converters.openvino.tokenizer:write_tokenizer_models", folder)
