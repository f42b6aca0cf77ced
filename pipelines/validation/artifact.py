"""This module reads an artifact back, runs it on its engine, and collects scores and checks."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from converters import child
from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.registry import Artifact
from converters.runtime.engine import EngineOptions
from pipelines.inputs.model import Model
from pipelines.progress import step
from pipelines.recipe.sections import Validation
from pipelines.store.manifest import Scores
from pipelines.validation.chat_checks import templates_check
from pipelines.validation.checks import check, default_max_kld, quality_checks, stepwise_check
from pipelines.validation.fidelity.checks import fidelity_checks, read_and_check
from pipelines.validation.fidelity.inspection import Replay
from pipelines.validation.fidelity.long_sequence import long_chunks
from pipelines.validation.probe import REPLAYED_TOKENS, EngineResults, ProbeInputs, Prompt
from pipelines.validation.reference import Reference, ScoringText, source_reference, text_used
from pipelines.validation.samples import REPLY_TOKENS, decode_replies, prompt_ids, sample_prompts
from pipelines.validation.scores import summarize, token_scores
from pipelines.validation.tasks.scoring import artifact_tasks, source_tasks
from pipelines.validation.text_checks import text_checks, text_inputs, text_notes
from pipelines.validation.vision import (
    engine_image,
    read_back_vision,
    source_embeddings,
    vision_checks,
)
from quantizers.kernels.matmul import linear
from quantizers.model.forward import Tick

PROBE = "pipelines.validation.probe"
MIN_ENGINE_CONTEXT, MAX_PROMPT_TOKENS = 128, 1024

Figures = dict[str, Any]  # fields of `Scores`


class BadLogitsError(Exception):
    """The engine ran, but its logits cannot be scored."""


def whole_reference(model: Model, text: ScoringText, settings: Validation) -> Reference:
    """Score the source on the tasks and on the text."""
    tasks = source_tasks(model, settings)  # first, since their names and data may be refused
    reference, images = source_reference(model, text), partial(source_embeddings, model)
    return replace(reference, prompts=settings.prompts, tasks=tasks, image_embeddings=images)


def check_prompts(source: Source, settings: Validation) -> None:
    """Refuse a prompt for the sample replies that is too long."""
    limit = min(MAX_PROMPT_TOKENS, source.decoder.context - REPLY_TOKENS - 1)
    for text in settings.prompts:
        if (count := len(prompt_ids(source.tokenizer, text))) > limit:
            raise InputError(
                f"validation.prompts: {text!r:.40} has {count:,} tokens. Shorten it to {limit:,}."
            )


def prompts_for(reference: Reference) -> list[Prompt]:
    """Return the prompts for the sample replies."""
    length, context = reference.text.sequences.shape[1], _engine_context(reference)
    return sample_prompts(reference.source.tokenizer, length, context, reference.prompts)


def validate_artifact(
    name: str,
    artifact: Artifact,
    reference: Reference,
    settings: Validation,
    prompts: Sequence[Prompt] = (),
) -> Scores:
    """Score an artifact and run every check. A failure is recorded in the result, not raised."""
    source, text = reference.source, reference.text
    tokenizer, converter = source.tokenizer, artifact.format.converter
    used = text_used(text.name, text.sequences).changed(source_perplexity=reference.perplexity)
    contents, checks = read_and_check(artifact, source)
    intact = all(each.passed for each in checks)
    vision_files, vision_failures = read_back_vision(artifact, source)
    inputs = ProbeInputs(
        sequences=text.sequences.tolist(),
        first_scored=text.scored.start,
        text=text_inputs(tokenizer, converter.text_limits(tokenizer)),
        prompts=prompts,
        stops=tokenizer.stops,
        vocab_size=tokenizer.size,
        long_chunks=long_chunks(source, contents.context) if contents and intact else [],
        images={path: engine_image(source) for path in vision_files if intact},
    )
    results = None
    try:
        with step(f"Validating {name}", len(inputs.sequences) + 1) as tick:
            figures, simulated_logits = _simulate(artifact, reference)
            if converter.has_engine():
                scores, results = _run_engine(artifact, inputs, reference, settings, tick)
                figures |= summarize(scores, text.kinds)
        if results and reference.tasks:
            options = _engine_options(reference, settings)
            figures["tasks"] = artifact_tasks(name, artifact, reference.tasks, source, options)
    except (child.ChildError, BadLogitsError) as error:
        failed = "logits" if isinstance(error, BadLogitsError) else "engine"
        return Scores(validation=used, passed=False, checks=[check(failed, False, str(error))])

    if contents:
        replays = _replays(inputs, results, contents.context) if results else []
        checks += fidelity_checks(name, source, contents, replays, simulated_logits)
        if contents.templates is not None and (tokenizer.template or tokenizer.named_templates):
            checks.append(templates_check(tokenizer, contents.templates))
    limit = default_max_kld(source.decoder, contents, converter.effective_bits)
    ratio = figures["perplexity"] / reference.perplexity
    checks += quality_checks(figures["kld"], ratio, limit, settings)
    checks += vision_failures
    if results:
        checks += vision_checks(results.image_embeddings, reference)
        checks.append(stepwise_check(results.prefill_logits, results.stepwise_logits))
        checks += text_checks(tokenizer, inputs.text, results.text)
        notes = [results.engine.get("note"), *text_notes(tokenizer, inputs.text, results.text)]
        figures["engine"] = results.engine | {"note": " ".join(filter(None, notes)) or None}
        figures["tokens_per_second"] = results.tokens_per_second
        figures["replies"] = decode_replies(tokenizer, results.replies)
    passed = all(each.passed for each in checks)
    return Scores(**figures, validation=used, passed=passed, checks=checks)


def measured_scores(artifact: Artifact, reference: Reference, settings: Validation) -> Figures:
    """Only score the text, and run no check. It raises ChildError or BadLogitsError."""
    text, options = reference.text, _engine_options(reference, settings)
    arguments = (artifact, options, text.sequences.tolist(), text.scored.start)
    with closing(child.iterate(f"{PROBE}:probe_logits", *arguments)) as items:
        scores = [_score(reference, i, torch.from_numpy(logits)) for i, logits in enumerate(items)]
    return summarize(scores, text.kinds)


def _simulate(artifact: Artifact, reference: Reference) -> tuple[Figures, Tensor | None]:
    """Run the format's simulation of its engine, if it has one.

    Return its figures, and its logits for the `replay` check. Where the engine is absent, the
    simulation's scores take the place of the engine's.
    """
    converter, text = artifact.format.converter, reference.text
    try:
        simulation = converter.simulate(artifact.path, text.sequences[:, :-1])
    except Exception as error:  # it fails the target as an error in the engine would
        raise child.ChildError(child.log_error(error)) from error
    if simulation is None:
        return {}, None
    head, scored = simulation.head, simulation.states[:, text.scored]
    scores = [_score(reference, index, linear(states, head)) for index, states in enumerate(scored)]
    figures = summarize(scores, text.kinds) | {"engine": simulation.engine}
    if converter.has_engine():
        figures = {simulation.perplexity_key: figures["perplexity"]}
    return figures | simulation.scores, linear(simulation.states[0, :REPLAYED_TOKENS], head)


def _run_engine(
    artifact: Artifact, inputs: ProbeInputs, reference: Reference, settings: Validation, tick: Tick
) -> tuple[list[Tensor], EngineResults]:
    """Run the engine in a child process, and reduce each sequence's logits to scores on arrival."""
    scores: list[Tensor] = []
    options = _engine_options(reference, settings)
    with closing(child.iterate(f"{PROBE}:probe_engine", artifact, options, inputs)) as items:
        while not isinstance(item := next(items), EngineResults):
            scores.append(_score(reference, len(scores), torch.from_numpy(item)))
            tick()
    return scores, item


