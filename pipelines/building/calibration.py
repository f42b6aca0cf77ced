"""This module is the calibration stage: it chooses the token ids that later stages measure on.

They come from the recipe's text, or else from the built-in text, which the model itself extends if
it is too short. Distillation trains on more text that the model writes.
"""

from functools import partial
from math import ceil
from random import Random

import torch
from torch import Tensor

from pipelines.building.scan import float_model
from pipelines.inputs.built_in_text import built_in_ids, seed_prompts
from pipelines.inputs.model import Model, preload_weights
from pipelines.inputs.texts import cut_sequences
from pipelines.planning.jobs import Job
from pipelines.planning.plan import Plan
from pipelines.progress import say
from pipelines.quantizing.config import QuantConfig
from pipelines.quantizing.distillation import DistillationData
from pipelines.quantizing.generation import generate
from pipelines.store.cached_tensors import Part
from pipelines.validation.reference import source_reference
from quantizers.distillation.training import MAX_BITS, can_gain
from quantizers.model.sampling import SAMPLE_TOKENS, SeedPrompt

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


def distillation_data(
    plan: Plan, job: Job, config: QuantConfig, calibration: Tensor | None
) -> DistillationData | None:
    """Return the texts for distillation, or None if the target is not distilled."""
    if not job.target.distilled:
        return None
    if not can_gain(plan.model.source.decoder, config.qtypes):
        say(f"{job.name} is not distilled: codes of {MAX_BITS} bits or more gain nothing by it.")
        return None
    held_out = plan.held_out_set
    assert held_out and calibration is not None
    count, length = plan.distillation_shape
    prompts = _distillation_prompts(plan, count, length)
    # The last id is dropped, since no state is computed for it.
    parts = _generate(plan.model, prompts, length + 1, as_teacher=True)
    return DistillationData(
        calibration=calibration,
        training=torch.cat([part["ids"] for part in parts])[:, :-1],
        teacher_states=[states for part in parts for states in part["states"]],
        held_out=held_out.sequences,
        held_out_name=held_out.name,
        kinds=held_out.kinds or [held_out.name] * len(held_out.sequences),
        scored=held_out.scored,
        source_states=source_reference(plan.model, held_out).states,
    )


def _distillation_prompts(plan: Plan, count: int, length: int) -> list[SeedPrompt]:
    """Shuffle seed prompts with whole sequences of the recipe's text that are still unused."""
    tokenizer = plan.model.source.tokenizer
    ids = plan.text_split.distillation.flatten().tolist() if plan.text_split else []
    own = cut_sequences(ids, tokenizer.text_prefix, min(count, len(ids) // length), length).tolist()
    prompts = [*((each, 1.0) for each in own), *seed_prompts(tokenizer, count - len(own), length)]
    return Random(SEED).sample(prompts, count)


def default_sequences(model: Model, samples: int, context: int) -> Tensor:
    tokenizer = model.source.tokenizer
    ids = built_in_ids(tokenizer, samples * context)
    if missing := samples * context - len(ids):
        length = min(context, SAMPLE_TOKENS)
        parts = _generate(model, seed_prompts(tokenizer, ceil(missing / length), length), length)
        ids += torch.cat([part["ids"] for part in parts]).flatten().tolist()
    return cut_sequences(ids, tokenizer.text_prefix, samples, context)


def _generate(
    model: Model, prompts: list[SeedPrompt], length: int, as_teacher: bool = False
) -> list[Part]:
    preload, vocab = partial(preload_weights, model), model.source.tokenizer.size
    return generate(float_model(model), preload, vocab, prompts, length, as_teacher)
