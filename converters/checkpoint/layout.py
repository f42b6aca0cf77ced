"""From the names that a trainer saved, through the family's published ones, to the decoder's."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from converters.checkpoint.coded import FLOAT_TYPES, ROLES, Coded, read_coded
from converters.checkpoint.purpose import VALUE_HEAD, check_generative_tensors
from converters.checkpoint.schemes import FROM_FLOAT, Scheme
from converters.checkpoint.shards import OTHER_MODELS
from converters.errors import InputError, gathering
from converters.families.family import Family
from converters.families.llama import MOST_EXPERTS
from quantizers.model.decoder import Decoder

SAME_SAVE = "Use the config.json that was saved with these weights"
GATHER_ZERO3 = (
    "Under DeepSpeed ZeRO-3, set stage3_gather_16bit_weights_on_model_save, or run the "
    "checkpoint's zero_to_fp32.py"
)
# torch.compile, FSDP and activation checkpointing also wrap single blocks.
WRAPPER = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")

# transformers 5 holds all of a block's experts in two tensors.
_FUSED_EXPERTS = re.compile(r"(.+\.experts)\.(gate_up|down)_proj")
# What transformers recomputes, and how an engine was to round activations and its cache.
_NOT_WEIGHTS = re.compile(
    r"inv_freq|\.((input|output|activation|q|k|v|kv|prob)_(scale|zero_point)"
    r"|input_global_scale|input_scale_ub)$"
)

# Published names, and the decoder's pieces that are stacked in each.
PublishedLayout = Mapping[str, list[str]]


def published_layout(family: Family, decoder: Decoder) -> PublishedLayout:
    """It has a head even where that is tied."""
    layout, shapes = {}, {layer: layer.shapes() for layer in set(decoder.all_layers)}
    for pattern, parts in family.tensors.items():
        if "{}" not in pattern:
            layout[pattern] = list(parts)
            continue
        for index, block in enumerate(decoder.blocks):
            for layer in (layer for layer in block if parts[0] in shapes[layer]):
                for expert, pieces in enumerate(zip(*map(layer.slices_of, parts), strict=True)):
                    layout[pattern.format(index, expert)] = [f"{index}.{each}" for each in pieces]
    return layout


def published_shapes(layout: PublishedLayout, decoder: Decoder) -> dict[str, list[int]]:
    shapes = replace(decoder, tied=False).sliced_shapes()
    return {
        name: [sum(shapes[part][0] for part in parts), *shapes[parts[0]][1:]]
        for name, parts in layout.items()
    }


def own_tensors(stored: Mapping[str, Tensor], family: Family, origin: Path) -> dict[str, Tensor]:
    """The language model's, and one for each expert."""
    check_generative_tensors(stored, origin)
    found = {}
    for name, tensor in stored.items():
        if VALUE_HEAD.search(name) or (family.wrapper and OTHER_MODELS.search(name)):
            continue
        if not tensor.numel() and tensor.dtype in FLOAT_TYPES and not _NOT_WEIGHTS.search(name):
            raise InputError(
                f"{origin}: {name:.200} is empty, because it was saved while it was partitioned "
                f"among GPUs. {GATHER_ZERO3}."
            )
        if (
            (fused := _FUSED_EXPERTS.fullmatch(name))
            and tensor.ndim == 3
            and tensor.dtype in FLOAT_TYPES
        ):
            parts = fused[2].split("_")
            for expert, matrix in enumerate(tensor[:MOST_EXPERTS]):
                for part, rows in zip(parts, matrix.tensor_split(len(parts)), strict=True):
                    found[f"{fused[1]}.{expert}.{part}_proj.weight"] = rows
        else:
            found[name] = tensor.squeeze(1) if tensor.ndim == 3 else tensor  # a convolution's
    return found


def published_names(
    names: Collection[str], layout: PublishedLayout, family: Family
) -> dict[str, str]:
    """Whatever stands before a name is a wrapper's. Names that fit no place stay as they are."""
    by_ending = {re.sub(r"^(model|transformer)\.", "", name): name for name in layout}
    found: dict[str, str] = {}
    for name in names:
        words = [family.aliases.get(word, word) for word in WRAPPER.sub("", name).split(".")[-16:]]
        endings = (".".join(words[start:]) for start in range(len(words)))
        found[name] = next((by_ending[end] for end in endings if end in by_ending), name)
    return found


