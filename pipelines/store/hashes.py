"""Naming things by their content."""

import hashlib
import json
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from converters.child import ROOT

PACKAGES = (
    *("quantkiln", "torch", "numba", "tokenizers", "gguf", "llama-cpp-python", "onnx"),
    *("onnxruntime", "onnxruntime-gpu", "onnxruntime-directml", "onnxruntime-genai"),
    *("onnxruntime-genai-cuda", "onnxruntime-genai-directml", "onnxruntime-genai-winml"),
    *("openvino", "openvino-genai", "openvino-tokenizers", "nncf", "lm-eval"),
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
    """Of those that are installed."""
    found = {}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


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
