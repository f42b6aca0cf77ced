"""A model that a format cannot hold is refused by name at planning, before any writer sees it."""

from dataclasses import replace

import pytest

from converters.errors import InputError
from converters.registry import FORMATS
from fixtures.sources import open_source
from pipelines.planning.jobs import plan_job
from quantizers.model.decoder import map_layers, with_layers
from quantizers.model.layers import Attention, GatedDeltaNet
from quantizers.model.rope import Rope
from tests.support.families import make_family


def tiny_source(folder, family, **changes):
    make_family(folder, family, **changes)
    return open_source(folder, "tiny")


def plan(source, decoder, name):
    target = FORMATS[name].target(format=name, type="f16")
    return plan_job(replace(source, decoder=decoder), "t", target, text_given=False)


@pytest.mark.parametrize("name", FORMATS)
def test_a_model_without_attention_is_refused(tmp_path, name):
    source = tiny_source(tmp_path, "qwen3.5")
    delta_net = source.decoder.layers(GatedDeltaNet)[0]
    recurrent = map_layers(source.decoder, Attention, lambda _: delta_net)
    cause = "GatedDeltaNet" if name == "powerinfer" else "lack of attention"
    with pytest.raises(InputError, match=f"{name} cannot hold .*{cause}"):
        plan(source, recurrent, name)
    only_mlps = replace(recurrent, blocks=tuple(block[1:] for block in recurrent.blocks))
    with pytest.raises(InputError, match=f"{name} cannot hold .*order of layers"):
        plan(source, only_mlps, name)


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("gemma2", {"window": 12}, "sliding windows of several sizes"),
        ("gemma3", {"rope": Rope(50.0, 32)}, "RoPE in its local blocks"),
        ("smollm3", {"rope": Rope(50.0, 16)}, "no_rope_layers"),
    ],
)
def test_gguf_refuses_blocks_that_differ_where_it_has_one_key(tmp_path, family, change, cause):
    source = tiny_source(tmp_path, family, num_hidden_layers=4)
    decoder = with_layers(source.decoder, Attention, [True, False, False, False], **change)
    with pytest.raises(InputError, match=f"model's {cause}. Choose onnx or openvino"):
        plan(source, decoder, "gguf")


@pytest.mark.parametrize("name", ["onnx", "openvino"])
def test_longrope_in_only_the_local_blocks_is_refused(tmp_path, name):
    source = tiny_source(tmp_path, "gemma3")
    rope = Rope(100.0, 32, divisors=(1.0,) * 16, long_divisors=(2.0,) * 16, short_context=64)
    with pytest.raises(InputError, match="differ in their longrope"):
        plan(source, with_layers(source.decoder, Attention, [True, False], rope=rope), name)
