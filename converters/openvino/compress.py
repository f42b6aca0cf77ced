"""For `method: nncf`, NNCF compresses the weights of a float model, in a child process."""

from collections.abc import Sequence
from pathlib import Path

import nncf
import openvino as ov

from converters.openvino import OpenVinoTarget
from converters.openvino.engine import model_inputs
from converters.openvino.plan import MIN_GROUP

FLOAT_MATMULS = r".*(router|in_proj_[ab])/MatMul"  # these are too small and too sensitive


def compress(
    float_path: Path, path: Path, target: OpenVinoTarget, sequences: Sequence[Sequence[int]]
) -> None:
    """Save a compressed copy of the model. With no `sequences`, the compression is data-free."""
    options = {}
    if target.type == "int4":
        options = target.model_dump(include={"ratio", "all_layers", "awq", "scale_estimation"})
        options["group_size"] = target.group or -1
    if sequences:
        dataset = nncf.Dataset([model_inputs(ids, 0) for ids in sequences])
        options |= {"dataset": dataset, "subset_size": len(sequences)}
    # As with our own methods, a group size that does not divide a row falls back to a smaller one.
    advanced = nncf.AdvancedCompressionParameters(
        group_size_fallback_mode=nncf.GroupSizeFallbackMode.ADJUST,
        min_adjusted_group_size=MIN_GROUP[target.device],
    )
    symmetry = "asym" if target.symmetric is False else "sym"
    mode = nncf.CompressWeightsMode(f"{target.type}_{symmetry}")
    floats = nncf.IgnoredScope([], [FLOAT_MATMULS], ["GroupConvolution"], validate=False)
    options |= {"mode": mode, "ignored_scope": floats, "advanced_parameters": advanced}
    model = nncf.compress_weights(ov.Core().read_model(float_path), **options)
    ov.save_model(model, path, compress_to_fp16=False)
