"""Naming things by their content."""

import hashlib
import json
from functools import cache
from importlib.metadata import version
from pathlib import Path

from converters.child import ROOT

PACKAGES = (
    *("quantkiln", "torch", "numba", "tokenizers", "gguf", "llama-cpp-python", "onnx"),
    *("onnxruntime", "onnxruntime-genai", "openvino", "openvino-genai", "openvino-tokenizers"),
    "nncf",
)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*inputs: object) -> str:
    """Of JSON values, tensors, and dataclasses, whose `repr` holds all their fields."""

    def plain(value: object) -> object:
        return value.tolist() if hasattr(value, "tolist") else repr(value)

    return hashlib.sha256(json.dumps(inputs, default=plain, sort_keys=True).encode()).hexdigest()


def versions() -> dict[str, str]:
    return {package: version(package) for package in PACKAGES}


@cache
def computing_version() -> str:
    """An upgraded engine redoes no long computation."""
    return digest(_code_hash(), version("torch"), version("numba"))


@cache
def whole_version() -> str:
    """For what also depends on the formats and their engines."""
    return digest(_code_hash(), versions())


@cache
def _code_hash() -> str:
    """Of every module and built-in text: a list of those that matter would go stale unseen."""
    folders = (ROOT / package for package in ("quantizers", "converters", "pipelines"))
    paths = (path for folder in folders for path in sorted(folder.rglob("*")))
    return digest([file_hash(path) for path in paths if path.suffix in (".py", ".txt")])
