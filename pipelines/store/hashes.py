"""This module hashes files, values, and the code that computes a cached result."""

import hashlib
import json
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from converters.child import ROOT

PACKAGES = """
    quantkiln torch numba tokenizers gguf llama-cpp-python onnx onnxruntime onnxruntime-gpu
    onnxruntime-directml onnxruntime-genai onnxruntime-genai-cuda onnxruntime-genai-directml
    onnxruntime-genai-winml openvino openvino-genai openvino-tokenizers nncf lm-eval
""".split()  # noqa: SIM905
# Code is hashed by whole folders, since a list of files would go stale unnoticed. Import contracts
# in pyproject.toml keep each of these two sets from computing with code outside it.
QUANTIZATION_CODE = ("quantizers", "pipelines/quantizing", "pipelines/store")
BUILD_CODE = ("quantizers", "converters", "pipelines")
# These only present a build's results, and are left out.
FRONT_ENDS = ("pipelines/cli/", "pipelines/publishing/", "pipelines/report/", "pipelines/serving/")


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*inputs: object) -> str:
    """Hash JSON values, small tensors, and objects whose `repr` shows all of their fields."""

    def to_json(value: object) -> object:
        return value.tolist() if hasattr(value, "tolist") else repr(value)

    return hashlib.sha256(json.dumps(inputs, default=to_json, sort_keys=True).encode()).hexdigest()


def versions() -> dict[str, str]:
    """Return the versions of those `PACKAGES` that are installed."""
    installed = {}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            installed[package] = version(package)
    return installed


@cache
def code_version(folders: tuple[str, ...]) -> str:
    """Hash the code and data in these folders, and the versions of torch and numba.

    The engines' versions are left out, so that upgrading one repeats no long computation.
    """
    paths = (path for folder in folders for path in (ROOT / folder).rglob("[!.]*"))
    files = {path.relative_to(ROOT).as_posix(): path for path in paths if path.is_file()}
    hashes = {
        name: file_hash(path)
        for name, path in files.items()
        if "__pycache__" not in name and path.suffix != ".md" and not name.startswith(FRONT_ENDS)
    }
    return digest(hashes, version("torch"), version("numba"))


@cache
def build_version() -> str:
    """Hash all the code and libraries that a target's files and scores depend on."""
    return digest(code_version(BUILD_CODE), versions())
