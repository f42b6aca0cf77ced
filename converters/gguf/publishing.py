"""A GGUF in a repository: its name, Ollama's files, and the parts of a large one."""

import json
from collections.abc import Collection, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf

from converters.converter import Content, Placed, Publication
from converters.errors import InputError
from converters.gguf.ollama.modelfile import MODELFILE, hub_settings, with_file
from converters.gguf.presets import PRESETS
from converters.gguf.writer import write_header

# For the three keys that number a part.
NUMBERING_BYTES = 256
# The Hub hands these two to Ollama, for every GGUF in the repository.
TEMPLATE, PARAMS = "template", "params"


def place(publication: Publication) -> Placed:
    """Ollama and llama.cpp find a file by the type at the end of its name. That of a mix is the
    nearest one."""
    name, records, folder = publication.name, publication.records, publication.folder
    record, presets = records[name], [r["preset"] for r in records.values() if r.get("preset")]
    if record.get("preset") not in PRESETS:
        raise InputError(f"The manifest has no known preset for {name}. Build again.")
    plain = record["settings"]["type"] == record["preset"] and presets.count(record["preset"]) == 1
    stem = "-".join([publication.model_name, *([] if plain else [name]), record["preset"].upper()])
    (path,) = (folder / file for file in record["files"] if file.endswith(".gguf"))
    if path.stat().st_size > publication.split_size:
        with publication.step(f"Splitting {name}", None):
            parts = split(path, publication.staging / f"{stem}.gguf", publication.split_size)
        # Ollama takes no split file.
        return Placed(parts[0].name, {part.name: part for part in parts})
    file, text = f"{stem}.gguf", (folder / MODELFILE).read_bytes().decode()
    template, parameters = hub_settings(text)
    beside: dict[str, Content] = {
        MODELFILE if len(presets) == 1 else f"{stem}.{MODELFILE}": with_file(text, file).encode(),
        **({TEMPLATE: template.encode()} if template else {}),
        PARAMS: json.dumps(parameters, indent=2).encode(),
    }
    return Placed(file, {file: path}, beside)


def files_beside(record: Mapping[str, Any], published: Collection[str]) -> list[str]:
    """A file that has no Modelfile named after it was published alone, and has the plain one."""
    if len(record["files"]) > 1:
        return []
    own = f"{record['path'].removesuffix('.gguf')}.{MODELFILE}"
    return [own if own in published else MODELFILE, TEMPLATE, PARAMS]


def card_values(name: str, records: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The tag picks this file and no other in `llama-cli -hf`, which searches the names for it."""
    preset = records[name]["preset"].upper()
    paths = [record["path"].upper() for record in records.values() if "preset" in record]
    alone = sum(f"{preset}." in path or f"{preset}-" in path for path in paths) == 1
    return {"tag": preset if alone else None}


def split(path: Path, whole: Path, most_bytes: int) -> list[Path]:
    """The parts are named after `whole`, which is not written."""
    reader = gguf.GGUFReader(path)
    # The library counts only the tensors' bytes. The first part has all the keys too.
    spare = reader.data_offset + NUMBERING_BYTES + reader.alignment * len(reader.tensors)
    least = spare + max(tensor.n_bytes for tensor in reader.tensors)
    if most_bytes < least:
        raise InputError(
            f"{whole.name} cannot be cut into parts under {least:,} bytes. Raise the split size."
        )
    architecture = reader.fields[gguf.Keys.General.ARCHITECTURE]
    room = most_bytes - spare
    with closing(gguf.GGUFWriter(whole, architecture.contents(), split_max_size=room)) as writer:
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
        return writer.format_shard_names(whole)
