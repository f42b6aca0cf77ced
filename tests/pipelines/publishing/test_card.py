"""What is published must have no private file or local path, and must state the right licence."""

import json
import re
import shutil

import pytest
from click.testing import CliRunner
from huggingface_hub import ModelCard

from converters import child
from converters.checkpoint.licence import licence_names
from pipelines import cli
from pipelines.inputs.licence import licence_terms
from pipelines.publishing.obligations import OBLIGATIONS, find_obligations
from pipelines.report.privacy import redact_manifest
from pipelines.store.hashes import file_hash
from pipelines.store.manifest import Manifest
from tests.pipelines.publishing.test_publish import edit_manifest, publish
from tests.support.checkpoints import SHARED, TEXTS, need_shared, read, write
from tests.support.engines import LITTLE_TEXT, build

pytestmark = pytest.mark.usefixtures("no_children")

F16 = {"format": "gguf", "type": "f16"}
PRIVATE_FILES = ["drivers license scan.pdf", "license_key.txt", "Notice of termination.docx"]


def declare_licence(folder, licence):
    folder.mkdir(exist_ok=True)
    (folder / "README.md").write_text(
        f"---\nlicense: {licence}\n---\n" if licence else "# No key", "utf-8"
    )
    return folder


@pytest.fixture(scope="module")
def built(tiny, tmp_path_factory, no_children):
    home = tmp_path_factory.mktemp("card")
    source = declare_licence(shutil.copytree(tiny, home / "model"), "apache-2.0")
    for name in ("LICENSE", *PRIVATE_FILES):
        (source / name).write_text("Some text.", "utf-8")
    build(source, home / "out", {"a": F16}, validate=True)
    return home / "out"


@pytest.fixture
def out(built, tmp_path):
    return shutil.copytree(built, tmp_path / "out")


@pytest.fixture
def published(out, hub):
    """Return a function that publishes `out`, and returns the files as text, and the output."""

    def run(repo="me/x", *flags):
        output = publish(out, "--repo", repo, *flags)
        files = hub.repos[repo].files
        return {name: data.decode(errors="replace") for name, data in files.items()}, output

    return run


def add_file(out, target, name, text):
    """Add a file to a target, as if the build had copied it from the source."""
    path = out / target / name
    path.write_text(text, "utf-8")
    edit_manifest(out, lambda m: m["targets"][target]["files"].update({name: file_hash(path)}))


def dry_run(out, *flags, status=0):
    return publish(out, "--repo", "me/x", "--dry-run", *flags, status=status)


def test_only_whole_names_are_licence_files(built):
    assert sorted(p.name for p in (built / "a").iterdir()) == [
        "LICENSE",
        "Modelfile",
        "model-f16.gguf",
    ]
    licences = ["LICENSE-MODEL", "License.txt", "MODEL_LICENSE_AGREEMENT.txt", "adapter-NOTICE"]
    others = ["license.pdf", "license.key", "my license.txt", "notice 2024.md", "LICENSE-KEY"]
    assert licence_names(others + licences) == licences


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            "Load model from /home/a b/out/a/model.onnx failed",
            "Load model from ./model.onnx failed",
        ),
        ("no file '/srv/x/y.gguf', nor \"/srv/z/w\"", "no file './y.gguf', nor \"./w\""),
        (r"at C:\Users\a b\m.xml:3", "at ./m.xml:3"),
        (r"at \\nas\share\m.xml", "at ./m.xml"),
        ("failed:/opt/lib/x.cc:12 file:///srv/a/b", "failed:./x.cc:12 file:./b"),
        ("me/alice/out/a/model.onnx is cut", "./a/model.onnx is cut"),
        ("/data/a: b /tiny/config.json is odd", "./tiny/config.json is odd"),
        (
            "hf://datasets/a/b@refs/c/d/e.txt, me/model, 3 tokens/s, </s></s>, q/k/v/o, a / b / c",
            None,
        ),
    ],
)
def test_paths_in_messages_are_redacted(built, message, expected):
    source = {"path": "/data/a: b /tiny", "warnings": [message], "replies": {"?": "/usr/bin/env"}}
    manifest = read(built / "manifest.json")
    source = manifest["source"] = manifest["source"] | source
    assert redact_manifest(Manifest(**manifest)).source.plain() == source | {
        "path": "./tiny",
        "warnings": [expected or message],
    }


