"""These tests cover `format: powerinfer`. Those that take `engine` need a build of PowerInfer."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import pipelines
from converters.errors import InputError
from converters.powerinfer.library import SETTING, THRESHOLD_VARIABLE, library_path
from converters.powerinfer.reader import read_file
from converters.powerinfer.sparse_pass import sparse_pass
from converters.runtime.engine import EngineOptions
from fixtures.layouts import RELU_70B, write_hollow_weights
from fixtures.sources import open_source
from pipelines.planning.preflight import preflight
from pipelines.planning.request import Request
from pipelines.planning.summary import plan_json
from pipelines.recipe.reading import load_recipe
from pipelines.report.scorecard import all_notes, scorecard
from pipelines.serving.replies import load_generator
from pipelines.store.manifest import Manifest
from tests.support.apple import MockAppleGpu, plug_in_apple
from tests.support.checkpoints import ROOT, edit, make_checkpoint, resave
from tests.support.command import quantkiln
from tests.support.engines import (
    FLOAT_TARGETS,
    LITTLE_TEXT,
    build,
    engine_for,
    failed_checks,
    kld,
    oracle_logits,
    random_ids,
)
from tests.support.mock_gpu import MockGpu, plug_in

pytestmark = pytest.mark.usefixtures("no_children")
BUILD = os.environ.get(SETTING)
RELU = {"hidden_act": "relu"}
F16, Q4_0 = ({"format": "powerinfer", "type": kind} for kind in ("f16", "Q4_0"))
TEXT = {"samples": 32, "context": 64}


@pytest.fixture(autouse=True)
def no_engine(monkeypatch):
    for name in (SETTING, THRESHOLD_VARIABLE):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def engine(no_engine, monkeypatch):
    if not BUILD:
        pytest.skip(f"{SETTING} names no build of PowerInfer")
    monkeypatch.setenv(SETTING, BUILD)


@pytest.fixture(scope="module")
def relu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("relu")
    return folder, make_checkpoint(folder, "llama2", config=RELU, ffn=1024)


def save_exact_predictors(source, folder, threshold=None):
    """relu(r) − relu(−r) is r, so these compute the gates themselves."""
    folder.mkdir()
    model = open_source(source, "model")
    fc1 = torch.cat([torch.eye(64), -torch.eye(64)])
    for index in range(len(model.decoder.blocks)):
        gate = model.weight(f"{index}.gate") * model.weight(f"{index}.ffn_norm")
        torch.save({"fc1.weight": fc1, "fc2.weight": gate @ fc1.T}, folder / f"model_{index}.pt")
    if threshold is not None:
        (folder / "config.json").write_text(json.dumps({"sparse_threshold": threshold}), "utf-8")
    return str(folder)


def simulated_logits(path, ids):
    own = sparse_pass(path, ids[None])
    return own.states[0] @ own.head.T


VARIANTS = {
    "plain": ("llama2", {}),
    "tied, byte-level": ("llama3", {}),
    "scaled": ("llama2", {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_theta": 500}),
}


def with_all_neurons(folder, variant, monkeypatch):
    """Build a file and make every neuron run. Return its path, ids, and transformers' logits."""
    family, config = VARIANTS[variant]
    oracle = make_checkpoint(folder / "source", family, config=RELU | config, ffn=1032)
    record = build(folder / "source", folder / "out", {"t": F16})["targets"]["t"]
    monkeypatch.setenv(THRESHOLD_VARIABLE, "-1e30")
    return folder / "out" / record["path"], random_ids(48), oracle_logits(oracle, random_ids(48))


@pytest.mark.parametrize("variant", VARIANTS)
def test_with_all_neurons_the_simulation_is_the_dense_model(tmp_path, monkeypatch, variant):
    path, ids, expected = with_all_neurons(tmp_path, variant, monkeypatch)
    assert path.read_bytes()[:8] == b"PWRI\3\0\0\0"
    assert kld(expected, simulated_logits(path, ids)) < 1e-4
    monkeypatch.setenv(THRESHOLD_VARIABLE, "1e30")
    assert kld(expected, simulated_logits(path, ids)) > 0.05


@pytest.mark.parametrize("variant", VARIANTS)
def test_with_all_neurons_the_engine_is_the_dense_model(engine, tmp_path, monkeypatch, variant):
    path, ids, expected = with_all_neurons(tmp_path, variant, monkeypatch)
    assert kld(expected, engine_for(path).score(ids.tolist())) < 1e-4


