"""This module has the source write text, for calibration or for distillation, and caches it."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from pipelines.progress import step
from pipelines.quantizing.model import FloatModel
from pipelines.store.cached_tensors import Part, cached_parts
from quantizers.model.forward import Weights
from quantizers.model.sampling import SeedPrompt, sample, sampling_batches


def generate(
    model: FloatModel,
    preload: Callable[[Path], Weights],
    vocab: int,
    prompts: Sequence[SeedPrompt],
    length: int,
    as_teacher: bool = False,
) -> list[Part]:
    """Continue the prompts to `length` ids below `vocab`, and return the `ids` of each batch.

    `preload` makes the model's weights quick to read, and may keep files in the given folder.
    A teacher writes other text, and its batches also have the `states` that enter its head.
    """
    decoder, dtype = model.decoder, model.dtype
    batches = sampling_batches(decoder, len(prompts), length, dtype)
    title = "Writing text for distillation" if as_teacher else "Writing calibration text"

    def compute(folder: Path, done: Sequence[Part]) -> Iterator[tuple[int, Part]]:
        rng = torch.Generator().manual_seed(int(as_teacher))
        if done:
            rng.set_state(done[-1]["random"].clone())
        weights = preload(folder)
        with step(title, (len(batches) - len(done)) * (length - 1)) as tick:
            for index, batch in enumerate(batches[len(done) :], len(done)):
                own, part = prompts[batch], Part()
                if as_teacher:
                    shape = len(own), length - 1, decoder.hidden
                    part["states"] = torch.empty(shape, dtype=torch.float16)
                states = part.get("states")
                part["ids"] = sample(decoder, weights, own, length, vocab, rng, dtype, tick, states)
                yield index, part | {"random": rng.get_state()}

    inputs = (model.cache_key, prompts, length, vocab, as_teacher)
    return cached_parts(model.cache, "calibration", inputs, len(batches), compute)
