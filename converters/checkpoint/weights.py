"""Load a checkpoint's weights and its adapter's, and check them against the config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from converters.checkpoint.adapter import ADAPTER_WEIGHTS, Adapter, LoraUpdate, read_adapter
from converters.checkpoint.adapter_config import adapter_config
from converters.checkpoint.layout import (
    check_shapes,
    hf_layout,
    hf_shapes,
    hf_tensors,
    locate_parts,
)
from converters.checkpoint.non_generative import VALUE_HEAD, VALUE_HEAD_LEFT_OUT, check_headless
from converters.checkpoint.prequantized import Matrices, Prequantized
from converters.checkpoint.quantization_config import FROM_FLOAT, MXFP4, Scheme
from converters.checkpoint.shards import Folder, shard_names, stored_tensors
from converters.errors import InputError
from converters.families.family import Family
from converters.families.gpt_oss import with_stored_experts
from quantizers.model.decoder import Decoder
from quantizers.model.layers.clamped_moe import ClampedMoE
from quantizers.model.names import unsliced
from quantizers.model.stacking import stacking_axis

ALREADY_QUANTIZED = (
    "The source is already quantized, so scores are against it and not the original, and its "
    "quantization error adds to the artifacts'. The float checkpoint gives better artifacts."
)
NOT_TIED = "config.json ties the head to the embedding, but they differ; both are kept."


@dataclass(frozen=True)
class SavedWeights:
    """This holds the weights as they are on disk, under the decoder's names."""

    decoder: Decoder  # an adapter may add tokens, and a head may turn out not to be tied
    tensors: Matrices = field(default_factory=dict)  # mapped views; experts are sliced
    updates: Mapping[str, LoraUpdate] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    warnings: tuple[str, ...] = ()
    replaced: Matrices = field(default_factory=dict)  # base tensors that the adapter replaces
    adapter_unused: bool = False  # there is an adapter, but it changes none of these weights

    @property
    def schemes(self) -> list[Scheme]:
        """Return the quantization schemes in use. With the files, they determine the weights."""
        return sorted({t.scheme for t in self.tensors.values() if isinstance(t, Prequantized)})


def read_weights(
    base: Folder,
    adapter_folder: Folder | None,
    family: Family,
    decoder: Decoder,
    schemes: Sequence[Scheme],
    may_tie: bool,
) -> SavedWeights:
    """Map and check the weights, without reading their values where that can be avoided.

    With `may_tie`, a checkpoint that has no head is tied, whatever `decoder` says.
    """
    layout = hf_layout(family, decoder)
    warnings = []
    # These are the HF names of the embedding and the head, which have a row for each token.
    vocab_names = [name for name in layout if layout[name] in (["embedding"], ["head"])]
    files = [base.path / name for name in shard_names(base.entry())]
    tensors: dict[str, Tensor | Prequantized]
    if (stored := stored_tensors(base)) is None:  # use placeholders with the config's shapes
        shapes = hf_shapes(layout, decoder)
        tensors = {n: torch.empty(shapes[n], dtype=torch.float16, device="meta") for n in shapes}
        warnings.append("The weights are pickled, so they are checked only once downloaded.")
    else:
        tensors = hf_tensors(stored, family, decoder, schemes, base.path)
    if any(isinstance(each, Prequantized) and not _is_mxfp4(each) for each in tensors.values()):
        warnings.append(ALREADY_QUANTIZED)
    if may_tie and not all(name in tensors for name in vocab_names):
        decoder = replace(decoder, tied=True)
    if stored and any(layout[name] == ["head"] and name not in tensors for name in vocab_names):
        warnings += check_headless(stored, base.path, decoder.tied)
    if decoder.tied:
        tensors = _fill_tied(tensors, vocab_names)
    check_shapes(tensors, layout, decoder, base.path)

    saved_names = list(stored or ())
    adapter, replaced = Adapter({}, {}, {}), {}
    if adapter_folder:
        config, path = adapter_config(adapter_folder.path), adapter_folder.entry(ADAPTER_WEIGHTS)
        saved = adapter_folder.shard(path.name) or {}
        adapter = read_adapter(config, saved, family, decoder, path)
        saved_names += saved
        resized, trained = adapter.base_tensors, adapter.replacements
        tensors |= _fill_tied(resized, vocab_names) if decoder.tied else resized
        replaced = {n: tensors[n] for n in trained if trained[n].shape == tensors[n].shape}
        tensors |= trained
        decoder = _resize_vocab(decoder, {name: tensors[name] for name in vocab_names}, path)
        check_shapes(tensors, layout, decoder, path)
        adapter.check_updates(tensors, path)
        files += [path, Path(config.origin)]
    if any(map(VALUE_HEAD.search, saved_names)):
        warnings.append(VALUE_HEAD_LEFT_OUT)

    if decoder.tied and not _are_equal(tensors, adapter.updates, *vocab_names):
        decoder = replace(decoder, tied=False)
        warnings.append(NOT_TIED)
    views, updates, originals = {}, {}, {}
    for key, (name, part) in locate_parts(layout, decoder).items():
        by_columns = stacking_axis(key) == 1
        views[key] = _part(name, tensors[name], part, by_columns)
        if update := adapter.updates.get(name):
            updates[key] = update.columns(part) if by_columns else update.rows(part)
        if name in replaced:
            originals[key] = _part(name, replaced[name], part, by_columns)
    if decoder.layers(ClampedMoE):  # A merged fine-tune may keep its base's quantization_config.
        experts = (key for key in views if key != unsliced(key) and len(views[key].shape) == 2)
        as_published = (key not in updates and _is_mxfp4(views[key]) for key in experts)
        decoder = with_stored_experts(decoder, all(as_published))
    unused = bool(adapter_folder) and not (adapter.updates or adapter.replacements)
    return SavedWeights(decoder, views, updates, tuple(files), tuple(warnings), originals, unused)


