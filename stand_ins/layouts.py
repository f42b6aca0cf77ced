"""Checkpoints in a family's published layout, for families whose weights are not at hand."""

import io
import json
import lzma
from collections.abc import Callable, Iterable, Mapping
from math import prod
from pathlib import Path

import sentencepiece
import torch
from safetensors.torch import save_file
from torch import Tensor

from converters.checkpoint.layout import published_layout, published_shapes
from converters.checkpoint.source import describe
from converters.config import read_config

SHARD_BYTES = 2e9
# For each shipped recipe, the folder with its model's published config and tokenizer.
FOLDERS = {
    "chatglm3-int4": "chatglm3",
    "phi3-int4-awq": "phi3",
    "aquila-q4": "aquila",
    "llama3.1-q4": "llama3",
}
# What turns Llama 2 7B's config into that of ReluLLaMA-70B.
RELU_70B = {"hidden_act": "relu", "hidden_size": 8192, "intermediate_size": 28672}
RELU_70B |= {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}


def sentencepiece_model(lines: Iterable[str], size: int) -> bytes:
    """With the settings of Llama 2's."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=size,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


def write_weights(folder: Path, weight: Callable[[str], Tensor], pickled: bool) -> None:
    """Shards and their index for the folder's config.json, from pieces in the decoder's names."""
    family, decoder = describe(read_config(folder))
    stem, suffix = ("pytorch_model", "bin") if pickled else ("model", "safetensors")
    index: dict[str, str] = {}
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        file = f"{stem}-{len(set(index.values())) + 1:05}.{suffix}"
        (torch.save if pickled else save_file)(shard, folder / file)
        index.update(dict.fromkeys(shard, file))
        shard.clear()

    shapes = decoder.pieces()
    for name, parts in published_layout(family, decoder).items():
        if parts[0] in shapes:
            if sum(tensor.nbytes for tensor in shard.values()) > SHARD_BYTES:
                flush()
            shard[name] = torch.cat([weight(part) for part in parts])
    flush()
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": index}), "utf-8")


def write_hollow_weights(folder: Path) -> None:
    """A true header, and a hole where the values would be."""
    family, decoder = describe(read_config(folder))
    header, end, layout = {}, 0, published_layout(family, decoder)
    for name, shape in published_shapes(layout, decoder).items():
        if not (decoder.tied and layout[name] == ["head"]):
            span = [end, end := end + 2 * prod(shape)]
            header[name] = {"dtype": "F16", "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def copy_published(folder: Path, *published: Path) -> None:
    """Each over the one before, unpacked, and without the index of weights that are not there."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in (path for each in published for path in each.iterdir()):
        if not path.name.endswith(".index.json"):
            content = (
                lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
            )
            (folder / path.name.removesuffix(".xz")).write_bytes(content)


def published_outline(folder: Path, published: Path, changes: Mapping[str, object]) -> None:
    """All but the weights."""
    copy_published(folder, published)
    (folder / "config.json").write_text(
        json.dumps({**read_config(folder).values, **changes}), "utf-8"
    )


def random_checkpoint(folder: Path, published: Path, **changes: object) -> None:
    published_outline(folder, published, changes)
    config = read_config(folder)
    shapes, dtype = describe(config)[1].pieces(), getattr(torch, config.values["torch_dtype"])
    torch.manual_seed(0)
    # Drawing billions of numbers takes minutes; runs of one pool serve as well.
    pool = (torch.randn(1 << 26) * 0.01).to(dtype)

    def weight(name: str) -> torch.Tensor:
        if name.endswith("_norm"):
            return torch.ones(shapes[name], dtype=dtype)
        rows, *columns = shapes[name]
        width = columns[0] if columns else 1
        runs = pool.unfold(0, width, 1)
        return runs[torch.randint(len(runs), (rows,))].view(shapes[name])

    write_weights(folder, weight, pickled=dtype == torch.float16)
