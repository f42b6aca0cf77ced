"""What rounding with feedback truly costs, as a multiple of `sensitivity`'s estimate.

The estimate sees one matrix alone, on the text that its Hessian came from. But `down` repairs
some of what gate and up lose, and later blocks much of what the first ones lose, while feedback
carries over to other text least in the middle of the model. `benchmarks/true_costs.py` measures
these figures, here on SmolLM2-1.7B.
"""

import numpy as np

from quantizers.model.description import Decoder, in_block, role_of

# What the feedback along their rows leaves.
LEFT_BY_ROWS = {"q": 0.6, "k": 0.6}
BY_PART = {"q": 0.7, "k": 0.8, "v": 1.6, "gate": 0.85, "up": 0.85, "head": 0.8, "embedding": 0.55}
OTHER_PARTS = 1.4
# From the first block, at 0, to the last.
BY_DEPTH = {0.0: 0.7, 0.25: 0.75, 0.45: 1.25, 0.6: 1.4, 0.75: 1.05, 1.0: 0.8}
# The hidden sizes of SmolLM2-135M, whose mixes they make worse, and of the 1.7B.
UNCORRECTED_WIDTH, CORRECTED_WIDTH = 576, 2048


def correction(decoder: Decoder, name: str) -> float:
    part = role_of(name).removeprefix("shared_")
    plain, full = LEFT_BY_ROWS.get(part, 1.0), BY_PART.get(part, OTHER_PARTS)
    if in_block(name):
        depth = (int(name.partition(".")[0]) + 0.5) / len(decoder.blocks)
        full *= float(np.interp(depth, list(BY_DEPTH), list(BY_DEPTH.values())))
    strength = np.interp(decoder.hidden, (UNCORRECTED_WIDTH, CORRECTED_WIDTH), (0, 1))
    return float(plain * (full / plain) ** strength)
