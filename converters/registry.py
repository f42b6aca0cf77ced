"""This module lists the formats, and recognises the format of any tool's artifact."""

from dataclasses import dataclass
from pathlib import Path

from converters.errors import InputError
from converters.format import Format
from converters.gguf import GGUF
from converters.onnx import ONNX
from converters.openvino import OPENVINO
from converters.powerinfer import POWERINFER

# If two formats recognise a file, the later one wins.
FORMATS = {"gguf": GGUF, "onnx": ONNX, "openvino": OPENVINO, "powerinfer": POWERINFER}


@dataclass(frozen=True)
class Artifact:
    """An artifact is a converted model on disk."""

    format_name: str
    format: Format  # a child process may not have this format in its registry
    path: Path  # its main file, or its folder

    @property
    def folder(self) -> Path:
        return self.path.parent if self.format.file_name else self.path

    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.format.weight_files(self.path))


def find_artifact(path: Path) -> Artifact:
    """Recognise the artifact that `path` is, or else the one file in that folder that is one."""
    if not path.exists():
        raise InputError(f"There is no {path}. Give a target's folder, or its file.")
    for paths in ([path], filter(Path.is_file, path.glob("*"))):
        artifacts = {
            each: Artifact(name, fmt, each)
            for each in paths
            for name, fmt in FORMATS.items()
            if fmt.recognises(each)
        }
        if len(artifacts) > 1:
            raise InputError(f"{path} holds {len(artifacts)} models' files. Name the one to use.")
        if artifacts:
            return artifacts.popitem()[1]
    expected = ", ".join(dict.fromkeys(fmt.key_file for fmt in FORMATS.values()))
    raise InputError(f"{path} is not an artifact. Give a folder that has one of: {expected}.")
