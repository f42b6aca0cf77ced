"""Checkpoints without a recipe, for benchmarks and tests."""

from pathlib import Path

from converters.checkpoint.shards import Folder
from converters.checkpoint.source import Source, read_source
from pipelines.inputs.hub import fetch_files, fetch_outline

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fetch_model(repo: str) -> Path:
    folder = fetch_outline(repo, None)
    fetch_files(repo, folder.path.name, folder.headers)
    return folder.path


def open_source(folder: Path, name: str, chat_template: str | None = None) -> Source:
    return read_source(Folder(folder), None, name, chat_template)
