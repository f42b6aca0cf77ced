"""This module is the distillation stage, for `effort: best`.

It trains the quantized model's scales to match the source's logits, in one pass over the text. The
result is kept only if it does better on held-out text.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import isfinite
from pathlib import Path

import torch
from torch import Tensor

from pipelines.progress import say, step
from pipelines.quantizing.config import QuantConfig
from pipelines.quantizing.model import FloatModel
from pipelines.store.cached_tensors import (
    Part,
    cached_parts,
    cached_tensors,
    restore_state,
    save_state,
    tensor_hash,
)
from pipelines.store.hashes import digest
from pipelines.store.manifest import Tuning
from quantizers.distillation.adam import Adam
from quantizers.distillation.guard import objection
from quantizers.distillation.scales import LearnedScales, as_weights, scale_shapes, with_scales
from quantizers.distillation.training import learning_rates, step_batches, train_step
from quantizers.kernels.matmul import layer_matmul
from quantizers.model.forward import embed, final_states, logits
from quantizers.model.kld import divergence
from quantizers.qtypes.qtype import Quantized, Stored, Tensors, as_values

STATE_SECONDS = 120  # between checkpoints


@dataclass(frozen=True)
class DistillationData:
    calibration: Tensor  # the sequences that the model was quantized on
    training: Tensor
    teacher_states: Sequence[Tensor]  # the inputs of the source's head, for each of `training`
    held_out: Tensor
    held_out_name: str
    kinds: Sequence[str]  # of each held-out sequence
    scored: slice  # the positions of `held_out` that count
    source_states: Tensor  # the inputs of the source's head at those positions


def distill(
    model: FloatModel, config: QuantConfig, tensors: Tensors, data: DistillationData | None
) -> tuple[Tensors, Tuning | None]:
    """Return the quantized `tensors` with their learned scales, and the manifest's `tuning`.

    Without `data`, the tensors are returned unchanged.
    """
    if not data:
        return tensors, None
    teacher = digest(data.training, [tensor_hash(states) for states in data.teacher_states])
    inputs = model.cache_key, vars(config), data.calibration
    held_out = data.held_out, data.scored, tensor_hash(data.source_states)

    def score(version: Tensors, trained_on: str | None) -> Tensor:
        def compute() -> Part:
            return {"klds": _held_out_klds(model, version, data)}

        return cached_tensors(model.cache, "tuning", (inputs, trained_on, held_out), compute)[
            "klds"
        ]

    untuned_klds = score(tensors, None)
    if not untuned_klds.isfinite().all():
        raise FloatingPointError("the quantized model's logits are not finite")
    train, count = partial(_train, model, config, tensors, data), len(model.decoder.blocks) + 1
    parts = cached_parts(model.cache, "tuning", (inputs, teacher), count, train)
    tuned = with_scales(tensors, {name: scale for part in parts for name, scale in part.items()})
    tuned_klds = score(tuned, teacher)
    before, after = float(untuned_klds.mean()), float(tuned_klds.mean())
    reason = objection(untuned_klds, tuned_klds, data.kinds)
    verdict = f"That is undone, since {reason}." if reason else "That is kept."
    say(f"Distillation took the held-out KLD from {before:.4f} to {after:.4f}. {verdict}")
    record = Tuning(
        text=data.held_out_name,
        samples=len(data.held_out),
        tokens=data.training.numel(),
        klds=[kld for kld in (before, after) if isfinite(kld)],
        kld=before if reason else after,
    )
    return tensors if reason else tuned, record


def _train(
    model: FloatModel,
    config: QuantConfig,
    tensors: Tensors,
    data: DistillationData,
    folder: Path,
    _: Sequence[Part],
) -> Iterator[tuple[int, Part]]:
    """Train from the last checkpoint on, and then yield the learned scales of each block."""
    decoder, allocate = model.decoder, partial(model.allocate, folder)
    batches = step_batches(*data.training.shape)
    optimizer = Adam(scale_shapes(decoder, config.qtypes), allocate)
    first = restore_state(folder, len(batches), [optimizer.buffer])
    checkpoints = embed(decoder, model.on_device, data.training[batches[0]]).map(
        lambda tensor: allocate((len(decoder.blocks), *tensor.shape), torch.float32)
    )
    head, student = model.on_device(decoder.head), _keep_on_device(model, tensors, folder)
    saved_at = time.monotonic()
    with step(f"Distilling on {data.training.numel():,} tokens", len(batches) - first) as tick:
        for index, batch in enumerate(batches[first:], first):
            rates = learning_rates(decoder, config.qtypes, index, len(batches))
            targets = torch.stack(list(data.teacher_states[batch])).to(model.device, model.dtype)
            # At this batch size int8 matmul beats float32, but not bfloat16.
            matmul = layer_matmul(int8=model.dtype == torch.float32, first_seed=index << 16)
            ids = data.training[batch]
            train_step(decoder, student, optimizer, rates, ids, targets, head, checkpoints, matmul)
            if time.monotonic() - saved_at >= STATE_SECONDS:
                save_state(folder, index + 1, [optimizer.buffer])
                saved_at = time.monotonic()
            tick()
    yield from enumerate(_by_block(optimizer.values, len(decoder.blocks)))


def _by_block(scales: LearnedScales, blocks: int) -> Iterator[Part]:
    for prefix in (*(f"{index}." for index in range(blocks)), "final_norm"):
        yield {name: scale.half() for name, scale in scales.items() if name.startswith(prefix)}


def _held_out_klds(model: FloatModel, tensors: Tensors, data: DistillationData) -> Tensor:
    """Measure in float32 each token's KLD, for the tensors as a file would store them."""
    decoder = model.decoder
    weights = as_weights(decoder, lambda name: _moved(tensors(name), model.device), torch.float32)
    with step("Scoring held-out text", len(decoder.blocks) * len(data.held_out)) as tick:
        states = final_states(decoder, weights, data.held_out, tick)[:, data.scored]
        head = as_values(_moved(tensors(decoder.head), model.device), torch.float16)
        heads = model.on_device(decoder.head), head

        def log_probs(head: Tensor, hidden: Tensor) -> Tensor:
            return logits(decoder, lambda _: head, hidden.to(head.device)).log_softmax(-1)

        pairs = zip(data.source_states, states, strict=True)
        return torch.stack([divergence(*map(log_probs, heads, pair)) for pair in pairs])


def _keep_on_device(model: FloatModel, tensors: Tensors, folder: Path) -> Tensors:
    """Dequantize the embedding and the head once, and keep on the GPU the tensors that fit there.

    Every training step reads each tensor twice.
    """
    kept: dict[str, Stored] = {}
    for name in dict.fromkeys(("embedding", model.decoder.head)):
        if isinstance(table := tensors(name), Quantized):
            buffer = model.allocate(folder, table.codes.shape, torch.float16)
            kept[name] = buffer.copy_(as_values(table, torch.float16))

    def read_tensor(name: str) -> Stored:
        stored = _moved(kept[name] if name in kept else tensors(name), model.device)
        if model.fits_on_gpu(0):
            kept[name] = stored
        return stored

    return read_tensor


def _moved(stored: Stored, device: torch.device) -> Stored:
    if isinstance(stored, Tensor):
        return stored.to(device)
    return Quantized(stored.qtype, **{key: t.to(device) for key, t in stored.tensors().items()})
