"""A LoRA applied by llama.cpp at run time, as its `--lora` does, for benchmarks and tests."""

from contextlib import closing
from pathlib import Path

import gguf
import torch
from torch import Tensor

from converters.checkpoint.shards import Folder
from converters.checkpoint.source import read_source
from converters.export.tensors import paired
from converters.gguf.engine import Llama
from converters.gguf.plan import file_tensors


def write_gguf_adapter(base: Path, adapter: Path, path: Path) -> Path:
    """Convert a PEFT folder whose base has no fused projections."""
    source = read_source(Folder(base), Folder(adapter), "merged", None)
    architecture = source.family.architecture
    with closing(gguf.GGUFWriter(path, architecture.name)) as writer:
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        for stored, (name,) in file_tensors(source).items():
            if update := source.saved.updates.get(name):
                b = update.scale * update.up.float()
                rows = paired(source.decoder, name, b, architecture.interleaved)
                assert isinstance(rows, Tensor)
                writer.add_tensor(f"{stored}.lora_a", update.down.float().numpy())
                writer.add_tensor(f"{stored}.lora_b", rows.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return path


def llama_cpp_logits(path: Path, samples: Tensor, adapter: Path | None) -> Tensor:
    """Return the logits, [samples, tokens, vocabulary]."""
    threads = torch.get_num_threads()
    llama = Llama(
        str(path),
        lora_path=str(adapter) if adapter else None,
        n_ctx=samples.shape[1],
        n_threads=threads,
        n_threads_batch=threads,
        logits_all=True,
        verbose=False,
    )
    logits = []
    with closing(llama):
        for ids in samples.tolist():
            llama.reset()
            llama.eval(ids)
            logits.append(torch.tensor(llama.scores[: len(ids)]))
    return torch.stack(logits)
