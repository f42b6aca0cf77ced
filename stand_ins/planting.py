"""Faults to plant in a copy of one of our 4-bit files, of a Llama model. Each edits it in place."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import gguf
import numpy as np
import onnx
import torch
from safetensors.torch import save_file

from converters.checkpoint.layout import published_layout
from converters.checkpoint.source import Source
from converters.export.tensors import pack_bits, unpack_bits
from converters.gguf.plan import file_tensors
from quantizers.model.description import in_block

Plant = Callable[[Path], None]  # takes the target's folder
# One grid, as each format names it.
FOUR_BIT_TYPES = {"gguf": "Q4_0", "onnx": "int4", "openvino": "int4"}
# Values that change no result: a GGUF's labels and credits, and a default for the engine's cache.
LABELS = re.compile(r"GGUF\.|general\.(?!architecture|sampling)|max_length$")
# Of the same length, so that nothing in the file moves.
OTHER_WORDS = {"llama": "gemma", "gpt2": "bert", "smollm": "falcon", "gpt-2": "qwen2"}
OTHER_WORDS |= {"silu": "relu", "assistant": "Assistant"}
CONFIGS = {"onnx": ("genai_config.json", "config.json")}
CONFIGS |= {"openvino": ("config.json", "generation_config.json")}
ADAPTER_RANK = 16


def tensor_faults(kind: str, source: Source, blocks: Sequence[int]) -> dict[str, Plant]:
    arrays, faults = partial(_arrays, kind, source), dict[str, Plant]()

    def zero(name: str, folder: Path) -> None:
        for array in arrays(folder, name):
            array[:] = 0

    def swap(one: str, other: str, folder: Path) -> None:
        for a, b in zip(arrays(folder, one), arrays(folder, other), strict=True):
            a[:], b[:] = b.copy(), a.copy()

    def transpose(name: str, folder: Path) -> None:
        codes, shape = arrays(folder, name)[0], source.decoder.shapes()[name]
        if kind == "gguf":
            q4_0 = gguf.GGMLQuantizationType.Q4_0
            values = gguf.dequantize(codes, q4_0).reshape(shape)
            codes[:] = gguf.quantize(values.T.reshape(shape), q4_0).ravel()
        else:
            codes[:] = pack_bits(unpack_bits(codes, 4).reshape(shape).T.ravel(), 4)

    def drop(name: str, folder: Path) -> None:
        arrays(folder, name)[0].view(np.float32)[:] = 1

    for i in blocks:
        near = (i + 1) % len(source.decoder.blocks)
        faults |= {f"zeroed {i}.{p}": partial(zero, f"{i}.{p}") for p in ("v", "o", "up", "down")}
        for a, b in (("gate", f"{i}.up"), ("k", f"{i}.v"), ("down", f"{near}.down")):
            faults[f"swapped {i}.{a}, {b}"] = partial(swap, f"{i}.{a}", b)
        for part in ("q", "down"):
            faults[f"transposed {i}.{part}"] = partial(transpose, f"{i}.{part}")
        for part in ("attn_norm", "ffn_norm"):
            faults[f"dropped {i}.{part}"] = partial(drop, f"{i}.{part}")
    faults["zeroed embedding"] = partial(zero, "embedding")
    return faults | {"dropped final_norm": partial(drop, "final_norm")}


def row_faults(kind: str, source: Source, blocks: Sequence[int]) -> dict[str, Plant]:
    """Return faults of one row or two, each named by its kind, its tensor and its row."""
    shapes, faults = source.decoder.shapes(), dict[str, Plant]()

    def rows(folder: Path, name: str) -> list[np.ndarray]:
        return [each.reshape(shapes[name][0], -1) for each in _arrays(kind, source, folder, name)]

    def swap(name: str, row: int, folder: Path) -> None:
        for array in rows(folder, name):
            array[[row, row + 1]] = array[[row + 1, row]]

    def copy(name: str, row: int, folder: Path) -> None:
        for array in rows(folder, name):
            array[row] = array[row + 1]

    def scale(factor: float, name: str, row: int, folder: Path) -> None:
        if kind == "gguf":  # each block of Q4_0 starts with its scale
            scales = rows(folder, name)[0][row].view(np.float16)[::9]
        else:
            scales = rows(folder, name)[1][row].view(np.float16)
        scales *= factor

    def negate(name: str, row: int, folder: Path) -> None:
        rows(folder, name)[0][row].view(np.float32)[:] *= -1

    stop = source.tokenizer.stops[0]
    for row in (stop - 1, stop):
        faults[f"row-swapped embedding {row}"] = partial(swap, "embedding", row)
    faults[f"row-copied embedding {stop}"] = partial(copy, "embedding", stop)
    plans: list[tuple[str, Callable[[str, int, Path], None], tuple[str, ...]]] = [
        ("swapped", swap, ("q", "k", "v", "o", "gate", "up", "down")),
        ("copied", copy, ("up",)),
        ("zeroed", partial(scale, 0), ("v",)),
        ("scaled", partial(scale, 4), ("up", "down")),
        ("negated", partial(scale, -1), ("k",)),
        ("negated", negate, ("ffn_norm",)),
    ]
    places = cycle(blocks)
    for verb, plant, parts in plans:
        for name in (f"{next(places)}.{part}" for part in parts):
            row = shapes[name][0] // 3
            faults[f"row-{verb} {name} {row}"] = partial(plant, name, row)
    return faults


def write_adapter(folder: Path, base: Path, source: Source, size: float) -> Path:
    """Write a random LoRA that changes each matrix of the blocks by `size` times its norm."""
    random, tensors = torch.Generator().manual_seed(0), dict[str, torch.Tensor]()
    for module, parts in published_layout(source.family, source.decoder).items():
        if in_block(parts[0]) and (weight := source.weight(parts[0])).ndim == 2:
            a = torch.randn(ADAPTER_RANK, weight.shape[1], generator=random)
            b = torch.randn(len(weight), ADAPTER_RANK, generator=random)
            b *= size * weight.float().norm() / (b @ a).norm()
            stem = f"base_model.model.{module.removesuffix('.weight')}"
            tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"base_model_name_or_path": str(base), "r": ADAPTER_RANK, "lora_alpha": ADAPTER_RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder


def header_faults(kind: str, sound: Path) -> dict[str, Plant]:
    """Every value of the sound file's header, one at a time."""
    if kind == "gguf":
        fields = gguf.GGUFReader(_gguf_path(sound)).fields
        keys = [key for key in fields if not LABELS.match(key)]
        return {f"changed {key}": partial(_change_gguf_key, key) for key in keys}
    faults: dict[str, Plant] = {
        f"changed {file}: {'.'.join(map(str, keys))}": partial(_change_json, file, keys)
        for file in CONFIGS[kind]
        if (sound / file).is_file()
        for keys in _settings(json.loads((sound / file).read_bytes()))
    }
    if kind == "onnx":
        keys = ["epsilon", "scale", "num_heads", "local_window_size", "rotary_interleaved"]
        faults |= {f"changed a node's {key}": partial(_change_attribute, key) for key in keys}
        return faults | {"changed the frequencies": _change_onnx_frequencies}
    users = {"epsilon": "Sqrt", "scale": "ScaledDotProductAttention", "frequencies": "Cos"}
    return faults | {
        f"changed the {key}": partial(_change_constant, to) for key, to in users.items()
    }


