"""This module is the distillation stage, for `effort: best`.

It trains scales on the quantized model to match the source's logits. Training goes in rounds, and a
round is kept only if it lowers the KLD on held-out text.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from pipelines.progress import say, step
from pipelines.quantizing.config import QuantConfig
from pipelines.quantizing.model import FloatModel
from pipelines.store.cached_tensors import Part, cached_parts, tensor_hash
from pipelines.store.manifest import Tuning
from quantizers.distillation.scales import as_weights, initial_scales, with_scales
from quantizers.distillation.training import count_rounds, count_steps, learning_rate, train_scales
from quantizers.kernels.matmul import layer_matmul
from quantizers.model.forward import final_states, logits
from quantizers.model.kld import mean_kld
from quantizers.qtypes.qtype import Quantized, Stored, Tensors, as_values, is_coarse

KLDS = "held-out KLDs"
# A smaller relative gain on so few sequences does not carry over to other text.
MIN_IMPROVEMENT = 0.01


@dataclass(frozen=True)
class DistillationData:
    calibration: Tensor  # the sequences that the model was quantized on
    training: Tensor
    held_out: Tensor
    held_out_name: str
    scored: slice  # the positions of `held_out` that count
    source_states: Tensor  # the inputs of the source's head at those positions


def distill(
    model: FloatModel, config: QuantConfig, tensors: Tensors, data: DistillationData | None
) -> tuple[Tensors, Tuning | None]:
    """Return the quantized `tensors` with their learned scales, and the manifest's `tuning`.

    Without `data`, or if no matrix is quantized, the tensors are returned unchanged.
    """
    if not data or not config.qtypes:
        return tensors, None
    decoder, dtype, teacher = model.decoder, model.dtype, model.on_device
    rounds = count_rounds(*data.training.shape)
    # At this batch size int8 matmul beats float32, but not bfloat16.
    int8 = dtype == torch.float32 and is_coarse(config.qtypes.values())

    def run_rounds(folder: Path, done: Sequence[Part]) -> Iterator[tuple[int, Part]]:
        """Yield the best scales and all KLDs so far: before training, and after each round."""
        loaded, allocate = _keep_on_device(model, tensors, folder), partial(model.allocate, folder)
        if done:
            best = dict(done[-1])
            klds = best.pop(KLDS).tolist()
        else:
            best = dict(initial_scales(decoder, config.qtypes))
            klds = [_held_out_kld(model, loaded, data)]
            yield 0, {**best, KLDS: torch.tensor(klds, dtype=torch.float64)}
        student = as_weights(decoder, loaded, dtype)
        for index in range(len(klds), len(rounds) + 1):
            batch, rate = data.training[rounds[index - 1]], learning_rate(klds[0], index - 1)
            matmul = layer_matmul(int8)  # its seeds restart, so that a resumed round is the same
            title = f"Distilling, round {index} of {len(rounds)}"
            with step(title, len(count_steps(*batch.shape))) as tick:
                scales = train_scales(
                    decoder, teacher, student, best, batch, rate, dtype, allocate, tick, matmul
                )
            before = _best(klds)
            klds.append(_held_out_kld(model, with_scales(loaded, scales), data))
            best, verdict = (dict(scales), "kept") if _best(klds) < before else (best, "undone")
            say(f"The held-out KLD went from {before:.4f} to {klds[-1]:.4f}: {verdict}.")
            yield index, {**best, KLDS: torch.tensor(klds, dtype=torch.float64)}

    texts = (data.calibration, data.training, data.held_out, data.scored)
    inputs = (model.cache_key, vars(config), texts, tensor_hash(data.source_states))
    scales = cached_parts(model.cache, "tuning", inputs, 1 + len(rounds), run_rounds)[-1]
    klds = scales.pop(KLDS).tolist()
    record = Tuning(text=data.held_out_name, samples=len(data.held_out), klds=klds, kld=_best(klds))
    return with_scales(tensors, scales), record


def _best(klds: list[float]) -> float:
    """Return the KLD after the last round that was worth keeping, or else that before training."""
    return reduce(lambda best, kld: kld if kld < (1 - MIN_IMPROVEMENT) * best else best, klds)


def _held_out_kld(model: FloatModel, tensors: Tensors, data: DistillationData) -> float:
    """Measure in float32 the KLD of the tensors as a file would store them."""
    decoder = model.decoder
    weights = as_weights(decoder, tensors, torch.float32)
    with step("Scoring held-out text", len(decoder.blocks) * len(data.held_out)) as tick:
        states = final_states(decoder, weights, data.held_out, tick)[:, data.scored]
        kld = fmean(
            mean_kld(logits(decoder, model.weight, source), logits(decoder, weights, student).cpu())
            for source, student in zip(data.source_states, states, strict=True)
        )
    if not kld < float("inf"):
        raise FloatingPointError("the quantized model's logits are not finite")
    return kld


def _keep_on_device(model: FloatModel, tensors: Tensors, folder: Path) -> Tensors:
    """Dequantize the embedding and the head once, and keep on the GPU the tensors that fit there.

    Every training step reads each tensor twice.
    """
    device = model.device
    kept: dict[str, Stored] = {}
    for name in dict.fromkeys(("embedding", model.decoder.head)):
        if isinstance(table := tensors(name), Quantized):
            buffer = model.allocate(folder, table.codes.shape, torch.float16)
            kept[name] = buffer.copy_(as_values(table, torch.float16))

    def read_tensor(name: str) -> Stored:
        stored = kept[name] if name in kept else tensors(name)
        if isinstance(stored, Tensor):
            stored = stored.to(device)
        else:
            fields = {key: tensor.to(device) for key, tensor in stored.tensors().items()}
            stored = Quantized(stored.qtype, **fields)
        if model.fits_on_gpu(0):
            kept[name] = stored
        return stored

    return read_tensor