@pytest.mark.parametrize("family", ["llama2", "llama3", "aquila"])
def test_the_engine_passes_every_check_and_agrees_with_our_pass(engine, tmp_path, family):
    make_checkpoint(tmp_path / "source", family, config=RELU, ffn=1024, hidden=256)
    targets = {"f16": F16, "q4": Q4_0}
    manifest = build(tmp_path / "source", tmp_path / "out", targets, True, calibration=TEXT)
    for record in manifest["targets"].values():
        assert failed_checks(record) == {}
        assert record["engine"]["name"] == "PowerInfer"
        assert {"tokenizer", "stops", "stepwise"} < {check["name"] for check in record["checks"]}
        assert record["perplexity"] == pytest.approx(record["sparse_pass_perplexity"], rel=0.02)


def test_chat_and_the_engines_own_program_generate(engine, relu, tmp_path):
    path = tmp_path / build(relu[0], tmp_path, {"t": Q4_0})["targets"]["t"]["path"]
    result = quantkiln("chat", path.parent, "--prompt", "Hello", "--max-tokens", 8)
    assert (result.returncode, bool(result.stdout.strip())) == (0, True), result.stderr
    engine, ids = load_generator(str(path), EngineOptions()).engine, random_ids(24).tolist()
    expected = engine.eval(ids)
    engine.rewind(10)
    assert kld(expected, engine.eval(ids[10:])) < 0.01
    command = [library_path().parent / "bin" / "main", "-m", path, "-p", "Hi", "-n", "8"]
    ran = subprocess.run(
        [*command, "--ignore-eos", "--log-disable"], capture_output=True, check=True
    )
    assert len(ran.stdout) > 8


def test_without_the_engine_table_manifest_and_card_say_so(relu, tmp_path):
    manifest = build(relu[0], tmp_path, {"t": Q4_0}, validate=True, calibration=TEXT)
    record = manifest["targets"]["t"]
    assert (record["passed"], record["engine"]["ran"]) == (True, False)
    assert (record["tokens_per_second"], len(record["sparsity"])) == (None, 2)
    stored = Manifest(**manifest)
    assert "passed (engine not run)" in scorecard(stored.source, stored.targets)
    assert "of neurons fire" in scorecard(stored.source, stored.targets)
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "PowerInfer did not run" in report and "<dt>block 1</dt><dd>sparsity " in report
    card = quantkiln("publish", tmp_path, "--repo", "me/x", "--dry-run").stdout
    assert "**PowerInfer did not run t.**" in card
    assert "loaded by its stock engine" not in card
    assert "activation/activation_1.pt" in card
    assert "-m model/model-Q4_0.powerinfer.gguf" in card
    with pytest.raises(InputError, match=SETTING):
        load_generator(str(tmp_path / "t"), EngineOptions())


@pytest.mark.parametrize("recall", [0.8, 0.98])
@pytest.mark.parametrize("target", [F16, Q4_0], ids=["f16", "Q4_0"])
def test_trained_predictors_reach_the_recall_on_unseen_text(relu, tmp_path, target, recall):
    targets = {"t": target | {"recall": recall, "predictor_rank": 32}}
    record = build(relu[0], tmp_path, targets, validate=True, calibration=TEXT)["targets"]["t"]
    assert record["predictors"]["ranks"] == [32, 32]
    for layer in record["sparsity"]:
        assert layer["recall"] == pytest.approx(recall, abs=0.25 * (1 - recall) + 0.01)
        # Picking at random would skip those that fire as often as the others.
        assert 1 - layer["recall"] < layer["predicted_sparsity"] / 2


