"""What each matrix of a rounded model truly costs, against the estimate that chose its type.

python -m benchmarks.true_costs TEXTS MODEL SIZE [--samples N]

The KLD is close to quadratic in the rounding errors, and those of two matrices are independent.
So a matrix's share is half the KLD's slope along its own error, net of what later layers repair.
One backward pass over held-out text gives every slope. The engine's own rounding is left out.
"""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.running import WORK, print_table
from fixtures.sources import fetch_model
from pipelines.building.allocation import allocate_bits
from pipelines.building.calibration import default_sequences
from pipelines.building.scan import float_model
from pipelines.inputs.texts import text_sequences
from pipelines.planning.preflight import preflight
from pipelines.planning.request import Request
from pipelines.planning.text_split import held_out_text
from pipelines.quantizing.sensitivity import estimate_klds
from pipelines.recipe.reading import load_recipe
from quantizers.methods.gptq import GPTQ, projections
from quantizers.methods.method import HEAD_HESSIAN, quantize_blocks
from quantizers.model.decoder import Decoder
from quantizers.model.forward import (
    Weights,
    block_weights,
    embed,
    embed_in_batches,
    final_states,
    in_memory,
    load_block,
    logits,
    run_block,
    scale_and_cap,
)
from quantizers.model.names import in_block, role_of
from quantizers.model.params import rms_norm
from quantizers.qtypes.qtype import Quantized, QuantType, Stored, as_values

DTYPE, STRETCHES = torch.bfloat16, 6
Named = dict[str, Tensor]


def values_and_errors(
    decoder: Decoder, floats: Weights, qtypes: Mapping[str, QuantType], sequences: Tensor
) -> tuple[Named, Named]:
    """An error is taken from what the matrix was aimed at, which `gptq` does not keep."""
    errors: dict[int, Tensor] = {}  # by the address of the codes

    def watched(quantize_matrix: Callable[..., Quantized]) -> Callable[..., Quantized]:
        def call(aim: Tensor, *arguments: Any, **keys: Any) -> Quantized:
            rounded = quantize_matrix(aim, *arguments, **keys)
            errors[rounded.codes.data_ptr()] = (rounded.dequantize() - aim).to(DTYPE)
            return rounded

        return call

    method = GPTQ.calibrated
    assert method
    own = {name: qtype for name, qtype in qtypes.items() if in_block(name)}
    streams = [
        embed_in_batches(decoder, floats, sequences, in_memory) for _ in range(method.streams)
    ]
    stored: dict[str, Stored] = {}
    damping_for = projections.damping_for
    with (
        patch.object(projections, "quantize_gptq", watched(projections.quantize_gptq)),
        patch.object(projections, "quantize_by_heads", watched(projections.quantize_by_heads)),
        # Just under the ridge, a writer's aim is worked out before it is rounded.
        patch.object(projections, "damping_for", lambda *sizes: damping_for(*sizes) - 1e-6),
    ):
        for block in quantize_blocks(method, decoder, floats, own, streams, DTYPE):
            stored |= block
    hessian = as_values(stored.pop(HEAD_HESSIAN))
    named = {n: errors[q.codes.data_ptr()] for n, q in stored.items() if isinstance(q, Quantized)}
    stored |= method.quantize_head(decoder, floats, qtypes["embedding"], hessian)
    values = {name: as_values(stored.pop(name), DTYPE) for name in list(stored)}
    return values, named | {"embedding": values["embedding"] - floats("embedding")}


def true_costs(
    decoder: Decoder, floats: Weights, values: Named, errors: Named, held_out: Tensor
) -> dict[str, float]:
    amounts = {name: torch.zeros((), requires_grad=True) for name in errors}

    def weights(name: str) -> Tensor:
        return values[name] + amounts[name] * errors[name] if name in errors else values[name]

    scored = slice(held_out.shape[1] // 4, None)
    exact = final_states(decoder, floats, held_out, lambda: None, DTYPE)[:, scored]
    for ids, states in zip(held_out, exact, strict=True):
        stream = embed(decoder, weights, ids[None])
        for index, block in enumerate(decoder.blocks):
            stream = run_block(
                block, load_block(block, block_weights(weights, index), DTYPE), stream
            )
        normed = rms_norm(stream.residual[0, scored], values["final_norm"], decoder.epsilon)
        scores = scale_and_cap(decoder, (normed @ weights("embedding").T).float())
        wanted = logits(decoder, floats, states).softmax(-1)
        torch.nn.functional.cross_entropy(scores, wanted).backward()
    return {name: float(amount.grad or 0) / 2 / len(held_out) for name, amount in amounts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="as for `vendors`")
    parser.add_argument("model", choices=["135M", "360M", "1.7B"])
    parser.add_argument("size", help="of the GGUF file, such as 615MB")
    parser.add_argument("--samples", type=int, default=32, help="calibration windows")
    wanted = parser.parse_args()
    keys = {
        "source": str(fetch_model(f"HuggingFaceTB/SmolLM2-{wanted.model}-Instruct")),
        "calibration": {"samples": wanted.samples},
        "targets": {"t": {"format": "gguf", "size": wanted.size}},
    }
    _, recipe = load_recipe(keys, None, {})
    plan = preflight(recipe, Request(WORK / "true-costs", cache=WORK / "cache", device="cpu"))
    (job,), source = plan.jobs, plan.model.source
    decoder, model = source.decoder, float_model(plan.model)
    sequences = default_sequences(plan.model, wanted.samples, plan.calibration_context)
    qtypes = allocate_bits(plan, job, model, sequences)
    chosen = {name: [qtype] for name, qtype in qtypes.items()}
    klds = estimate_klds(model, job.target.method, chosen, sequences, smoothed=True)
    values, errors = values_and_errors(decoder, source.weight, qtypes, sequences)
    wikipedia = text_sequences(
        str(wanted.texts / "wikitext-calibration.txt"), source.tokenizer, 4, 512
    )
    held_out = torch.cat([held_out_text(source, recipe, None).sequences[::2], wikipedia])
    found = true_costs(decoder, source.weight, values, errors, held_out)

    def ratio(names: list[str]) -> str:
        return f"{sum(found[n] for n in names) / sum(klds[n][0] for n in names):.2f}"

    blocks, length = range(len(decoder.blocks)), len(decoder.blocks) // STRETCHES
    runs = [blocks[start : start + length] for start in blocks[::length]]
    parts = dict.fromkeys(role_of(name) for name in found if in_block(name))
    print_table(
        ("True cost / estimate", "All blocks", *(f"{run[0]} to {run[-1]}" for run in runs)),
        [
            (part, *(ratio([f"{i}.{part}" for i in run]) for run in (blocks, *runs)))
            for part in parts
        ],
    )
    print(f"\nThe embedding: {ratio(['embedding'])}. All matrices: {ratio(list(found))}.")


if __name__ == "__main__":
    main()
