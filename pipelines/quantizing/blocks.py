"""This module runs the pass over the blocks, and caches it so that each target resumes alone.

Each target has an entry, with a part for each quantized layer and a checkpoint of its quantized
stream. One more entry belongs to the float stream, and has its checkpoint and the head's Hessian.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from pipelines.progress import say, step
from pipelines.quantizing.config import QuantConfig
from pipelines.quantizing.model import FloatModel
from pipelines.store.cache import delete_parts, entry, find_part
from pipelines.store.cached_tensors import (
    Part,
    map_tensors,
    restore_state,
    save_state,
    store_tensors,
)
from pipelines.store.hashes import digest
from quantizers.methods.layerwise import LayerwisePass, PassTarget
from quantizers.model.forward import embed_in_batches
from quantizers.model.names import in_block
from quantizers.model.state import BlockState
from quantizers.qtypes.packing import flattened

HEAD_HESSIAN = "head_hessian"
STATE_SECONDS = 10  # between checkpoints, for each stream that is saved
Entry = Callable[[], AbstractContextManager[Path]]  # gives the entry's folder, locked


def quantize_blocks(
    model: FloatModel,
    configs: Sequence[QuantConfig],
    sequences: Tensor,
    blocks: range | None = None,
) -> list[Part]:
    """Return each config's quantized blocks and the head's Hessian, mapped from the cache.

    Given `blocks`, it quantizes only those, and locks an entry only while it stores a part. Several
    processes can so fill the entries of configs that have no quantized stream.
    """
    keys = [_cache_key(model, config, sequences) for config in configs]
    float_entry = partial(entry, model.cache, "blocks", (model.cache_key, sequences))
    with ExitStack() as locks:

        def own_entry(key: str) -> Entry:
            if blocks is not None:
                return partial(entry, model.cache, "blocks", key)
            folder = locks.enter_context(entry(model.cache, "blocks", key))
            return lambda: nullcontext(folder)

        # Builds that lock in one order cannot deadlock.
        entries = {key: own_entry(key) for key in sorted(set(keys))}
        parts = {key: _stored_layers(model, each) for key, each in entries.items()}
        with float_entry() as folder:
            head = map_tensors(path) if (path := find_part(folder, HEAD_HESSIAN)) else {}

        targets: dict[PassTarget, str] = {}
        for key, config in dict(zip(keys, configs, strict=True)).items():
            missing = {
                index
                for index, block in enumerate(model.decoder.blocks)
                if blocks is None or index in blocks
                if any(f"part-{index}-{place}" not in parts[key] for place in range(len(block)))
            }
            if missing:
                # Only one stream takes memory, so that it does not grow with the number of targets.
                mapped = any(target.stream for target in targets)
                targets[_pass_target(model, config, sequences, entries[key], missing, mapped)] = key

        def store(target: PassTarget, name: str, tensors: Part) -> None:
            with entries[targets[target]]() as folder:
                parts[targets[target]][name] = store_tensors(folder, name, tensors)

        stop = len(model.decoder.blocks) if blocks is None else blocks.stop
        if targets or (not head and stop == len(model.decoder.blocks)):
            methods = " and ".join(dict.fromkeys(config.method for config in configs))
            own_entries = {target: entries[key] for target, key in targets.items()}
            head |= _run_pass(model, sequences, own_entries, float_entry, stop, store, methods)
    return [head | {n: t for part in parts[key].values() for n, t in part.items()} for key in keys]


def _cache_key(model: FloatModel, config: QuantConfig, sequences: Tensor) -> str:
    """Targets that differ only outside the blocks share an entry."""
    qtypes = {name: qtype for name, qtype in config.qtypes.items() if in_block(name)}
    return digest(model.cache_key, vars(replace(config, qtypes=qtypes)), sequences)


def _stored_layers(model: FloatModel, locked: Entry) -> dict[str, Part]:
    blocks = enumerate(model.decoder.blocks)
    names = (f"part-{index}-{place}" for index, block in blocks for place in range(len(block)))
    with locked() as folder:
        return {name: map_tensors(path) for name in names if (path := find_part(folder, name))}


def _pass_target(
    model: FloatModel,
    config: QuantConfig,
    sequences: Tensor,
    locked: Entry,
    missing: set[int],
    mapped: bool,
) -> PassTarget:
    """A target with a quantized stream repeats all the blocks from its last checkpoint on."""
    assert config.calibrated
    # To the pass, a matrix that keeps its values is a float one.
    qtypes = {name: qtype for name, qtype in config.qtypes.items() if name not in config.recovered}
    if not config.own_stream:
        return PassTarget(config.calibrated, qtypes, missing, kept=config.recovered)
    stream, first = _restore_stream(model, sequences, locked, min(missing), mapped)
    blocks = range(first, len(model.decoder.blocks))
    return PassTarget(config.calibrated, qtypes, blocks, stream, config.recovered)


def _run_pass(
    model: FloatModel,
    sequences: Tensor,
    entries: dict[PassTarget, Entry],
    float_entry: Entry,
    stop: int,
    store: Callable[[PassTarget, str, Part], None],
    methods: str,
) -> Part:
    """Quantize the blocks before `stop`. If those are all, return the head's Hessian."""
    decoder, count = model.decoder, len(model.decoder.blocks)
    needed = min((min(target.blocks) for target in entries), default=count)
    state, first = _restore_stream(model, sequences, float_entry, needed)
    if first:
        say(f"Resuming after block {first} of {count}.")
    allocate = partial(model.allocate, model.cache)
    layerwise = LayerwisePass(decoder, model.on_device, list(entries), state, model.dtype, allocate)
    title = f"Quantizing blocks with {methods}"
    saved_at = time.monotonic()
    with step(
        title + (f", for {len(entries)} targets" if len(entries) > 1 else ""), stop - first
    ) as tick:
        for index in range(first, stop):
            for target, place, tensors in layerwise.quantize_block(index):
                store(target, f"part-{index}-{place}", flattened(tensors))
                del tensors  # so that it is freed before the next is computed
            # The float stream is last, so that its checkpoint is never ahead of a target's.
            streams = [(t.stream, e) for t, e in entries.items() if t.stream and index in t.blocks]
            streams.append((layerwise.state, float_entry))
            if index + 1 < stop and time.monotonic() - saved_at >= STATE_SECONDS * len(streams):
                for stream, locked in streams:
                    with locked() as folder:
                        save_state(folder, index + 1, stream.tensors())
                saved_at = time.monotonic()
            tick()
    if stop < count:
        return {}
    with float_entry() as folder:
        head = store_tensors(folder, HEAD_HESSIAN, {HEAD_HESSIAN: layerwise.head_hessian()})
    for locked in (float_entry, *entries.values()):
        with locked() as folder:
            delete_parts(folder, "state-*")
    return head


def _restore_stream(
    model: FloatModel, sequences: Tensor, locked: Entry, latest: int, mapped: bool = False
) -> tuple[BlockState, int]:
    """Return a stream at its last checkpoint up to block `latest`, and the block that it enters."""
    allocate = partial(model.allocate, model.cache, mapped=mapped)
    state = embed_in_batches(model.decoder, model.on_device, sequences, allocate)
    with locked() as folder:
        return state, restore_state(folder, latest, state.tensors())
