"""This module names a published GGUF file, adds Ollama's files, and splits a large file."""

import json
from collections.abc import Collection, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf

from converters.converter import Placement, Publication
from converters.errors import InputError
from converters.gguf import MMPROJ
from converters.gguf.ollama.modelfile import MODELFILE, hub_settings, with_files
from converters.gguf.presets import PRESETS
from converters.gguf.writer import write_header

# This leaves space for the three `split.*` keys in each part's header.
SPLIT_KEYS_BYTES = 256
# The Hub serves these two files to Ollama, with every GGUF file in the repository.
TEMPLATE, PARAMS = "template", "params"


def place(publication: Publication) -> Placement:
    """Return a target's files under the names that they get in the repository."""
    name, records, folder = publication.name, publication.records, publication.folder
    record, preset = records[name], records[name].get("preset")
    presets = [other["preset"] for other in records.values() if other.get("preset")]
    if preset not in PRESETS:
        raise InputError(f"The manifest has no known preset for {name}. Build again.")
    stem = f"{publication.model_name}-{_suffix(name, records)}"
    (path,) = (folder / file for file in _model_files(record))
    # Targets whose mmproj files have one type share the file, since they give it the same name.
    mmproj = {}
    if vision := record.get("vision"):
        file = f"{MMPROJ}-{publication.model_name}-{vision['type'].upper()}.gguf"
        mmproj[file] = folder / vision["file"]
    if path.stat().st_size > publication.split_size:
        with publication.step(f"Splitting {name}", None):
            parts = split(path, publication.staging / f"{stem}.gguf", publication.split_size)
        # Ollama cannot load a split file, so it gets no Modelfile.
        return Placement(parts[0].name, {part.name: part for part in parts} | mmproj)
    file, modelfile = f"{stem}.gguf", (folder / MODELFILE).read_bytes().decode()
    template, parameters = hub_settings(modelfile)
    texts = {
        MODELFILE if len(presets) == 1 else f"{stem}.{MODELFILE}": with_files(
            modelfile, [file, *mmproj]
        ),
        TEMPLATE: template,
        PARAMS: json.dumps(parameters, indent=2),
    }
    return Placement(
        file, {file: path} | mmproj, {key: text.encode() for key, text in texts.items() if text}
    )


def _model_files(record: Mapping[str, Any]) -> list[str]:
    """Return the language model's file, or its parts."""
    mmproj = record.get("vision", {}).get("file")
    return [file for file in record["files"] if file.endswith(".gguf") and file != mmproj]


def _suffix(name: str, records: Mapping[str, Mapping[str, Any]]) -> str:
    """Return what follows the model's name in a file's name.

    Ollama and llama.cpp find a file by the preset in its name. The one target that names a preset
    gets it alone, and so a mix that is only nearest to that preset must leave it out.
    """
    preset = records[name]["preset"]
    naming = [
        other
        for other, record in records.items()
        if record.get("preset") == preset
        and preset in (record["settings"]["type"], record["settings"].get("size"))
    ]
    if naming == [name]:
        return str(preset.upper())
    return f"{name}-{'mixed' if naming and name not in naming else preset.upper()}"


def extra_files(record: Mapping[str, Any], published: Collection[str]) -> list[str]:
    """Return the names of Ollama's files for a target that is on the Hub already.

    A GGUF file that was alone when it was published has a Modelfile without a prefix.
    """
    if len(_model_files(record)) > 1:
        return []
    prefixed = f"{record['path'].removesuffix('.gguf')}.{MODELFILE}"
    return [prefixed if prefixed in published else MODELFILE, TEMPLATE, PARAMS]


def card_values(name: str, records: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Return values such as the tag for `-hf REPO:TAG`, which only this file may have."""
    preset = records[name]["preset"].upper()
    paths = {other: r["path"].upper() for other, r in records.items() if "preset" in r}
    found = [other for other, path in paths.items() if f"{preset}." in path or f"{preset}-" in path]
    parts, draft = len(_model_files(records[name])), records[name].get("draft")
    return {"tag": preset if found == [name] else None, "parts": parts, "draft": draft}


def split(path: Path, output: Path, max_bytes: int) -> list[Path]:
    """Split a GGUF file, and return the parts. They are named after `output`, as in llama.cpp."""
    reader = gguf.GGUFReader(path)
    # gguf-py counts only the tensors' bytes, but the first part also holds all of the metadata.
    overhead = reader.data_offset + SPLIT_KEYS_BYTES + reader.alignment * len(reader.tensors)
    minimum = overhead + max(tensor.n_bytes for tensor in reader.tensors)
    if max_bytes < minimum:
        raise InputError(f"{output.name} needs parts of {minimum:,} bytes. Raise the split size.")
    architecture = reader.fields[gguf.Keys.General.ARCHITECTURE]
    writer = gguf.GGUFWriter(output, architecture.contents(), split_max_size=max_bytes - overhead)
    with closing(writer):
        for name, field in reader.fields.items():
            if field is not architecture and not name.startswith("GGUF."):
                writer.add_key_value(name, field.contents(), *field.types)
        for tensor in reader.tensors:
            data = tensor.data
            writer.add_tensor_info(
                tensor.name, data.shape, data.dtype, data.nbytes, tensor.tensor_type
            )
        write_header(writer)
        for tensor in reader.tensors:
            writer.write_tensor_data(tensor.data)
        return writer.format_shard_names(output)