@pytest.mark.parametrize(
    ("prose", "expected"),
    [
        ("It speaks English/French/German/Spanish and C++/Python/Java/Go.", None),
        ("Add /think and/or /no_think, and post to /v1/chat/completions.", None),
        ("Tuned from /nas/a b/base (and C:\\Users\\a b\\lora).", "Tuned from ./base (and ./lora)."),
    ],
)
def test_only_paths_are_redacted_from_the_authors_prose(built, prose, expected):
    manifest = read(built / "manifest.json")
    manifest["source"]["description"] = prose
    manifest["recipe"]["validation"]["prompts"] = ["What is /usr/bin/env?"]
    public = redact_manifest(Manifest(**manifest))
    assert public.source.description == (expected or prose)
    assert public.recipe.validation.prompts == ("What is /usr/bin/env?",)


def test_the_report_and_the_summary_have_no_path(tiny, tmp_path, monkeypatch, cache):
    def fail(function, first, *rest):
        if function.endswith(":probe_engine"):
            raise child.ChildError(f"cannot open {first.path}")
        return child.iterate_here(function, (first, *rest))

    home = tmp_path / "home of alice"
    source, text = shutil.copytree(tiny, home / "m"), shutil.copy(TEXTS / "prose.txt", home)
    texts = dict.fromkeys(("calibration", "validation"), LITTLE_TEXT | {"text": str(text)})
    targets = {"a": {"format": "gguf", "type": "Q4_0"}}
    write(home / "r.yaml", {"source": str(source), "targets": targets} | texts)
    monkeypatch.setattr(child, "iterate", fail)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    flags = ["--output", str(home / "out"), "--summary", str(home / "summary.md")]
    assert CliRunner().invoke(cli.commands, ["build", str(home / "r.yaml"), *flags]).exit_code == 1
    assert str(text) in read(home / "out/manifest.json")["source"]["warnings"][0]
    for page in (home / "out/report.html", home / "summary.md"):
        assert "cannot open ./model-Q4" in page.read_text("utf-8")
        assert not re.search(f"alice|{re.escape(str(tmp_path.parent))}", page.read_text("utf-8"))


def test_the_summary_of_a_stopped_build_has_none_of_the_recipes_paths(tiny, tmp_path, monkeypatch):
    # The general patterns stop at a folder whose name ends in ( or =.
    source = shutil.copytree(tiny, tmp_path / "clients (" / "alice" / "m")
    output = tmp_path / "runs =" / "alice" / "out"

    def fail(plans, ray):
        raise OSError(f"cannot copy {source}/config.json to {output}")

    monkeypatch.setattr("pipelines.run.run_builds", fail)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    flags = ["--to", "gguf:f16", "--output", str(output), "--summary", str(tmp_path / "s.md")]
    assert CliRunner().invoke(cli.commands, ["build", str(source), *flags]).exit_code == 1
    summary = (tmp_path / "s.md").read_text("utf-8")
    assert summary == "## The build stopped\n\n- cannot copy ./m/config.json to ./out\n\n"


def test_a_repository_has_no_local_path(out, published):
    record = {"warnings": ["see /home/alice/x.json"]}
    edit_manifest(out, lambda m: m["targets"]["a"].update(record))
    edit_manifest(
        out, lambda m: m["targets"]["a"]["checks"][0].update(detail="by /home/alice/lib.so")
    )
    assert "alice" not in json.dumps(published()[0])


@pytest.mark.parametrize(
    ("model", "adapter", "terms"),
    [
        ("apache-2.0", "cc-by-nc-4.0", ("cc-by-nc-4.0", None)),
        ("llama3.1", "MIT", ("llama3.1", None)),
        ("mit", "apache-2.0", ("apache-2.0", None)),
        ("llama2", "cc-by-nc-4.0", ("other", "cc-by-nc-4.0-and-llama2")),
        ("llama2", "Llama2", ("llama2", None)),
        ("mit", None, ("mit", None)),
        (None, "mit", (None, None)),
    ],
)
def test_neither_licence_loosens_the_other(tmp_path, model, adapter, terms):
    combined = licence_terms(
        [declare_licence(tmp_path / "model", model), declare_licence(tmp_path / "lora", adapter)]
    )
    assert (combined.get("license"), combined.get("license_name")) == terms


