"""Test on OpenVINO's NPU plugin, which can run its static graphs on the CPU if there is no NPU."""

from pathlib import Path

import openvino as ov
import openvino_genai
import pytest
import torch

from converters.errors import InputError
from converters.openvino import engine as openvino_engine
from converters.runtime.engine import EngineOptions
from tests.converters.families.test_families import LONGROPE
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import build, engine_for, kld, random_ids
from tests.support.families import make_family

pytestmark = pytest.mark.usefixtures("no_children")

ON_THE_CPU = {"NPUW_DEVICES": "CPU"}
SIZES = {"blocks": 5, "hidden": 128, "ffn": 192, "heads": 2}
INT4 = {"format": "openvino", "type": "int4", "method": "rtn", "device": "NPU"}


@pytest.fixture
def on_npu(monkeypatch):
    if not any(Path(ov.__file__).parent.rglob("*npu_plugin*")):
        pytest.skip("this OpenVINO has no NPU plugin, as on macOS and ARM")
    static_shapes = openvino_engine._static_shapes
    monkeypatch.setattr(openvino_engine, "chosen_device", lambda wanted, *_: wanted)
    monkeypatch.setattr(openvino_engine, "_static_shapes", lambda n: static_shapes(n) | ON_THE_CPU)
    return lambda folder, most=None: openvino_engine.OpenVINO(folder, EngineOptions(most, "NPU"))


def assert_as_on_the_cpu(engine, folder, length):
    ids = random_ids(length + 3).tolist()
    expected = engine_for(folder).score(ids)[length - 1 :]
    engine.rewind(0)
    for logits, read in zip(expected, (ids[:length], *([i] for i in ids[length:])), strict=True):
        # Behind the plugin the CPU has 8-bit inputs, and bfloat16 where it can.
        assert kld(logits, engine.eval(read)) < 0.02


def test_the_window_holds_in_the_padded_cache(tmp_path, on_npu):
    config = {"sliding_window": 520, "max_position_embeddings": 2048}
    make_checkpoint(tmp_path / "source", "phi3", config=config, **SIZES)
    record = build(tmp_path / "source", tmp_path, {"t": INT4})["targets"]["t"]
    assert [record["tensors"][name] for name in ("0.q", "0.down")] == [
        "int4_sym_g128",
        "int4_sym_g64",
    ]
    engine = on_npu(tmp_path / "t")
    for length in (1500, 519, 40):
        assert_as_on_the_cpu(engine, tmp_path / "t", length)

    prompt = random_ids(600)
    pipeline = openvino_genai.LLMPipeline(tmp_path / "t", "NPU", **ON_THE_CPU)
    result = pipeline.generate(ov.Tensor(prompt[None].numpy()), max_new_tokens=8, ignore_eos=True)
    (reply,) = result.tokens
    expected = torch.tensor(engine_for(tmp_path / "t").score(prompt.tolist() + reply)[599:-1])
    assert (expected.max(-1).values - expected[range(8), reply]).max() < 0.1


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama3", {"type": None, "size": "11bpw"}),
        ("chatglm3", {"method": "nncf", "ratio": 0.8}),
    ],
    ids=["mix", "nncf"],
)
def test_mixes_and_rows_that_no_group_divides_compile(tmp_path, on_npu, family, options):
    make_checkpoint(tmp_path / "source", family, **SIZES | {"ffn": 160})
    types = build(tmp_path / "source", tmp_path, {"t": INT4 | options})["targets"]["t"]["tensors"]
    narrow = {kind for kind in types.values() if kind.startswith("int4")}
    assert narrow and narrow <= {"int4_sym_g64", "int4_sym_g128"}
    assert_as_on_the_cpu(on_npu(tmp_path / "t", 64), tmp_path / "t", 40)


@pytest.mark.parametrize(
    ("sizes", "options", "cause"),
    [
        ({}, {"group_size": 32}, "no groups under 64"),
        ({}, {"long_context": True}, "remove long_context"),
        ({"blocks": 4}, {}, "at least 5 blocks"),
        ({"ffn": 160}, {"group_size": -1}, "multiples of 64, not 160"),
    ],
)
def test_what_the_plugin_does_not_compile_is_refused(tmp_path, sizes, options, cause):
    make_checkpoint(tmp_path / "source", **SIZES | sizes)
    with pytest.raises(InputError, match=cause):
        build(tmp_path / "source", tmp_path, {"t": INT4 | options})


@pytest.mark.parametrize(
    ("family", "cause"),
    [("mixtral", "does not compile these experts"), ("gemma3", "prompts of over 24 tokens")],
)
def test_families_that_the_plugin_fails_on_are_refused(tmp_path, family, cause):
    make_family(tmp_path / "source", family, num_hidden_layers=6)
    with pytest.raises(InputError, match=f"{cause}.*Remove device: npu"):
        build(tmp_path / "source", tmp_path, {"t": INT4})


@pytest.mark.parametrize(("family", "device"), [("gemma2", "npu"), ("gemma3", "cpu")])
def test_each_block_keeps_its_own_window(tmp_path, on_npu, family, device):
    sizes = {"num_hidden_layers": 6, "sliding_window": 520, "max_position_embeddings": 2048}
    make_family(tmp_path / "source", family, **sizes)
    build(tmp_path / "source", tmp_path, {"t": INT4 | {"device": device, "group_size": 64}})
    assert_as_on_the_cpu(on_npu(tmp_path / "t"), tmp_path / "t", 1500)


def test_chat_keeps_to_longropes_short_context(tmp_path, on_npu):
    make_checkpoint(tmp_path / "source", "phi3", config=LONGROPE)
    build(tmp_path / "source", tmp_path, {"t": INT4 | {"device": "cpu", "long_context": True}})
    with pytest.raises(InputError, match="256 tokens at most"):
        on_npu(tmp_path / "t", 512)


def test_chat_names_the_fix_for_small_groups(tiny, tmp_path, on_npu):
    build(tiny, tmp_path, {"t": INT4 | {"device": "cpu"}})
    with pytest.raises(InputError, match=r"groups of 32.*device: npu"):
        on_npu(tmp_path / "t")


@pytest.mark.parametrize("family", ["llama3", "phi3"])
def test_blocks_of_different_types(tmp_path, on_npu, family):
    make_checkpoint(tmp_path / "source", family, **SIZES)
    pinned = INT4 | {"group_size": 64, "tensors": {f"{i}.[qkv]": "int8" for i in (1, 2, 4)}}
    build(tmp_path / "source", tmp_path, {"npu": pinned, "cpu": pinned | {"device": "cpu"}})
    assert_as_on_the_cpu(on_npu(tmp_path / "npu", 64), tmp_path / "npu", 40)
    with pytest.raises(InputError, match=r"blocks of different types.*device: npu"):
        on_npu(tmp_path / "cpu")
