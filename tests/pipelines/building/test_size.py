"""These tests cover targets with a `size`."""

import re
from dataclasses import replace
from math import prod

import pytest

from converters.gguf.blocks import QTYPES, TYPE_NAMES
from converters.gguf.choices import choices
from fixtures.sources import open_source
from pipelines import InputError
from pipelines.building.allocation import best_mix
from quantizers.model.decoder import with_layers
from quantizers.model.layers import MLP, Layer
from quantizers.model.names import in_block
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import (
    LITTLE_TEXT,
    build,
    engine_for,
    failed_checks,
    kld,
    oracle_logits,
    random_ids,
)

pytestmark = pytest.mark.usefixtures("no_children")

FORMATS = ("gguf", "onnx", "openvino")


@pytest.fixture(scope="module", params=["llama3", "chatglm3"])
def model(request, tmp_path_factory):
    """Make models whose rows of 256 fit every type. One is tied, and the other fused in GGUF."""
    folder = tmp_path_factory.mktemp("model")
    return folder, make_checkpoint(folder, request.param, hidden=256, ffn=512, heads=4, kv_heads=2)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_mix_fills_its_size_and_beats_one_type_of_that_size(model, tmp_path, kind):
    source, oracle = model
    plain = {"format": kind, "type": "Q4_0" if kind == "gguf" else "int4", "method": "rtn"}
    size = build(source, tmp_path, {"plain": plain})["targets"]["plain"]["weight_bytes"]
    # Under the size of int8, past which each step to float16 is over 2% of so small a file.
    sizes = {"same": size, "larger": size * 7 // 5}
    targets = {name: {"format": kind, "size": s, "method": "rtn"} for name, s in sizes.items()}
    records = build(source, tmp_path, targets)["targets"]
    for name, record in records.items():
        assert 0.98 * sizes[name] < record["weight_bytes"] <= sizes[name]
        assert len(set(record["tensors"].values())) > 1

    ids = random_ids(200)
    plain, same, larger = (
        kld(oracle_logits(oracle, ids), engine_for(tmp_path / name).score(ids.tolist()))
        for name in ("plain", "same", "larger")
    )
    assert 2 * larger < same < plain


@pytest.mark.parametrize("family", ["llama3", "chatglm3"])
@pytest.mark.parametrize(
    "options",
    [
        {"format": "gguf"},
        {"format": "onnx", "method": "awq", "symmetric": False},
        {"format": "onnx", "provider": "dml"},
        {"format": "openvino", "symmetric": False},
    ],
    ids=str,
)
def test_the_smallest_size_that_a_refusal_names_can_be_built(tmp_path, family, options):
    make_checkpoint(tmp_path / "source", family)
    with pytest.raises(InputError, match=r"targets\.t\.size: .* 1,000 bytes") as refusal:
        build(tmp_path / "source", tmp_path / "out", {"t": options | {"size": "1 kB"}})
    assert not (tmp_path / "out").exists()
    kilobytes = re.search(r"smallest possible size is ([\d.]+)kB", str(refusal.value))[1]
    target = options | {"size": f"{kilobytes}kB"}
    loose = {"validation": LITTLE_TEXT | {"max_kld": 2}}  # for two bits
    record = build(tmp_path / "source", tmp_path, {"t": target}, True, **loose)["targets"]["t"]
    assert failed_checks(record) == {}
    assert 0 <= 1000 * float(kilobytes) - record["weight_bytes"] < 30_000


@pytest.mark.parametrize("kind", FORMATS)
def test_spare_bytes_go_to_float_matrices(tiny, tmp_path, kind):
    size = {"gguf": "12bpw", "onnx": "13bpw", "openvino": "26bpw"}[kind]
    targets = {"mix": {"format": kind, "size": size}, "all": {"format": kind, "size": "1GB"}}
    mix, every = build(tiny, tmp_path, targets, validate=True)["targets"].values()
    assert set(every["tensors"].values()) < set(mix["tensors"].values())
    assert every["kld"] < mix["kld"] < 0.01


def test_a_slightly_better_but_slow_type_is_used_sparingly(model):
    source = open_source(model[0], "tiny")
    # So wide that the matrices take most of the time.
    wide = with_layers(with_layers(source.decoder, Layer, hidden=2048), MLP, intermediate=8192)
    source = replace(source, decoder=replace(source.decoder, blocks=wide.blocks[:1] * 8))
    sizes = {n: prod(s) for n, s in source.decoder.matrices().items()}
    errors = {"Q4_K": 1.0, "IQ4_XS": 1.0, "Q6_K": 0.7}

    def slow_share(device):
        offered = choices(source, device)
        klds = {
            name: [sizes[name] * 1e-9 * errors.get(TYPE_NAMES[q], 9) for q in options if q]
            for names, options in offered.options.items()
            for name in names
        }
        budget = offered.fixed_bytes + sum(sizes.values()) * 4.6 / 8
        qtypes = best_mix(offered, klds, int(budget)).qtypes
        slow = [name for name in sizes if in_block(name) and qtypes.get(name) != QTYPES["Q4_K"]]
        return sum(map(sizes.get, slow)) / sum(sizes.values())

    assert slow_share("cpu") < 0.3 < 0.9 < slow_share("gpu")


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group", [32, 64, 128])
def test_onnx_goes_down_to_two_bits_and_the_engine_computes_with_them(
    model, tmp_path, group, symmetric
):
    target = {"format": "onnx", "size": "3.7bpw", "group_size": group, "symmetric": symmetric}
    manifest = build(model[0], tmp_path, {"t": target | {"method": "rtn"}}, validate=True)
    record, kind = manifest["targets"]["t"], "sym" if symmetric else "asym"
    assert f"int2_{kind}_g{group}" in record["tensors"].values()
    assert failed_checks(record).keys() <= {"kld", "perplexity"}
    assert {"tensors", "replay"} < {check["name"] for check in record["checks"]}


@pytest.mark.parametrize("keys", [{"group_size": 256}, {"group_size": 16}, {"provider": "dml"}])
def test_two_bits_are_not_offered_where_no_kernel_runs_them(model, tmp_path, keys):
    with pytest.raises(InputError, match="smallest possible size"):
        build(model[0], tmp_path, {"t": {"format": "onnx", "size": "3.9bpw"} | keys})


def test_pinned_options_hold_for_every_matrix(tiny, tmp_path):
    target = {"format": "onnx", "size": "7.5bpw", "group_size": 16, "symmetric": True}
    record = build(tiny, tmp_path, {"t": target})["targets"]["t"]
    assert set(record["tensors"].values()) == {"int4_sym_g16", "int8_sym_g16"}


@pytest.mark.usefixtures("cache")
def test_a_file_over_its_size_is_never_delivered(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.building.builder.allocate_bits", lambda *_: {})
    record = build(tiny, tmp_path, {"t": {"format": "gguf", "size": "8bpw"}})["targets"]["t"]
    assert "more than its size" in failed_checks(record)["build"]
    assert not (tmp_path / "t").exists()
