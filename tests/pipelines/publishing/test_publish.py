"""These tests publish with the real huggingface_hub client, to a mock Hub on loopback."""

import hashlib
import json
import re
import shutil

import huggingface_hub
import numpy as np
import pytest
import yaml
from click.testing import CliRunner
from huggingface_hub import ModelCard

import pipelines
from pipelines import cli
from pipelines.publishing import changes
from pipelines.publishing.card import model_card
from pipelines.publishing.layout import Repository
from pipelines.report.privacy import redact_manifest
from pipelines.store.manifest import Manifest
from tests.support.checkpoints import TEXTS, make_checkpoint, read, write
from tests.support.command import quantkiln
from tests.support.engines import LITTLE_TEXT, engine_for
from tests.support.writable_hub import (
    DROP,
    DROP_AFTER,
    MIN_LFS_BYTES,
    SIGNATURE,
    TOKEN,
    Repo,
)

TARGETS = {
    "q8": {"format": "gguf", "type": "Q8_0", "method": "rtn"},
    "half": {"format": "gguf", "type": "f16"},
    "ort": {"format": "onnx", "type": "int8"},
    "ov": {"format": "openvino", "type": "int8", "method": "rtn"},
}
GGUF_FILES = {"Tiny-1.0-Q8_0.gguf", "Tiny-1.0-F16.gguf", "template", "params"}
GGUF_FILES |= {"Tiny-1.0-Q8_0.Modelfile", "Tiny-1.0-F16.Modelfile"}
COMMON_FILES = {".gitattributes", "README.md", "quantkiln.json", "LICENSE", "USE_POLICY.md"}
WRITE_ROUTES = {"create", "preupload", "batch", "put", "commit"}


@pytest.fixture(scope="module")
def built(tmp_path_factory, no_children):
    home = tmp_path_factory.mktemp("published") / "home of alice"
    source, text = home / "Tiny 1.0", home / "a <b>|`text.txt"
    make_checkpoint(source)
    (source / "README.md").write_bytes(b"\xef\xbb\xbf---\r\nlicense: Apache-2.0\r\n---\r\n# Tiny")
    (source / "LICENSE").write_text("The terms.", "utf-8")
    (source / "USE_POLICY.md").write_text("Be kind.", "utf-8")
    (source / "licence_server.py").write_text("", "utf-8")
    shutil.copy(TEXTS / "prose.txt", text)
    texts = dict.fromkeys(("calibration", "validation"), LITTLE_TEXT | {"text": text})
    recipe = {"source": source, "targets": TARGETS, "publish": {"repo": "me/{model}-{format}"}}
    manifest = pipelines.build(recipe | texts, home / "build")
    assert all(record["passed"] for record in manifest["targets"].values())
    return home / "build"


@pytest.fixture
def build(built, tmp_path):
    """Return a copy of the build that a test may change."""
    return shutil.copytree(built, tmp_path / "build")


