"""Quantize to GGUF with AutoRound. This runs in its own environment, without Quantkiln.

python with_autoround.py SOURCE SAMPLES.json OUTPUT STEPS [BITS]

With BITS, AutoRound chooses a mix of types with that many bits for each weight.
"""

import json
import sys
from pathlib import Path

from auto_round import AutoRound, AutoScheme


def main(source: str, samples: str, output: str, steps: str, bits: str = "") -> None:
    shared = {"dataset": samples, "nsamples": len(json.loads(Path(samples).read_bytes()))}
    # With torch.compile its backward pass fails.
    shared |= {"seqlen": 512, "batch_size": 4, "enable_torch_compile": False}
    scheme = "GGUF:Q4_0"
    if bits:
        options = ["GGUF:Q4_0", "GGUF:Q5_0", "GGUF:Q8_0"]
        scheme_options = shared | {"nsamples": 16}  # its default for choosing types
        scheme = AutoScheme(float(bits), options, low_gpu_mem_usage=False, **scheme_options)
    tuner = AutoRound(source, scheme=scheme, iters=int(steps), device_map="cpu", **shared)
    tuner.quantize_and_save(output, format="gguf:q4_0")


if __name__ == "__main__":
    main(*sys.argv[1:])
