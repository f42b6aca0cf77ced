"""Validating one artifact."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from converters import child
from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.readback.contents import Contents
from converters.registry import Artifact
from converters.running.engine import EngineOptions
from pipelines.inputs.model import Model
from pipelines.progress import step
from pipelines.recipe.sections import Validation
from pipelines.store.manifest import Check, Scores
from pipelines.validation.chat_checks import templates_check
from pipelines.validation.checks import (
    LOOSEST_KLD,
    check,
    default_limit,
    quality_checks,
    stepwise_check,
)
from pipelines.validation.fidelity.checks import (
    UnreadableError,
    header_check,
    listed,
    readable_contents,
    replay_check,
    replay_checks,
    weight_checks,
)
from pipelines.validation.fidelity.inspection import Replay, inspect, misfits
from pipelines.validation.fidelity.long_window import long_length, long_pieces
from pipelines.validation.probe import Questions
from pipelines.validation.reference import (
    Reference,
    ScoringText,
    source_logits,
    source_reference,
    text_used,
)
from pipelines.validation.samples import MOST_TOKENS, Prompt, as_text, prompt_ids, sample_prompts
from pipelines.validation.scores import summarize, token_scores
from pipelines.validation.tasks.scoring import artifact_tasks, source_tasks
from pipelines.validation.text_checks import text_checks, text_notes, text_questions

PROBE = "pipelines.validation.probe"
SHORTEST_ENGINE_CONTEXT, LONGEST_PROMPT = 128, 1024
# Skipped neurons lose quality too, so a sparse file is held to the limits of this many bits.
MOST_SPARSE_BITS = 5


class BadLogitsError(Exception):
    """The engine ran, but what it gave cannot be scored."""


def whole_reference(model: Model, text: ScoringText, wanted: Validation) -> Reference:
    """The tasks come first, since their names and data may yet be refused."""
    tasks = source_tasks(model, wanted)
    return replace(source_reference(model, text), questions=wanted.prompts, tasks=tasks)


def check_prompts(source: Source, wanted: Validation) -> None:
    most = min(LONGEST_PROMPT, source.decoder.context - MOST_TOKENS - 1)
    for text in wanted.prompts:
        if (count := len(prompt_ids(source.tokenizer, text))) > most:
            raise InputError(
                f"validation.prompts: {text!r:.40} has {count:,} tokens. Shorten it to {most:,}."
            )


def prompts_for(reference: Reference) -> list[Prompt]:
    window, context = reference.text.sequences.shape[1], _engine_context(reference)
    return sample_prompts(reference.source.tokenizer, window, context, reference.questions)


def validate_artifact(
    name: str,
    artifact: Artifact,
    reference: Reference,
    wanted: Validation,
    prompts: Sequence[Prompt] = (),
) -> Scores:
    source, text = reference.source, reference.text
    tokenizer, converter = source.tokenizer, artifact.format.converter
    used = text_used(text.name, text.sequences).changed(source_perplexity=reference.perplexity)
    contents, results = _read(artifact, source)
    sound = all(result.passed for result in results)
    length = long_length(source, contents.context) if contents and sound else 0
    asked = Questions(
        sequences=text.sequences.tolist(),
        first_scored=text.scored.start,
        stops=tokenizer.stops,
        text=text_questions(tokenizer, converter.text_limits(tokenizer)),
        prompts=[(prompt.ids, prompt.most_tokens) for prompt in prompts],
        vocabulary=tokenizer.size,
        long=long_pieces(source, length),
    )
    try:
        seen, tasks = _observe(name, artifact, reference, wanted, asked), {}
        if reference.tasks and "stepwise" in seen:
            options = _engine_options(reference, wanted)
            tasks = artifact_tasks(name, artifact, reference.tasks, source, options)
    except (child.ChildError, BadLogitsError) as error:
        failed = "logits" if isinstance(error, BadLogitsError) else "engine"
        return Scores(validation=used, passed=False, checks=[check(failed, False, str(error))])

    limit = LOOSEST_KLD
    if contents:
        results += _fidelity(name, source, contents, asked, seen)
        if contents.templates is not None and (tokenizer.template or tokenizer.named_templates):
            results.append(templates_check(tokenizer, contents.templates))
        limit = default_limit(
            source.decoder, contents, MOST_SPARSE_BITS if converter.sparse else 32
        )
    figures = summarize(seen["scores"], text.kinds)
    ratio = figures["perplexity"] / reference.perplexity
    results += quality_checks(figures["kld"], ratio, limit, wanted)
    if seen["own_scores"]:
        figures["sparse_pass_perplexity"] = summarize(seen["own_scores"])["perplexity"]
    if "stepwise" in seen:
        results.append(stepwise_check(*seen["stepwise"]))
        results += text_checks(tokenizer, asked.text, seen["text"])
        if notes := text_notes(tokenizer, asked.text, seen["text"]):
            seen["engine"]["note"] = " ".join(filter(None, [seen["engine"].get("note"), *notes]))
        figures["tokens_per_second"] = seen["speed"]
        figures["replies"] = as_text(tokenizer, prompts, seen["replies"])
    return Scores(
        **figures,
        validation=used,
        engine=seen["engine"],
        tasks=tasks,
        sparsity=seen.get("sparsity", []),
        passed=all(result.passed for result in results),
        checks=results,
    )


def measured_kld(artifact: Artifact, reference: Reference, wanted: Validation) -> float:
    """That figure alone, with no check. Raises ChildError or BadLogitsError."""
    text, options = reference.text, _engine_options(reference, wanted)
    sequences = text.sequences.tolist()
    answers = child.stream(
        f"{PROBE}:read_sequences", artifact, options, sequences, text.scored.start
    )
    with closing(answers):
        scores = [_score(reference, *answer) for answer in enumerate(answers)]
    return float(summarize(scores)["kld"])


def _read(artifact: Artifact, source: Source) -> tuple[Contents | None, list[Check]]:
    """No contents if they do not have the source's shapes."""
    try:
        contents = readable_contents(artifact, source)
    except UnreadableError as error:
        return None, [check("tensors", False, str(error))]
    header = header_check(contents.claims)
    if faults := list(misfits(source.decoder, contents)):
        return None, [header, check("tensors", False, listed(faults))]
    return contents, [header]


