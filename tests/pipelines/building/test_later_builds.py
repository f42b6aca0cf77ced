"""These tests check which targets stay current, and which settings hold, in a later build."""

import re
import shutil

import pytest

import pipelines
from pipelines import InputError
from pipelines.planning import text_split
from pipelines.report.scorecard import all_notes
from pipelines.store.manifest import MANIFEST, Manifest
from tests.support.checkpoints import TEXTS, read, write
from tests.support.engines import LITTLE_TEXT, build, failed_checks

pytestmark = pytest.mark.usefixtures("no_children")

Q4_0, F16 = {"format": "gguf", "type": "Q4_0"}, {"format": "gguf", "type": "f16"}


def prepend(path, text):
    path.write_bytes(text.encode() + (path.read_bytes() if path.exists() else b""))


def edit_template(folder):
    path = folder / "tokenizer_config.json"
    if (own_file := folder / "chat_template.jinja").exists():
        return prepend(own_file, "Arr! ")
    return write(path, read(path) | {"chat_template": "Arr! " + read(path)["chat_template"]})


EDITS = {
    "template": edit_template,
    "sampling": lambda folder: write(
        folder / "generation_config.json", {"do_sample": True, "temperature": 0.3}
    ),
    "licence": lambda folder: prepend(folder / "LICENSE", "New terms."),
    "calibration text": lambda folder: prepend(folder / "calibration.txt", "Once more. "),
    "validation text": lambda folder: prepend(folder / "validation.txt", "Once more. "),
}


@pytest.fixture
def out(folder, tmp_path):
    texts = {}
    for section, kind in (("calibration", "prose"), ("validation", "code")):
        path = shutil.copy(TEXTS / f"{kind}.txt", folder / f"{section}.txt")
        texts[section] = LITTLE_TEXT | {"text": str(path)}
    build(folder, tmp_path / "out", {"first": Q4_0}, validate=True, **texts)
    return tmp_path / "out"


def published(out):
    return pipelines.publish(out, "me/x", dry_run=True)["me/x"]


@pytest.mark.parametrize("edit", EDITS)
def test_a_target_whose_input_changed_is_not_published(folder, out, edit):
    EDITS[edit](folder)
    pipelines.build(folder, out, to="gguf:f16")
    with pytest.raises(InputError, match="first was built before"):
        published(out)


def test_a_target_stays_current_when_only_addresses_change(folder, out, tmp_path):
    moved = shutil.copytree(folder, tmp_path / "elsewhere" / folder.name)
    texts = {f"{key}.text": str(moved / f"{key}.txt") for key in ("calibration", "validation")}
    pipelines.build(moved, out, to="gguf:f16", overrides=texts)
    assert sum(file.endswith(".gguf") for file in published(out)) == 2


def test_a_target_that_the_recipe_now_describes_otherwise_is_stale_until_it_is_built(
    tiny, tmp_path
):
    recipe = {"source": tiny, "validation": LITTLE_TEXT, "method": "rtn"}
    pipelines.build(recipe | {"targets": {"a": Q4_0}}, tmp_path)
    recipe["targets"] = {"a": Q4_0 | {"type": "Q8_0"}, "b": F16}
    assert pipelines.build(recipe, tmp_path, only="b")["targets"]["a"]["earlier_recipe"]
    pipelines.build(recipe, tmp_path, only="a")
    assert any(file.endswith("Q8_0.gguf") for file in published(tmp_path))


def test_a_build_tokenizes_its_calibration_text_once(folder, out, monkeypatch):
    calls, real = [], text_split.text_sequences
    monkeypatch.setattr(text_split, "text_sequences", lambda *a: calls.append(a) or real(*a))
    manifest = pipelines.build(folder, out, to="gguf:Q4_1,Q5_0", validate=False)
    assert len(calls) == 1
    assert "earlier_recipe" not in manifest["targets"]["first"]


