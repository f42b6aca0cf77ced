"""Relative speeds of artifacts of one format: python -m benchmarks.decoding FORMAT PATH...

A shared machine's speed changes by the second, so they take many short turns, in a shuffled order,
and are compared within each round.
"""

import json
import sys
from pathlib import Path
from random import Random
from statistics import geometric_mean, median

import torch

from converters.engine import EngineSettings
from pipelines.artifacts import Artifact
from pipelines.validation.probe import load_engine

ROUNDS, TOKENS = 31, 24


def main(kind: str, *paths: str) -> None:
    settings = EngineSettings(512, torch.get_num_threads())
    engines = [load_engine(Artifact(kind, Path(path)), settings) for path in paths]
    prompt = engines[0].text.encode("Here is a long story about a lighthouse keeper.")
    ratios: list[list[float]] = [[] for _ in engines]
    random = Random(0)
    for _ in range(ROUNDS):
        order = random.sample(range(len(engines)), len(engines))
        speeds = {index: engines[index].decode_speed(prompt, TOKENS) for index in order}
        for index, speed in speeds.items():
            ratios[index].append(speed / geometric_mean(speeds.values()))
    print(json.dumps(list(map(median, ratios))))


if __name__ == "__main__":
    main(*sys.argv[1:])
