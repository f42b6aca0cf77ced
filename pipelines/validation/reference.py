"""The text that artifacts are scored on, and what the float32 source makes of it."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.files import read_text
from pipelines.inputs.model import Model
from pipelines.inputs.texts import cut_sequences, sequence_length, text_sequences
from pipelines.progress import step
from pipelines.recipe.sections import Validation
from pipelines.store.cached_tensors import cached_tensors
from pipelines.store.hashes import digest
from pipelines.store.manifest import TextUsed
from pipelines.validation.tasks.scoring import Tasks
from quantizers.model.forward import final_states, logits

SHIPPED = Path(__file__).parent / "texts"
KINDS = ("prose", "code", "dialogue", "chinese")


@dataclass(frozen=True)
class ScoringText:
    name: str
    sequences: Tensor
    kinds: tuple[str, ...] = ()  # of each window, for the shipped text

    @property
    def scored(self) -> slice:
        """The positions whose predictions count, as in llama-perplexity."""
        return slice(self.sequences.shape[1] // 2, self.sequences.shape[1] - 1)

    def answers(self, window: int) -> Tensor:
        return self.sequences[window, self.scored.start + 1 :]


@dataclass(frozen=True)
class Reference:
    """The head's inputs, not the logits, which would be a hundred times larger."""

    source: Source
    text: ScoringText
    states: Tensor  # [windows, scored positions, hidden]
    perplexity: float
    questions: tuple[str, ...] = ()  # for the sample replies, in place of ours
    tasks: Tasks | None = None


def scoring_text(source: Source, wanted: Validation, shipped: Path = SHIPPED) -> ScoringText:
    tokenizer, context = source.tokenizer, sequence_length(wanted, source.decoder.context)
    if wanted.text is not None:
        return ScoringText(
            wanted.text, text_sequences(wanted.text, tokenizer, wanted.samples, context)
        )

    kinds = tuple(sorted((KINDS[i % len(KINDS)] for i in range(wanted.samples)), key=KINDS.index))
    parts = []
    for kind in dict.fromkeys(kinds):
        ids = [*tokenizer.prefix, *tokenizer.encode(read_text(shipped / f"{kind}.txt"))]
        if len(ids) < kinds.count(kind) * context:
            raise InputError(
                f"The built-in validation text is too short for {wanted.samples} samples of "
                f"{context}. Lower them, or name a text of your own."
            )
        parts.append(cut_sequences(ids, tokenizer.prefix, kinds.count(kind), context))
    return ScoringText("built-in (model-written)", torch.cat(parts), kinds)


def text_used(name: str, sequences: Tensor) -> TextUsed:
    samples, context = sequences.shape
    return TextUsed(text=name, samples=samples, context=context, ids_sha256=digest(sequences))


def source_logits(source: Source, states: Tensor) -> Tensor:
    return logits(source.decoder, source.weight, states)


def source_reference(model: Model, text: ScoringText) -> Reference:
    source, decoder = model.source, model.source.decoder

    def compute() -> dict[str, Tensor]:
        with step("Scoring the source", len(decoder.blocks) * len(text.sequences)) as tick:
            states = final_states(decoder, source.weight, text.sequences, tick)[:, text.scored]
            losses = [
                cross_entropy(source_logits(source, window), text.answers(index))
                for index, window in enumerate(states)
            ]
        return {"states": states, "loss": torch.stack(losses).double().mean()}

    stored = cached_tensors(model.cache, "reference", (model.fingerprint, text.sequences), compute)
    if not stored["loss"] < 700:
        raise InputError(
            f"{model.source.name} computes values that are not finite. Its weights are damaged."
        )
    return Reference(source, text, stored["states"], math.exp(stored["loss"]))
