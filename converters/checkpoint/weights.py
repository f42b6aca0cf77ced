"""A checkpoint's weights and its adapter's, checked against the config and put in their places."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from converters.checkpoint.adapter import (
    ADAPTER_WEIGHTS,
    Adapter,
    Update,
    check_fit,
    read_adapter,
)
from converters.checkpoint.adapter_config import adapter_config
from converters.checkpoint.coded import Coded
from converters.checkpoint.layout import (
    PublishedLayout,
    check_shapes,
    published_layout,
    published_shapes,
    published_tensors,
    unstacked,
)
from converters.checkpoint.purpose import VALUE_HEAD, VALUE_HEAD_LEFT_OUT, check_headless
from converters.checkpoint.schemes import Scheme
from converters.checkpoint.shards import Folder, shard_names, stored_tensors
from converters.errors import InputError
from converters.families.family import Family
from quantizers.model.decoder import Decoder

ALREADY_QUANTIZED = (
    "The source is already quantized, so scores are against it and not the original, and its "
    "errors add to the files'. The float checkpoint gives better ones."
)
Matrices = Mapping[str, Tensor | Coded]


@dataclass(frozen=True)
class SavedWeights:
    decoder: Decoder  # an adapter may add tokens, and a head may turn out not to be tied
    tensors: Matrices = field(default_factory=dict)  # pieces, in mapped files
    updates: Mapping[str, Update] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    warnings: tuple[str, ...] = ()
    replaced: Matrices = field(default_factory=dict)  # the base's, where an adapter has its own

    @property
    def schemes(self) -> list[Scheme]:
        """With the files, they decide the values."""
        return sorted({each.scheme for each in self.tensors.values() if isinstance(each, Coded)})


def read_weights(
    base: Folder,
    adapter_folder: Folder | None,
    family: Family,
    decoder: Decoder,
    schemes: Sequence[Scheme],
    may_tie: bool,
) -> SavedWeights:
    """With `may_tie`, a checkpoint that has no head is tied, whatever the decoder says."""
    layout, warnings = published_layout(family, decoder), []
    tables = [name for name, parts in layout.items() if parts in (["embedding"], ["head"])]
    files = [base.path / name for name in shard_names(base.entry())]
    if (stored := stored_tensors(base)) is None:
        tensors = _as_configured(layout, decoder)
        warnings.append("The weights are pickled, so they are checked only once downloaded.")
    else:
        tensors = published_tensors(stored, family, decoder, schemes, base.path)
    if any(isinstance(each, Coded) for each in tensors.values()):
        warnings.append(ALREADY_QUANTIZED)
    if may_tie and not all(name in tensors for name in tables):
        decoder = replace(decoder, tied=True)
    if stored and any(layout[name] == ["head"] and name not in tensors for name in tables):
        warnings += check_headless(stored, base.path, decoder.tied)
    if decoder.tied:
        tensors = _shared(tensors, tables)
    check_shapes(tensors, layout, decoder, base.path)

    adapter, names, replaced = Adapter({}, {}, {}), [*(stored or ())], {}
    if adapter_folder:
        config, path = adapter_config(adapter_folder.path), adapter_folder.entry(ADAPTER_WEIGHTS)
        saved = adapter_folder.shard(path.name) or {}
        adapter = read_adapter(config, saved, family, decoder, path)
        names += saved
        tensors |= _shared(adapter.bases, tables) if decoder.tied else adapter.bases
        replaced = {
            n: tensors[n] for n, t in adapter.trained.items() if t.shape == tensors[n].shape
        }
        tensors |= adapter.trained
        decoder = _with_new_tokens(decoder, {name: tensors[name] for name in tables}, path)
        check_shapes(tensors, layout, decoder, path)
        check_fit(adapter, tensors, path)
        files += [path, Path(config.origin)]
    if any(map(VALUE_HEAD.search, names)):
        warnings.append(VALUE_HEAD_LEFT_OUT)

    if decoder.tied and not _alike(tensors, adapter.updates, *tables):
        decoder = replace(decoder, tied=False)
        warnings.append(
            "config.json ties the head to the embedding, but they differ; both are kept."
        )
    places = unstacked(layout, decoder).items()
    views = {part: tensors[name][rows] for part, (name, rows) in places}
    updates = {
        part: adapter.updates[name].rows(rows)
        for part, (name, rows) in places
        if name in adapter.updates
    }
    originals = {part: replaced[name][rows] for part, (name, rows) in places if name in replaced}
    return SavedWeights(decoder, views, updates, tuple(files), tuple(warnings), originals)


def _as_configured(layout: PublishedLayout, decoder: Decoder) -> dict[str, Tensor | Coded]:
    shapes = published_shapes(layout, decoder).items()
    return {name: torch.empty(shape, dtype=torch.float16, device="meta") for name, shape in shapes}


def _shared(tensors: Matrices, tables: list[str]) -> dict[str, Tensor | Coded]:
    """Trainers save a tied matrix under either of its names, or both."""
    saved = [tensors[name] for name in tables if name in tensors]
    return {**(dict.fromkeys(tables, saved[0]) if saved else {}), **tensors}


def _with_new_tokens(decoder: Decoder, tables: Matrices, origin: Path) -> Decoder:
    rows = {name: table.shape[:1].numel() for name, table in tables.items()}
    if len(set(rows.values())) > 1:
        found = " and ".join(f"{name} {count}" for name, count in rows.items())
        raise InputError(
            f"{origin} gives {found} rows. Save the adapter with save_embedding_layers=True."
        )
    return replace(decoder, vocab=max(rows.values()))


def _alike(tensors: Matrices, updates: Mapping[str, Update], one: str, other: str) -> bool:
    """Values that are still on the Hub are taken to be as the config says."""

    def equal(a: Tensor | Coded, b: Tensor | Coded) -> bool:
        if isinstance(a, Coded) or isinstance(b, Coded):
            return a is b
        return a is b or a.is_meta or b.is_meta or a.equal(b.to(a.dtype))

    first, second = updates.get(one), updates.get(other)
    if first and second:
        same = first.scale == second.scale and second.lengths is None
        same = same and equal(first.up, second.up) and equal(first.down, second.down)
    else:
        same = not first and not second
    return same and equal(tensors[one], tensors[other])
