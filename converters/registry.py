"""The formats, by name, and telling an artifact's from its files, whoever made it."""

from dataclasses import dataclass
from pathlib import Path

from converters.errors import InputError
from converters.format import Format
from converters.gguf import GGUF
from converters.onnx import ONNX
from converters.openvino import OPENVINO
from converters.powerinfer import POWERINFER
from converters.target import Target

# Of two that recognise a file, the later one takes it.
FORMATS = {"gguf": GGUF, "onnx": ONNX, "openvino": OPENVINO, "powerinfer": POWERINFER}


@dataclass(frozen=True)
class Artifact:
    format_name: str
    format: Format  # beside its name, for a child process that has not registered it
    path: Path  # its main file, or its folder

    @property
    def folder(self) -> Path:
        return self.path.parent if self.format.file_name else self.path

    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.format.weight_files(self.path))


def artifact_of(target: Target, folder: Path, retyped: bool = False) -> Artifact:
    """`retyped` is the file plan's: such a file is named as a mix, not by the target's type."""
    kind, label = FORMATS[target.format], target.type if target.type and not retyped else "mixed"
    return Artifact(target.format, kind, folder / kind.file_name.format(label))


def find_artifact(path: Path) -> Artifact:
    if not path.exists():
        raise InputError(f"There is no {path}. Give a target's folder, or its file.")
    for paths in ([path], filter(Path.is_file, path.glob("*"))):
        found = {
            each: Artifact(name, kind, each)
            for each in paths
            for name, kind in FORMATS.items()
            if kind.recognises(each)
        }
        if len(found) > 1:
            raise InputError(f"{path} holds {len(found)} models' files. Name the one to use.")
        if found:
            return found.popitem()[1]
    signs = ", ".join(dict.fromkeys(kind.sign for kind in FORMATS.values()))
    raise InputError(f"{path} is not an artifact. Give a folder that has one of: {signs}.")
