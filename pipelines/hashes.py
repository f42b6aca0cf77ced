"""Naming things by their content."""

import hashlib
import json
from functools import cache
from importlib.metadata import version
from pathlib import Path

from pipelines.child import ROOT

PACKAGES = (
    *("quantkiln", "torch", "numba", "tokenizers", "gguf", "llama-cpp-python", "onnx"),
    *("onnxruntime", "onnxruntime-genai", "openvino", "openvino-genai", "openvino-tokenizers"),
    "nncf",
)
# The code whose changes can change a long computation. An upgraded engine redoes none of those.
COMPUTING_CODE = (
    *("quantizers/*.py", "converters/families/*.py", "converters/checkpoint/*.py"),
    *("pipelines/calibration.py", "pipelines/mixing.py", "pipelines/rounding.py"),
    *("pipelines/sparse.py", "converters/powerinfer/plan.py"),
    *("pipelines/validation/reference.py", "pipelines/validation/samples.py"),
)
ALL_CODE = ("quantizers/*.py", "converters/**/*.py", "pipelines/**/*.py")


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
    return digest(_code_hashes(COMPUTING_CODE), version("torch"), version("numba"))


@cache
def whole_version() -> str:
    """For what also depends on the formats and their engines."""
    return digest(_code_hashes(ALL_CODE), versions())


def _code_hashes(patterns: tuple[str, ...]) -> list[str]:
    return [file_hash(path) for pattern in patterns for path in sorted(ROOT.glob(pattern))]