def _gguf_path(folder: Path) -> Path:
    return next(folder.glob("*.gguf"))


def _arrays(kind: str, source: Source, folder: Path, name: str) -> list[np.ndarray]:
    """The bytes of a tensor, its codes first, mapped for writing."""
    if kind == "gguf":
        stored = next(key for key, parts in file_tensors(source).items() if parts == [name])
        tensors = gguf.GGUFReader(_gguf_path(folder), "r+").tensors
        return [t.data.view(np.uint8).reshape(-1) for t in tensors if t.name == stored]
    if kind == "openvino":
        data = np.memmap(folder / "openvino_model.bin", np.uint8, "r+")
        spans = _constant_spans(ElementTree.parse(folder / "openvino_model.xml"))
        keys = (name, f"{name}/scale", f"{name}/zero_point")
        return [data[spans[key]] for key in keys if key in spans]
    data, found = np.memmap(folder / "model.onnx.data", np.uint8, "r+"), []
    tensors = onnx.load(folder / "model.onnx", load_external_data=False).graph.initializer
    for tensor in sorted(tensors, key=lambda each: each.name):
        parts = tensor.name.removesuffix(".codes").removesuffix(".scales").split("+")
        if name in parts:
            place = {entry.key: entry.value for entry in tensor.external_data}
            rows = data[int(place["offset"]) :][: int(place["length"])].reshape(tensor.dims[0], -1)
            ends = np.cumsum([source.decoder.shapes()[part][0] for part in parts])
            found.append(np.split(rows, ends)[parts.index(name)].reshape(-1))
    return found


