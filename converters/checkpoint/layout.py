"""Map a checkpoint's tensors to the decoder's, and check their shapes.

A tensor has three names. A trainer may save it as `module.model.layers.0.mlp.up_proj.weight`. Its
Hugging Face (HF) name, which the family's models are published with, lacks the `module.` wrapper.
The decoder calls it `0.up`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from converters.checkpoint.interleaved_experts import split_interleaved
from converters.checkpoint.non_generative import VALUE_HEAD, check_generative_tensors
from converters.checkpoint.prequantized import FLOAT_TYPES, KINDS, Prequantized, read_prequantized
from converters.checkpoint.quantization_config import FROM_FLOAT, Scheme
from converters.checkpoint.shards import OTHER_MODELS
from converters.errors import InputError, collect_errors
from converters.families.family import Family
from converters.families.llama import MAX_EXPERTS
from converters.families.multimodal import TEXT_TYPES
from quantizers.model.decoder import Decoder
from quantizers.model.layers import Attention
from quantizers.model.layers.clamped_moe import ClampedMoE
from quantizers.model.stacking import ACROSS_BLOCKS, stacked_parts, stacked_shape

USE_OWN_CONFIG = "Use the config.json that was saved with these weights"
GATHER_ZERO3 = (
    "Under DeepSpeed ZeRO-3, set stage3_gather_16bit_weights_on_model_save, or run the "
    "checkpoint's zero_to_fp32.py"
)
# torch.compile, FSDP and activation checkpointing also insert these in the middle of names.
WRAPPER = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")

# These tensors hold the matrices of all a block's experts. The first two are named by transformers
# 5, and the others by GraniteMoE's published checkpoints.
_FUSED_ROLES = {"experts.gate_up_proj": ("gate", "up"), "experts.down_proj": ("down",)}
_FUSED_ROLES |= {"input_linear.weight": ("gate", "up"), "output_linear.weight": ("down",)}
_FUSED_EXPERTS = re.compile(rf"(.+)\.({'|'.join(map(re.escape, _FUSED_ROLES))})")
# Gemma 4 was published with these even in the blocks that reuse another's keys and values.
_KEYS_OR_VALUES = re.compile(r"layers\.(\d+)\.self_attn\.(k_proj|v_proj|k_norm)\.")
# These are buffers that transformers recomputes, and scales for activations or the KV cache.
_NOT_WEIGHTS = re.compile(
    r"inv_freq|\.((input|output|activation|q|k|v|kv|prob)_(scale|zero_point)"
    r"|input_global_scale|input_scale_ub)$"
)

# This maps each HF name to the decoder's tensors or expert slices that it holds, stacked by rows.
HfLayout = Mapping[str, list[str]]


def hf_layout(family: Family, decoder: Decoder) -> HfLayout:
    """Return the layout of a family's checkpoint. It includes the head even if that is tied."""
    layout, shapes = {}, {layer: layer.shapes() for layer in set(decoder.all_layers)}
    for pattern, roles in family.tensors.items():
        if roles[0] in ACROSS_BLOCKS:
            if all(roles[0] in shapes[block[-1]] for block in decoder.blocks):
                layout[pattern] = [f"{index}.{roles[0]}" for index in range(len(decoder.blocks))]
            continue
        if "{}" not in pattern:
            layout[pattern] = list(roles)
            continue
        for index, block in enumerate(decoder.blocks):
            for layer in (layer for layer in block if roles[0] in shapes[layer]):
                for expert, slices in enumerate(zip(*map(layer.slices_of, roles), strict=True)):
                    layout[pattern.format(index, expert)] = [f"{index}.{name}" for name in slices]
    return layout


def hf_shapes(layout: HfLayout, decoder: Decoder) -> dict[str, list[int]]:
    shapes = replace(decoder, tied=False).sliced_shapes()
    return {name: list(stacked_shape(stacked, shapes)) for name, stacked in layout.items()}


def text_tensors(
    stored: Mapping[str, Tensor], family: Family, decoder: Decoder, origin: Path
) -> dict[str, Tensor]:
    """Return only the language model's tensors, with fused experts split into one per expert."""
    check_generative_tensors(stored, origin)
    tensors, may_be_wrapped = {}, family.model_type in TEXT_TYPES
    reusing = {str(i) for i, layer in enumerate(decoder.layers(Attention)) if layer.reuses_kv}
    if decoder.layers(ClampedMoE):
        stored = split_interleaved(stored)
    for name, tensor in stored.items():
        if VALUE_HEAD.search(name) or (may_be_wrapped and OTHER_MODELS.search(name)):
            continue
        if (match := _KEYS_OR_VALUES.search(name)) and match[1] in reusing:
            continue
        if not tensor.numel() and tensor.dtype in FLOAT_TYPES and not _NOT_WEIGHTS.search(name):
            raise InputError(
                f"{origin}: {name:.200} is empty, because it was saved while it was partitioned "
                f"among GPUs. {GATHER_ZERO3}."
            )
        fused = _FUSED_EXPERTS.fullmatch(name)
        if fused and tensor.ndim == 3 and tensor.dtype in FLOAT_TYPES:
            roles = _FUSED_ROLES[fused[2]]
            for expert, matrix in enumerate(tensor[:MAX_EXPERTS]):
                for role, rows in zip(roles, matrix.tensor_split(len(roles)), strict=True):
                    tensors[f"{fused[1]}.experts.{expert}.{role}_proj.weight"] = rows
        else:
            tensors[name] = tensor.squeeze(1) if tensor.ndim == 3 else tensor  # a Conv1d's weight
    return tensors


