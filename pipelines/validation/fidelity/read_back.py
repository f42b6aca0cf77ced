"""This module verifies that a file that we have just written holds exactly what was quantized.

Validation later compares the engine with what the file holds. Together, the two find an error of
layout at any bit width, however little quality it costs.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from converters.checkpoint.source import Source
from converters.readback.contents import Rows
from converters.registry import Artifact
from pipelines.validation.fidelity.checks import UnreadableError, join_errors, readable_contents
from quantizers.qtypes.qtype import Quantized, Stored, Tensors, as_values

SAMPLED_ROWS = 32
# Float tensors may be narrowed to bfloat16, and float16 has no smaller step than this.
RTOL, ATOL = 2**-7, 2**-24


@contextmanager
def read_back(artifact: Artifact, source: Source, tensors: Tensors) -> Iterator[Tensors]:
    """Sample rows of each tensor that the `with` block writes, then find them in the file."""
    shapes, samples = source.decoder.shapes(), dict[str, tuple[Rows, torch.Tensor]]()

    def sample_and_return(name: str) -> Stored:
        tensor, random = tensors(name), torch.Generator().manual_seed(len(samples))
        rows = torch.randperm(shapes[name][0], generator=random)[:SAMPLED_ROWS]
        selected = tensor.rows(rows) if isinstance(tensor, Quantized) else tensor[rows]
        samples[name] = rows.numpy(), as_values(selected)
        return tensor

    yield sample_and_return
    try:
        stored = readable_contents(artifact, source).tensors
    except UnreadableError as error:
        raise RuntimeError(f"{error}. This is a fault in Quantkiln.") from None

    def matches(name: str) -> bool:
        if name not in samples or name not in stored or stored[name].shape != shapes[name]:
            return False
        rows, values = samples[name]
        return stored[name].select_rows(rows).values().allclose(values, RTOL, ATOL)

    if wrong := [name for name in shapes if not matches(name)]:
        raise RuntimeError(
            f"the file does not hold what was quantized ({join_errors(wrong)}). "
            "This is a fault in Quantkiln."
        )
