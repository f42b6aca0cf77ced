"""Cutting a GGUF file into the parts that llama.cpp loads as one."""

from contextlib import closing
from pathlib import Path

import gguf

from converters.errors import InputError
from converters.gguf.writer import write_header

# For the three keys that number a part.
NUMBERING_BYTES = 256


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