def check_floats(stored: Mapping[str, Tensor], origin: Path) -> None:
    for name, tensor in stored.items():
        if tensor.dtype not in FLOAT_TYPES:
            raise InputError(
                f"{origin}: {name} is {str(tensor.dtype).removeprefix('torch.')}, so the weights "
                f"are already quantized, in a way that cannot be read. {FROM_FLOAT}."
            )


def published_tensors(
    stored: Mapping[str, Tensor],
    family: Family,
    decoder: Decoder,
    schemes: Sequence[Scheme],
    origin: Path,
) -> dict[str, Tensor | Coded]:
    """Every stored tensor must have a place of its own."""
    layout = published_layout(family, decoder)
    shapes = published_shapes(layout, decoder)
    own = own_tensors(stored, family, origin)
    own = {name: tensor for name, tensor in own.items() if not _NOT_WEIGHTS.search(name)}
    _refuse_mlx(own, origin)
    floats, coded = _parted(own, origin) if schemes else (own, {})
    check_floats(floats, origin)
    names = published_names([*floats, *coded], layout, family)
    placed: dict[str, Tensor | Coded] = {}
    surplus = []
    for name in sorted(names, key=len):
        if (place := names[name]) not in layout or place in placed:
            surplus.append(name)
        elif name in coded:
            placed[place] = read_coded(coded[name], shapes[place], schemes, f"{origin}: {name}")
        else:
            placed[place] = floats[name]
    if surplus:
        unmerged = any(".lora_" in name for name in surplus)
        cure = "Save the adapter alone, with save_pretrained" if unmerged else SAME_SAVE
        raise InputError(
            f"{origin} has {len(surplus)} tensor(s) that config.json has no place for, such as "
            f"{surplus[0]:.200}. {cure}."
        )
    return placed


def _refuse_mlx(stored: Mapping[str, Tensor], origin: Path) -> None:
    """MLX keeps transformers' names and shapes only for dense float layers."""
    for name, tensor in stored.items():
        if name.endswith(".scales") and name.removesuffix("scales") + "weight" in stored:
            raise InputError(
                f"{origin} was quantized by MLX, whose weights cannot be read. {FROM_FLOAT}, or "
                "write one with `mlx_lm.convert --dequantize`."
            )
        if ".switch_mlp." in name or (".conv1d." in name and tensor.shape[2:] == (1,)):
            raise InputError(
                f"{origin} was saved by MLX, which has a layout of its own for {name:.200}. Use "
                "the model as transformers saves it."
            )


def _parted(
    stored: Mapping[str, Tensor], origin: Path
) -> tuple[dict[str, Tensor], dict[str, dict[str, Tensor]]]:
    """The float tensors; and for each quantized weight, its tensors by role."""
    floats, modules = {}, defaultdict[str, dict[str, Tensor]](dict)
    for name, tensor in stored.items():
        module, _, last = name.rpartition(".")
        if _FUSED_EXPERTS.fullmatch(name) and tensor.dtype not in FLOAT_TYPES:
            raise InputError(
                f"{origin}: {name} holds all of a block's experts quantized together, which is "
                f"not supported. {FROM_FLOAT}, or one with a tensor for each expert."
            )
        if last in ROLES and ROLES[last] not in modules[f"{module}.weight"]:
            modules[f"{module}.weight"][ROLES[last]] = tensor
        else:
            floats[name] = tensor
    for name, parts in list(modules.items()):
        if parts.keys() == {"weight"} and parts["weight"].dtype in FLOAT_TYPES:
            floats[name] = modules.pop(name)["weight"]
    return floats, modules


def check_shapes(
    tensors: Mapping[str, Tensor | Coded], layout: PublishedLayout, decoder: Decoder, origin: Path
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
            if name in tensors and len(tensors[name].shape) == 1 < len(shape):
                raise InputError(
                    f"{origin}: {name} is flat, because it was saved while FSDP had it sharded. "
                    "Save the model with FSDP's FULL_STATE_DICT."
                )
            if name in tensors and list(tensors[name].shape) != shape:
                raise InputError(
                    f"{origin}: {name} has shape {list(tensors[name].shape)}, but config.json "
                    f"implies {shape}. {SAME_SAVE}."
                )


def unstacked(layout: PublishedLayout, decoder: Decoder) -> dict[str, tuple[str, slice]]:
    """For each of the decoder's pieces: the published one that holds it, and in which rows."""
    shapes, places = decoder.sliced_shapes(), {}
    for name, parts in layout.items():
        start = 0
        for part in filter(shapes.__contains__, parts):
            places[part] = name, slice(start, start := start + shapes[part][0])
    return places