def _score(reference: Reference, index: int, logits: Tensor) -> Tensor:
    """Return the `token_scores` of one sequence."""
    vocab = reference.source.decoder.vocab
    if logits.shape[1] != vocab:
        raise BadLogitsError(
            f"it has {logits.shape[1]} logits per token, not {vocab}, so it is from another model"
        )
    scores = token_scores(reference.logits(index), logits, reference.text.labels(index))
    if not scores.isfinite().all():
        raise BadLogitsError(f"NaN or infinite logits in sample {index + 1}")
    return scores


def _replays(inputs: ProbeInputs, results: EngineResults, context: int) -> list[Replay]:
    """Pair the engine's logits with their ids, for the `replay` check and the `long` check."""
    logits = torch.from_numpy(results.replay_logits)[:context]
    replays = [Replay(torch.tensor(inputs.sequences[0][: len(logits)]), logits)]
    if results.long_logits is not None:
        ids = torch.tensor([token for chunk in inputs.long_chunks for token in chunk])
        replays.append(Replay(ids, torch.from_numpy(results.long_logits)))
    return replays


def _engine_options(reference: Reference, settings: Validation) -> EngineOptions:
    context, float32 = _engine_context(reference), settings.engine_precision == "f32"
    return EngineOptions(context, threads=torch.get_num_threads(), scoring=True, float32=float32)


def _engine_context(reference: Reference) -> int:
    """Return a context that holds a scored sequence, and each custom prompt with its reply."""
    tokenizer, length = reference.source.tokenizer, reference.text.sequences.shape[1]
    needed = (len(prompt_ids(tokenizer, text)) + REPLY_TOKENS + 1 for text in reference.prompts)
    return min(reference.source.decoder.context, max(length, MIN_ENGINE_CONTEXT, *needed))
