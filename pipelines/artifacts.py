"""Telling an artifact's format and size from its files, whoever made it."""

from dataclasses import dataclass
from pathlib import Path

from converters.errors import InputError
from converters.powerinfer import MAGIC
from converters.powerinfer.library import library_path, threshold_override
from pipelines.hashes import file_hash

WEIGHT_FILES = {"onnx": "*.onnx*", "openvino": "openvino_model.*"}
MARKERS = {"onnx": "genai_config.json", "openvino": "openvino_model.xml"}


@dataclass(frozen=True)
class Artifact:
    format: str
    path: Path  # the .gguf file, or the folder for the other formats

    @property
    def folder(self) -> Path:
        return self.path if self.format in MARKERS else self.path.parent

    def weight_bytes(self) -> int:
        if self.format not in MARKERS:
            first, is_split, _ = self.path.name.partition("-00001-of-")
            split = (p for p in self.path.parent.iterdir() if p.name.startswith(f"{first}-0"))
            files = split if is_split else [self.path]
        else:
            files = self.path.glob(WEIGHT_FILES[self.format])
        return sum(file.stat().st_size for file in files)


def find_artifact(path: Path) -> Artifact:
    if path.is_file() and path.suffix.lower() == ".gguf":
        return _gguf_file(path)
    if not path.exists():
        raise InputError(f"There is no {path}. Give a target's folder or a .gguf file.")
    for kind, marker in MARKERS.items():
        if (path / marker).is_file():
            return Artifact(kind, path)
    files = sorted(path.glob("*.gguf"))
    if len(files) == 1:
        return _gguf_file(files[0])
    if files:
        raise InputError(f"{path} holds {len(files)} GGUF files. Name the one to use.")
    raise InputError(
        f"{path} is not an artifact. Give a .gguf file, or a folder with one, with "
        f"{' or with '.join(MARKERS.values())}."
    )


def _gguf_file(path: Path) -> Artifact:
    with path.open("rb") as file:
        return Artifact("powerinfer" if file.read(len(MAGIC)) == MAGIC else "gguf", path)


def engine_inputs(kind: str) -> object:
    """What decides scores beyond the packages' versions. Refuses a setting that is wrong."""
    if kind != "powerinfer":
        return None
    library = library_path()
    return library and file_hash(library), threshold_override()
