"""Whether a file that we have just written holds exactly what was rounded.

The engine is later held to what the file holds, so a fault of layout shows at any bit width,
however little it costs.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from converters.checkpoint.source import Source
from converters.readback.contents import Rows
from converters.registry import Artifact
from pipelines.validation.fidelity.checks import UnreadableError, listed, readable_contents
from quantizers.qtypes.qtype import Quantized, Stored, Tensors, as_values

SAMPLED_ROWS = 32
# Float tensors may be narrowed to bfloat16, and float16 has no smaller step than this.
MOST_CHANGE, LEAST_STEP = 2**-7, 2**-24


@contextmanager
def read_back(artifact: Artifact, source: Source, tensors: Tensors) -> Iterator[Tensors]:
    """Write the artifact inside, from the tensors that this gives."""
    shapes, samples = source.decoder.shapes(), dict[str, tuple[Rows, torch.Tensor]]()

    def sampled(name: str) -> Stored:
        tensor, random = tensors(name), torch.Generator().manual_seed(len(samples))
        rows = torch.randperm(shapes[name][0], generator=random)[:SAMPLED_ROWS]
        some = tensor.rows(rows) if isinstance(tensor, Quantized) else tensor[rows]
        samples[name] = rows.numpy(), as_values(some)
        return tensor

    yield sampled
    try:
        stored = readable_contents(artifact, source).tensors
    except UnreadableError as error:
        raise RuntimeError(f"{error}. This is a fault in Quantkiln.") from None

    def holds(name: str) -> bool:
        if name not in samples or name not in stored or stored[name].shape != shapes[name]:
            return False
        rows, values = samples[name]
        return stored[name].taking(rows).values().allclose(values, MOST_CHANGE, LEAST_STEP)

    if faults := [name for name in shapes if not holds(name)]:
        raise RuntimeError(
            f"the file does not hold what was rounded ({listed(faults)}). "
            "This is a fault in Quantkiln."
        )
