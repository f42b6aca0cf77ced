"""Tests that a file must be nearer the merged weights than the base's."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import pipelines
from fixtures.faults import FOUR_BIT_TYPES
from fixtures.lora import write_adapter
from fixtures.sources import open_source
from tests.converters.checkpoint.test_adapter import WEIGHTS, adapted
from tests.support.checkpoints import make_checkpoint, resave
from tests.support.engines import FLOAT_TARGETS, LITTLE_TEXT, build, failed_checks
from tests.support.weights import weight_failures, weight_results

pytestmark = [pytest.mark.usefixtures("no_children"), pytest.mark.filterwarnings("ignore:::peft")]

Q4_0 = {"format": "gguf", "type": "Q4_0"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    make_checkpoint(folder := tmp_path_factory.mktemp("base"), hidden=256, ffn=256)
    resave(folder, lambda tensors: {name: each.bfloat16() for name, each in tensors.items()})
    return folder


def adapter_of(base, folder, size):
    return write_adapter(folder / "adapter", base, open_source(base, "base"), size)


@pytest.mark.parametrize("format_name", FLOAT_TARGETS)
def test_the_bases_files_fail_and_the_merged_ones_pass(base, tmp_path, format_name):
    """The update is a twentieth of the 4-bit error."""
    adapter = adapter_of(base, tmp_path, 0.004)
    four_bits = {"format": format_name, "type": FOUR_BIT_TYPES[format_name], "method": "rtn"}
    targets = {"float": FLOAT_TARGETS[format_name], "int4": four_bits}
    build(base, tmp_path / "plain", targets)
    build(adapter, tmp_path / "merged", {"int4": four_bits})
    assert "it holds" in weight_results(tmp_path / "merged" / "int4", adapter)["adapter"].detail
    assert weight_failures(tmp_path / "merged" / "int4", adapter) == {}
    assert list(weight_failures(tmp_path / "plain" / "int4", adapter)) == ["adapter"]
    validated = pipelines.validate(tmp_path / "plain" / "float", adapter, **LITTLE_TEXT)
    (record,) = validated["targets"].values()
    assert "holds 0% of" in failed_checks(record)["adapter"]


def test_smoothing_and_error_feedback_neither_hide_nor_fake_an_update(base, tmp_path):
    adapter, targets = adapter_of(base, tmp_path, 0.01), {"t": Q4_0 | {"smoothing": True}}
    for name, source, failed in (("plain", base, ["adapter"]), ("merged", adapter, [])):
        build(source, tmp_path / name, targets)
        assert list(weight_failures(tmp_path / name / "t", adapter)) == failed


@pytest.mark.parametrize("size", [0, 1e-7, 1e-4])
def test_an_update_below_the_quantization_error_passes(base, tmp_path, size):
    adapter = adapter_of(base, tmp_path, size)
    targets = {"bf16": {"format": "gguf", "type": "bf16"}, "int4": Q4_0 | {"method": "rtn"}}
    build(adapter, tmp_path, targets)
    assert weight_failures(tmp_path / "bf16", adapter) == {}
    result = weight_results(tmp_path / "int4", adapter)["adapter"]
    assert (result.passed, "too small" in result.detail) == (True, True)


@pytest.mark.parametrize(
    ("options", "lost", "named"),
    [
        ({"use_dora": True}, "layers.1.mlp.up_proj", "1.up"),
        ({"family": "llama2", "modules_to_save": ["lm_head"]}, "lm_head", "head"),
    ],
)
def test_a_file_that_lacks_one_matrixs_update_fails(tmp_path, options, lost, named):
    adapted(tmp_path, **options)
    path, target = tmp_path / "adapter" / WEIGHTS, Q4_0 | {"type": "Q8_0", "method": "rtn"}
    complete = {name: torch.clone(tensor) for name, tensor in load_file(path).items()}
    save_file({name: tensor for name, tensor in complete.items() if lost not in name}, path)
    build(tmp_path / "adapter", tmp_path / "out", {"t": target})
    assert weight_failures(tmp_path / "out" / "t", tmp_path / "adapter") == {}
    path.unlink()
    save_file(complete, path)
    detail = weight_failures(tmp_path / "out" / "t", tmp_path / "adapter")["adapter"]
    assert f"such as {named}," in detail