def test_imported_predictors_are_stored_as_given_and_the_counts_are_true(relu, tmp_path):
    (source, oracle), text = relu, Path(__file__)
    given = save_exact_predictors(source, tmp_path / "given", -0.001)
    calibration = {"text": str(text), "samples": 1, "context": 64}

    def built():
        targets = {"t": F16 | {"predictors": given}}
        return build(source, tmp_path / "out", targets, True, calibration=calibration)["targets"][
            "t"
        ]

    record = built()
    file = read_file(tmp_path / "out" / record["path"])
    state = torch.load(Path(given, "model_1.pt"))
    assert torch.equal(file.weight("1.fc2"), state["fc2.weight"].half().float())
    assert file.threshold == pytest.approx(-0.001)
    assert record["kld"] < 1e-4
    for layer in record["sparsity"]:
        assert layer["recall"] > 0.999
        assert layer["predicted_sparsity"] == pytest.approx(layer["sparsity"], abs=0.005)

    gates, tokenizer = [], open_source(source, "model").tokenizer
    ids = torch.tensor([*tokenizer.prefix, *tokenizer.encode(text.read_text("utf-8"))][:64])
    with oracle.model.layers[1].mlp.gate_proj.register_forward_hook(
        lambda *io: gates.append(io[2])
    ):
        oracle_logits(oracle, ids)
    counts = torch.load(tmp_path / "out" / "t" / "activation" / "activation_1.pt")
    assert (counts - (gates[0][0] > 0).sum(0)).abs().mean() < 0.5

    torch.save(state | {"fc2.weight": -state["fc2.weight"]}, Path(given, "model_1.pt"))
    (tmp_path / "out" / "t" / "activation" / "mine.txt").write_text("kept", "utf-8")
    assert built()["sparsity"][1]["recall"] < 0.01
    assert (tmp_path / "out" / "t" / "activation" / "mine.txt").read_text("utf-8") == "kept"
    assert not list((tmp_path / "out").glob("*.old-*"))
    card = quantkiln("publish", tmp_path / "out", "--repo", "me/x", "--dry-run")
    assert str(tmp_path) not in card.stdout


def test_calibrated_methods_beat_rtn_and_the_plan_has_the_size(relu, tmp_path):
    given = {"predictors": save_exact_predictors(relu[0], tmp_path / "given")}
    targets = {method: Q4_0 | given | {"method": method} for method in ("gptq", "awq", "rtn")}
    recipe = {"source": str(relu[0]), "calibration": TEXT, "validation": TEXT, "targets": targets}
    records = pipelines.build(recipe, tmp_path / "out")["targets"]
    assert records["gptq"]["kld"] < 0.75 * records["rtn"]["kld"]
    assert records["awq"]["kld"] < 1.1 * records["rtn"]["kld"]
    for target in targets.values():
        target["predictors"] = "given"  # beside the recipe
    (tmp_path / "r.yaml").write_text(json.dumps(recipe), "utf-8")
    plan = json.loads(quantkiln("plan", tmp_path / "r.yaml", "--json").stdout)["targets"]["gptq"]
    assert plan["min_bytes"] == plan["weight_bytes"] == records["gptq"]["weight_bytes"]
    assert plan["tensors"] == records["gptq"]["tensors"]


def test_a_build_that_lost_a_predictor_gives_the_same_bytes(relu, tmp_path, cache):
    first = build(relu[0], tmp_path / "a", {"t": Q4_0})["targets"]["t"]["files"]
    (last,) = cache.glob("predictors/*/part-1.*")
    last.unlink()
    assert build(relu[0], tmp_path / "b", {"t": Q4_0})["targets"]["t"]["files"] == first


def test_predictors_follow_the_text_that_their_model_was_distilled_by(relu, tmp_path, cache):
    for samples in (2, 3):
        validation = {"samples": samples, "context": 64}
        build(relu[0], tmp_path, {"t": Q4_0 | {"effort": "best"}}, validation=validation)
    assert len(list(cache.glob("predictors/*/"))) == 2
    # The scales are learned once, and each held-out text scores the model with and without them.
    assert len(list(cache.glob("tuning/*/"))) == 5


def test_the_pipelines_know_nothing_of_this_format():
    words = re.compile(r"sparse|sparsit|predictor|(?<!active_)neuron|powerinfer", re.IGNORECASE)
    lines = [
        f"{path.relative_to(ROOT).as_posix()}: {line}"
        for path in sorted((ROOT / "pipelines").rglob("*"))
        if path.suffix in (".py", ".html", ".md")
        for line in path.read_text("utf-8").splitlines()
        if words.search(line)
        if "GGUF, ONNX, OpenVINO and PowerInfer" not in line  # as in the command's help
    ]
    assert lines == []