@pytest.mark.parametrize("name", ["llama2", "llama3", "llama3.1", "llama3.2"])
def test_the_obligations_are_word_for_word_those_of_the_licence(name):
    need_shared()
    path = SHARED / "licenses" / f"{name.replace('.', '_')}.txt"
    (obligations,) = find_obligations({}, {"LICENSE": path})
    assert [obligations] == find_obligations({"license": name}, {})
    text = " ".join(path.read_text("utf-8").split())
    assert obligations.notice in text
    expected_credits = [obligations.credit] if obligations.credit else []
    assert re.findall("prominently display “(.*?)”", text) == expected_credits
    assert "".join(re.findall("include “(.*?)” at the beginning", text)) == obligations.name_prefix


def test_a_llama_gets_its_credit_and_notice(out, published):
    notice = OBLIGATIONS["llama3.1"].notice
    add_file(out, "a", "LICENSE", "LLAMA 3.1 COMMUNITY LICENSE AGREEMENT")
    files, output = published("me/tuned")
    assert files["NOTICE"] == f"{notice}\n"
    assert "M\n\n**Built with Llama**\n\n" in files["README.md"]
    assert "me/tuned does not" in output
    add_file(out, "a", "Notice", "Of the fine-tune.")
    files, output = published("me/Llama-tuned")
    assert (files["Notice"], files["NOTICE.txt"]) == ("Of the fine-tune.", f"{notice}\n")
    assert "Warning" not in output
    add_file(out, "a", "Notice", notice)
    assert "NOTICE.txt" not in published("me/Llama-tuned")[0]


def test_another_model_replaces_a_repository_only_with_the_flag(out, published):
    published()
    edit_manifest(out, lambda m: m["source"].update(path="me/other", fingerprint="0"))
    assert "holds another model, ./model" in publish(out, "--repo", "me/x", status=2)
    assert "me/other" in published("me/x", "--replace")[0]["README.md"]


def test_a_file_that_the_report_advises_against_gets_no_quality_label(out):
    def add_larger_copies(manifest):
        first = manifest["targets"]["a"]
        for name, device in (("b", "cpu"), ("c", "gpu")):
            shutil.copytree(out / "a", out / name)
            larger = {"weight_bytes": first["weight_bytes"] + 1}
            manifest["targets"][name] = first | larger | {"settings": F16 | {"device": device}}

    edit_manifest(out, add_larger_copies)
    card = dry_run(out)
    qualities = dict(re.findall(r"^\| \[(\w)\].* \| (.*) \|$", card, re.MULTILINE))
    assert qualities == {"a": "near lossless", "b": "use `a` instead", "c": "near lossless"}
    assert "Skip `b`: `a` is no larger" in card
    assert "- For llama.cpp and Ollama (GPU), use `c`." in card
    assert "b is not recommended" in publish(out, "--repo", "me/{target}", "--dry-run")


def test_the_card_mentions_a_quantized_source_and_of_smoothing(out):
    assert not re.search("already quantized|LoRA", dry_run(out))
    edit_manifest(out, lambda m: m["source"].update(quantization="FP8"))
    edit_manifest(out, lambda m: m["targets"]["a"].update(smoothed=True))
    card = dry_run(out)
    assert "The source was already quantized, to FP8." in card
    assert re.search("`a` were rescaled.* approximately.\n.*`smoothing: false`, or merge", card)


def test_a_licences_name_is_spelled_as_the_hub_requires(out, published):
    terms = {"license": "Other", "license_name": "Tongyi Qianwen_Research"}
    edit_manifest(out, lambda m: m["source"].update(licence=terms))
    card = ModelCard(published()[0]["README.md"])
    assert (card.data.license, card.data.license_name) == ("other", "tongyi-qianwen-research")
    assert "under Tongyi Qianwen_Research" in card.text
