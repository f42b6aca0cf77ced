"""No build and no pruning deletes what passed, another model's files, or the user's."""

import shutil

import pytest

import pipelines
from pipelines import InputError
from pipelines.building import builder
from pipelines.planning.preflight import preflight
from pipelines.planning.request import Request
from pipelines.recipe.reading import load_recipe
from pipelines.store import cache as stored
from pipelines.store.manifest import MANIFEST
from tests.pipelines.building.test_faults import contents
from tests.pipelines.publishing.test_publish import publish
from tests.support.checkpoints import read, resave, write
from tests.support.engines import LITTLE_TEXT, build, failed_checks, visible

pytestmark = pytest.mark.usefixtures("no_children")

F16, Q8_0 = {"format": "gguf", "type": "f16"}, {"format": "gguf", "type": "Q8_0", "method": "rtn"}
STRICT = LITTLE_TEXT | {"max_kld": 1e-12}
DRY = ("--repo", "me/x", "--dry-run")


@pytest.fixture(scope="module")
def good(tiny, tmp_path_factory, no_children):
    folder = tmp_path_factory.mktemp("good")
    assert build(tiny, folder, {"a": F16}, validate=True)["targets"]["a"]["passed"]
    return folder


@pytest.fixture
def out(good, tmp_path):
    return shutil.copytree(good, tmp_path / "out")


def retrain(folder):
    resave(folder, lambda tensors: {name: 1.1 * tensor for name, tensor in tensors.items()})


def test_a_target_that_fails_leaves_the_one_that_passed(tiny, good, out):
    record = build(tiny, out, {"a": Q8_0}, validate=True, validation=STRICT)["targets"]["a"]
    assert (list(failed_checks(record)), record["path"]) == (["kld"], None)
    assert contents(out) == contents(good)


def test_so_does_one_that_fails_only_its_baseline(tiny, good, out, tmp_path):
    before = read(good / "manifest.json")
    before["targets"]["a"]["kld"] = -1
    write(tmp_path / "before.json", before)
    recipe = {"source": tiny, "targets": {"a": Q8_0}, "validation": LITTLE_TEXT}
    record = pipelines.build(recipe, out, baseline=tmp_path / "before.json")["targets"]["a"]
    assert list(failed_checks(record)) == ["baseline"]
    assert contents(out) == contents(good)


def test_unchanged_files_that_now_fail_stay_but_are_not_published(tiny, good, out):
    build(tiny, out, {"a": F16}, validate=True, validation=STRICT)
    assert contents(out / "a") == contents(good / "a")
    assert "a failed its checks (kld)" in publish(out, *DRY, status=2)


def test_no_validate_keeps_a_verdict_and_sets_files_that_passed_aside(tiny, good, out):
    assert build(tiny, out, {"a": F16}) == read(good / MANIFEST)
    build(tiny, out, {"a": F16}, validation=STRICT)
    assert "before the recipe changed" in publish(out, *DRY, status=2)

    (out / "a" / "notes.txt").write_text("mine", "utf-8")
    assert build(tiny, out, {"a": Q8_0})["targets"]["a"]["passed"] is None
    assert contents(out / "a.old-1") == contents(good / "a")
    assert visible(out / "a") == ["Modelfile", "model-Q8_0.gguf", "notes.txt"]
    build(tiny, out, {"a": F16})
    assert not (out / "a.old-2").exists()


def test_an_outdated_folder_is_never_deleted(tiny, good, out):
    assert list(build(tiny, out, {"b": F16})["outdated"]) == ["a"]
    build(tiny, out, {"a": Q8_0}, validate=True, validation=STRICT)
    assert contents(out / "a") == contents(good / "a")
    assert build(tiny, out, {"a": Q8_0}, validate=True)["targets"]["a"]["passed"]
    assert contents(out / "a.old-1") == contents(good / "a")


def test_new_weights_at_one_address_replace_the_old_only_if_they_pass(folder, out):
    build(folder, out, {"a": F16}, validate=True)  # the same weights, moved
    before, before_files = contents(out), contents(out / "a")
    retrain(folder)
    build(folder, out, {"a": F16}, validate=True, validation=STRICT)
    assert contents(out) == before
    files = build(folder, out, {"a": F16}, validate=True)["targets"]["a"]["files"]
    assert contents(out / "a") == files != before_files
    assert visible(out) == ["a", "manifest.json", "report.html"]


def planned(source, output):
    _, recipe = load_recipe({"source": source, "targets": {"b": F16}}, None, {})
    return preflight(recipe, Request(output, validate=False))


def test_another_model_is_refused_at_planning_until_the_folders_are_gone(folder, good, out):
    retrain(folder)
    with pytest.raises(InputError, match=r"holds a build of another model.*there: a\.$"):
        planned(folder, out)
    assert contents(out) == contents(good)
    shutil.rmtree(out / "a")
    assert list(build(folder, out, {"a": F16})["targets"]) == ["a"]


def test_the_base_alone_is_another_model_than_with_an_adapter(tiny, out):
    manifest = read(out / MANIFEST)
    manifest["source"] |= {"adapter": {"path": "me/lora", "revision": "c0"}, "fingerprint": "0"}
    write(out / MANIFEST, manifest)
    with pytest.raises(InputError, match=r"another model, .* with me/lora"):
        planned(tiny, out)


def test_a_model_that_came_there_after_planning_is_refused_too(folder, good, tmp_path):
    retrain(folder)
    plan = planned(folder, tmp_path / "out")
    shutil.copytree(good, tmp_path / "out")
    with pytest.raises(InputError, match="another model"):
        builder.run_locally(plan)


def test_pruning_deletes_nothing_that_only_looks_like_an_entry(tmp_path):
    with stored.entry(tmp_path, "validation", 0) as ours:
        stored.store_part(ours, "json", lambda path: path.write_text("1", "utf-8"))
    with stored.entry(tmp_path, "blocks", 0) as killed:
        pass
    killed.with_suffix(".lock").touch()
    (killed / "draft").mkdir()
    (killed / "draft" / "block-0").write_text("half", "utf-8")
    theirs = [ours / "notes.txt"] + [
        tmp_path / "validation" / (digit * 32) / name
        for digit, name in {"a": "labels.csv", "b": f"json.{'0' * 32}", "c": "draft/a.txt"}.items()
    ]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine", "utf-8")
    assert sorted(entry.size for entry in stored.entries(tmp_path)) == [1, 4]
    stored.prune(tmp_path, 0)
    left = [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock"]
    assert sorted(left) == sorted(theirs)
    assert not killed.exists()