def hf_names(
    names: Collection[str], known: Collection[str], aliases: Mapping[str, str]
) -> dict[str, str]:
    """Map saved names to HF names, ignoring any wrapper's prefix. Unknown names are unchanged."""
    by_suffix = {re.sub(r"^(model|transformer)\.", "", name): name for name in known}
    mapping: dict[str, str] = {}
    for name in names:
        words = [aliases.get(word, word) for word in WRAPPER.sub("", name).split(".")[-16:]]
        suffixes = (".".join(filter(None, words[start:])) for start in range(len(words)))
        mapping[name] = next((by_suffix[s] for s in suffixes if s in by_suffix), name)
    return mapping


def check_floats(stored: Mapping[str, Tensor], origin: Path) -> None:
    for name, tensor in stored.items():
        if tensor.dtype not in FLOAT_TYPES:
            raise InputError(
                f"{origin}: {name} is {str(tensor.dtype).removeprefix('torch.')}, so the weights "
                f"are already quantized, in a way that cannot be read. {FROM_FLOAT}."
            )


def hf_tensors(
    stored: Mapping[str, Tensor],
    family: Family,
    decoder: Decoder,
    schemes: Sequence[Scheme],
    origin: Path,
) -> dict[str, Tensor | Prequantized]:
    """Return the stored tensors by HF name. Each must map to a different name in the layout."""
    layout = hf_layout(family, decoder)
    shapes = hf_shapes(layout, decoder)
    weights = text_tensors(stored, family, decoder, origin)
    weights = {name: tensor for name, tensor in weights.items() if not _NOT_WEIGHTS.search(name)}
    _check_not_mlx(weights, origin)
    floats, quantized = _group_quantized(weights, origin) if schemes else (weights, {})
    check_floats(floats, origin)
    names = hf_names([*floats, *quantized], layout, family.aliases)
    tensors: dict[str, Tensor | Prequantized] = {}
    unexpected = []
    for name in sorted(names, key=len):
        if (hf_name := names[name]) not in layout or hf_name in tensors:
            unexpected.append(name)
        elif name in quantized:
            label = f"{origin}: {name}"
            tensors[hf_name] = read_prequantized(quantized[name], shapes[hf_name], schemes, label)
        else:
            tensors[hf_name] = floats[name]
    if unexpected:
        unmerged = any(".lora_" in name for name in unexpected)
        fix = "Save the adapter alone, with save_pretrained" if unmerged else USE_OWN_CONFIG
        raise InputError(
            f"{origin} has {len(unexpected)} tensor(s) that config.json has no place for, such as "
            f"{unexpected[0]:.200}. {fix}."
        )
    return tensors


def _check_not_mlx(stored: Mapping[str, Tensor], origin: Path) -> None:
    """Reject MLX's own layouts. It keeps transformers' names and shapes only for dense floats."""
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


def _group_quantized(
    stored: Mapping[str, Tensor], origin: Path
) -> tuple[dict[str, Tensor], dict[str, dict[str, Tensor]]]:
    """Return the float tensors, and for each quantized weight its codes, scales and so on."""
    floats, modules = {}, defaultdict[str, dict[str, Tensor]](dict)
    for name, tensor in stored.items():
        module, _, last = name.rpartition(".")
        if _FUSED_EXPERTS.fullmatch(name) and tensor.dtype not in FLOAT_TYPES:
            raise InputError(
                f"{origin}: {name} holds all of a block's experts quantized together, which is "
                f"not supported. {FROM_FLOAT}, or one with a tensor for each expert."
            )
        if last in KINDS and KINDS[last] not in modules[f"{module}.weight"]:
            modules[f"{module}.weight"][KINDS[last]] = tensor
        else:
            floats[name] = tensor
    for name, group in list(modules.items()):
        if group.keys() == {"weight"} and group["weight"].dtype in FLOAT_TYPES:
            floats[name] = modules.pop(name)["weight"]
    return floats, modules


def check_shapes(
    tensors: Mapping[str, Tensor | Prequantized], layout: HfLayout, decoder: Decoder, origin: Path
) -> None:
    with collect_errors() as defer_error:
        with defer_error():
            if missing := [name for name in layout if name not in tensors]:
                others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
                fix = "Download the whole checkpoint"
                if layout[missing[0]] == ["head"]:
                    fix += ", or set tie_word_embeddings if it has no head of its own"
                raise InputError(f"{origin} lacks the tensor {missing[0]}{others}. {fix}.")
        for name, shape in hf_shapes(layout, decoder).items():
            if name in tensors and len(tensors[name].shape) == 1 < len(shape):
                raise InputError(
                    f"{origin}: {name} is flat, because it was saved while FSDP had it sharded. "
                    "Save the model with FSDP's FULL_STATE_DICT."
                )
            if name in tensors and list(tensors[name].shape) != shape:
                raise InputError(
                    f"{origin}: {name} has shape {list(tensors[name].shape)}, but config.json "
                    f"implies {shape}. {USE_OWN_CONFIG}."
                )


def locate_parts(layout: HfLayout, decoder: Decoder) -> dict[str, tuple[str, slice]]:
    """Return, for each decoder tensor or expert slice, its HF tensor and its `stacked_parts`."""
    shapes = decoder.sliced_shapes()
    return {
        tensor: (name, part)
        for name, stacked in layout.items()
        for tensor, part in stacked_parts([each for each in stacked if each in shapes], shapes)
    }
