"""Quantize with Olive's GPTQ and mixed precision. This runs in its own environment.

python with_olive.py SOURCE SEQUENCES.json OUTPUT

The head, the embedding, and `q`, `k`, `v` and `down` in half of the blocks get 8 bits.
"""

import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

# Olive reports its start even with OLIVE_DISABLE_TELEMETRY, unless it believes itself to be in CI.
os.environ["CI"] = "1"

import torch
from olive.model import HfModelHandler
from olive.passes.olive_pass import create_pass_from_dict
from olive.passes.onnx.model_builder import ModelBuilder
from olive.passes.pytorch import quant_utils
from olive.passes.pytorch.gptq import Gptq
from olive.passes.pytorch.rtn import Rtn
from olive.passes.pytorch.selective_mixed_precision import SelectiveMixedPrecision

GROUP = 32


def main(source: str, ids_file: str, output: str) -> None:
    sequences = torch.tensor(json.loads(Path(ids_file).read_bytes())).split(1)
    dataset = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in sequences]
    passes = {
        SelectiveMixedPrecision: {"algorithm": "k_quant_mixed"},
        Gptq: {"bits": 4, "group_size": GROUP},
        Rtn: {"bits": 8, "group_size": GROUP, "lm_head": True, "embeds": True},
        ModelBuilder: {"precision": "int4"},
    }
    model = HfModelHandler(source)
    with (
        TemporaryDirectory(dir=output) as steps,
        # Olive's own loader would cut the text at other places than the other tools do.
        patch.object(quant_utils, "get_calibration_dataset", return_value=dataset),
    ):
        for kind, settings in passes.items():
            folder = output if kind is ModelBuilder else str(Path(steps, kind.__name__))
            model = create_pass_from_dict(kind, settings, disable_search=True).run(model, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
