"""Validating one artifact."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import torch

from converters.checkpoint.source import Source
from converters.engine import EngineSettings
from pipelines import child
from pipelines.artifacts import Artifact
from pipelines.hashes import digest
from pipelines.progress import step
from pipelines.recipe import Validation
from pipelines.validation import checks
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
    except (child.ChildError, BadLogitsError) as error:
        failed = "logits" if isinstance(error, BadLogitsError) else "engine"
        return record | {"passed": False, "checks": [checks.check(failed, False, str(error))]}

    figures = summarize(torch.stack(seen["scores"]), text.kinds)
    ratio = figures["perplexity"] / reference.perplexity
    rivals = [
        token_scores(source_logits(source, states), seen["first_logits"], text.answers(0))[1]
        for states in reference.wrong_base_states
    ]
    results = [
        *checks.quality_checks(figures["kld"], ratio, seen["bits"], wanted),
        checks.rope_check(
            source.decoder.rope.base, seen["rope_base"], seen["scores"][0][1], rivals
        ),
    ]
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
    context = _engine_context(source, reference)
    settings = EngineSettings(context, torch.get_num_threads(), wanted.engine_precision == "f32")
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
                seen.setdefault("first_logits", torch.from_numpy(value))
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
