"""A checkpoint or a file may hold several of the decoder's tensors as one.

Most are stacked by rows. The blocks' tables of per-layer embeddings lie side by side instead, and
all the blocks share the weight of the norm on those embeddings.
"""

from collections.abc import Iterator, Sequence

from quantizers.model.layers.per_layer_input import NORM_WEIGHT, PROJECTION, TABLE
from quantizers.model.names import Shapes, role_of

# One stored tensor holds these for all blocks.
ACROSS_BLOCKS = (TABLE, PROJECTION, NORM_WEIGHT)


def stacking_axis(name: str) -> int | None:
    """Return None if the stored tensor is each of the named ones, whole."""
    return {TABLE: 1, NORM_WEIGHT: None}.get(role_of(name), 0)


def stacked_shape(names: Sequence[str], shapes: Shapes) -> tuple[int, ...]:
    shape = list(shapes[names[0]])
    if (axis := stacking_axis(names[0])) is not None:
        shape[axis] = sum(shapes[name][axis] for name in names)
    return tuple(shape)


def stacked_parts(names: Sequence[str], shapes: Shapes) -> Iterator[tuple[str, slice]]:
    """Yield each tensor's range along its `stacking_axis`."""
    start = 0
    for name in names:
        axis = stacking_axis(name)
        yield name, slice(start, start + shapes[name][axis or 0])
        start += 0 if axis is None else shapes[name][axis]
