"""This module estimates how long a target takes to build on this CPU.

It counts each stage's operations, and times a small real piece of each kind of work. A timing runs
once in a process. It is not stored, since it changes with the threads and the machine's load.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache
from math import isqrt, prod
from statistics import median
from timeit import repeat

import torch

from pipelines.planning.jobs import MAX_TRIALS, Job
from pipelines.planning.plan import Plan
from quantizers.distillation.training import step_batches
from quantizers.kernels.cholesky import is_low_rank
from quantizers.kernels.hessian import add_cross
from quantizers.kernels.matmul import layer_matmul
from quantizers.methods.awq import ALPHAS, SEARCH_ROWS
from quantizers.methods.method import Method
from quantizers.methods.rtn import RTN
from quantizers.model.layers import Layer
from quantizers.model.layers.moe import MoE
from quantizers.model.sampling import SAMPLE_TOKENS, sampling_batches
from quantizers.qtypes.error_feedback import factorize, quantize_gptq
from quantizers.qtypes.qtype import QuantType, integer_qtype, is_coarse

# The timed pieces are the smallest that are about as efficient as a large model's. In a smaller
# int8 matmul, converting the operands takes most of the time.
TIMED_TOKENS, TIMED_WIDTH = 1024, 2048
TIMED_ROWS, TIMED_COLUMNS = 768, 512


def building_seconds(plan: Plan, *jobs: Job) -> float | None:
    """Estimate the time to build these targets together from an empty cache, without validation.

    Return None on a GPU, and where a format does work of its own that is not counted here.
    """
    uncounted = (job.format.stage or (job.target.quantized and not job.method) for job in jobs)
    if plan.device != "cpu" or any(uncounted):
        return None
    shared = {key: time for job in jobs for key, time in _shared_seconds(plan, job).items()}
    return sum(shared.values()) + sum(_own_seconds(plan, job) for job in jobs)


def _shared_seconds(plan: Plan, job: Job) -> dict[Hashable, float]:
    """Estimate the steps that run once for all the targets that have the same key for them."""
    decoder, dtype, tokens = plan.model.source.decoder, plan.model.dtype, _tokens(plan, job)
    seconds: dict[Hashable, float] = {}
    if job.calibrated_method and job.target.quantized:
        # The float stream goes through each layer, and the lower half of each XᵀX is summed.
        flops = sum(layer.flops(plan.calibration_context) for layer in decoder.all_layers)
        inner = (layer.inner_width() for layer in decoder.all_layers if not isinstance(layer, MoE))
        sums = len(decoder.all_layers) * decoder.hidden**2 + sum(k**2 for k in inner)
        seconds["float stream", tokens] = tokens * flops * _matmul_time(decoder.hidden, dtype, True)
        if not job.quant_config(decoder, job.likely_qtypes).own_stream:
            seconds["Hessians", tokens] = tokens * sums * _hessian_time(decoder.hidden, dtype)
    if job.calibrated and job.mixes:
        # Sensitivities take two passes forward and one back, and one expert's Hessians in a layer.
        used = min(tokens, job.sensitivity_tokens(decoder))
        total = 3 * used * _token_time(plan, dtype, dtype == torch.float32)
        for k in (width for layer in decoder.all_layers for width in _hessian_widths(layer)):
            low_rank = is_low_rank(used, k)
            total += 0 if low_rank else used * k**2 * _hessian_time(decoder.hidden, dtype)
            pivots = 5 * k * used**2 if low_rank else k**3 / 3
            total += pivots * _matmul_time(decoder.hidden, torch.float32)
        seconds["sensitivities", tokens, used] = total
    if job.calibrated and plan.sampled_tokens:
        samples = -(-plan.sampled_tokens // SAMPLE_TOKENS)
        seconds["sampling"] = _sampling_seconds(plan, samples, SAMPLE_TOKENS)
    if job.likely_distilled(decoder):
        seconds["the teacher"] = _sampling_seconds(plan, *plan.distillation_shape)
    return seconds


def _sampling_seconds(plan: Plan, samples: int, length: int) -> float:
    decoder = plan.model.source.decoder
    batch = sampling_batches(decoder, samples, length, plan.model.dtype)[0].stop
    for layer in decoder.layers(MoE)[:1]:  # An expert gets only its share of a batch.
        batch = max(1, batch * layer.top_k // layer.num_experts)
    return samples * length * _token_time(plan, plan.model.dtype, batch=batch)


def _own_seconds(plan: Plan, job: Job) -> float:
    """Estimate the steps that a target does not share."""
    decoder, dtype = plan.model.source.decoder, plan.model.dtype
    shapes, qtypes = decoder.shapes(), job.likely_qtypes
    int8, feedback = is_coarse(qtypes.values()), bool((c := job.calibrated_method) and c.feedback)
    seconds = decoder.parameters * _conversion_time()  # for writing the file
    seconds += sum(
        prod(shapes[n]) * _quantize_time(job.method, qtypes[n], feedback) for n in qtypes
    )
    if qtypes and job.calibrated_method:
        own_stream = job.quant_config(decoder, qtypes).own_stream
        for layer, count in Counter(decoder.all_layers).items():
            seconds += count * _layer_seconds(plan, job, layer, int8, own_stream)
    if job.likely_distilled(decoder):
        # A step takes two passes forward, and gradients at the inputs and at the weights. It goes
        # over the weights three times. The held-out text is scored for the source, and twice more.
        shape = plan.distillation_shape
        held_out = plan.held_out_set.sequences.numel() if plan.held_out_set else 0
        seconds += 4 * prod(shape) * _token_time(plan, dtype, dtype == torch.float32)
        seconds += 3 * len(step_batches(*shape)) * decoder.parameters * _conversion_time()
        seconds += 3 * held_out * _token_time(plan, torch.float32)
    if job.target.max_kld:
        seconds *= (1 + MAX_TRIALS) / 2  # The number of trials is not known in advance.
    return seconds


def _tokens(plan: Plan, job: Job) -> int:
    return plan.calibration_tokens // plan.calibration_stride(job)


def _hessian_widths(layer: Layer) -> tuple[int, int]:
    """Return the input widths of the input and output projections, of one expert in an MoE."""
    return layer.hidden, layer.sliced_shapes()[layer.output_slices()[0]][1]


def _layer_seconds(plan: Plan, job: Job, layer: Layer, int8: bool, own_stream: bool) -> float:
    """Estimate a target's own time for one layer, apart from its search for codes and scales."""
    method, tokens, hidden = job.calibrated_method, _tokens(plan, job), layer.hidden
    assert method
    widths, experts = _hessian_widths(layer), len(layer.output_slices())
    forward = sums = 0.0
    if isinstance(layer, MoE):  # Each expert runs again, and has Hessians of its own.
        sums = tokens * layer.inner_width() / widths[1] * sum(k**2 for k in widths)
        forward = 0 if own_stream else tokens * layer.flops(plan.calibration_context)
    elif own_stream:
        sums = tokens * sum(k**2 for k in widths)
    if method.feedback:
        # Each Hessian is factorized, and used in the error feedback.
        float32 = experts * sum(k**3 / 3 + hidden * k**2 for k in widths)
    else:
        # For each α, AWQ multiplies the errors of some rows of each matrix by its Hessian.
        squares = len(layer.input_projections) * hidden**2 + experts * widths[1] ** 2
        float32 = 2 * len(ALPHAS) * SEARCH_ROWS * squares
    if own_stream:
        # The output projection runs both before and after it is quantized.
        forward += tokens * (
            layer.flops(plan.calibration_context) + 2 * hidden * layer.inner_width()
        )
        sums += 2 * tokens * hidden * (hidden + layer.inner_width())  # the drift
        float32 += experts * sum(k**3 / 3 + 2 * hidden * k**2 for k in widths)  # solving for it
    seconds = forward * _matmul_time(hidden, plan.model.dtype, int8 and method.feedback)
    seconds += sums * _hessian_time(hidden, plan.model.dtype)
    return seconds + float32 * _matmul_time(hidden, torch.float32)


