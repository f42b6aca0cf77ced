"""A target with `effort: best`: rounds of tuning, each kept only if the held-out KLD falls."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from converters.converter import Part
from pipelines.building.calibration import calibration_of, distillation_sequences
from pipelines.inputs.device import fits_on_gpu
from pipelines.inputs.model import Model
from pipelines.planning.jobs import Job
from pipelines.planning.plan import Plan
from pipelines.progress import say, step
from pipelines.store.cached_tensors import resumed
from pipelines.store.manifest import Tuning
from pipelines.validation.reference import Reference, source_logits, source_reference
from pipelines.validation.scores import mean_kld
from quantizers.distillation.scales import LearnedScales, as_weights, initial_scales, with_scales
from quantizers.distillation.training import learning_rate, rounds_of, steps_of, train_scales
from quantizers.kernels.matmul import layer_matmul
from quantizers.model.forward import final_states, logits
from quantizers.qtypes.qtype import Quantized, QuantType, Stored, Tensors, as_values, is_coarse

KLDS = "held-out KLDs"
# A smaller fall on so few windows does not carry over to other text.
LEAST_FALL = 0.01


def tuned_tensors(
    plan: Plan, job: Job, qtypes: Mapping[str, QuantType], tensors: Tensors
) -> tuple[Tensors, Tuning]:
    """`tensors` are as rounded. Also returns the manifest's account."""
    text, calibration = plan.trial_text, calibration_of(plan, job)
    assert text and calibration and job.method
    model, rounded_on = plan.model, calibration()
    sequences = distillation_sequences(plan, rounded_on)
    method = (job.target.method, job.smooths(model.source.decoder, qtypes))
    inputs = (model.cache_key, method, qtypes, rounded_on, sequences, text.sequences)
    compute = partial(_tune, model, qtypes, tensors, sequences, source_reference(model, text))
    *_, gains = resumed(
        model.cache, "tuning", inputs, 1 + len(rounds_of(*sequences.shape)), compute
    )
    klds = gains.pop(KLDS).tolist()
    account = Tuning(text=text.name, samples=len(text.sequences), klds=klds, kld=_kept(klds))
    return with_scales(tensors, gains), account


def _tune(
    model: Model,
    qtypes: Mapping[str, QuantType],
    tensors: Tensors,
    sequences: Tensor,
    reference: Reference,
    folder: Path,
    done: Sequence[Part],
) -> Iterator[tuple[int, Part]]:
    """Each part has the best gains so far, and the KLD before tuning and after each round."""
    decoder, tensors = model.source.decoder, _at_hand(model, tensors, folder)
    best: LearnedScales
    if done:
        best = dict(done[-1])
        klds = best.pop(KLDS).tolist()
    else:
        best, klds = initial_scales(decoder, qtypes), [_held_out_kld(model, tensors, reference)]
        yield 0, _part(best, klds)
    rounded, allocate = as_weights(decoder, tensors, model.dtype), partial(model.room, folder)
    # For so few tokens at a time, bytes outrun float32 but not bfloat16.
    rough = model.dtype == torch.float32 and is_coarse(qtypes.values())
    rounds = [sequences[run] for run in rounds_of(*sequences.shape)]
    for index, some in list(enumerate(rounds, 1))[len(klds) - 1 :]:
        title, rate = f"Tuning, round {index} of {len(rounds)}", learning_rate(klds[0], index - 1)
        with step(title, len(steps_of(*some.shape))) as tick:
            gains = train_scales(
                decoder,
                model.on_device,
                rounded,
                best,
                some,
                rate,
                model.dtype,
                allocate,
                tick,
                layer_matmul(rough),
            )
        kld = _held_out_kld(model, with_scales(tensors, gains), reference)
        before, klds = _kept(klds), [*klds, kld]
        kept = _kept(klds) < before
        say(f"The held-out KLD went from {before:.4f} to {kld:.4f}{': undone' * (not kept)}.")
        best = gains if kept else best
        yield index, _part(best, klds)


def _kept(klds: list[float]) -> float:
    """That of the last round that was worth keeping, or else the first."""
    return reduce(lambda best, kld: kld if kld < (1 - LEAST_FALL) * best else best, klds)


def _part(gains: LearnedScales, klds: list[float]) -> Part:
    return {**gains, KLDS: torch.tensor(klds, dtype=torch.float64)}


def _held_out_kld(model: Model, tensors: Tensors, reference: Reference) -> float:
    """In float32, of the values as they would be stored."""
    decoder, text = model.source.decoder, reference.text
    weights = as_weights(decoder, tensors, torch.float32)
    with step("Scoring held-out text", len(decoder.blocks) * len(text.sequences)) as tick:
        states = final_states(decoder, weights, text.sequences, tick)[:, text.scored]
        kld = fmean(
            mean_kld(source_logits(model.source, exact), logits(decoder, weights, rounded).cpu())
            for exact, rounded in zip(reference.states, states, strict=True)
        )
    if not kld < float("inf"):
        raise FloatingPointError("the rounded model's logits are not finite")
    return kld


def _at_hand(model: Model, tensors: Tensors, folder: Path) -> Tensors:
    """Every step reads them twice. The tables are decoded once, and a card keeps what fits."""
    decoder, device = model.source.decoder, model.device
    kept: dict[str, Stored] = {}
    for name in dict.fromkeys(("embedding", decoder.head)):
        if isinstance(table := tensors(name), Quantized):
            room = model.room(folder, table.codes.shape, torch.float16)
            kept[name] = room.copy_(as_values(table, torch.float16))

    def tensor(name: str) -> Stored:
        stored = kept[name] if name in kept else tensors(name)
        if isinstance(stored, Tensor):
            stored = stored.to(device)
        else:
            stored = Quantized(
                stored.qtype, **{k: t.to(device) for k, t in stored.tensors().items()}
            )
        if fits_on_gpu(device, decoder, 0):
            kept[name] = stored
        return stored

    return tensor
