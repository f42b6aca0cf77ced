"""These tests cover a target's `tensors` key."""

import gguf
import pytest

import pipelines
from converters.gguf.reader import read_gguf
from pipelines import InputError
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import LITTLE_TEXT, build, failed_checks

pytestmark = pytest.mark.usefixtures("no_children")


@pytest.mark.parametrize(
    ("target", "narrow", "wide"),
    [
        ({"format": "gguf", "type": "Q4_0"}, "Q5_0", "Q8_0"),
        ({"format": "gguf", "size": "9bpw"}, "Q4_1", "Q8_0"),
        ({"format": "onnx", "type": "int4"}, "int4_asym_g64", "int8"),
        ({"format": "openvino", "type": "int4"}, "int4", "int8"),
    ],
    ids=str,
)
def test_pinned_matrices_get_their_types(tiny, tmp_path, target, narrow, wide):
    targets = {"t": target | {"tensors": {"down": wide.lower(), "1.*": narrow, "0.o": "f16"}}}
    planned = pipelines.plan({"source": tiny, "targets": targets}, tmp_path)["targets"]["t"]
    record = build(tiny, tmp_path, targets, validate=True)["targets"]["t"]
    types = record["tensors"]
    assert failed_checks(record) == {}
    assert types["0.down"].startswith(wide) and types["0.o"] in ("F16", "fp16")
    assert all(kind.startswith(narrow) for name, kind in types.items() if name.startswith("1."))
    assert planned["tensors"] in (None, types)
    assert record["weight_bytes"] == pytest.approx(planned["weight_bytes"], rel=0.1)


def test_matrices_that_a_file_stacks_are_pinned_together(tmp_path):
    make_checkpoint(tmp_path, "phi3")
    targets = {"t": {"format": "gguf", "type": "Q4_0", "tensors": {"0.v": "Q8_0", "head": "F16"}}}
    recipe = {"source": tmp_path, "targets": targets, "validation": LITTLE_TEXT}
    types = pipelines.plan(recipe, tmp_path / "out")["targets"]["t"]["tensors"]
    assert [types[name] for name in ("0.q", "1.q", "head")] == ["Q8_0", "Q4_0", "F16"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tensors": {"ffn_down": "Q8_0"}}, "names no matrix. Write one of .*down"),
        ({"tensors": {"down": "Q4_K_M"}}, "0.down cannot be 'Q4_K_M'. Choose from F16, Q4_0"),
        ({"tensors": {"*": "F16"}, "type": None, "size": "8bpw"}, "smallest possible size"),
        ({"tensors": {"down": "Q8_0"}, "type": "f16"}, "needs a quantized target"),
        (
            {"tensors": {"q": "int8"}, "format": "openvino", "type": "int4", "ratio": 0.5},
            "use size",
        ),
    ],
)
def test_refused_pins(tiny, tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        build(tiny, tmp_path, {"t": {"format": "gguf", "type": "Q4_0"} | keys})


@pytest.mark.parametrize(
    ("pins", "file", "preset", "published"),
    [
        ({"*": "Q4_0"}, "model-mixed.gguf", "Q4_0", "m-t-Q4_0.gguf"),
        # This is still nearest to Q8_0, which is also the size of this narrow model's Q6_K.
        (dict.fromkeys(("gate", "up", "down"), "F16"), "model-mixed.gguf", "Q6_K", "m-t-Q6_K.gguf"),
        (
            {"head": "F16", "embedding": "F16", "0.v": "F16"},
            "model-Q8_0.gguf",
            "Q8_0",
            "m-Q8_0.gguf",
        ),
    ],
)
def test_a_file_is_named_by_what_the_pins_leave_in_it(
    tiny, tmp_path, hub, pins, file, preset, published
):
    target = {"format": "gguf", "type": "Q8_0", "method": "rtn", "tensors": pins}
    recipe = {"source": {"path": str(tiny), "name": "m"}, "targets": {"t": target}}
    record = pipelines.build(recipe | {"validation": LITTLE_TEXT}, tmp_path / "out")["targets"]["t"]
    assert (record["path"], record["preset"]) == (f"t/{file}", preset)
    keys, _ = read_gguf(tmp_path / "out" / record["path"])
    assert keys["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{preset}"]
    assert published in pipelines.publish(tmp_path / "out", "me/x")["me/x"]
    card = hub.repos["me/x"].files["README.md"].decode()
    assert f"llama-cli -hf me/x:{preset}\n" in card
    common = record["tensors"]["0.up"]
    assert f"{list(record['tensors'].values()).count(common)} × {common}" in card