def _token_time(plan: Plan, dtype: torch.dtype, int8: bool = False, batch: int = 0) -> float:
    """Return the seconds for one token's pass through all the layers and the head."""
    decoder = plan.model.source.decoder
    flops = sum(layer.flops(plan.calibration_context) for layer in decoder.all_layers)
    flops += 2 * decoder.vocab * decoder.hidden
    return flops * _matmul_time(decoder.hidden, dtype, int8, batch)


@cache
def _matmul_time(hidden: int, dtype: torch.dtype, int8: bool = False, batch: int = 0) -> float:
    """Return the seconds for one operation. A decoding `batch` is multiplied by 16-bit weights."""
    width, matmul = min(hidden, _side(TIMED_WIDTH)), layer_matmul(int8)
    x = _random(batch or TIMED_TOKENS, width).to(dtype)
    weight = _random(width, width).to(torch.bfloat16 if batch else dtype)
    return _median_seconds(lambda: matmul(x, weight)) / (2 * x.numel() * width)


@cache
def _hessian_time(hidden: int, dtype: torch.dtype) -> float:
    """Return the seconds for one operation of adding a batch of tokens to a Hessian."""
    width = min(hidden, _side(TIMED_WIDTH))
    total, x = torch.zeros(width, width), _random(2 * TIMED_TOKENS, width).to(dtype)
    return _median_seconds(lambda: add_cross(total, x, x)) / (2 * x.numel() * width)


@cache
def _quantize_time(method: Method, qtype: QuantType, feedback: bool = False) -> float:
    """Return the seconds that a method takes to find one weight's code in this type."""
    weight = _random(_side(TIMED_ROWS), TIMED_COLUMNS)
    if feedback:
        factor = factorize(torch.eye(TIMED_COLUMNS), qtype, damping=1)
        return _median_seconds(lambda: quantize_gptq(weight, qtype, factor)) / weight.numel()
    return _median_seconds(lambda: method.quantize_matrix(weight, qtype, None)) / weight.numel()


def _conversion_time() -> float:
    """Return the seconds to pack or dequantize one weight, taken as those of rounding it once."""
    return _quantize_time(RTN, integer_qtype(4, 32))


def _side(for_one_thread: int) -> int:
    """Return a matrix side that gives each thread about as much work on any machine."""
    return for_one_thread * isqrt(torch.get_num_threads())


def _random(rows: int, columns: int) -> torch.Tensor:
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def _median_seconds(work: Callable[[], object]) -> float:
    """Time three calls. The median leaves out the first one's loading or compiling of kernels."""
    return median(repeat(work, number=1, repeat=3))
