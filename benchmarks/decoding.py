"""Tokens per second of artifacts of one format: python -m benchmarks.decoding FORMAT PATH...

They take turns, so that whatever else slows the machine slows them alike.
"""

import json
import sys
from pathlib import Path
from statistics import median

import torch

from converters.engine import EngineSettings
from pipelines.artifacts import Artifact
from pipelines.validation.probe import load_engine

ROUNDS, TOKENS = 9, 64


def main(kind: str, *paths: str) -> None:
    settings = EngineSettings(512, torch.get_num_threads())
    engines = [load_engine(Artifact(kind, Path(path)), settings) for path in paths]
    prompt = engines[0].encode("Here is a long story about a lighthouse keeper.")
    rounds = [[engine.decode_speed(prompt, TOKENS) for engine in engines] for _ in range(ROUNDS)]
    print(json.dumps([median(speeds) for speeds in zip(*rounds, strict=True)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
