"""How long a target takes to build on this CPU: its operations, at the measured speed of products.

The constants are fitted to docs/benchmarks.md.
"""

from collections import Counter
from math import prod

import torch

from pipelines.planning.jobs import Job
from pipelines.planning.plan import Plan
from quantizers.allocation.sensitivity import SENSITIVITY_TOKENS
from quantizers.distillation.training import rounds_of, steps_of
from quantizers.kernels.matmul import (
    NARROWEST_ROUGH,
    byte_instructions,
    is_intel,
    operations_a_second,
)
from quantizers.methods.method import Calibrated
from quantizers.model.decoder import Decoder
from quantizers.model.layers.base import Layer
from quantizers.model.layers.moe import MoE
from quantizers.model.sampling import SAMPLE_TOKENS, sampling_batches
from quantizers.qtypes.qtype import is_coarse

START_SECONDS = 4
# Work that is no product, in float32 operations that take as long. For each weight: writing it,
# and its search with and without feedback. For each value of a token in a block: norms and gates.
WRITING, SEARCH, FEEDBACK_SEARCH, PASSING = 750, 1400, 12000, 360
CODEBOOK_SEARCH = 8000  # on top of those
DECODING = 400  # for each weight, twice in a step of tuning
CLIPPING = 12000  # awq's searches
PRICING = 8e6  # for each column of each matrix, under every type
BACKWARD = 6000  # for each value of a token that enters a matrix: its gradient and statistics
# Products of bytes to those of float32.
BYTE_SPEEDUPS = {"vnni": 3.4, "avx2": 2.4}
REPACKING = 1.4  # where weights are made bytes for one window at a time
TRIALS = 3  # that a search for max_kld usually takes
# Reading a weight for a step of sampling takes as long as multiplying this many tokens by it.
READING_TOKENS = 40

# Operations, by the type that they run in.
Work = Counter[torch.dtype]