def _fidelity(
    name: str, source: Source, contents: Contents, asked: Questions, seen: Mapping[str, Any]
) -> list[Check]:
    replays, own = [], seen.get("own_opening")
    if "opening" in seen:
        logits = torch.from_numpy(seen["opening"])[: contents.context]
        replays.append(Replay(torch.tensor(asked.sequences[0][: len(logits)]), logits))
    if "long" in seen:
        ids = torch.tensor([token for piece in asked.long for token in piece])
        replays.append(Replay(ids, torch.from_numpy(seen["long"])))
    with step(f"Comparing {name} with the source", len(source.decoder.blocks)) as tick:
        inspection = inspect(source, contents, replays if own is None else [], tick)
    results = [*weight_checks(source, contents, inspection), *replay_checks(replays, inspection)]
    if own is not None and replays:
        results.append(replay_check("replay", replays[0], torch.from_numpy(own), noise=0))
    return results


def _engine_options(reference: Reference, wanted: Validation) -> EngineOptions:
    return EngineOptions(
        _engine_context(reference),
        threads=torch.get_num_threads(),
        scoring=True,
        float32=wanted.engine_precision == "f32",
    )


def _engine_context(reference: Reference) -> int:
    window = reference.text.sequences.shape[1]
    tokenizer, most = reference.source.tokenizer, reference.source.decoder.context
    asked = (len(prompt_ids(tokenizer, text)) + MOST_TOKENS + 1 for text in reference.questions)
    return min(most, max(window, SHORTEST_ENGINE_CONTEXT, *asked))


def _observe(
    name: str, artifact: Artifact, reference: Reference, wanted: Validation, asked: Questions
) -> dict[str, Any]:
    """What the engine answered, with each window's logits reduced to scores as they arrive."""
    seen: dict[str, Any] = {"scores": [], "own_scores": []}
    probe = "observe_sparse" if artifact.format.converter.sparse else "observe"
    options = _engine_options(reference, wanted)
    answers = child.stream(f"{PROBE}:{probe}", artifact, options, asked)
    with step(f"Validating {name}", len(asked.sequences) + 1) as tick, closing(answers):
        for kind, value in answers:
            if kind == "logits":
                seen["scores"].append(_score(reference, len(seen["scores"]), value))
                tick()
            elif kind == "own_logits":
                seen["own_scores"].append(_score(reference, len(seen["own_scores"]), value))
            else:
                seen[kind] = value
    return seen


def _score(reference: Reference, window: int, value: Any) -> torch.Tensor:
    source, logits = reference.source, torch.from_numpy(value)
    if logits.shape[1] != source.decoder.vocab:
        raise BadLogitsError(
            f"{logits.shape[1]} logits a token where the source has {source.decoder.vocab}: "
            "it was made from another model"
        )
    expected = source_logits(source, reference.states[window])
    scores = token_scores(expected, logits, reference.text.answers(window))
    if not scores.isfinite().all():
        raise BadLogitsError(f"NaN or infinite logits in window {window + 1}")
    return scores