@pytest.mark.parametrize(
    ("device", "plug", "gpu"), [("cuda", plug_in, MockGpu), ("mps", plug_in_apple, MockAppleGpu)]
)
@pytest.mark.slow
def test_predictors_train_on_the_gpu(relu, tmp_path, monkeypatch, device, plug, gpu):
    recipe = {"source": str(relu[0]), "targets": {"t": Q4_0}}
    recipe |= {"calibration": TEXT, "validation": LITTLE_TEXT}
    plug(monkeypatch)
    with gpu():
        record = pipelines.build(recipe, tmp_path, device=device)["targets"]["t"]
    assert record["passed"]
    assert min(layer["recall"] for layer in record["sparsity"]) > 0.95


@pytest.mark.parametrize("kind", ["onnx", "openvino"])
def test_a_relu_model_also_runs_dense(relu, tmp_path, kind):
    build(relu[0], tmp_path, {"t": FLOAT_TARGETS[kind]})
    ids = random_ids(32)
    assert kld(oracle_logits(relu[1], ids), engine_for(tmp_path / "t").score(ids.tolist())) < 1e-4


LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 64}
LLAMA3_ROPE |= {"low_freq_factor": 1, "high_freq_factor": 4}


@pytest.mark.parametrize(
    ("family", "config", "target", "message"),
    [
        ("llama2", {"hidden_act": "silu"}, F16, "SiLU .the engine always computes ReLU"),
        ("llama2", {}, FLOAT_TARGETS["gguf"], "activation relu. Choose .*powerinfer"),
        ("llama2", {"intermediate_size": 1000}, F16, "over 1000"),
        ("llama2", {"intermediate_size": 1032}, Q4_0, "intermediate_size of 32"),
        ("llama2", {"head_dim": 16}, F16, "heads that fill"),
        ("llama2", {"rope_scaling": LLAMA3_ROPE}, F16, "no RoPE scaling"),
        ("phi3", {}, F16, "no phi3 architecture"),
        ("llama2", {}, F16 | {"type": "Q8_0"}, "choose from f16, Q4_0"),
        ("llama2", {}, {"format": "powerinfer", "size": "5bpw"}, "no mixes"),
        ("llama2", {}, F16 | {"predictor_rank": 96}, "over the hidden size"),
        ("llama2", {}, F16 | {"predictors": "a/b", "recall": 0.9}, "are for training"),
        ("llama2", {}, F16 | {"predictors": "nowhere"}, "not a folder"),
    ],
)
def test_what_the_engine_cannot_express_is_refused(tmp_path, family, config, target, message):
    make_checkpoint(tmp_path / "source", family, config=RELU | config, ffn=1024)
    with pytest.raises(InputError, match=message):
        build(tmp_path / "source", tmp_path / "out", {"t": target})
    assert not (tmp_path / "out").exists()


def with_state(**changes):
    def change(folder):
        state = torch.load(folder / "model_1.pt")
        torch.save(
            state | {k.replace("_", "."): v for k, v in changes.items()}, folder / "model_1.pt"
        )

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: (folder / "model_1.pt").unlink(), "has 1 files"),
        (lambda folder: shutil.copy(folder / "model_1.pt", folder / "model_2.pt"), "has 3 files"),
        (lambda folder: os.truncate(folder / "model_1.pt", 999), "cut short"),
        (lambda folder: edit(folder / "config.json", sparse_threshold="low"), "not a number"),
        (with_state(fc1_bias=torch.zeros(128)), "must hold just"),
        (with_state(fc2_weight=torch.zeros(512, 128)), r"fc2.weight \(1024, R\)"),
        (with_state(fc1_weight=torch.full((128, 64), torch.nan)), "not finite"),
        (with_state(fc1_weight=Path()), "could run code.*state_dict"),
    ],
)
def test_faulty_predictors_are_refused(relu, tmp_path, change, message):
    given = save_exact_predictors(relu[0], tmp_path / "given", 0)
    change(tmp_path / "given")
    with pytest.raises(InputError, match=message):
        build(relu[0], tmp_path / "out", {"t": F16 | {"predictors": given}})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("value", "message"), [("-1e30", "own threshold"), ("-inf", "a number")])
def test_a_build_is_not_judged_by_another_threshold(relu, tmp_path, monkeypatch, value, message):
    monkeypatch.setenv(THRESHOLD_VARIABLE, value)
    with pytest.raises(InputError, match=message):
        build(relu[0], tmp_path, {"t": F16}, validate=True)


