"""Keeping the feed-forward layer within float16, for engines that compute in it."""

from quantizers.model.layers.mlp import MLP

# A power of two, so that scaling by it is exact.
HEADROOM = 16


def headroom(mlp: MLP) -> int:
    """Return what `up`'s output is divided by, and `down`'s multiplied by again in float32.

    Behind a post-norm, as in Gemma, training puts no bound on the size of gate × up or of `down`'s
    output. A bias on `down` would not pass through the scaling.
    """
    return HEADROOM if mlp.post_norm and not mlp.ffn_bias else 1