def building_seconds(plan: Plan, job: Job) -> float | None:
    """From an empty cache, without validation. None for work that is not ours or the CPU's."""
    if plan.device != "cpu" or job.format.stage or (job.target.quantized and not job.method):
        return None
    decoder, fast = plan.model.source.decoder, plan.model.dtype
    method, qtypes = (
        job.calibrated_method if job.target.quantized else None,
        job.file.qtypes.values(),
    )
    once, rounding = Work(), _loops(WRITING * decoder.parameters)
    if method:
        tokens, context = plan.calibration_tokens, plan.calibration_context
        rough = method.feedback and (job.mixes or is_coarse(qtypes))
        for spec in decoder.all_layers:
            rounding += _block(spec, method, tokens, context, fast, rough)
        head = decoder.vocab * decoder.hidden
        rounding += _loops(head * (FEEDBACK_SEARCH if method.feedback else SEARCH))
    elif job.mixes or any(qtype.super_block or not qtype.uniform for qtype in qtypes):
        rounding += _loops(SEARCH * decoder.parameters)
    if job.target.tuned:
        rounding += _tuning(plan)
    shapes = decoder.shapes()
    on_codebooks = sum(
        prod(shapes[name]) for name, qtype in job.file.qtypes.items() if qtype.codebook
    )
    rounding += _loops(CODEBOOK_SEARCH * on_codebooks)
    if job.calibrated and job.mixes:
        once += _mixing(decoder, min(SENSITIVITY_TOKENS, plan.calibration_tokens), fast)
    if job.calibrated and plan.sampled_tokens:
        samples = -(-plan.sampled_tokens // SAMPLE_TOKENS)
        steps = len(sampling_batches(decoder, samples, SAMPLE_TOKENS, fast)) * SAMPLE_TOKENS
        used = _all_used(decoder)
        once[fast] += 2 * (used * plan.sampled_tokens + decoder.parameters * READING_TOKENS * steps)
    work = sum([rounding] * (TRIALS if job.target.max_kld else 1), once)
    return START_SECONDS + sum(count / operations_a_second(kind) for kind, count in work.items())


def _all_used(decoder: Decoder) -> int:
    return sum(layer.flops(0) // 2 for layer in decoder.all_layers) + decoder.vocab * decoder.hidden


def _inputs(layer: Layer) -> list[tuple[int, float, int]]:
    """Each kind of input that has Hessians: its width, how many a token adds to, and how many."""
    width, count = layer.shapes()[layer.output_projection][1], len(layer.output_slices())
    return [(each, layer.inner_width() / width, count) for each in (layer.hidden, width)]


def _block(
    spec: Layer, method: Calibrated, tokens: int, context: int, fast: torch.dtype, rough: bool
) -> Work:
    weights = sum(map(prod, spec.matrices().values()))
    layers, attention = spec.flops(0), spec.flops(context) - spec.flops(0)
    rough = rough and spec.hidden >= NARROWEST_ROUGH and not isinstance(spec, MoE)
    sums, exact = 0.0, 0.0
    for width, visited, count in _inputs(spec):
        sums += tokens * visited * width**2
        if method.feedback:  # the drift, and factoring and solving
            sums += tokens * visited * width * 3 * spec.hidden
            exact += count * width**2 * (2 * width / 3 + 2 * spec.hidden)
        else:
            exact += count * width**2 * 8000
    passes, searches = method.streams * tokens, FEEDBACK_SEARCH if method.feedback else CLIPPING
    loops = weights * searches + PASSING * passes * (3 * spec.hidden + spec.inner_width())
    work = Work({fast: passes * (attention + layers * (not rough))}) + _loops(loops)
    work[torch.float32] += int(exact)
    return work + _in_bytes(sums + passes * layers * rough, fast)


def _loops(operations: float) -> Work:
    """AVX-512 at its full width, as Intel and Zen 5 have it, doubles only the products' speed."""
    doubled = torch.cpu.get_capabilities().get("avx512_f" if is_intel() else "avx512_vp2intersect")
    return Work({torch.float32: int(operations * (2 if doubled else 1))})


def _in_bytes(operations: float, fast: torch.dtype) -> Work:
    if instructions := byte_instructions(torch.device("cpu")):
        return Work({torch.float32: int(operations / BYTE_SPEEDUPS[instructions])})
    return Work({fast: int(operations)})


def _mixing(decoder: Decoder, tokens: int, fast: torch.dtype) -> Work:
    """Two passes forward and one back, and pricing the types."""
    widths = [width for spec in decoder.all_layers for width, *_ in _inputs(spec)]
    sums = _in_bytes(tokens * sum(width**2 for width in widths), fast)
    loops = _loops(sum((PRICING + BACKWARD * tokens) * width for width in widths))
    exact = Work({torch.float32: sum(width**3 // 3 for width in widths)})
    passes = Work({fast: 6 * tokens * _all_used(decoder)})
    if fast == torch.float32 and decoder.hidden >= NARROWEST_ROUGH:
        passes = _in_bytes(REPACKING * passes[fast], fast)
    return passes + sums + loops + exact


def _tuning(plan: Plan) -> Work:
    """The source's pass, two of ours and one back; and the held-out text after each round."""
    decoder, tokens = plan.model.source.decoder, plan.calibration_tokens
    shape = (plan.recipe.calibration.samples, plan.calibration_context)
    held_out = plan.trial_text.sequences.numel() if plan.trial_text else 0
    values = sum(3 * spec.hidden + spec.inner_width() for spec in decoder.all_layers)
    decoding = DECODING * decoder.parameters * 2 * len(steps_of(*shape))
    passes = Work({plan.model.dtype: 8 * tokens * _all_used(decoder)})
    scoring = Work(
        {torch.float32: 2 * held_out * _all_used(decoder) * (2 + len(rounds_of(*shape)))}
    )
    return passes + scoring + _loops(decoding + PASSING * 5 * tokens * values)
