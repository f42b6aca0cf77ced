"""Warning of predictors that choose neurons no better than chance."""

from collections.abc import Mapping, Sequence

# A random choice skips firing neurons as often as any others, which gives a ratio of 1.
CHANCE_RATIO = 0.75


def chance_warnings(blocks: Sequence[Mapping[str, float]], text: str) -> list[str]:
    """Each block has its `recall` and `predicted_sparsity`, as measured on the named text."""
    weak = [
        str(index)
        for index, shares in enumerate(blocks)
        if 1 - shares["recall"] >= CHANCE_RATIO * shares["predicted_sparsity"]
    ]
    if not weak:
        return []
    return [
        f"On the {text} text, the predictors of {len(weak)} of {len(blocks)} blocks "
        f"({', '.join(weak)}) are no better than chance. Train them with more calibration.samples "
        "or a higher predictor_rank, or name predictors that were made for this model."
    ]
