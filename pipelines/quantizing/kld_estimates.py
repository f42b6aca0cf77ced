"""This module estimates the KLD that each matrix would add in each type, for bit allocation."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import partial

import torch
from torch import Tensor

from pipelines.progress import step
from pipelines.quantizing.model import FloatModel
from pipelines.store.cache import cached_json
from pipelines.store.cached_tensors import Part, cached_tensors
from quantizers.allocation.corrections import correction
from quantizers.allocation.estimates import matrix_klds, relative_error
from quantizers.allocation.sensitivity import SENSITIVITY_TOKENS, Sensitivity, sensitivities
from quantizers.kernels.matmul import layer_matmul
from quantizers.methods import method_named
from quantizers.qtypes.lattice import LATTICE
from quantizers.qtypes.qtype import QuantType


def model_klds(
    model: FloatModel,
    method_name: str,
    candidates: Mapping[str, Sequence[QuantType]],
    sequences: Tensor | None,
    smoothed: bool,
    tokens: int = SENSITIVITY_TOKENS,
) -> dict[str, list[float]]:
    """Return each matrix's estimated KLD in each of its candidate types.

    Without calibration sequences, the relative error of the weights takes the KLD's place.
    """
    decoder, method = model.decoder, method_named(method_name)
    assert method

    def estimate(name: str, qtypes: Sequence[QuantType], measured: Part | None) -> list[float]:
        exact = LATTICE if name in model.on_lattice and not smoothed else None
        klds = estimate_rounded(name, qtypes, measured)
        # What is left is the engine's rounding of the inputs, which no wider type would lessen.
        return [
            min(klds) if qtype == exact else kld for qtype, kld in zip(qtypes, klds, strict=True)
        ]

    def estimate_rounded(
        name: str, qtypes: Sequence[QuantType], measured: Part | None
    ) -> list[float]:
        if measured is None:
            return [relative_error(model.weight(name), qtype) for qtype in qtypes]
        # A matrix adds up its uses: each expert's slice, or a tied embedding's use as the head.
        uses = {use: use for use in decoder.slices_of(name) if f"{use}:rows" in measured}
        if name == decoder.head:
            uses["head"] = name
        klds = []
        for use, matrix in uses.items():
            sensitivity = Sensitivity(*(measured[f"{use}:{f.name}"] for f in fields(Sensitivity)))
            if not smoothed:
                sensitivity = sensitivity.unsmoothed()
            factor = correction(decoder, use)
            klds.append(matrix_klds(model.weight(matrix), qtypes, sensitivity, method, factor))
        return [sum(terms) for terms in zip(*klds, strict=True)]

    def compute() -> dict[str, list[float]]:
        measured = None if sequences is None else measure_sensitivities(model, sequences, tokens)
        klds = {}
        with step("Estimating each type's KLD", len(candidates)) as tick:
            for name, qtypes in candidates.items():
                klds[name] = estimate(name, qtypes, measured)
                tick()
        return klds

    inputs = (model.cache_key, method_name, candidates, sequences, smoothed, tokens)
    return dict(cached_json(model.cache, "mix", inputs, compute))


def measure_sensitivities(
    model: FloatModel, sequences: Tensor, tokens: int = SENSITIVITY_TOKENS
) -> Part:
    """Return each matrix's `Sensitivity` on so many tokens, under keys such as `3.q:rows`."""
    count = min(len(sequences), max(1, tokens // sequences.shape[1]))
    # The subset is random, because neighbouring sequences of a text are alike.
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    decoder, subset = model.decoder, sequences[order[:count]]

    def compute() -> Part:
        allocate = partial(model.allocate, model.cache)
        # For one sequence at a time, int8 matmul beats float32, but not bfloat16.
        matmul, weights = layer_matmul(int8=model.dtype == torch.float32), model.on_device
        with step("Measuring sensitivities", 2 * len(decoder.blocks)) as tick:
            result = sensitivities(decoder, weights, subset, model.dtype, tick, allocate, matmul)
        return {f"{name}:{key}": t for name, s in result.items() for key, t in vars(s).items()}

    return cached_tensors(model.cache, "sensitivities", (model.cache_key, subset), compute)
