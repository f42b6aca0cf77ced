"""Validating one artifact."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import torch

from converters import child
from converters.checkpoint.source import Source
from converters.readback.contents import Contents
from converters.registry import Artifact
from converters.running.engine import EngineOptions
from pipelines.progress import step
from pipelines.recipe.sections import Validation
from pipelines.store.manifest import Check, Scores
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
    tensors_check,
)
from pipelines.validation.fidelity.inspection import Replay, inspect, misfits
from pipelines.validation.fidelity.long_window import long_length, long_pieces
from pipelines.validation.probe import Questions
from pipelines.validation.reference import Reference, source_logits, text_used
from pipelines.validation.samples import Prompt, as_text, sample_prompts
from pipelines.validation.scores import summarize, token_scores
from pipelines.validation.text_checks import text_checks, text_questions

PROBE = "pipelines.validation.probe"
SHORTEST_ENGINE_CONTEXT = 128
# Skipped neurons lose quality too, so a sparse file is held to the limits of this many bits.
MOST_SPARSE_BITS = 5


class BadLogitsError(Exception):
    """The engine ran, but what it gave cannot be scored."""


def prompts_for(reference: Reference) -> list[Prompt]:
    window = reference.text.windows.shape[1]
    return sample_prompts(reference.source.tokenizer, window, _engine_context(reference))


def validate_artifact(
    name: str,
    artifact: Artifact,
    reference: Reference,
    wanted: Validation,
    prompts: Sequence[Prompt] = (),
) -> Scores:
    source, text = reference.source, reference.text
    tokenizer, converter = source.tokenizer, artifact.format.converter
    used = text_used(text.name, text.windows).changed(source_perplexity=reference.perplexity)
    contents, results = _read(artifact, source)
    sound = all(result.passed for result in results)
    length = long_length(source, contents.context) if contents and sound else 0
    asked = Questions(
        windows=text.windows.tolist(),
        first_scored=text.scored.start,
        stops=tokenizer.stops,
        text=text_questions(tokenizer, converter.text_limits(tokenizer)),
        prompts=[(prompt.ids, prompt.most_tokens) for prompt in prompts],
        vocabulary=tokenizer.size,
        long=long_pieces(source, length),
    )
    try:
        seen = _observe(name, artifact, reference, wanted, asked)
    except (child.ChildError, BadLogitsError) as error:
        failed = "logits" if isinstance(error, BadLogitsError) else "engine"
        return Scores(validation=used, passed=False, checks=[check(failed, False, str(error))])

    limit = LOOSEST_KLD
    if contents:
        results += _fidelity(name, source, contents, asked, seen)
        limit = default_limit(contents, MOST_SPARSE_BITS if converter.sparse else 32)
    figures = summarize(seen["scores"], text.kinds)
    ratio = figures["perplexity"] / reference.perplexity
    results += quality_checks(figures["kld"], ratio, limit, wanted)
    if seen["own_scores"]:
        figures["sparse_pass_perplexity"] = summarize(seen["own_scores"])["perplexity"]
    if "stepwise" in seen:
        results.append(stepwise_check(*seen["stepwise"]))
        results += text_checks(tokenizer, asked.text, seen["text"])
        figures["tokens_per_second"] = seen["speed"]
        figures["replies"] = as_text(tokenizer, prompts, seen["replies"])
    return Scores(
        **figures,
        validation=used,
        engine=seen["engine"],
        sparsity=seen.get("sparsity", []),
        passed=all(result.passed for result in results),
        checks=results,
    )


def measured_kld(artifact: Artifact, reference: Reference, wanted: Validation) -> float:
    """That figure alone, with no check. Raises ChildError or BadLogitsError."""
    text, options = reference.text, _engine_options(reference, wanted)
    windows = text.windows.tolist()
    answers = child.stream(f"{PROBE}:read_windows", artifact, options, windows, text.scored.start)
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
        replays.append(Replay(torch.tensor(asked.windows[0][: len(logits)]), logits))
    if "long" in seen:
        ids = torch.tensor([token for piece in asked.long for token in piece])
        replays.append(Replay(ids, torch.from_numpy(seen["long"])))
    with step(f"Comparing {name} with the source", len(source.decoder.blocks)) as tick:
        inspection = inspect(source, contents, replays if own is None else [], tick)
    results = [tensors_check(contents, inspection), *replay_checks(replays, inspection)]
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
    window = reference.text.windows.shape[1]
    return min(reference.source.decoder.context, max(window, SHORTEST_ENGINE_CONTEXT))


def _observe(
    name: str, artifact: Artifact, reference: Reference, wanted: Validation, asked: Questions
) -> dict[str, Any]:
    """What the engine answered, with each window's logits reduced to scores as they arrive."""
    seen: dict[str, Any] = {"scores": [], "own_scores": []}
    probe = "observe_sparse" if artifact.format.converter.sparse else "observe"
    options = _engine_options(reference, wanted)
    answers = child.stream(f"{PROBE}:{probe}", artifact, options, asked)
    with step(f"Validating {name}", len(asked.windows) + 1) as tick, closing(answers):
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