def test_a_wrong_setting_is_refused_before_any_work(relu, tmp_path, monkeypatch):
    import llama_cpp

    folders = {tmp_path: "has no libllama.so", Path(llama_cpp.__file__).parent / "lib": "not Power"}
    for folder, message in folders.items():
        monkeypatch.setenv(SETTING, str(folder))
        with pytest.raises(InputError, match=f"{message}.*BUILD_SHARED_LIBS"):
            build(relu[0], tmp_path / "out", {"t": F16}, validate=True)
    assert not (tmp_path / "out").exists()


def test_a_file_that_is_cut_short_or_of_other_weights_fails_validation(relu, tmp_path):
    other = tmp_path / "other"
    make_checkpoint(other, "llama3", config=RELU, ffn=1024)
    path = tmp_path / "out" / build(other, tmp_path / "out", {"t": F16})["targets"]["t"]["path"]
    resave(other, lambda tensors: {k: -v if "down" in k else v for k, v in tensors.items()})
    shutil.copy(path, tmp_path / "short.gguf")
    os.truncate(tmp_path / "short.gguf", path.stat().st_size - 100)
    flags = ("--source", other, "--samples", 4, "--context", 64, "--json")
    result = quantkiln("validate", path.parent, tmp_path / "short.gguf", *flags)
    whole, short = map(failed_checks, json.loads(result.stdout)["targets"].values())
    assert (result.returncode, "kld" in whole) == (1, True)
    assert "cut short" in short["engine"]


def test_init_offers_powerinfer_for_a_relu_model(relu, tmp_path):
    recipe = quantkiln("init", relu[0], cwd=tmp_path).stdout
    assert "{format: powerinfer, type: Q4_0}" in recipe
    assert "# No gguf" in recipe


def test_the_70b_is_planned_from_one_file_larger_than_memory(relu, tmp_path, monkeypatch):
    roomy = shutil.disk_usage(tmp_path)._replace(free=1 << 40)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: roomy)
    folder = tmp_path / "70b"
    folder.mkdir()
    for name in ("config.json", "tokenizer.model", "tokenizer_config.json"):
        shutil.copy(relu[0] / name, folder)
    edit(folder / "config.json", **RELU_70B, vocab_size=32000, max_position_embeddings=4096)
    write_hollow_weights(folder)
    checked = preflight(load_recipe("relullama-70b", folder, {})[1], Request(tmp_path / "out"))
    (plan,) = plan_json(checked)["targets"].values()
    (folder / "model.safetensors").unlink()
    assert plan["tensor_count"] == 883
    assert max(plan["building_memory_bytes"], plan["engine_memory_bytes"]) < 16e9


def test_a_predictor_no_better_than_chance_is_warned_of(relu, tmp_path, capsys):
    given = Path(save_exact_predictors(relu[0], tmp_path / "given"))
    state = torch.load(given / "model_1.pt")
    torch.save(state | {"fc2.weight": state["fc2.weight"].roll(1, 0)}, given / "model_1.pt")
    targets = {"shuffled": F16 | {"predictors": str(given)}, "trained": F16}
    manifest = build(relu[0], tmp_path / "out", targets, validate=True, calibration=TEXT)
    warning = "the predictors of 1 of 2 blocks (1) are no better than chance"
    assert warning in " ".join(manifest["targets"]["shuffled"]["warnings"])
    assert "chance" not in " ".join(manifest["targets"]["trained"]["warnings"])
    assert f"Warning: shuffled: On the calibration text, {warning}" in capsys.readouterr().err
    notes = [note for note in all_notes(Manifest(**manifest).targets) if "chance" in note]
    assert len(notes) == 1 and notes[0].startswith(f"shuffled: On the validation text, {warning}")


def test_predictors_past_the_break_even_are_warned_of(relu, tmp_path):
    given = Path(save_exact_predictors(relu[0], tmp_path / "given"))
    targets = {"t": F16 | {"predictors": str(given)}}
    for threshold, expected in ((-1e9, True), (1e9, False)):
        (given / "config.json").write_text(f'{{"sparse_threshold": {threshold}}}', "utf-8")
        record = build(relu[0], tmp_path / "out", targets, calibration=TEXT)["targets"]["t"]
        assert any("leave 100% of the neurons" in each for each in record["warnings"]) == expected
        assert any("no faster" in each for each in record["warnings"]) == expected