@pytest.mark.parametrize("moved", [False, True])
def test_a_later_line_keeps_every_setting_of_its_folder(folder, tmp_path, hub, moved):
    recipe = {
        "source": {"path": folder, "name": "Mine", "chat_template": "{{ messages[-1].content }}"},
        "method": "rtn",
        "calibration": {"samples": 2},
        "validation": LITTLE_TEXT | {"max_kld": 0.7},
        "publish": {"private": True, "repo": "me/secret"},
        "targets": {"first": F16},
    }
    before = pipelines.build(recipe, out := tmp_path / "out")["recipe"]
    source = folder.rename(tmp_path / "moved") if moved else folder
    after = pipelines.build(source, out, to="gguf:Q8_0")["recipe"]
    assert after.pop("targets")["gguf-q8_0"]["method"] == "rtn"
    before["source"]["path"] = str(source)
    assert after | {"targets": before["targets"]} == before
    pipelines.publish(out)
    assert hub.repos["me/secret"].private

    changed = pipelines.build(source, out, to="gguf:Q8_0", overrides={"publish.private": False})
    assert changed["recipe"]["publish"] == before["publish"] | {"private": False}


def stopped(monkeypatch, *arguments, **options):
    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pipelines.run.run_locally", interrupt)
        pipelines.build(*arguments, **options)


@pytest.mark.parametrize("how", ["a stopped line", "an edit"])
def test_a_later_line_keeps_what_only_the_recipe_file_says(tiny, tmp_path, monkeypatch, how):
    line = {"output": tmp_path, "to": "gguf:f16", "validate": False}
    if how == "an edit":
        pipelines.build(tiny, **line)
        (path,) = tmp_path.glob("*.yaml")
        path.write_bytes(path.read_bytes() + b"publish: {private: true}\n")
    else:
        stopped(monkeypatch, tiny, overrides={"publish.private": True}, **line)
    assert pipelines.build(tiny, **line)["recipe"]["publish"]["private"]


def test_a_stopped_build_makes_a_folder_private_but_never_public(tiny, tmp_path, monkeypatch):
    recipe = {"source": tiny, "targets": {"a": F16}}
    pipelines.build(recipe, tmp_path, validate=False)
    for private in (True, False):
        stopped(monkeypatch, recipe | {"publish": {"private": private}}, tmp_path)
        assert read(tmp_path / MANIFEST)["recipe"]["publish"]["private"]


def test_a_target_that_is_named_again_keeps_its_keys(tiny, tmp_path):
    keys = {"method": "rtn", "kld_limit": 0.9, "tensors": {"head": "F16"}}
    overrides = {f"targets.gguf-q4_0.{key}": value for key, value in keys.items()}
    pipelines.build(tiny, tmp_path, to="gguf:Q4_0", overrides=overrides, validate=False)
    targets = pipelines.plan(tiny, tmp_path, to="gguf:Q4_0,Q8_0")["targets"]
    assert keys.items() <= targets["gguf-q4_0"]["settings"].items()
    assert targets["gguf-q8_0"]["settings"]["method"] == "gptq"


def test_private_holds_though_the_build_that_set_it_failed(tiny, tmp_path):
    build(tiny, tmp_path, {"a": F16}, validate=True)
    strict = Q4_0 | {"method": "rtn", "kld_limit": 1e-9}
    build(tiny, tmp_path, {"a": strict}, validate=True, publish={"private": True})
    manifest = read(tmp_path / MANIFEST)
    assert manifest["targets"]["a"]["passed"]
    assert manifest["recipe"]["publish"]["private"]


def test_a_sound_file_over_its_limit_is_told_a_limit_for_that_target_alone(tiny, tmp_path):
    settings = {"method": "rtn", "validation": LITTLE_TEXT | {"max_kld": 1e-3}}
    line = {"output": tmp_path, "to": "gguf:Q4_0,Q4_1"}
    first = pipelines.build(tiny, overrides=settings, **line)
    notes = "\n".join(all_notes(Manifest(**first).targets))
    key, limit = re.search(r"--set (targets\.gguf-q4_0\.kld_limit)=(\S+)", notes).groups()
    fixed = pipelines.build(tiny, overrides={key: float(limit)}, **line)["targets"]
    assert [list(failed_checks(record)) for record in fixed.values()] == [[], ["kld"]]
    assert fixed["gguf-q4_0"]["inputs_sha256"] == first["targets"]["gguf-q4_0"]["inputs_sha256"]