def publish(folder, *flags, status=0):
    """Run the command, check its exit status and that no secret shows, and return its output."""
    result = CliRunner().invoke(
        cli.commands, ["publish", str(folder), *flags], catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    assert TOKEN not in result.output
    assert SIGNATURE not in result.output
    return result.output


def edit_manifest(build, edit):
    manifest = read(build / "manifest.json")
    edit(manifest)
    write(build / "manifest.json", manifest)


def same_logits(published, original):
    ids = list(range(3, 30))
    return np.array_equal(engine_for(published).score(ids), engine_for(original).score(ids))


def run_card_examples(repo, capsys):
    examples = re.findall(r"```python\n(.*?)```", repo.files["README.md"].decode(), re.DOTALL)
    for example in examples:
        exec(example, {})
        assert capsys.readouterr().out.strip()
    return len(examples)


def test_each_format_is_published_downloaded_and_loaded(built, hub, tmp_path, capsys):
    environment = {"HF_ENDPOINT": hub.address, "HF_HUB_DISABLE_XET": 1, "HF_HOME": tmp_path}
    result = quantkiln("publish", built, **environment)
    assert result.returncode == 0, result.stderr
    assert not re.search("[\r\x1b]", result.stdout + result.stderr)
    assert [len(repo.commits) for repo in hub.repos.values()] == [2, 2, 2]
    assert set(hub.repos["me/Tiny-1.0-gguf"].files) == COMMON_FILES | GGUF_FILES

    for name, record in read(built / "manifest.json")["targets"].items():
        repo = f"me/Tiny-1.0-{record['format']}"
        folder = huggingface_hub.snapshot_download(repo, local_dir=tmp_path / name)
        path = read(tmp_path / name / "quantkiln.json")["targets"][name]["path"]
        assert path == "." or record["format"] == "gguf"
        assert same_logits(f"{folder}/{path}", built / record["path"])
    assert sum(run_card_examples(repo, capsys) for repo in hub.repos.values()) == 2

    sent = [content for repo in hub.repos.values() for content in repo.files.values()]
    everything = b"\n".join([*sent, result.stdout.encode(), result.stderr.encode()])
    for private in ("alice", str(built.parents[2]), TOKEN, SIGNATURE):
        assert private.encode() not in everything


def test_one_repository_can_hold_every_format(built, hub, capsys):
    publish(built, "--repo", "https://huggingface.co/me/all", "--private")
    repo = hub.repos["me/all"]
    assert repo.private
    assert {path.split("/")[0] for path in repo.files} == COMMON_FILES | GGUF_FILES | {"ort", "ov"}
    assert run_card_examples(repo, capsys) == 2
    assert repo.files["Tiny-1.0-F16.Modelfile"].startswith(b"FROM ./Tiny-1.0-F16.gguf\nTEMPLATE")
    assert "<|im_end|>" in json.loads(repo.files["params"])["stop"]
    assert repo.files["template"] in repo.files["Tiny-1.0-F16.Modelfile"]


def test_large_files_are_identified_by_the_manifests_hashes(built, hub, monkeypatch):
    monkeypatch.setattr(changes, "MAX_BYTES_IN_GIT", MIN_LFS_BYTES)
    flags = ("--repo", "me/all", "--split-size", "110kB")
    publish(built, *flags)
    files = hub.repos["me/all"].files
    listed = json.loads(files["quantkiln.json"])["published"]
    large = [path for path in listed if len(files[path]) > MIN_LFS_BYTES]
    assert {"ort", "ov"} < {path.split("/")[0] for path in large}
    assert any("-00001-of-" in path for path in large)
    assert all(listed[path] == [hashlib.sha256(files[path]).hexdigest()] for path in large)
    assert "Up to date" in publish(built, *flags)


def test_the_card_has_the_scores_the_licence_and_the_recipe(built, hub):
    publish(built)
    text = hub.repos["me/Tiny-1.0-gguf"].files["README.md"].decode()
    card, record = ModelCard(text), read(built / "manifest.json")["targets"]["q8"]
    assert (card.data.license, card.data.base_model) == ("apache-2.0", None)
    metrics = {result.metric_name: result.metric_value for result in card.data.eval_results}
    assert metrics["Perplexity (q8)"] == pytest.approx(record["perplexity"])
    assert f"| {record['kld']:.4f} ± {record['kld_stderr']:.4f} |" in text
    assert "llama-cli -hf me/Tiny-1.0-gguf:Q8_0\nollama run hf.co/me/Tiny-1.0-gguf:Q8_0" in text
    assert r"scored on 4 sequences of 64 tokens; text: ./a \<b\>\|\`text.txt." in text
    recipe = yaml.safe_load(re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1])
    assert recipe["targets"] == {name: TARGETS[name] for name in ("q8", "half")}


