"""From the names that a trainer saved, through the family's published ones, to the decoder's."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from converters.errors import InputError, gathering
from converters.families.family import Family
from converters.families.llama import MOST_EXPERTS
from quantizers.model.description import Decoder

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
SAME_SAVE = "Use the config.json that was saved with these weights"
# torch.compile, FSDP and activation checkpointing also wrap single blocks.
_WRAPPER = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")

# The other parts of a multimodal model, and a head that drafts further tokens.
_OTHER_MODELS = re.compile(r"(^|\.)(vision_tower|multi_modal_projector|visual|mtp)\.")
# transformers 5 holds all of a block's experts in two tensors.
_FUSED_EXPERTS = re.compile(r"(.+\.experts)\.(gate_up|down)_proj")

# Published names, and the decoder's pieces that are stacked in each.
PublishedLayout = Mapping[str, list[str]]


def published_layout(family: Family, decoder: Decoder) -> PublishedLayout:
    """It has a head even where that is tied."""
    layout, shapes = {}, {spec: spec.shapes() for spec in set(decoder.blocks)}
    for pattern, parts in family.tensors.items():
        if "{}" not in pattern:
            layout[pattern] = list(parts)
            continue
        for index, spec in enumerate(decoder.blocks):
            if parts[0] in shapes[spec]:
                for expert, pieces in enumerate(zip(*map(spec.pieces_of, parts), strict=True)):
                    layout[pattern.format(index, expert)] = [f"{index}.{each}" for each in pieces]
    return layout


def published_shapes(layout: PublishedLayout, decoder: Decoder) -> dict[str, list[int]]:
    shapes = replace(decoder, tied=False).pieces()
    return {
        name: [sum(shapes[part][0] for part in parts), *shapes[parts[0]][1:]]
        for name, parts in layout.items()
    }


def own_tensors(stored: Mapping[str, Tensor], family: Family) -> dict[str, Tensor]:
    """The language model's, one for each expert, and in the family's published spelling."""
    found = {}
    for name, tensor in stored.items():
        if family.wrapper and _OTHER_MODELS.search(name):
            continue
        if (fused := _FUSED_EXPERTS.fullmatch(name)) and tensor.ndim == 3:
            parts = fused[2].split("_")
            for expert, matrix in enumerate(tensor[:MOST_EXPERTS]):
                for part, rows in zip(parts, matrix.tensor_split(len(parts)), strict=True):
                    found[f"{fused[1]}.{expert}.{part}_proj.weight"] = rows
        else:
            found[name] = tensor.squeeze(1) if tensor.ndim == 3 else tensor  # a convolution's
    return {
        ".".join(family.aliases.get(word, word) for word in name.split(".")): tensor
        for name, tensor in found.items()
    }


def published_names(names: Collection[str], layout: PublishedLayout) -> dict[str, str]:
    """Whatever stands before a name is a wrapper's. Names that fit no place stay as they are."""
    by_ending = {re.sub(r"^(model|transformer)\.", "", name): name for name in layout}
    found: dict[str, str] = {}
    for name in names:
        words = _WRAPPER.sub("", name).split(".")[-16:]
        endings = (".".join(words[start:]) for start in range(len(words)))
        found[name] = next((by_ending[end] for end in endings if end in by_ending), name)
    return found


def check_floats(stored: Mapping[str, Tensor], origin: Path) -> None:
    for name, tensor in stored.items():
        if tensor.dtype not in FLOAT_TYPES:
            raise InputError(
                f"{origin}: {name} is {str(tensor.dtype).removeprefix('torch.')}, so the weights "
                "are already quantized. Start from the float checkpoint."
            )


def published_tensors(
    stored: Mapping[str, Tensor], layout: PublishedLayout, origin: Path
) -> dict[str, Tensor]:
    """Every stored tensor must have a place of its own."""
    check_floats(stored, origin)
    names = published_names([name for name in stored if "inv_freq" not in name], layout)
    placed, surplus = {}, []
    for name in sorted(names, key=len):
        if names[name] in layout and names[name] not in placed:
            placed[names[name]] = stored[name]
        else:
            surplus.append(name)
    if surplus:
        unmerged = any(".lora_" in name for name in surplus)
        cure = "Save the adapter alone, with save_pretrained" if unmerged else SAME_SAVE
        raise InputError(
            f"{origin} has {len(surplus)} tensor(s) that config.json has no place for, such as "
            f"{surplus[0]:.200}. {cure}."
        )
    return placed


def check_shapes(
    tensors: Mapping[str, Tensor], layout: PublishedLayout, decoder: Decoder, origin: Path
) -> None:
    with gathering() as noting:
        with noting():
            if missing := [name for name in layout if name not in tensors]:
                others = f" and {len(missing) - 1} more" * (len(missing) > 1)
                tying = ", or set tie_word_embeddings if it has no head of its own"
                raise InputError(
                    f"{origin} lacks the tensor {missing[0]}{others}. Download the whole "
                    f"checkpoint{tying * (layout[missing[0]] == ['head'])}."
                )
        for name, shape in published_shapes(layout, decoder).items():
            if name in tensors and list(tensors[name].shape) != shape:
                raise InputError(
                    f"{origin}: {name} has shape {list(tensors[name].shape)}, but config.json "
                    f"implies {shape}. {SAME_SAVE}."
                )


def unstacked(layout: PublishedLayout, decoder: Decoder) -> dict[str, tuple[str, slice]]:
    """For each of the decoder's pieces: the published one that holds it, and in which rows."""
    shapes, places = decoder.pieces(), {}
    for name, parts in layout.items():
        start = 0
        for part in filter(shapes.__contains__, parts):
            places[part] = name, slice(start, start := start + shapes[part][0])
    return places