def _constant_spans(graph: Any) -> dict[str, slice]:
    spans = {}
    for layer in graph.iterfind("layers/layer[@type='Const']"):
        start, size = (int(layer.find("data").get(key)) for key in ("offset", "size"))
        spans[layer.get("name")] = slice(start, start + size)
    return spans


def _changed(value: Any) -> Any:
    """As little as a slip would."""
    if isinstance(value, str):
        word = max(filter(value.__contains__, OTHER_WORDS), key=len)
        return value.replace(word, OTHER_WORDS[word])
    if isinstance(value, bool):
        return not value
    return value + 1 if isinstance(value, int) else value * 1.1


def _change_gguf_key(key: str, folder: Path) -> None:
    field = gguf.GGUFReader(_gguf_path(folder), "r+").fields[key]
    if key.endswith("token_type"):
        field.parts[field.data[field.contents().index(gguf.TokenType.CONTROL)]][0] = 1
    elif field.types[0] == gguf.GGUFValueType.ARRAY:
        # Two neighbours of one length change places.
        parts = [field.parts[index] for index in field.data[len(field.data) // 100 :]]
        a, b = next((a, b) for a, b in pairwise(parts) if len(a) == len(b) and (a != b).any())
        a[:], b[:] = b.copy(), a.copy()
    elif isinstance(value := _changed(field.contents()), str):
        field.parts[-1][:] = list(value.encode())
    else:
        field.parts[-1][0] = value


def _settings(values: Any, keys: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    if isinstance(values, dict | list):
        for key, value in values.items() if isinstance(values, dict) else enumerate(values):
            yield from _settings(value, (*keys, key))
    elif type(values) in (int, float) or values in OTHER_WORDS:
        yield from [] if LABELS.match(str(keys[-1])) else [keys]


def _change_json(file: str, keys: Sequence[Any], folder: Path) -> None:
    section = values = json.loads((folder / file).read_bytes())
    for key in keys[:-1]:
        section = section[key]
    section[keys[-1]] = _changed(section[keys[-1]])
    (folder / file).write_text(json.dumps(values), "utf-8")


def _change_attribute(key: str, folder: Path) -> None:
    """Of one node in the middle."""
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    found = [each for node in model.graph.node for each in node.attribute if each.name == key]
    attribute = found[len(found) // 2]
    if attribute.type == onnx.AttributeProto.FLOAT:
        attribute.f = _changed(attribute.f)
    else:
        attribute.i = 256 if key == "local_window_size" else _changed(attribute.i)
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def _change_onnx_frequencies(folder: Path) -> None:
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        if tensor.raw_data and tensor.data_type == onnx.TensorProto.FLOAT and tensor.dims:
            tensor.raw_data = _changed(np.frombuffer(tensor.raw_data, np.float32)).tobytes()
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def _change_constant(user: str, folder: Path) -> None:
    """The nearest float constant before the first layer of that type."""
    graph = ElementTree.parse(folder / "openvino_model.xml")
    layers: Any = {layer.get("id"): layer for layer in graph.iterfind("layers/layer")}
    edges = [
        (edge.get("to-layer"), edge.get("from-layer")) for edge in graph.iterfind("edges/edge")
    ]
    reached = [next(key for key, layer in layers.items() if layer.get("type") == user)]
    for key in reached:
        layer = layers[key]
        if layer.get("type") == "Const" and layer.find("data").get("element_type") == "f32":
            data = np.memmap(folder / "openvino_model.bin", np.uint8, "r+")
            values = data[_constant_spans(graph)[layer.get("name")]].view(np.float32)
            values[:] = _changed(values)
            return
        reached += [origin for to, origin in edges if to == key]