@pytest.mark.parametrize(
    ("revision", "adapter", "expected"),
    [
        ("c0" * 20, None, ("me/base", "quantized")),
        ("c0" * 20, {"path": "me/lora", "revision": "c1" * 20}, ("me/lora", "quantized")),
        ("c0" * 20, {"path": "C:\\Users\\alice\\lora", "revision": None}, ("me/base", "finetune")),
        (None, None, (None, None)),
    ],
)
def test_the_base_model_is_named_only_if_it_is_on_the_hub(built, revision, adapter, expected):
    manifest = read(built / "manifest.json")
    manifest["source"] |= {"path": "me/base", "revision": revision, "adapter": adapter}
    manifest["source"]["name"] = '"; rm -r ~ #\n<script>'
    text = model_card(Repository("me/x", redact_manifest(Manifest(**manifest)), {}, []))
    assert (
        ModelCard(text).data.base_model,
        ModelCard(text).data.get("base_model_relation"),
    ) == expected
    assert not re.search("alice|<script>|rm -r", text)


def test_a_dry_run_shows_the_files_and_the_card_with_no_network(built, hub, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    output = publish(built, "--dry-run", "--repo", "me/all")
    assert hub.requests == []
    assert "needs a token" in publish(built, status=2)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    publish(built, "--repo", "me/all")
    files = hub.repos["me/all"].files
    assert files["README.md"].decode() in output
    assert all(f"  {path} " in output for path in files.keys() - {".gitattributes"})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m["targets"]["ort"].update(passed=False), "ort failed its checks"),
        (lambda m: m["targets"]["ort"]["checks"][0].update(passed=False), r"checks \(header\)"),
        (lambda m: m["targets"]["ort"].update(passed=None), "ort was not validated"),
        (lambda m: m["targets"].pop("ort"), "ort has not been built"),
        (
            lambda m: m["targets"]["ort"]["files"].update(LICENSE="0" * 64),
            "ort/LICENSE is missing, or has changed",
        ),
        (lambda m: m["targets"]["ort"]["files"].update(gone="0" * 64), "ort/gone is missing"),
    ],
)
def test_only_what_passed_and_is_unchanged_is_published(build, hub, edit, message):
    edit_manifest(build, edit)
    assert re.search(message, publish(build, status=2))
    assert hub.requests == []
    publish(build, "--only", "q8")
    assert list(hub.repos) == ["me/Tiny-1.0-gguf"]


def test_bad_input_is_refused_with_no_network(build, hub, tmp_path):
    for flags, message in [
        (["--repo", "name"], "write OWNER/NAME"),
        (["--repo", "me/{size}"], "write OWNER/NAME"),
        (["--repo", "me/a--b"], "cannot name a repository"),
        (["--only", "q4"], "Choose from: q8, half"),
        (["--split-size", "4bpw"], "is not a size"),
        (["--split-size", "1kB"], "Raise the split size"),
    ]:
        assert message in publish(build, *flags, status=2)
    assert "has no manifest.json" in publish(tmp_path / "absent", status=2)
    edit_manifest(build, lambda m: m["recipe"].pop("publish"))
    assert "Give --repo" in publish(build, status=2)
    edit_manifest(build, lambda m: m["targets"]["ort"]["files"].update({"../manifest.json": "0"}))
    assert "is not a manifest of this version" in publish(build, status=2)
    assert hub.requests == []


def test_a_large_file_is_split_and_the_engine_joins_it(built, hub, tmp_path):
    publish(built, "--only", "half", "--split-size", "110kB")
    files = hub.repos["me/Tiny-1.0-gguf"].files
    parts = sorted(path for path in files if path.endswith(".gguf"))
    assert parts[0] == f"Tiny-1.0-F16-00001-of-{len(parts):05}.gguf"
    assert len(parts) > 2
    assert max(len(files[part]) for part in parts) <= 110_000
    huggingface_hub.snapshot_download("me/Tiny-1.0-gguf", local_dir=tmp_path)
    assert same_logits(tmp_path / parts[0], built / "half")
    assert "Up to date" in publish(built, "--only", "half", "--split-size", "110kB")


