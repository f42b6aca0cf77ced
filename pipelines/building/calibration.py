"""This module is the calibration stage: it chooses the token ids that later stages measure on.

They come from the recipe's text, or else from the built-in text, which the model itself extends if
it is too short.
"""

from collections.abc import Iterator, Sequence
from math import ceil
from pathlib import Path

import torch
from torch import Tensor

from pipelines.building.scan import float_model
from pipelines.inputs.built_in_text import built_in_ids, seed_prompts
from pipelines.inputs.model import Model, preload_weights
from pipelines.inputs.texts import cut_sequences
from pipelines.planning.jobs import Job
from pipelines.planning.plan import Plan
from pipelines.progress import step
from pipelines.quantizing.distillation import DistillationData
from pipelines.store.cached_tensors import Part, cached_parts
from pipelines.validation.reference import source_reference
from quantizers.model.sampling import SAMPLE_TOKENS, sample, sampling_batches

SEED = 0


def calibration_sequences(plan: Plan, job: Job) -> Tensor | None:
    """Return token ids [samples, context], or None if the target needs no calibration."""
    if not job.calibrated:
        return None
    if plan.text_split:
        sequences = plan.text_split.calibration
    else:
        samples = plan.recipe.calibration.samples
        sequences = default_sequences(plan.model, samples, plan.calibration_context)
    return sequences[:: plan.calibration_stride(job)]


def distillation_data(plan: Plan, job: Job, calibration: Tensor | None) -> DistillationData | None:
    """Return the texts for distillation, or None if the target is not distilled.

    It trains on unseen sequences, padded with calibration sequences if the text runs out.
    """
    if not job.target.distilled:
        return None
    held_out, tokenizer = plan.held_out_set, plan.model.source.tokenizer
    assert held_out and calibration is not None
    count, context = calibration.shape
    if plan.text_split:
        unseen = plan.text_split.distillation
    else:
        ids = built_in_ids(tokenizer, 2 * count * context)
        unseen = cut_sequences(ids, tokenizer.prefix, len(ids) // context, context)[count:]
    order = torch.randperm(count, generator=torch.Generator().manual_seed(SEED))
    training = torch.cat([calibration, unseen])[-count:][order]
    states = source_reference(plan.model, held_out).states
    return DistillationData(
        calibration, training, held_out.sequences, held_out.name, held_out.scored, states
    )


def default_sequences(model: Model, samples: int, context: int) -> Tensor:
    tokenizer = model.source.tokenizer
    ids = built_in_ids(tokenizer, samples * context)
    if missing := samples * context - len(ids):
        ids += _generate_ids(model, missing, min(context, SAMPLE_TOKENS))
    return cut_sequences(ids, tokenizer.prefix, samples, context)


def _generate_ids(model: Model, count: int, length: int) -> list[int]:
    """Sample at least `count` tokens from the model, in sequences of `length`."""
    decoder, dtype = model.source.decoder, model.dtype
    prompts = seed_prompts(model.source.tokenizer, ceil(count / length))
    vocab = model.source.tokenizer.size
    batches = sampling_batches(decoder, len(prompts), length, dtype)

    def generate(folder: Path, done: Sequence[Part]) -> Iterator[tuple[int, Part]]:
        rng, weights = torch.Generator().manual_seed(SEED), preload_weights(model, folder)
        if done:
            rng.set_state(done[-1]["random"].clone())
        with step("Writing calibration text", (len(batches) - len(done)) * (length - 1)) as tick:
            for index, batch in enumerate(batches[len(done) :], len(done)):
                ids = sample(decoder, weights, prompts[batch], length, vocab, rng, dtype, tick)
                yield index, {"ids": ids, "random": rng.get_state()}

    inputs = (float_model(model).cache_key, prompts, length, vocab)
    parts = cached_parts(model.cache, "calibration", inputs, len(batches), generate)
    return torch.cat([part["ids"] for part in parts]).flatten().tolist()
