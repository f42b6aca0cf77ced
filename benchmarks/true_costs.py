"""Measure the KLD that each quantized matrix adds, against the estimate that chose its type.

python -m benchmarks.true_costs TEXTS MODEL SIZE [--samples N]

The KLD is close to quadratic in the weights' errors, and those of two matrices are independent.
So a matrix's share is half the KLD's slope along its own error, net of what later layers repair.
One backward pass over held-out text gives every slope. It leaves out the engine's int8 inputs.
"""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.running import WORK, print_table
from fixtures.quantizing import quantize_blocks
from fixtures.sources import fetch_model
from pipelines.building.allocation import allocate_bits
from pipelines.building.calibration import default_sequences
from pipelines.building.scan import float_model
from pipelines.inputs.texts import text_sequences
from pipelines.planning.preflight import preflight
from pipelines.planning.request import Request
from pipelines.planning.text_split import held_out_text
from pipelines.quantizing.kld_estimates import model_klds
from pipelines.recipe.reading import load_recipe
from quantizers.methods.gptq import GPTQ, projections
from quantizers.model.decoder import Decoder
from quantizers.model.forward import (
    Weights,
    block_weights,
    embed,
    final_states,
    load_block,
    logits,
    run_block,
    scale_and_cap,
)
from quantizers.model.names import in_block, role_of
from quantizers.model.params import rms_norm
from quantizers.qtypes.qtype import Quantized, QuantType, Stored, as_values

DTYPE, BLOCK_RANGES = torch.bfloat16, 6
Named = dict[str, Tensor]


def values_and_errors(
    decoder: Decoder, floats: Weights, qtypes: Mapping[str, QuantType], sequences: Tensor
) -> tuple[Named, Named]:
    """Quantize the model, and return its values and each matrix's error.

    An error is measured from the matrix's target, which `gptq` does not keep.
    """
    errors: dict[int, Tensor] = {}  # by the address of the codes

    def recording(quantize_matrix: Callable[..., Quantized]) -> Callable[..., Quantized]:
        def call(target: Tensor, *arguments: Any, **keys: Any) -> Quantized:
            matrix = quantize_matrix(target, *arguments, **keys)
            errors[matrix.codes.data_ptr()] = (matrix.dequantize() - target).to(DTYPE)
            return matrix

        return call

    method = GPTQ.calibrated
    assert method
    block_qtypes = {name: qtype for name, qtype in qtypes.items() if in_block(name)}
    stored: dict[str, Stored] = {}
    damping = vars(projections.Hessian)["damping"].fget
    with (
        patch.object(projections, "quantize_gptq", recording(projections.quantize_gptq)),
        patch.object(projections, "quantize_by_heads", recording(projections.quantize_by_heads)),
        # With a damping just under the ridge, an output projection's target is computed in full.
        patch.object(projections.Hessian, "damping", property(lambda h: damping(h) - 1e-6)),
    ):
        for block in quantize_blocks(method, decoder, floats, block_qtypes, sequences, DTYPE):
            stored |= block
    hessian = as_values(stored.pop("head_hessian"))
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
            params = load_block(block, block_weights(weights, index), DTYPE)
            stream = run_block(block, params, stream)
        normed = rms_norm(stream.residual[0, scored], values["final_norm"], decoder.epsilon)
        scores = scale_and_cap(decoder, (normed @ weights("embedding").T).float())
        probs = logits(decoder, floats, states).softmax(-1)
        torch.nn.functional.cross_entropy(scores, probs).backward()
    return {name: float(amount.grad or 0) / 2 / len(held_out) for name, amount in amounts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="as for `vendors`")
    parser.add_argument("model", choices=["135M", "360M", "1.7B"])
    parser.add_argument("size", help="of the GGUF file, such as 615MB")
    parser.add_argument("--samples", type=int, default=32, help="to calibrate on")
    args = parser.parse_args()
    keys = {
        "source": str(fetch_model(f"HuggingFaceTB/SmolLM2-{args.model}-Instruct")),
        "calibration": {"samples": args.samples},
        "targets": {"t": {"format": "gguf", "size": args.size}},
    }
    _, recipe = load_recipe(keys, None, {})
    plan = preflight(recipe, Request(WORK / "true-costs", cache=WORK / "cache", device="cpu"))
    (job,), source = plan.jobs, plan.model.source
    decoder, model = source.decoder, float_model(plan.model)
    sequences = default_sequences(plan.model, args.samples, plan.calibration_context)
    qtypes = allocate_bits(plan, job, model, sequences)
    chosen = {name: [qtype] for name, qtype in qtypes.items()}
    klds = model_klds(model, job.target.method, chosen, sequences, smoothed=True)
    values, errors = values_and_errors(decoder, source.weight, qtypes, sequences)
    text = str(args.texts / "wikitext-calibration.txt")
    wikipedia = text_sequences(text, source.tokenizer, 4, 512)
    held_out = torch.cat([held_out_text(source, recipe, None).sequences[::2], wikipedia])
    costs = true_costs(decoder, source.weight, values, errors, held_out)

    def ratio(names: list[str]) -> str:
        return f"{sum(costs[n] for n in names) / sum(klds[n][0] for n in names):.2f}"

    blocks, length = range(len(decoder.blocks)), len(decoder.blocks) // BLOCK_RANGES
    spans = [blocks[start : start + length] for start in blocks[::length]]
    roles = dict.fromkeys(role_of(name) for name in costs if in_block(name))
    rows = [(r, *(ratio([f"{i}.{r}" for i in span]) for span in (blocks, *spans))) for r in roles]
    headings = (f"{span[0]} to {span[-1]}" for span in spans)
    print_table(("True cost / estimate", "All blocks", *headings), rows)
    print(f"\nThe embedding: {ratio(['embedding'])}. All matrices: {ratio(list(costs))}.")


if __name__ == "__main__":
    main()
