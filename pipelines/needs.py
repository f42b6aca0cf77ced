"""The memory and disk that a target will take. The factors are fitted to docs/benchmarks.md."""

from math import prod

from pipelines.calibration import SAMPLE_TOKENS
from pipelines.mixing import SENSITIVITY_TOKENS
from pipelines.preflight import Checked
from pipelines.recipe import OpenVinoTarget
from pipelines.rounding import ALGORITHMS
from pipelines.scratch import MOST_IN_MEMORY
from pipelines.search import MOST_TRIALS
from pipelines.targets import Job
from pipelines.texts import window_length
from quantizers.sampling import CACHE_BYTES

PROCESS_BYTES = 600_000_000
ENGINE_BYTES = 900_000_000
# Bytes for each weight: of the largest matrix while it is packed, of a block while it is rounded,
# and of a rounding in the cache.
PACKING, ROUNDING, CACHED = 4, 8, 1.15
HESSIAN_COPIES = 2.5
# For each weight of a gate, while its predictor is trained at the highest rank.
PREDICTING = 48


def building_memory(checked: Checked, job: Job, size: int) -> int:
    """Private memory. Mapped files do not count, since the system can drop their pages."""
    decoder, target = checked.model.source.decoder, job.target
    # An adapter's matrix is merged in float32.
    packing = PACKING + 4 * bool(checked.model.adapter)
    steps = [packing * max(map(prod, decoder.matrices().values()))]
    if target.method == "nncf" and target.quantized:
        steps.append(ENGINE_BYTES + size + 4 * decoder.parameters * bool(job.calibration))
    if target.format == "openvino":
        steps.append(ENGINE_BYTES)
    if job.calibration:
        block = sum(map(prod, decoder.block_shapes().values()))
        held = sum(each for each in _activations(checked, job) if each <= MOST_IN_MEMORY)
        feeds_back = (target.method == "gptq" and target.quantized) or not target.type
        hessians = HESSIAN_COPIES * 4 * decoder.ffn**2 * feeds_back
        steps.append(int(held + hessians) + ROUNDING * block)
        if target.format == "powerinfer":
            steps.append(int(held) + PREDICTING * decoder.ffn * decoder.hidden)
        if job.ladder or (isinstance(target, OpenVinoTarget) and target.ratio < 1):
            steps.append(_sensitivities(checked) + ROUNDING * block)
        if checked.given_windows is None:
            each = 2 * decoder.blocks * decoder.kv_heads * decoder.head_size
            each *= checked.model.dtype.itemsize
            sampled = min(CACHE_BYTES, each * (_tokens(checked) + SAMPLE_TOKENS))
            steps.append(sampled + ROUNDING * block)
    return PROCESS_BYTES + max(steps)


def engine_memory(checked: Checked, job: Job, size: int) -> int:
    """Engines lay quantized weights out anew. onnxruntime also widens float16 ones."""
    target, decoder = job.target, checked.model.source.decoder
    if target.format == "powerinfer":  # its engine maps the file, and our own pass takes more
        return PROCESS_BYTES + reference_memory(checked)
    copies = {"gguf": 1.2 * target.quantized, "onnx": 1.3, "openvino": 1.6}[target.format]
    weights = 3 * size if (target.format, target.type) == ("onnx", "fp16") else copies * size
    return PROCESS_BYTES + ENGINE_BYTES + int(weights) + decoder.vocab * decoder.hidden


def reference_memory(checked: Checked) -> int:
    """To score the source: a block in float32, and every window's stream."""
    decoder, text = checked.model.source.decoder, checked.scoring_text
    block = sum(map(prod, decoder.block_shapes().values()))
    tokens, window = (text.windows.numel(), text.windows.shape[1]) if text else (0, 0)
    return PROCESS_BYTES + 8 * (block + tokens * decoder.hidden + window * decoder.vocab)


def staging_disk(checked: Checked, job: Job, size: int) -> int:
    """Beside the output, and only while the target is written."""
    if job.target.format != "openvino":
        return 0
    floats = 2 * checked.model.source.decoder.parameters
    return 2 * floats - size if job.target.method == "nncf" else size


def cache_disk(checked: Checked, job: Job) -> tuple[int, int]:
    """What stays there, and what is there only while the blocks are rounded."""
    decoder, kept, passing = checked.model.source.decoder, 0, 0
    if job.target.format == "powerinfer":
        kept = 2 * decoder.blocks * decoder.hidden * (decoder.hidden + decoder.ffn)
        passing = 4 * _tokens(checked) * decoder.hidden
    if not job.calibration or not job.target.quantized or job.target.method not in ALGORITHMS:
        return kept, passing
    roundings = MOST_TRIALS if job.target.max_kld else 1
    activations = _activations(checked, job)
    streams = activations[: ALGORITHMS[job.target.method].STREAMS]
    passing = 2 * sum(streams) + sum(each for each in activations if each > MOST_IN_MEMORY)
    return kept + int(roundings * CACHED * decoder.parameters), passing


def _tokens(checked: Checked) -> int:
    wanted = checked.recipe.calibration
    return wanted.samples * window_length(wanted, checked.model.source.decoder.context)


def _sensitivities(checked: Checked) -> int:
    """What enters each sublayer, and one window's logits as they become chances."""
    decoder = checked.model.source.decoder
    entering = 4 * 2 * decoder.blocks * min(SENSITIVITY_TOKENS, _tokens(checked)) * decoder.hidden
    logits = 4 * window_length(checked.recipe.calibration, decoder.context) * decoder.vocab
    return entering * (entering <= MOST_IN_MEMORY) + 3 * logits


def _activations(checked: Checked, job: Job) -> list[int]:
    """The bytes of each residual stream, and of a layer's inputs where the method keeps them."""
    decoder, tokens = checked.model.source.decoder, _tokens(checked)
    stream = 4 * tokens * decoder.hidden
    inputs = checked.model.dtype.itemsize * tokens * decoder.ffn
    return {"gptq": [stream, stream, inputs], "awq": [stream]}.get(job.target.method, [])
