"""These tests publish to a repository that already holds a published build."""

import json
import re
import shutil

import pytest

import pipelines
from tests.pipelines.publishing.test_publish import edit_manifest, publish
from tests.support.checkpoints import make_checkpoint, read, write
from tests.support.engines import LITTLE_TEXT
from tests.support.writable_hub import DROP_AFTER

pytestmark = pytest.mark.usefixtures("no_children")

TASKS = {"quiz": {"acc": 0.625}}


def build(source, output, **types):
    targets = {n: {"format": "gguf", "type": qtype, "method": "rtn"} for n, qtype in types.items()}
    pipelines.build({"source": source, "targets": targets, "validation": LITTLE_TEXT}, output)
    return output


@pytest.fixture(scope="module")
def built(tiny, tmp_path_factory, no_children):
    """Build one model three times, as on three machines. The last has another type for `a`."""
    home = tmp_path_factory.mktemp("republish")
    source = shutil.copytree(tiny, home / "final")
    build(source, home / "first", a="Q8_0")
    build(source, home / "second", b="f16")
    build(source, home / "retyped", a="Q5_0")
    return home


@pytest.fixture
def home(built, tmp_path):
    return shutil.copytree(built, tmp_path / "home")


def publish_build(folder, *flags, status=0):
    return publish(folder, "--repo", "me/x", *flags, status=status)


def hub_manifest(hub):
    return json.loads(hub.repos["me/x"].files["quantkiln.json"])


def set_source(folder, **keys):
    edit_manifest(folder, lambda manifest: manifest["source"].update(keys))


def test_a_model_from_another_folder_of_the_same_name_is_another_model(home, hub, tmp_path):
    make_checkpoint(tmp_path / "b" / "final", ffn=96)
    other = build(tmp_path / "b" / "final", tmp_path / "other", a="Q8_0")
    publish_build(home / "first")
    assert "holds another model, ./final" in publish_build(other, status=2)
    assert len(hub.repos["me/x"].commits) == 2
    publish_build(other, "--replace")


@pytest.mark.parametrize(
    ("keys", "status"),
    [
        ({"revision": "c1" * 20}, 0),
        ({"adapter": {"path": "me/lora", "revision": "c2" * 20}}, 0),
        ({"adapter": {"path": "/runs/final", "revision": None}}, 2),
    ],
)
def test_new_weights_are_the_same_model_only_under_the_same_hub_ids(home, hub, keys, status):
    terms = {"adapter_license": "mit"}
    for name in ("first", "retyped"):
        source = {"path": "me/base", "revision": "c0" * 20, "fingerprint": name, "licence": terms}
        set_source(home / name, **source | keys)
    publish_build(home / "first")
    publish_build(home / "retyped", status=status)


def test_no_modelfile_names_a_deleted_file(home, hub):
    def gguf_names():
        files = hub.repos["me/x"].files
        modelfiles = (text for path, text in files.items() if path.endswith("Modelfile"))
        referenced = sorted(re.match(r"FROM \./(.*)", text.decode())[1] for text in modelfiles)
        return referenced, sorted(path for path in files if path.endswith(".gguf"))

    for name in ("first", "second", "retyped"):
        publish_build(home / name)
        in_modelfiles, present = gguf_names()
        assert in_modelfiles == present
    assert len(present) == 2


@pytest.mark.parametrize("hashed", [True, False], ids=["hashed", "unhashed"])
@pytest.mark.parametrize("edited", ["template", "sampling"])
def test_a_target_of_other_source_files_is_not_kept(home, hub, hashed, edited):
    if not hashed:
        set_source(home / "first", content_sha256=None)
    publish_build(home / "first")
    if edited == "template":
        template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
        (home / "final" / "chat_template.jinja").write_text(template, "utf-8")
    else:
        path = home / "final" / "generation_config.json"
        write(path, (read(path) if path.exists() else {}) | {"do_sample": True, "temperature": 0.3})
    later = build(home / "final", home / "later", b="f16")
    assert "also holds a, built with another" in publish_build(later, status=2)
    assert len(hub.repos["me/x"].commits) == 2
    publish_build(later, "--replace")
    assert list(hub_manifest(hub)["targets"]) == ["b"]


def test_a_change_that_only_the_hash_shows_is_enough(home, hub):
    set_source(home / "first", content_sha256="of a template that differs only for tools")
    set_source(home / "second", content_sha256="of the present template")
    publish_build(home / "first")
    assert "also holds a, built with another" in publish_build(home / "second", status=2)


def test_a_target_that_was_published_with_no_hash_stays_if_nothing_differs(home, hub):
    set_source(home / "first", content_sha256=None)
    publish_build(home / "first")
    hub.faults["commit"] = [DROP_AFTER]
    publish_build(home / "second")
    assert list(hub_manifest(hub)["targets"]) == ["a", "b"]


@pytest.mark.parametrize(
    ("earlier", "stays"),
    [
        ({"tasks_sha256": "now"}, True),
        ({"tasks_sha256": "before"}, False),
        ({"tasks_sha256": None}, True),
        ({"tasks_sha256": None, "tasks": {"quiz": {"acc": 0.5}}}, False),
    ],
)
def test_scores_on_other_task_files_do_not_stay(home, hub, earlier, stays):
    edit_manifest(home / "first", lambda m: m["targets"]["a"].update(tasks=TASKS))
    set_source(home / "first", **{"tasks": TASKS} | earlier)
    set_source(home / "second", tasks=TASKS, tasks_sha256="now")
    publish_build(home / "first")
    publish_build(home / "second")
    assert hub_manifest(hub)["targets"]["a"].get("tasks") == (TASKS if stays else None)


@pytest.mark.parametrize("fewer_samples", [False, True])
def test_a_target_of_another_calibration_text_is_marked(home, hub, fewer_samples):
    def calibrate(manifest):
        ((name, record),) = manifest["targets"].items()
        record["calibration"] = record["validation"] | {"ids_sha256": name}
        record["calibration"]["samples"] *= 4 if fewer_samples and name == "a" else 1

    for name in ("first", "second"):
        edit_manifest(home / name, calibrate)
        publish_build(home / name)
    marked = b"a: built before the recipe changed" in hub.repos["me/x"].files["README.md"]
    assert marked != fewer_samples


def test_a_target_that_arrives_in_the_meantime_is_not_deleted(home, hub):
    publish_build(home / "first")
    repo = hub.repos["me/x"]
    theirs = repo.commits.pop()
    hub.faults["commit"] = [lambda: repo.commits.append(theirs)]
    assert "in the meantime" in publish_build(home / "second", status=2)
    publish_build(home / "second")
    assert list(hub_manifest(hub)["targets"]) == ["a", "b"]


def test_distillation_tokens_mark_only_the_kept_targets_that_were_distilled(tiny, tmp_path, hub):
    plain = {"format": "gguf", "type": "Q4_0"}
    first = {"plain": plain, "best": plain | {"type": "Q4_1", "effort": "best"}}
    for tokens, targets in {64: first, 128: {"later": plain | {"type": "Q5_0"}}}.items():
        recipe = {"source": str(tiny), "targets": targets, "validation": LITTLE_TEXT}
        recipe["calibration"] = LITTLE_TEXT | {"distillation_tokens": tokens}
        pipelines.build(recipe, tmp_path / str(tokens))
        publish_build(tmp_path / str(tokens))
    records = hub_manifest(hub)["targets"]
    assert [name for name, record in records.items() if "earlier_recipe" in record] == ["best"]