def _is_mxfp4(tensor: Tensor | Prequantized) -> bool:
    return isinstance(tensor, Prequantized) and tensor.scheme == MXFP4


def _part(
    name: str, tensor: Tensor | Prequantized, part: slice, by_columns: bool
) -> Tensor | Prequantized:
    if not by_columns:
        return tensor[part]
    if isinstance(tensor, Prequantized):
        raise InputError(f"{name} is quantized, which is not supported for it. {FROM_FLOAT}.")
    return tensor[:, part]


def _fill_tied(tensors: Matrices, vocab_names: list[str]) -> dict[str, Tensor | Prequantized]:
    """Put a tied matrix under both of its names. Trainers save it under either, or both."""
    saved = [tensors[name] for name in vocab_names if name in tensors]
    return {**(dict.fromkeys(vocab_names, saved[0]) if saved else {}), **tensors}


def _resize_vocab(decoder: Decoder, matrices: Matrices, origin: Path) -> Decoder:
    """Return the decoder with the vocabulary size that the adapter's embedding and head have."""
    rows = {name: matrix.shape[:1].numel() for name, matrix in matrices.items()}
    if len(set(rows.values())) > 1:
        counts = " and ".join(f"{name} {count}" for name, count in rows.items())
        raise InputError(
            f"{origin} gives {counts} rows. Save the adapter with save_embedding_layers=True."
        )
    return replace(decoder, vocab=max(rows.values()))


def _are_equal(tensors: Matrices, updates: Mapping[str, LoraUpdate], one: str, other: str) -> bool:
    """Return whether two tensors are equal once their updates are merged.

    Tensors that are still on the Hub count as equal, as the config says they are.
    """

    def equal(a: Tensor | Prequantized, b: Tensor | Prequantized) -> bool:
        if isinstance(a, Prequantized) or isinstance(b, Prequantized):
            return a is b
        return a is b or a.is_meta or b.is_meta or a.equal(b.to(a.dtype))

    first, second = updates.get(one), updates.get(other)
    if first and second:
        same = first.scale == second.scale and second.magnitude is None
        same = same and equal(first.up, second.up) and equal(first.down, second.down)
    else:
        same = not first and not second
    return same and equal(tensors[one], tensors[other])
