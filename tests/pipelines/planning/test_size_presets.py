"""These tests cover a preset's name as a `size`, the ladder of `--to gguf`, and GGUF's labels."""

import json

import gguf
import pytest

import pipelines
from converters.gguf import GgufTarget
from converters.gguf.blocks import QTYPES
from converters.gguf.choices import choices
from converters.gguf.labels import nearest_preset
from converters.gguf.plan import preset_qtypes
from converters.gguf.presets import QUANTIZED_PRESETS
from converters.gguf.reader import read_gguf
from fixtures.sources import open_source
from pipelines import InputError
from pipelines.planning.jobs import plan_job
from pipelines.planning.recipes import plan_recipes
from pipelines.planning.request import Request
from pipelines.recipe.json_schema import recipe_schema
from pipelines.recipe.reading import load_recipe
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import LITTLE_TEXT, build

pytestmark = pytest.mark.usefixtures("no_children")

LADDER = ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"]
QUICK = {"calibration": LITTLE_TEXT, "validation": LITTLE_TEXT}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Open a model whose rows of 256 fit every type."""
    folder = tmp_path_factory.mktemp("wide")
    make_checkpoint(folder, hidden=256, ffn=512, heads=4, kv_heads=2)
    return open_source(folder, "wide")


def file_plan(source, **keys):
    return plan_job(source, "t", GgufTarget(format="gguf", **keys), text_given=False).file


def planned(model, output, to, **overrides):
    """Return the targets that a `--to` line would build."""
    request = Request(output=output, to=to, overrides=overrides, validate=False)
    (plan,) = plan_recipes([model], request).values()
    return {job.name: job.target for job in plan.jobs}


def mixes(targets):
    return [target.size for target in targets.values() if target.size]


@pytest.mark.parametrize(("given", "size"), [("q4_k_m", "Q4_K_M"), (" Q5_k", "Q5_K_M")])
def test_a_size_takes_a_presets_name_in_any_case_or_its_alias(given, size):
    assert GgufTarget(format="gguf", size=given).size == size


@pytest.mark.parametrize(
    ("kind", "size", "message"),
    [
        ("gguf", "Q4", "or one of Q8_0, Q6_K"),
        ("gguf", "FP16", "write type: f16"),
        ("onnx", "int4", "write type: int4"),
        ("openvino", "Q4_K_M", "this format has no presets"),
    ],
)
def test_names_that_are_no_size(kind, size, message):
    with pytest.raises(InputError, match=message):
        load_recipe({"source": "a/b", "targets": {"t": {"format": kind, "size": size}}}, None, {})


def test_the_schema_offers_presets_as_sizes_for_gguf_alone():
    targets = [each["properties"] for each in recipe_schema()["$defs"]["Target"]["oneOf"]]
    offering = [keys["format"] for keys in targets if "IQ2_M" in json.dumps(keys["size"])]
    assert [key["anyOf"][0]["enum"] for key in offering] == [["gguf"]]


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("preset", ["IQ1_S", "IQ1_M", "Q4_K_M", "Q8_0"])
def test_the_budget_is_the_presets_size(wide, tiny, preset, device):
    for source in (wide, open_source(tiny, "tiny")):
        mix, exact = file_plan(source, size=preset, device=device), file_plan(source, type=preset)
        assert mix.size_range == (mix.budget, mix.budget) == exact.size_range


@pytest.mark.parametrize(
    ("pinned", "message"), [("Q8_0", "smallest possible size"), ("Q2_K", "smaller than Q4_K_M")]
)
def test_pins_must_leave_the_presets_size_within_reach(wide, pinned, message):
    with pytest.raises(InputError, match=message):
        file_plan(wide, size="Q4_K_M", tensors={"*": pinned})


@pytest.mark.parametrize(
    ("to", "overrides", "expected"),
    [
        (["gguf"], {}, LADDER[:5]),
        (["gguf:effort=best"], {}, LADDER[:5]),
        (["gguf:method=RTN"], {}, []),
        (["gguf"], {"method": "rtn"}, []),
        (["gguf"], {"targets.gguf-q2_k.method": "rtn"}, LADDER[1:5]),
        (["gguf", "gguf:size=q4_k_m"], {"method": "rtn"}, ["Q4_K_M"]),
        (["gguf", "gguf:Q6_K"], {}, LADDER[:4]),
    ],
)
def test_which_targets_of_the_ladder_are_mixes(tiny, tmp_path, to, overrides, expected):
    targets = planned(tiny, tmp_path, to, **overrides)
    assert [target.named_type for target in targets.values()] == LADDER
    assert [name.split("-")[1].upper() for name in targets] == LADDER
    assert mixes(targets) == expected


def test_a_preset_and_its_mix_replace_each_other_in_a_folder(tiny, tmp_path):
    def built(to, overrides):
        manifest = pipelines.build(tiny, tmp_path, to=to, overrides=overrides, validate=False)
        (record,) = manifest["targets"].values()
        assert (record["path"], record["preset"]) == ("gguf-q4_k_m/model-Q4_K_M.gguf", "Q4_K_M")
        return record

    mix = built("gguf:size=Q4_K_M", QUICK | {"method": "rtn", "targets.gguf-q4_k_m.kld_limit": 9})
    keys, _ = read_gguf(tmp_path / mix["path"])
    assert keys["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert mixes(planned(tiny, tmp_path, ["gguf"])) == []  # the folder's method is rtn

    exact = built("gguf:Q4_K_M", {})
    assert [exact["settings"][key] for key in ("type", "size", "kld_limit")] == ["Q4_K_M", None, 9]
    assert mix["tensors"] != exact["tensors"]
    assert 0.97 * exact["weight_bytes"] < mix["weight_bytes"] <= exact["weight_bytes"]

    ladder = planned(tiny, tmp_path, ["gguf"], method="gptq")
    assert (sorted(mixes(ladder)), ladder["gguf-q4_k_m"].kld_limit) == (LADDER[:5], 9)


def test_a_presets_own_types_get_a_label_of_its_size(wide):
    sizes = {preset: file_plan(wide, type=preset).size_range for preset in QUANTIZED_PRESETS}
    labels = {preset: nearest_preset(wide, preset_qtypes(wide, preset)) for preset in sizes}
    assert {preset: sizes[label] for preset, label in labels.items()} == sizes
    assert [labels[preset] for preset in LADDER] == LADDER


def test_a_label_goes_by_size_and_not_by_the_median_type(wide):
    def label(**types):
        names = wide.decoder.matrices()
        kinds = {name: types.get(name.rpartition(".")[2], types["rest"]) for name in names}
        return nearest_preset(wide, {name: QTYPES[kind] for name, kind in kinds.items() if kind})

    assert label(rest="Q5_0", embedding="IQ1_S", down="IQ1_S").startswith(("Q3", "IQ3"))
    assert label(rest=None, embedding="Q8_0") == "Q8_0"
    assert label(rest=None) == "f16"


def test_the_target_that_names_a_preset_keeps_its_name_and_tag_on_the_hub(tiny, tmp_path, hub):
    size = file_plan(open_source(tiny, "m"), type="Q8_0").size_range[0]
    targets = {
        name: {"format": "gguf", "size": each, "method": "rtn"}
        for name, each in {"named": "Q8_0", "near": size}.items()
    }
    source = {"path": str(tiny), "name": "m"}
    records = build(tiny, tmp_path, targets, validate=True, source=source)["targets"]
    assert [record["preset"] for record in records.values()] == ["Q8_0", "Q8_0"]
    assert records["near"]["path"] == "near/model-mixed.gguf"
    assert {"m-Q8_0.gguf", "m-near-mixed.gguf"} < set(pipelines.publish(tmp_path, "me/x")["me/x"])
    card = hub.repos["me/x"].files["README.md"].decode()
    assert card.count("llama-cli -hf me/x:Q8_0\n") == card.count("--hf-file m-near-mixed") == 1
    assert card.count("in no more bytes than llama.cpp's Q8") == 1


@pytest.mark.parametrize("family", ["llama3", "phi3", "qwen2_moe"])
def test_a_mix_for_a_gpu_gives_gate_and_up_one_type(tmp_path, family):
    make_checkpoint(tmp_path, family)
    source = open_source(tmp_path, "tiny")
    cpu, gpu = (choices(source, device) for device in ("cpu", "gpu"))
    group_of = {name: names for names in gpu.options for name in names}
    gates = [name for name in source.decoder.matrices() if name.endswith("gate")]
    assert gates and all(group_of[gate] == (gate, gate.replace("gate", "up")) for gate in gates)
    assert group_of.keys() == source.decoder.matrices().keys()
    assert (gpu.min_bytes, gpu.max_bytes) == (cpu.min_bytes, cpu.max_bytes)


def test_a_gpu_rules_out_iq1_m_for_a_mix_but_leaves_a_preset_exact(wide):
    cpu, gpu = (set().union(*choices(wide, device).options.values()) for device in ("cpu", "gpu"))
    assert cpu - gpu == {QTYPES["IQ1_M"]}
    keys = {"type": "IQ1_M", "tensors": {"0.gate": "Q4_K", "head": "IQ1_M"}}
    assert file_plan(wide, device="gpu", **keys) == file_plan(wide, **keys)


def test_pins_overrule_a_gpus_fast_paths(wide):
    pins = {"0.gate": "Q4_K", "0.up": "Q6_K", "0.down": "IQ1_M"}
    options = file_plan(wide, size="5bpw", device="gpu", tensors=pins).choices.options
    assert all(list(options[name,]) == [QTYPES[kind]] for name, kind in pins.items())
