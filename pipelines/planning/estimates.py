"""The memory and disk that a target will take. The factors are fitted to docs/benchmarks.md."""

from math import prod

from converters.converter import Costs
from converters.running.engine import USUAL_CONTEXT
from pipelines.planning.jobs import Job
from pipelines.planning.plan import Plan
from pipelines.planning.trials import MOST_TRIALS
from pipelines.store.scratch import MOST_IN_MEMORY
from quantizers.allocation.sensitivity import SENSITIVITY_TOKENS
from quantizers.distillation.training import LOGIT_TOKENS, ROUND_STEPS, STEP_TOKENS
from quantizers.model.decoder import Decoder, block_shapes
from quantizers.model.sampling import CACHE_BYTES, SAMPLE_TOKENS

PROCESS_BYTES = 600_000_000
ENGINE_BYTES = 400_000_000
# Bytes for each weight: of the largest matrix as it is packed, and of a block as it is rounded.
PACKING, ROUNDING = 4, 8
EXPERTS_A_WEIGHT = 2  # so many of their weights take the memory of one other
CACHED = 1.15  # a rounding in the cache, to its file
HESSIAN_COPIES, LOGIT_COPIES = 2.5, 4


def format_costs(plan: Plan, job: Job) -> Costs:
    size = job.file.size_range[1]
    return job.converter.costs(plan.model.source.decoder, job.target, size, job.calibrated)


def building_memory(plan: Plan, job: Job) -> int:
    """Private memory. Mapped files do not count, since the system can drop their pages."""
    decoder, costs = plan.model.source.decoder, format_costs(plan, job)
    # An adapter is merged, and a quantized source decoded, in float32.
    packing = PACKING + 4 * bool(plan.model.source.derived_matrices())
    steps = [packing * max(map(prod, decoder.matrices().values())), costs.writing_memory]
    if job.calibrated:
        block, method = ROUNDING * _largest_block(decoder), job.calibrated_method
        held = sum(each for each in _activations(plan, job) if each <= MOST_IN_MEMORY)
        feeds_back = (
            bool(method and method.feedback and job.target.quantized) or not job.target.type
        )
        steps.append(held + int(HESSIAN_COPIES * 4 * _widest(decoder) ** 2 * feeds_back) + block)
        steps.append(held * bool(costs.streams) + costs.writing_memory)
        if job.file.choices or job.file.ratio:
            steps.append(_sensitivities(plan) + block)
        if job.target.tuned:
            steps += [_tuning(plan) + block, reference_memory(plan)]
        if plan.sampled_tokens:
            each = decoder.cache_bytes(SAMPLE_TOKENS, plan.model.dtype)
            steps.append(
                min(CACHE_BYTES, each * (plan.sampled_tokens // SAMPLE_TOKENS + 1)) + block
            )
    return PROCESS_BYTES + max(steps)


def engine_memory(plan: Plan, job: Job) -> int:
    decoder = plan.model.source.decoder
    if job.converter.sparse:  # our own pass takes more than its engine
        return PROCESS_BYTES + reference_memory(plan)
    weights = format_costs(plan, job).engine_memory
    window = plan.scoring_text.sequences.shape[1] if plan.scoring_text else 0
    logits = LOGIT_COPIES * 4 * window * decoder.vocab
    # Our own pass comes before and after the engine's.
    return max(PROCESS_BYTES + ENGINE_BYTES + weights + logits, reference_memory(plan))


def running_memory(plan: Plan, job: Job, size: int) -> int:
    """For those who download it: its weights as the engine holds them, and the usual context."""
    decoder = plan.model.source.decoder
    costs = job.converter.costs(decoder, job.target, size, job.calibrated)
    cache = decoder.cache_bytes(min(USUAL_CONTEXT, decoder.context), costs.cache_dtype)
    return ENGINE_BYTES + max(size, costs.engine_memory) + cache


def reference_memory(plan: Plan) -> int:
    """To score the source: a block in float32, and every window's stream."""
    decoder, text = plan.model.source.decoder, plan.scoring_text
    tokens, window = (text.sequences.numel(), text.sequences.shape[1]) if text else (0, 0)
    values = _largest_block(decoder) + tokens * decoder.hidden + window * decoder.vocab
    return PROCESS_BYTES + 8 * values


def cache_disk(plan: Plan, job: Job) -> tuple[int, int]:
    """What stays there, and what is there only while the blocks are rounded."""
    decoder, costs = plan.model.source.decoder, format_costs(plan, job)
    method, stream = job.calibrated_method, 4 * plan.calibration_tokens * decoder.hidden
    if not (job.calibrated and job.target.quantized and method):
        return costs.cache_disk, costs.streams * stream
    # A search's trials have about six bits a weight.
    files = (
        MOST_TRIALS * 0.75 * decoder.parameters if job.target.max_kld else job.file.size_range[1]
    )
    mapped = sum(each for each in _activations(plan, job) if each > MOST_IN_MEMORY)
    kept = costs.cache_disk + int(CACHED * files)
    derived = plan.model.source.derived_matrices().values() if plan.sampled_tokens else ()
    return kept, max(2 * method.streams * stream + mapped, 2 * sum(map(prod, derived)))


def _largest_block(decoder: Decoder) -> int:
    """In weights. Experts are never all in float at once."""
    return max(
        sum(
            prod(shape) // (EXPERTS_A_WEIGHT if decoder.experts_in(f"{index}.{part}") else 1)
            for part, shape in block_shapes(block).items()
        )
        for index, block in enumerate(decoder.blocks)
    )


def _widest(decoder: Decoder) -> int:
    return max(columns for _, columns in decoder.matrices().values())


def _sensitivities(plan: Plan) -> int:
    """What enters each sublayer, and one window's logits as they become chances."""
    decoder, tokens = plan.model.source.decoder, min(SENSITIVITY_TOKENS, plan.calibration_tokens)
    entering = 4 * 2 * len(decoder.blocks) * tokens * decoder.hidden
    logits = 4 * plan.calibration_context * decoder.vocab
    return entering * (entering <= MOST_IN_MEMORY) + 3 * logits


def _tuning(plan: Plan) -> int:
    """A table as it is decoded, a round's float states, and a step's streams and logits."""
    decoder = plan.model.source.decoder
    tokens = max(STEP_TOKENS, plan.calibration_context)
    entering = 4 * len(decoder.blocks) * tokens * decoder.hidden
    states = 4 * 3 * min(ROUND_STEPS * tokens, plan.calibration_tokens) * decoder.hidden
    head = decoder.vocab * (2 * decoder.hidden + 4 * LOGIT_COPIES * LOGIT_TOKENS)
    return entering * (entering <= MOST_IN_MEMORY) + states + head


def _activations(plan: Plan, job: Job) -> list[int]:
    """The bytes of each residual stream, and of a layer's inputs where the method keeps them."""
    decoder, tokens = plan.model.source.decoder, plan.calibration_tokens
    if not (method := job.calibrated_method):
        return []
    inputs = plan.model.dtype.itemsize * tokens * method.buffer_width(decoder)
    return [*[4 * tokens * decoder.hidden] * method.streams, inputs]
