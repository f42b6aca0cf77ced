"""These tests compare the operations behind `plan`'s time with those that a method performs."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fixtures.quantizing import quantize_blocks
from pipelines.planning import duration
from pipelines.planning.preflight import preflight
from pipelines.planning.request import Request
from pipelines.recipe.reading import load_recipe
from quantizers.methods import awq
from tests.support.families import make_family

SAMPLES, CONTEXT = 256, 16


@pytest.mark.parametrize(
    ("method", "effort"), [("gptq", "default"), ("gptq", "fast"), ("awq", "default")]
)
@pytest.mark.parametrize("family", ["qwen3", "qwen3-moe"])
def test_the_counted_operations_are_those_that_the_method_performs(
    tmp_path, monkeypatch, family, method, effort
):
    make_family(tmp_path / "source", family)
    recipe = {"source": str(tmp_path / "source"), "validation": {"samples": 1, "context": CONTEXT}}
    recipe["calibration"] = {"samples": SAMPLES, "context": CONTEXT}
    recipe["targets"] = {
        "t": {"format": "gguf", "type": "Q4_0", "method": method, "effort": effort}
    }
    plan = preflight(load_recipe(recipe, None, {})[1], Request(tmp_path / "out", device="cpu"))
    (job,), source = plan.jobs, plan.model.source
    # With one second for each operation of a matmul, the estimate is a count of operations.
    for timing, seconds in {"_matmul_time": 1, "_hessian_time": 1, "_quantize_time": 0}.items():
        monkeypatch.setattr(duration, timing, lambda *_, seconds=seconds: seconds)
    for module in (awq, duration):  # AWQ's sample must not have more rows than a tiny matrix.
        monkeypatch.setattr(module, "SEARCH_ROWS", 32)
    counted = duration.building_seconds(plan, job)

    # A Hessian's panels are made as narrow beside its width as they are in a real model.
    monkeypatch.setattr("quantizers.kernels.hessian.GRAM_PANEL", 16)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: False)  # oneDNN is not counted.
    calibrated, ids = job.calibrated_method, torch.randint(source.decoder.vocab, (SAMPLES, CONTEXT))
    arguments = (source.decoder, source.weight, job.file.qtypes, ids)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as performed:
        list(quantize_blocks(calibrated, *arguments, own_stream=effort != "fast"))
    assert counted == pytest.approx(performed.get_total_flops(), rel=0.2)
