"""Prepares the validation text, and runs the float32 source on it as the reference."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.files import read_text
from pipelines.inputs.device import empty_cache, fits_on_gpu
from pipelines.inputs.model import Model
from pipelines.inputs.texts import cut_sequences, sequence_length, text_sequences
from pipelines.progress import step
from pipelines.recipe.sections import Validation
from pipelines.store.cached_tensors import cached_tensors
from pipelines.store.hashes import digest
from pipelines.store.manifest import TextUsed
from pipelines.validation.tasks.scoring import Tasks
from quantizers.kernels.matmul import true_float32
from quantizers.model.forward import final_states, logits

SHIPPED = Path(__file__).parent / "texts"
KINDS = ("prose", "code", "dialogue", "chinese")
STATE_COPIES = 3  # of the text's hidden states, which the final norm holds at once


@dataclass(frozen=True)
class ScoringText:
    """The token sequences that artifacts are scored on."""

    name: str
    sequences: Tensor
    kinds: tuple[str, ...] = ()  # of each sequence, if the text is the built-in one

    @property
    def scored(self) -> slice:
        """Return the positions whose predictions are scored, as in llama-perplexity."""
        return slice(self.sequences.shape[1] // 2, self.sequences.shape[1] - 1)

    def labels(self, index: int) -> Tensor:
        """Return the ids that follow the scored positions of one sequence."""
        return self.sequences[index, self.scored.start + 1 :]


@dataclass(frozen=True)
class Reference:
    """The source's results, with which every artifact is compared.

    It keeps the final hidden states and not the logits, which would be a hundred times larger.
    """

    source: Source
    text: ScoringText
    states: Tensor  # [sequences, scored positions, hidden]
    perplexity: float
    prompts: tuple[str, ...] = ()  # for the sample replies, in place of the built-in ones
    tasks: Tasks | None = None
    # It runs the source's vision encoder, which is needed only if an artifact has one.
    image_embeddings: Callable[[], Tensor] | None = None

    def logits(self, index: int) -> Tensor:
        return logits(self.source.decoder, self.source.weight, self.states[index])


def scoring_text(source: Source, settings: Validation, folder: Path = SHIPPED) -> ScoringText:
    """Tokenize the user's text, or else the built-in texts in `folder`, in equal parts."""
    tokenizer, context = source.tokenizer, sequence_length(settings, source.decoder.context)
    if settings.text is not None:
        sequences = text_sequences(settings.text, tokenizer, settings.samples, context)
        return ScoringText(settings.text, sequences)

    kinds = tuple(sorted(islice(cycle(KINDS), settings.samples), key=KINDS.index))
    parts = []
    for kind in dict.fromkeys(kinds):
        ids = [*tokenizer.text_prefix, *tokenizer.encode(read_text(folder / f"{kind}.txt"))]
        if len(ids) < kinds.count(kind) * context:
            raise InputError(
                f"The built-in validation text is too short for {settings.samples} samples of "
                f"{context}. Lower them, or name a text of your own."
            )
        parts.append(cut_sequences(ids, tokenizer.text_prefix, kinds.count(kind), context))
    return ScoringText("built-in (model-written)", torch.cat(parts), kinds)


def text_used(name: str, sequences: Tensor) -> TextUsed:
    """Return the manifest's description of a text."""
    samples, context = sequences.shape
    return TextUsed(text=name, samples=samples, context=context, ids_sha256=digest(sequences))


def source_reference(model: Model, text: ScoringText) -> Reference:
    """Run the source on the text, on the model's GPU if the text's states fit there."""
    source, decoder = model.source, model.source.decoder
    state_bytes = STATE_COPIES * 4 * text.sequences.numel() * decoder.hidden
    fits = fits_on_gpu(model.device, decoder, state_bytes)
    device = model.device if fits else torch.device("cpu")

    def weight(name: str) -> Tensor:
        return source.weight(name).to(device)

    def compute() -> dict[str, Tensor]:
        total = len(decoder.blocks) * len(text.sequences)
        with step("Scoring the source", total) as tick, true_float32():
            states = final_states(decoder, weight, text.sequences, tick)[:, text.scored]
            head = cache(weight)  # It is moved once for all sequences.
            losses = [
                cross_entropy(logits(decoder, head, hidden), text.labels(index).to(device))
                for index, hidden in enumerate(states)
            ]
        return {"states": states, "loss": torch.stack(losses).cpu().double().mean()}

    inputs = model.fingerprint, text.sequences, device
    stored = cached_tensors(model.cache, "reference", inputs, compute)
    empty_cache(device)
    if not stored["loss"] < 700:  # also true of NaN; exp() overflows a little above this
        raise InputError(
            f"{model.source.name} computes values that are not finite. Its weights are damaged."
        )
    return Reference(source, text, stored["states"], math.exp(stored["loss"]))