def test_a_second_run_sends_nothing(built, hub):
    publish(built)
    hub.requests.clear()
    assert publish(built).count("Up to date") == 3
    assert not WRITE_ROUTES.intersection(hub.requests)


def test_only_our_own_stale_files_are_deleted(build, hub):
    theirs = {"README.md": b"Mine", "old-Q2_K.gguf": b"GGUF", "LICENSE": b"The terms."}
    theirs[".gitignore"] = b"Tiny-1.0-Q8_0.gguf"
    repo = hub.repos["me/all"] = Repo(commits=[theirs])
    assert "the model card is README.quantkiln.md" in publish(build, "--repo", "me/all")
    before = set(repo.files)
    publish(build, "--repo", "me/all", "--only", "q8")
    assert set(repo.files) == before

    theirs["ort/genai_config.json"] = b"edited on the Hub"
    repo.commits.append(repo.files | theirs)
    assert "has ort/genai_config.json, which" in publish(build, "--repo", "me/all", status=2)
    for name in ("half", "ort", "ov"):
        edit_manifest(build, lambda m, n=name: (m["targets"].pop(n), m["recipe"]["targets"].pop(n)))
    hub.received.clear()
    assert "holds ort, changed there" in publish(build, "--repo", "me/all", status=2)
    assert "deleted Tiny-1.0-F16.Modelfile" in publish(build, "--repo", "me/all", "--replace")
    ours = {"README.quantkiln.md", "quantkiln.json", "USE_POLICY.md", "Tiny-1.0-Q8_0.gguf"}
    assert repo.files.keys() == ours | {"Modelfile", "template", "params", *theirs}
    assert repo.files.items() >= theirs.items()
    assert hub.received == []


def test_access_to_every_repository_is_checked_before_any_upload(built, hub, monkeypatch):
    assert "answered 403 for you/x" in publish(built, "--repo", "you/x", status=2)
    hub.faults["access"] = [None, None, 403]
    assert "answered 403 for me/Tiny-1.0-openvino" in publish(built, status=2)
    hub.repos["me/open"] = Repo()
    assert "is public already" in publish(built, "--repo", "me/open", "--private", status=2)
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    assert "answered 401" in publish(built, status=2)
    assert (list(hub.repos), hub.waits) == (["me/open"], [])
    assert WRITE_ROUTES.intersection(hub.requests) == {"create"}


PUBLISH_ROUTES = ("access", "create", "info", "preupload", "batch", "put", "validate", "commit")


@pytest.mark.parametrize("route", PUBLISH_ROUTES)
def test_temporary_faults_are_retried_and_make_one_commit(built, hub, route):
    hub.faults[route] = [429, 503, DROP, DROP_AFTER]
    if route == "access":
        hub.repos["me/x"] = Repo()
    assert "Published" in publish(built, "--repo", "me/x", "--only", "q8")
    assert len(hub.waits) == 4
    assert len(hub.repos["me/x"].commits) == 2
    assert "Up to date" in publish(built, "--repo", "me/x", "--only", "q8")


@pytest.mark.parametrize("fault", [429, 503, DROP, 403])
@pytest.mark.parametrize("route", ["put", "commit"])
def test_a_persistent_fault_publishes_nothing_and_the_rest_is_sent_later(built, hub, route, fault):
    flags = ("--repo", "me/x", "--only", "q8", "--only", "half")
    successes = 1 if route == "put" else 0  # one file arrives, and must not be sent again
    hub.faults[route] = [None] * successes + [fault] * 20
    publish(built, *flags, status=2 if fault == 403 else 1)
    assert hub.requests.count(route) - successes == (1 if fault == 403 else 6)
    assert len(hub.repos["me/x"].commits) == 1
    assert hub.received
    hub.faults.clear()
    publish(built, *flags)
    assert len(hub.received) == len(set(hub.received)) == 2
    assert set(hub.repos["me/x"].files) == COMMON_FILES | GGUF_FILES


