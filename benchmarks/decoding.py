"""Measure the relative decoding speeds of artifacts of one format.

python -m benchmarks.decoding PATH...

A shared machine's speed changes by the second, so the artifacts take many short turns, in a
shuffled order, and are compared within each round.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from random import Random
from statistics import geometric_mean, median

import numpy as np
import openvino as ov
import openvino_genai

from converters.registry import find_artifact
from converters.runtime.engine import EngineOptions, EngineTokenizer

ROUNDS, TOKENS = 31, 24


def vendors_loop(
    path: Path, context: int
) -> tuple[EngineTokenizer, Callable[[list[int], int], float]]:
    """Return an artifact's tokenizer, and a function that times its engine's own greedy loop."""
    artifact = find_artifact(path)
    if artifact.format_name != "openvino":
        engine = artifact.format.engine(artifact.path, EngineOptions(context, scoring=True))
        return engine.native_tokenizer(), engine.decode_speed
    pipeline = openvino_genai.LLMPipeline(path, "CPU")

    def speed(ids: list[int], count: int) -> float:
        prompt = ov.Tensor(np.array([ids], np.int64))
        result = pipeline.generate(prompt, max_new_tokens=count, ignore_eos=True, do_sample=False)
        return 1e6 / float(median(result.perf_metrics.raw_metrics.m_durations[1:]))

    return artifact.format.engine.load_tokenizer(path), speed


def main(*paths: str) -> None:
    tokenizers, timers = zip(*(vendors_loop(Path(path), 512) for path in paths), strict=True)
    prompt = tokenizers[0].encode("Here is a long story about a lighthouse keeper.")
    ratios: list[list[float]] = [[] for _ in timers]
    random = Random(0)
    for _ in range(ROUNDS):
        order = random.sample(range(len(timers)), len(timers))
        speeds = {index: timers[index](prompt, TOKENS) for index in order}
        for index, speed in speeds.items():
            ratios[index].append(speed / geometric_mean(speeds.values()))
    print(json.dumps(list(map(median, ratios))))


if __name__ == "__main__":
    main(*sys.argv[1:])
