"""This module estimates the memory and disk that a target takes, in bytes.

The factors are fitted to docs/benchmarks.md. A bare 4 is the size of a float32.
"""

from math import prod

from converters.converter import Costs
from converters.runtime.engine import DEFAULT_CONTEXT
from pipelines.planning.jobs import MAX_TRIALS, Job
from pipelines.planning.plan import Plan
from pipelines.store.scratch import MAX_IN_MEMORY
from quantizers.allocation.sensitivity import SENSITIVITY_TOKENS
from quantizers.distillation.adam import state_sizes
from quantizers.distillation.scales import scale_shapes
from quantizers.distillation.training import LOGIT_TOKENS, STEP_TOKENS
from quantizers.methods.layerwise import buffer_width
from quantizers.model.decoder import Decoder, block_shapes
from quantizers.model.sampling import CACHE_BYTES, SAMPLE_TOKENS
from quantizers.qtypes.qtype import integer_qtype

PROCESS_BYTES = 600_000_000
ENGINE_BYTES = 400_000_000
# These are bytes per weight: of the matrix that is being packed, and of the block being quantized.
PACKING_BYTES, QUANTIZING_BYTES = 4, 8
EXPERT_DISCOUNT = 2  # experts count for less, since they are never all in float at once
CACHE_OVERHEAD = 1.15  # the size of a cached quantization, relative to its file
HESSIAN_COPIES, LOGIT_COPIES = 2.5, 4


def format_costs(plan: Plan, job: Job) -> Costs:
    size = job.file.size_range[1]
    return job.converter.costs(plan.model.source.decoder, job.target, size, job.calibrated)


def building_memory(plan: Plan, job: Job) -> int:
    """Estimate the peak over all stages. Mapped files do not count, since they can be paged out."""
    decoder, costs = plan.model.source.decoder, format_costs(plan, job)
    # An adapter is merged, and a quantized source decoded, in float32.
    packing = PACKING_BYTES + (4 if plan.model.source.derived_matrices() else 0)
    peaks = [packing * max(map(prod, decoder.matrices().values())), costs.writing_memory]
    if job.calibrated:
        block, method = QUANTIZING_BYTES * _largest_block(decoder), job.calibrated_method
        activations = sum(map(_in_memory, _activations(plan, job)))
        widest = max(columns for _, columns in decoder.matrices().values())
        factorizes = (method and method.feedback and job.target.quantized) or not job.target.type
        copies = HESSIAN_COPIES + _beside_shared_hessians(plan, job)
        hessians = int(copies * 4 * widest**2) if factorizes else 0
        peaks.append(activations + hessians + block)
        if costs.streams:
            peaks.append(activations + costs.writing_memory)
        if job.file.choices or job.file.ratio:
            peaks.append(_sensitivity_memory(plan) + block)
        samples = plan.sampled_tokens // SAMPLE_TOKENS + 1 if plan.sampled_tokens else 0
        if job.likely_distilled(decoder):
            peaks += [_distillation_memory(plan, job) + block, reference_memory(plan)]
            samples = max(samples, plan.distillation_shape[0])
        kv_cache = samples * decoder.cache_bytes(SAMPLE_TOKENS, plan.model.dtype)
        peaks.append(min(CACHE_BYTES, kv_cache) + block)
    return PROCESS_BYTES + max(peaks)


def _beside_shared_hessians(plan: Plan, job: Job) -> bool:
    """Return whether the target has Hessians of its own, while the pass keeps others' too."""

    def has_stream(job: Job) -> bool:
        config = job.quant_config(plan.model.source.decoder, job.file.qtypes)
        return config.own_stream if job.target.type else job.may_have_stream

    return has_stream(job) and any(j.calibrated_method and not has_stream(j) for j in plan.jobs)


def engine_memory(plan: Plan, job: Job) -> int:
    """Estimate the peak of validating the target."""
    if (costs := format_costs(plan, job)).simulated:
        return PROCESS_BYTES + reference_memory(plan)
    context = plan.scoring_text.sequences.shape[1] if plan.scoring_text else 0
    logits = LOGIT_COPIES * 4 * context * plan.model.source.decoder.vocab
    # Our own forward pass runs before and after the engine, not beside it.
    engine = ENGINE_BYTES + costs.engine_memory + job.vision_bytes + logits
    return max(PROCESS_BYTES + engine, reference_memory(plan))


def running_memory(plan: Plan, job: Job, size: int) -> int:
    """Estimate what a user needs to run the finished files, with the default context."""
    decoder = plan.model.source.decoder
    costs = job.converter.costs(decoder, job.target, size, job.calibrated)
    kv_cache = decoder.cache_bytes(min(DEFAULT_CONTEXT, decoder.context), costs.cache_dtype)
    return ENGINE_BYTES + max(size, costs.engine_memory) + job.vision_bytes + kv_cache


