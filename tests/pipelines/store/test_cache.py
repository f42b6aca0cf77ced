"""These tests check what a build reuses, and what it computes again."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from converters.checkpoint.source import Source
from pipelines.building import calibration
from pipelines.quantizing import blocks, generation
from pipelines.store import cache as stored
from pipelines.store import hashes as code
from tests.support.checkpoints import ROOT, TEXTS, edit, make_checkpoint, read, resave
from tests.support.command import LITTLE, quantkiln
from tests.support.engines import LITTLE_TEXT, build

pytestmark = pytest.mark.usefixtures("no_children", "cache")

Q4_0, MIX = {"format": "gguf", "type": "Q4_0"}, {"format": "gguf", "size": "7bpw"}
QUANTIZING = {"Quantizing blocks with gptq", "Quantizing the head with gptq"}


@pytest.fixture
def steps(capsys):
    """Return a function that lists the steps that have run since it was last called."""

    def done():
        lines = capsys.readouterr().err.splitlines()
        return {line.partition(": done")[0] for line in lines if ": done" in line}

    return done


def validating(name):
    return {f"Validating {name}", f"Comparing {name} with the source"}


def hashes(manifest):
    return {name: record["files"] for name, record in manifest["targets"].items()}


def test_an_unchanged_rerun_does_nothing_even_from_a_moved_source(folder, tmp_path, steps):
    first = build(folder, tmp_path / "out", {"a": MIX}, validate=True)
    assert len(steps()) == 11
    moved = shutil.copytree(folder, tmp_path / "moved" / folder.name)
    for source in (folder, moved):
        again = build(source, tmp_path / "out", {"a": MIX}, validate=True)
        assert (steps(), again["targets"]) == (set(), first["targets"])


def test_a_new_target_reuses_the_statistics(tiny, tmp_path, steps):
    build(tiny, tmp_path, {"a": MIX}, validate=True)
    steps()
    build(tiny, tmp_path, {"a": MIX, "b": {"format": "onnx", "size": "7bpw"}}, validate=True)
    new = {"Trying the tokenizer for onnx", "Estimating each type's KLD", "Writing b"}
    assert steps() == {*new, *QUANTIZING, *validating("b")}


def test_a_changed_text_redoes_only_what_depends_on_it(tiny, tmp_path, steps):
    texts = {use: tmp_path / f"{use}.txt" for use in ("calibration", "validation")}
    sections = {use: LITTLE_TEXT | {"text": str(path)} for use, path in texts.items()}

    def steps_with(**kinds):
        for use, kind in kinds.items():
            shutil.copy(TEXTS / f"{kind}.txt", texts[use])
        targets = {"a": Q4_0, "b": Q4_0 | {"method": "rtn"}}
        build(tiny, tmp_path / "out", targets, validate=True, **sections)
        return steps()

    steps_with(calibration="prose", validation="code")
    assert steps_with(calibration="dialogue") == {*QUANTIZING, "Writing a", *validating("a")}
    assert steps_with(validation="prose") == {
        "Scoring the source",
        *validating("a"),
        *validating("b"),
    }


def test_changed_weights_or_settings_are_never_missed(folder, tmp_path):
    def built(**options):
        return hashes(build(folder, tmp_path / "out", {"a": Q4_0 | options}))

    resave(folder, dict)
    seen, times = [built()], (folder / "model.safetensors").stat()
    resave(folder, lambda tensors: {name: 1.1 * tensor for name, tensor in tensors.items()})
    os.utime(folder / "model.safetensors", ns=(times.st_atime_ns, times.st_mtime_ns))
    seen.append(built())
    edit(folder / "config.json", rope_theta=500)
    seen.append(built())
    edit(folder / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    seen += [built(), built(method="awq")]
    assert len(set(map(str, seen))) == 5


@pytest.fixture
def add_module(tmp_path, monkeypatch):
    """Make the keys hash a copy of the source, and return a function that adds a module to it."""
    root = tmp_path / "code"
    for name in ("pipelines", "converters", "quantizers"):
        shutil.copytree(ROOT / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(code, "ROOT", root)

    def forget():
        code.code_version.cache_clear()
        code.build_version.cache_clear()

    def add(subpackage):
        assert (root / subpackage).is_dir()
        (root / subpackage / "new").mkdir()
        (root / subpackage / "new" / "module.py").write_text("", "utf-8")
        forget()

    yield add
    forget()


@pytest.fixture
def always_distilled(monkeypatch):
    monkeypatch.setattr("quantizers.distillation.training.MAX_BITS", 16)


@pytest.mark.usefixtures("always_distilled")
def test_an_edit_repeats_only_the_work_that_its_code_can_change(tiny, tmp_path, steps, add_module):
    def steps_after(*subpackages):
        for subpackage in subpackages:
            add_module(subpackage)
        build(tiny, tmp_path / "out", {"a": MIX | {"effort": "best"}})
        return steps()

    everything = steps_after()
    front_ends = [f"pipelines/{name}" for name in ("cli", "publishing", "report", "serving")]
    assert steps_after(*front_ends) == set()
    quick = {"Trying the tokenizer for gguf", "Checking the weights", "Scoring the source"}
    for subpackage in ("converters/checkpoint", "pipelines/building"):
        assert steps_after(subpackage) == {*quick, "Writing a"}
    for subpackage in ("quantizers", "pipelines/quantizing", "pipelines/store"):
        assert steps_after(subpackage) == everything > QUANTIZING


def test_an_edit_that_changes_how_weights_are_read_is_not_missed(
    tiny, tmp_path, monkeypatch, steps, add_module
):
    before, read_weight = hashes(build(tiny, tmp_path / "out", {"a": Q4_0})), Source.weight
    steps()
    monkeypatch.setattr(Source, "weight", lambda self, name: 2 * read_weight(self, name))
    add_module("converters/checkpoint")
    assert hashes(build(tiny, tmp_path / "out", {"a": Q4_0})) != before
    assert steps() > QUANTIZING


def test_only_the_package_that_their_keys_cover_computes_the_long_kinds():
    kinds = "|".join(stored.QUANTIZATION_KINDS)
    users = {
        path.parent.name
        for path in (ROOT / "pipelines").rglob("*.py")
        if re.search(rf'cache,\s+"({kinds})"', path.read_text("utf-8"))
    }
    assert users == {"quantizing"}


# With gptq, the first checkpoint after a block is the quantized stream's. The float stream's is
# then still a block behind.
@pytest.mark.parametrize(
    ("method", "last_part", "block"),
    [
        ("gptq", "part-2-0", 2),
        ("gptq", "state-3", 2),
        ("awq", "part-2-0", 2),
        ("awq", "state-3", 3),
    ],
)
def test_a_build_resumes_from_its_last_block(
    tmp_path, monkeypatch, cache, capsys, method, last_part, block
):
    make_checkpoint(tmp_path / "model", blocks=4)
    monkeypatch.setattr(blocks, "STATE_SECONDS", 0)
    arguments = (tmp_path / "model", tmp_path / "out", {"a": Q4_0 | {"method": method}})
    unbroken = hashes(build(*arguments))
    for path in (cache, tmp_path / "out"):
        shutil.rmtree(path)

    def stop_after(folder, name, write):
        path = stored.store_part(folder, name, write)
        if name == last_part and folder.parent.name == "blocks":
            raise KeyboardInterrupt
        return path

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pipelines.store.cached_tensors.store_part", stop_after)
        build(*arguments)
    assert hashes(build(*arguments)) == unbroken
    assert f"Resuming after block {block} of 4" in capsys.readouterr().err


def test_the_models_own_text_resumes_from_its_last_batch(tiny, tmp_path, monkeypatch, cache):
    monkeypatch.setattr("quantizers.model.sampling.CACHE_BYTES", 1)
    monkeypatch.setattr(calibration, "built_in_ids", lambda *_: [])
    unbroken = hashes(build(tiny, tmp_path / "first", {"a": Q4_0}))
    for path in cache.glob("calibration/*/part-[23].*"):
        path.unlink()
    calls, sample = [], generation.sample
    monkeypatch.setattr(generation, "sample", lambda *a: calls.append(1) or sample(*a))
    assert hashes(build(tiny, tmp_path / "second", {"a": Q4_0})) == unbroken
    assert len(calls) == 2


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-2] + bytes([b[-2] ^ 1, b[-1]])])
@pytest.mark.usefixtures("always_distilled")
def test_damaged_entries_are_computed_again(tiny, tmp_path, cache, damage, monkeypatch):
    monkeypatch.setattr(calibration, "built_in_ids", lambda *_: [])  # so that the model writes
    targets = {"a": MIX | {"effort": "best"}}
    first = build(tiny, tmp_path / "first", targets, validate=True)
    parts = list(cache.glob("*/*/*"))
    assert {path.parent.parent.name for path in parts} == stored.KINDS.keys() - {"predictors"}
    for path in parts:
        (tmp_path / "damaged").write_bytes(damage(path.read_bytes()))
        (tmp_path / "damaged").replace(path)
    second = build(tiny, tmp_path / "second", targets, validate=True)
    assert hashes(second) == hashes(first)
    assert second["targets"]["a"]["kld"] == first["targets"]["a"]["kld"]


def test_two_builds_share_a_cache_and_the_work(tiny, tmp_path):
    (tmp_path / "r.yaml").write_text(
        yaml.safe_dump({"source": str(tiny), "targets": {"a": MIX}}), "utf-8"
    )

    def run(output):
        return quantkiln(
            "build", "r.yaml", "--output", output, "--no-validate", *LITTLE, cwd=tmp_path
        )

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(run, "12"))
    assert [result.returncode for result in results] == [0, 0]
    assert (
        "".join(result.stderr for result in results).count("Quantizing blocks with gptq: done") == 1
    )
    assert hashes(read(tmp_path / "1/manifest.json")) == hashes(read(tmp_path / "2/manifest.json"))


def test_pruning_keeps_the_latest_the_busy_and_what_is_not_ours(cache):
    for age in range(3):
        with stored.entry(cache, "blocks", age) as folder:
            stored.store_part(folder, "part", lambda path: path.write_bytes(bytes(1000)))
        os.utime(folder, (1e9 - age,) * 2)
    latest = stored.entries(cache)[0]
    (cache / "blocks" / "mine").mkdir()
    assert "3.0 kB" in quantkiln("cache").stdout.splitlines()[-1]
    assert "1.0 kB" in quantkiln("cache", "--keep", "1.5 kB").stdout.splitlines()[-1]
    assert stored.entries(cache) == [latest]
    with stored.entry(cache, "head", 0) as busy:
        quantkiln("cache", "--prune")
        assert [entry.folder for entry in stored.entries(cache)] == [busy]
    assert (cache / "blocks" / "mine").is_dir()