def test_a_commit_by_someone_else_in_the_meantime_is_kept(built, hub):
    repo = hub.repos["me/x"] = Repo()
    hub.faults["commit"] = [lambda: repo.commits.append({"README.md": b"Mine"})]
    publish(built, "--repo", "me/x", "--only", "q8")
    assert repo.files["README.md"] == b"Mine"
    assert {"README.quantkiln.md", "Tiny-1.0-Q8_0.gguf"} < repo.files.keys()


def test_a_licence_that_the_hub_does_not_know_is_explained(build, hub):
    edit_manifest(build, lambda m: m["source"].update(licence={"license": "mine"}))
    assert '"license" with value "mine" is not valid' in publish(build, "--only", "q8", status=2)
    assert not WRITE_ROUTES.intersection(hub.requests)


def test_a_target_from_before_the_recipe_changed_is_refused(tiny, tmp_path, no_children):
    recipe = {"source": tiny, "targets": dict.fromkeys("ab", TARGETS["half"])}
    pipelines.build(recipe | {"validation": LITTLE_TEXT}, tmp_path)
    recipe["validation"] = LITTLE_TEXT | {"max_kld": 0.01}
    pipelines.build(recipe, tmp_path, only=["b"])
    flags = ("--repo", "me/x", "--dry-run")
    assert "a was built before the recipe changed" in publish(tmp_path, *flags, status=2)
    pipelines.build(recipe, tmp_path, only=["a"])
    assert "max_kld: 0.01" in publish(tmp_path, *flags)


def build_elsewhere(built, output, name, **validation):
    """Build one target again in a new folder, as on another machine."""
    recipe = read(built / "manifest.json")["recipe"]
    recipe |= {"targets": {name: TARGETS[name]}, "validation": recipe["validation"] | validation}
    pipelines.build(recipe, output / name)
    return output / name


def test_targets_are_added_to_a_repository_one_by_one(built, hub, tmp_path, capsys):
    for name in ("ort", "q8", "ov", "half", "q8"):
        publish(build_elsewhere(built, tmp_path, name), "--repo", "me/all")
    repo = hub.repos["me/all"]
    record = json.loads(repo.files["quantkiln.json"])
    assert {name: target["path"] for name, target in record["targets"].items()} == {
        "ort": ".",
        "q8": "Tiny-1.0-Q8_0.gguf",
        "ov": "ov",
        "half": "Tiny-1.0-F16.gguf",
    }
    assert record["published"].keys() == repo.files.keys() - {".gitattributes", "quantkiln.json"}
    assert run_card_examples(repo, capsys) == 2
    assert "Up to date" in publish(tmp_path / "q8", "--repo", "me/all")
    publish(tmp_path / "half", "--repo", "me/all", "--replace")
    assert set(repo.files) == COMMON_FILES | {
        "Tiny-1.0-F16.gguf",
        "Modelfile",
        "template",
        "params",
    }


def test_a_target_with_a_folder_of_its_own_files_stays(build, hub):
    file = "additional_chat_templates/tool_use.jinja"
    (build / "ort" / file).parent.mkdir()
    (build / "ort" / file).write_bytes(b"{{ tools }}")
    hashes = {file: hashlib.sha256(b"{{ tools }}").hexdigest()}
    edit_manifest(build, lambda m: m["targets"]["ort"]["files"].update(hashes))
    for name in ("ort", "q8"):
        publish(build, "--repo", "me/all", "--only", name)
    assert f"ort/{file}" in hub.repos["me/all"].files


def test_a_target_that_was_scored_on_other_text_is_not_added(built, hub, tmp_path):
    publish(built, "--repo", "me/all", "--only", "q8")
    other = build_elsewhere(built, tmp_path, "half", samples=2)
    assert "scored on other text" in publish(other, "--repo", "me/all", status=2)