def reference_memory(plan: Plan) -> int:
    """Estimate the peak of scoring the source: a block, the residual stream and some logits."""
    decoder, text = plan.model.source.decoder, plan.scoring_text
    samples, context = text.sequences.shape if text else (0, 0)
    values = _largest_block(decoder) + context * (samples * decoder.hidden + decoder.vocab)
    return PROCESS_BYTES + 8 * values


def cache_disk(plan: Plan, job: Job) -> tuple[int, int]:
    """Estimate what stays in the cache, and what is there only during the build."""
    decoder, costs = plan.model.source.decoder, format_costs(plan, job)
    method, stream = job.calibrated_method, 4 * plan.calibration_tokens * decoder.hidden
    if not (job.calibrated and job.target.quantized and method):
        return costs.cache_disk, costs.streams * stream
    # A search's trials have about six bits a weight.
    files = MAX_TRIALS * 0.75 * decoder.parameters if job.target.max_kld else job.file.size_range[1]
    mapped = sum(size for size in _activations(plan, job) if size > MAX_IN_MEMORY)
    # Sampling keeps merged or decoded matrices, in bfloat16.
    samples = plan.sampled_tokens or job.likely_distilled(decoder)
    derived = plan.model.source.derived_matrices().values() if samples else ()
    streams = 1 + 2 * sum(each.may_have_stream for each in plan.jobs)  # mapped, and saved
    temporary = max((streams + 1) * stream + mapped, 2 * sum(map(prod, derived)))
    kept = costs.cache_disk + int(CACHE_OVERHEAD * files)
    if job.likely_distilled(decoder):
        # The teacher's states and the learned scales stay, in float16. Adam's state is mapped, and
        # has two checkpoints while one replaces the other.
        optimizer = _optimizer_bytes(plan, job)
        kept += 2 * prod(plan.distillation_shape) * decoder.hidden + optimizer // 6
        temporary = max(temporary, 3 * optimizer)
    return kept, temporary


def _largest_block(decoder: Decoder) -> int:
    """Count the weights of the largest block."""
    return max(
        sum(
            prod(shape) // (EXPERT_DISCOUNT if decoder.experts_in(f"{index}.{role}") else 1)
            for role, shape in block_shapes(block).items()
        )
        for index, block in enumerate(decoder.blocks)
    )


def _in_memory(size: int) -> int:
    """Return the memory that a buffer takes, which is none if it is large enough to be mapped."""
    return size if size <= MAX_IN_MEMORY else 0


def _sensitivity_memory(plan: Plan) -> int:
    """Count each layer's inputs, and one sequence's logits as they become probabilities."""
    decoder, tokens = plan.model.source.decoder, min(SENSITIVITY_TOKENS, plan.calibration_tokens)
    layer_inputs = 4 * len(decoder.all_layers) * tokens * decoder.hidden
    return _in_memory(layer_inputs) + 3 * 4 * plan.calibration_context * decoder.vocab


def _distillation_memory(plan: Plan, job: Job) -> int:
    """Count Adam's state, a step's block inputs and logits, and the dequantized head."""
    decoder = plan.model.source.decoder
    block_inputs = 4 * len(decoder.blocks) * STEP_TOKENS * decoder.hidden
    head = decoder.vocab * (2 * decoder.hidden + 4 * LOGIT_COPIES * LOGIT_TOKENS)
    return min(_optimizer_bytes(plan, job), MAX_IN_MEMORY) + _in_memory(block_inputs) + head


def _optimizer_bytes(plan: Plan, job: Job) -> int:
    """If the types are yet to be chosen, take one scale for 32 weights."""
    decoder = plan.model.source.decoder
    qtypes = dict.fromkeys(decoder.matrices(), integer_qtype(4, 32))
    shapes = scale_shapes(decoder, job.file.qtypes if job.target.type else qtypes)
    return 4 * sum(state_sizes(shapes))


def _activations(plan: Plan, job: Job) -> list[int]:
    """List the size of each residual stream, and of the method's buffer for a layer's inputs."""
    decoder, tokens = plan.model.source.decoder, plan.calibration_tokens
    if not job.calibrated_method:
        return []
    # The float stream is kept both before and after a layer.
    tokens, own = tokens // plan.calibration_stride(job), job.may_have_stream
    buffer = plan.model.dtype.itemsize * tokens * buffer_width(decoder, own)
    return [4 * tokens * decoder.hidden] * (2 + own) + [buffer]
