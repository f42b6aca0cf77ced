"""Keep an MLP's activations within float16's range, for engines that compute in that type."""

from quantizers.model.layers import MLP

# It is a power of two, so that scaling by it is exact.
HEADROOM = 16


def headroom(mlp: MLP) -> int:
    """Return the factor that divides `up`'s output, and multiplies `down`'s output in float32.

    Behind a post-norm, as in Gemma, training puts no bound on the size of gate × up or of `down`'s
    output. A bias on `down` would not pass through the scaling.
    """
    return HEADROOM if mlp.post_norm and not mlp.ffn_bias else 1
