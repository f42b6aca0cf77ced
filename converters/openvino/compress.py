"""`method: nncf`: NNCF's own weight compression of a float model. Runs in a child process."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nncf
import openvino as ov

from converters.openvino.engine import model_inputs


def compress(
    float_path: Path,
    path: Path,
    mode: str,
    windows: Sequence[Sequence[int]],
    smallest_group: int,
    options: dict[str, Any],
) -> None:
    """`options` are arguments of `nncf.compress_weights`; `windows` may be empty."""
    if windows:
        dataset = nncf.Dataset([model_inputs(window, 0) for window in windows])
        options = options | {"dataset": dataset, "subset_size": len(windows)}
    # As for our own methods, a group that does not divide a row gives way to a smaller one.
    advanced = nncf.AdvancedCompressionParameters(
        group_size_fallback_mode=nncf.GroupSizeFallbackMode.ADJUST,
        min_adjusted_group_size=smallest_group,
    )
    model = nncf.compress_weights(
        ov.Core().read_model(float_path),
        mode=nncf.CompressWeightsMode(mode),
        advanced_parameters=advanced,
        **options,
    )
    ov.save_model(model, path, compress_to_fp16=False)
