"""A job's calibration windows: of the recipe's text, or of ours and what the model adds to it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import ceil
from pathlib import Path

import torch
from torch import Tensor

from converters.converter import Part
from pipelines.inputs.built_in_text import built_in_ids, openers
from pipelines.inputs.model import Model, kept_weights
from pipelines.inputs.texts import cut_sequences
from pipelines.planning.jobs import Job
from pipelines.planning.plan import Plan
from pipelines.progress import step
from pipelines.store.cached_tensors import resumed
from quantizers.model.sampling import SAMPLE_TOKENS, sample, sampling_batches

SEED = 0


def calibration_of(plan: Plan, job: Job) -> Callable[[], Tensor] | None:
    """What the model must write itself is written when it is first needed."""
    given, samples = plan.given_sequences, plan.recipe.calibration.samples
    if not job.calibrated:
        return None
    if given is not None:
        return lambda: given
    return partial(default_sequences, plan.model, samples, plan.calibration_context)


def distillation_sequences(plan: Plan, calibration: Tensor) -> Tensor:
    """As many again, shuffled. Rounding has fitted its own, so they only fill what a text lacks."""
    (count, context), tokenizer = calibration.shape, plan.model.source.tokenizer
    if (further := plan.further_sequences) is None:
        ids = built_in_ids(tokenizer, 2 * count * context)
        further = cut_sequences(ids, tokenizer.prefix, len(ids) // context, context)[count:]
    sequences = torch.cat([calibration, further])[-count:]
    return sequences[torch.randperm(count, generator=torch.Generator().manual_seed(SEED))]


def default_sequences(model: Model, samples: int, context: int) -> Tensor:
    tokenizer = model.source.tokenizer
    ids = built_in_ids(tokenizer, samples * context)
    if lacking := samples * context - len(ids):
        ids += written_ids(model, lacking, min(context, SAMPLE_TOKENS))
    return cut_sequences(ids, tokenizer.prefix, samples, context)


def written_ids(model: Model, count: int, length: int) -> list[int]:
    """At least `count`, in samples of `length`."""
    decoder, tokenizer, dtype = model.source.decoder, model.source.tokenizer, model.dtype
    starts, size = openers(tokenizer, ceil(count / length)), tokenizer.size
    batches = sampling_batches(decoder, len(starts), length, dtype)

    def write(folder: Path, done: Sequence[Part]) -> Iterator[tuple[int, Part]]:
        random, weights = torch.Generator().manual_seed(SEED), kept_weights(model, folder)
        if done:
            random.set_state(done[-1]["random"].clone())
        with step("Writing calibration text", (len(batches) - len(done)) * (length - 1)) as tick:
            for index, batch in enumerate(batches[len(done) :], len(done)):
                ids = sample(decoder, weights, starts[batch], length, size, random, dtype, tick)
                yield index, {"ids": ids, "random": random.get_state()}

    inputs = (model.cache_key, starts, length, size)
    parts = resumed(model.cache, "calibration", inputs, len(batches), write)
    return torch.cat([part["ids"] for part in parts]).flatten().tolist()
