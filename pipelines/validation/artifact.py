"""Validating one artifact."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from converters.checkpoint.source import Source
from converters.engine import EngineSettings
from pipelines import child
from pipelines.artifacts import Artifact
from pipelines.hashes import digest
from pipelines.progress import step
from pipelines.recipe import Validation
from pipelines.validation import checks, fidelity
from pipelines.validation.checks import Check
from pipelines.validation.inspection import Replay, inspect, misfits
from pipelines.validation.long_window import long_length, long_replay
from pipelines.validation.probe import Questions
from pipelines.validation.reference import Reference, source_logits
from pipelines.validation.samples import Prompt, as_text, sample_prompts
from pipelines.validation.scores import summarize, token_scores
from pipelines.validation.text_checks import text_checks, text_questions

UNMEASURED: dict[str, Any] = {
    **dict.fromkeys(("perplexity", "kld", "top1", "tokens_per_second", "passed")),
    "checks": [],
}
SHORTEST_ENGINE_CONTEXT = 128
# Skipped neurons lose quality too, so PowerInfer's float16 is held to the limits of this many bits.
MOST_SPARSE_BITS = 5


class BadLogitsError(Exception):
    """The engine ran, but what it gave cannot be scored."""


def prompts_for(source: Source, reference: Reference) -> list[Prompt]:
    window = reference.text.windows.shape[1]
    return sample_prompts(source.tokenizer, window, _engine_context(source, reference))


def validate_artifact(
    name: str,
    artifact: Artifact,
    source: Source,
    reference: Reference,
    wanted: Validation,
    prompts: Sequence[Prompt] = (),
) -> dict[str, Any]:
    """Its figures, checks and verdict, as the manifest holds them."""
    text, tokenizer = reference.text, source.tokenizer
    record = UNMEASURED | {
        "validation": {
            "text": text.name,
            "samples": len(text.windows),
            "context": text.windows.shape[1],
            "ids_sha256": digest(text.windows),
            "source_perplexity": reference.perplexity,
        }
    }
    try:
        seen = _observe(name, artifact, source, reference, wanted, prompts)
        faithful, limit = _fidelity(name, artifact, source, text.windows[0], seen)
    except (child.ChildError, BadLogitsError) as error:
        failed = "logits" if isinstance(error, BadLogitsError) else "engine"
        return record | {"passed": False, "checks": [checks.check(failed, False, str(error))]}

    figures = summarize(torch.stack(seen["scores"]), text.kinds)
    ratio = figures["perplexity"] / reference.perplexity
    results = [*faithful, *checks.quality_checks(figures["kld"], ratio, limit, wanted)]
    record |= figures | {key: seen[key] for key in ("engine", "sparsity") if key in seen}
    if seen["own_scores"]:
        own = summarize(torch.stack(seen["own_scores"]), ())
        record["sparse_pass_perplexity"] = own["perplexity"]
    if seen["engine"].get("ran", True):
        results += [
            checks.stepwise_check(*seen["stepwise"]),
            *text_checks(tokenizer, text_questions(tokenizer, artifact.format), seen["text"]),
        ]
        record["tokens_per_second"] = seen["speed"]
        if prompts:
            record["replies"] = as_text(tokenizer, prompts, seen["replies"])
    return record | {"passed": all(result["passed"] for result in results), "checks": results}


def measured_kld(
    artifact: Artifact, source: Source, reference: Reference, wanted: Validation
) -> float:
    """That figure alone, with no check. Raises ChildError or BadLogitsError."""
    text, settings = reference.text, _engine_settings(source, reference, wanted)
    asked = (artifact, settings, text.windows.tolist(), text.scored.start)
    with closing(child.stream("pipelines.validation.probe:read_windows", *asked)) as answers:
        scores = [_score(source, reference, *answer) for answer in enumerate(answers)]
    return float(summarize(torch.stack(scores), ())["kld"])


def _fidelity(
    name: str, artifact: Artifact, source: Source, first_window: Tensor, seen: Mapping[str, Any]
) -> tuple[list[Check], float]:
    """The checks that take reading the file, and the default limit for the bits found there."""
    sparse = artifact.format == "powerinfer"
    try:
        contents = fidelity.read_contents(artifact, source)
    except fidelity.UnreadableError as error:
        return [checks.check("tensors", False, str(error))], checks.LOOSEST_KLD
    results = [fidelity.header_check(contents.claims)]
    if faults := list(misfits(source.decoder, contents)):
        return [
            *results,
            checks.check("tensors", False, fidelity.listed(faults)),
        ], checks.LOOSEST_KLD

    replays = []
    if "opening" in seen:
        logits = torch.from_numpy(seen["opening"])[: contents.context]
        replays.append(Replay(first_window[: len(logits)], logits))
    with step(f"Comparing {name} with the source", source.decoder.blocks) as tick:
        if results[0]["passed"] and (length := long_length(source, contents.context)):
            replays.append(long_replay(artifact, source, length))
        inspection = inspect(source, contents, [] if sparse else replays, tick)
    results += [fidelity.tensors_check(contents, inspection)]
    results += fidelity.replay_checks(replays, inspection)
    if sparse and replays:
        own = torch.from_numpy(seen["own_opening"])
        results.append(fidelity.replay_check("replay", replays[0], own, noise=0))
    return results, checks.default_limit(contents, MOST_SPARSE_BITS if sparse else 32)


def _engine_settings(source: Source, reference: Reference, wanted: Validation) -> EngineSettings:
    context = _engine_context(source, reference)
    return EngineSettings(context, torch.get_num_threads(), wanted.engine_precision == "f32")


def _engine_context(source: Source, reference: Reference) -> int:
    window = reference.text.windows.shape[1]
    return min(source.decoder.context, max(window, SHORTEST_ENGINE_CONTEXT))


def _observe(
    name: str,
    artifact: Artifact,
    source: Source,
    reference: Reference,
    wanted: Validation,
    prompts: Sequence[Prompt],
) -> dict[str, Any]:
    """What the engine answered, with each window's logits reduced to scores as they arrive."""
    text, tokenizer = reference.text, source.tokenizer
    settings = _engine_settings(source, reference, wanted)
    asked = Questions(
        windows=text.windows.tolist(),
        first_scored=text.scored.start,
        stops=tokenizer.stops,
        text=text_questions(tokenizer, artifact.format),
        prompts=[(prompt.ids, prompt.most_tokens) for prompt in prompts],
        vocabulary=tokenizer.size,
    )
    seen: dict[str, Any] = {"scores": [], "own_scores": []}
    probe = "sparse_probe" if artifact.format == "powerinfer" else "probe"
    answers = child.stream(f"pipelines.validation.{probe}:observe", artifact, settings, asked)
    with step(f"Validating {name}", len(text.windows) + 1) as tick, closing(answers):
        for kind, value in answers:
            if kind == "logits":
                seen["scores"].append(_score(source, reference, len(seen["scores"]), value))
                tick()
            elif kind == "own_logits":
                seen["own_scores"].append(_score(source, reference, len(seen["own_scores"]), value))
            else:
                seen[kind] = value
    return seen


def _score(source: Source, reference: Reference, window: int, value: Any) -> torch.Tensor:
    logits = torch.from_numpy(value)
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
