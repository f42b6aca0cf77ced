"""These factors correct the estimated KLD of a matrix that is quantized with error feedback.

The estimate sees one matrix alone, on the text that its Hessian came from. But `down` corrects
some of what gate and up lose, and later blocks much of what the first ones lose, while feedback
carries over to other text least in the middle of the model. `benchmarks/true_costs.py` measures
these figures, here on SmolLM2-1.7B.
"""

import numpy as np

from quantizers.model.decoder import Decoder
from quantizers.model.names import in_block, role_of

# Error feedback between the rows of these matrices leaves this share of their KLD.
AFTER_ROW_FEEDBACK = {"q": 0.6, "k": 0.6}
# This table and the next give the measured KLD, as a multiple of the estimate.
BY_ROLE = {"q": 0.7, "k": 0.8, "v": 1.6, "gate": 0.85, "up": 0.85, "head": 0.8, "embedding": 0.55}
OTHER_ROLES = 1.4
# The depth runs from 0 in the first block to 1 in the last.
BY_DEPTH = {0.0: 0.7, 0.25: 0.75, 0.45: 1.25, 0.6: 1.4, 0.75: 1.05, 1.0: 0.8}
# The two tables fade in from the hidden size of SmolLM2-135M, whose mixes they hurt, to the 1.7B's.
NARROW_MODEL, WIDE_MODEL = 576, 2048


def correction(decoder: Decoder, name: str) -> float:
    """Return the factor of a matrix's estimate, interpolated geometrically by the model's width."""
    role = role_of(name).removeprefix("shared_")
    narrow_factor, wide_factor = AFTER_ROW_FEEDBACK.get(role, 1.0), BY_ROLE.get(role, OTHER_ROLES)
    if in_block(name):
        depth = (int(name.partition(".")[0]) + 0.5) / len(decoder.blocks)
        wide_factor *= float(np.interp(depth, list(BY_DEPTH), list(BY_DEPTH.values())))
    strength = np.interp(decoder.hidden, (NARROW_MODEL, WIDE_MODEL), (0, 1))
    return float(narrow_factor * (wide_factor / narrow_factor) ** strength)
