"""What strangers get to see: no private file or path, and the true terms."""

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
from pipelines.publishing.terms import DUTIES, duties_of
from pipelines.report.privacy import without_paths
from pipelines.store.hashes import file_hash
from pipelines.store.manifest import Manifest
from tests.pipelines.publishing.test_publish import change, publish
from tests.support.checkpoints import SHARED, TEXTS, need_shared, read, write
from tests.support.engines import LITTLE_TEXT, build

pytestmark = pytest.mark.usefixtures("no_children")

F16 = {"format": "gguf", "type": "f16"}
PRIVATE = ["drivers license scan.pdf", "license_key.txt", "Notice of termination.docx"]


def declare(folder, licence):
    folder.mkdir(exist_ok=True)
    (folder / "README.md").write_text(
        f"---\nlicense: {licence}\n---\n" if licence else "# No key", "utf-8"
    )
    return folder


@pytest.fixture(scope="module")
def built(tiny, tmp_path_factory, no_children):
    home = tmp_path_factory.mktemp("card")
    source = declare(shutil.copytree(tiny, home / "model"), "apache-2.0")
    for name in ("LICENSE", *PRIVATE):
        (source / name).write_text("Some text.", "utf-8")
    build(source, home / "out", {"a": F16}, validate=True)
    return home / "out"


@pytest.fixture
def out(built, tmp_path):
    return shutil.copytree(built, tmp_path / "out")


@pytest.fixture
def published(out, hub):
    def files(repo="me/x", *flags):
        said = publish(out, "--repo", repo, *flags)
        return {
            name: data.decode(errors="replace") for name, data in hub.repos[repo].files.items()
        }, said

    return files


def put(out, name, text):
    """As if the build had copied it from the source."""
    (out / "a" / name).write_text(text, "utf-8")
    change(out, lambda m: m["targets"]["a"]["files"].update({name: file_hash(out / "a" / name)}))


def test_only_whole_names_are_licence_files(built):
    assert sorted(p.name for p in (built / "a").iterdir()) == [
        "LICENSE",
        "Modelfile",
        "model-f16.gguf",
    ]
    licences = ["LICENSE-MODEL", "License.txt", "MODEL_LICENSE_AGREEMENT.txt", "adapter-NOTICE"]
    others = ["license.pdf", "license.key", "my license.txt", "notice 2024.md", "LICENSE-KEY"]
    assert licence_names(others + licences) == licences


def test_private_files_in_an_earlier_versions_build_stay_here(out, published):
    for name in (*PRIVATE, "adapter-license_key.txt"):
        put(out, name, "secret")
    (out / "a" / PRIVATE[0]).unlink()
    files, said = published()
    assert "a/license_key.txt is left out" in said
    assert "LICENSE" in files
    assert not re.search("secret|license_key|drivers|termination", json.dumps(files))


@pytest.mark.parametrize(
    ("message", "shown"),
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
def test_paths_in_messages_are_cut(built, message, shown):
    source = {"path": "/data/a: b /tiny", "warnings": [message], "replies": {"?": "/usr/bin/env"}}
    manifest = read(built / "manifest.json")
    source = manifest["source"] = manifest["source"] | source
    assert without_paths(Manifest(**manifest)).source.plain() == source | {
        "path": "./tiny",
        "warnings": [shown or message],
    }


@pytest.mark.parametrize(
    ("prose", "shown"),
    [
        ("It speaks English/French/German/Spanish and C++/Python/Java/Go.", None),
        ("Add /think and/or /no_think, and post to /v1/chat/completions.", None),
        ("Tuned from /nas/a b/base (and C:\\Users\\a b\\lora).", "Tuned from ./base (and ./lora)."),
    ],
)
def test_only_paths_are_cut_from_the_authors_prose(built, prose, shown):
    manifest = read(built / "manifest.json")
    manifest["source"]["description"] = prose
    manifest["recipe"]["validation"]["prompts"] = ["What is /usr/bin/env?"]
    public = without_paths(Manifest(**manifest))
    assert public.source.description == (shown or prose)
    assert public.recipe.validation.prompts == ("What is /usr/bin/env?",)


def test_the_report_and_the_summary_have_no_path(tiny, tmp_path, monkeypatch, cache):
    def fail(function, first, *rest):
        if function.endswith(":observe"):
            raise child.ChildError(f"cannot open {first.path}")
        return child.results(function, (first, *rest))

    home = tmp_path / "home of alice"
    source, text = shutil.copytree(tiny, home / "m"), shutil.copy(TEXTS / "prose.txt", home)
    texts = dict.fromkeys(("calibration", "validation"), LITTLE_TEXT | {"text": str(text)})
    targets = {"a": {"format": "gguf", "type": "Q4_0"}}
    write(home / "r.yaml", {"source": str(source), "targets": targets} | texts)
    monkeypatch.setattr(child, "stream", fail)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    flags = ["--output", str(home / "out"), "--summary", str(home / "summary.md")]
    assert CliRunner().invoke(cli.commands, ["build", str(home / "r.yaml"), *flags]).exit_code == 1
    assert str(text) in read(home / "out/manifest.json")["source"]["warnings"][0]
    for page in (home / "out/report.html", home / "summary.md"):
        assert "cannot open ./model-Q4" in page.read_text("utf-8")
        assert not re.search(f"alice|{re.escape(str(tmp_path.parent))}", page.read_text("utf-8"))


def test_nor_has_a_repository(out, published):
    record = {"warnings": ["see /home/alice/x.json"]}
    change(out, lambda m: m["targets"]["a"].update(record))
    change(out, lambda m: m["targets"]["a"]["checks"][0].update(detail="by /home/alice/lib.so"))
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
    found = licence_terms([declare(tmp_path / "model", model), declare(tmp_path / "lora", adapter)])
    assert (found.get("license"), found.get("license_name")) == terms


def test_an_earlier_versions_adapter_has_its_card_read_again(out, tmp_path):
    adapter = {"path": str(declare(tmp_path / "lora", "cc-by-nc-4.0")), "revision": None}
    change(out, lambda m: m["source"].update(adapter=adapter))
    shown = publish(out, "--repo", "me/x", "--dry-run")
    card = ModelCard(shown[shown.index("---\n") :])
    assert card.data.license == "cc-by-nc-4.0"
    assert re.search("under apache-2.0.*\nSo does the adapter's licence, cc-by-nc-4.0", card.text)
    shutil.rmtree(adapter["path"])
    assert "Build again" in publish(out, "--repo", "me/x", "--dry-run", status=2)


@pytest.mark.parametrize("name", ["llama2", "llama3", "llama3.1", "llama3.2"])
def test_the_duties_are_word_for_word_those_of_the_licence(name):
    need_shared()
    path = SHARED / "licenses" / f"{name.replace('.', '_')}.txt"
    (duties,) = duties_of({}, {"LICENSE": path})
    assert [duties] == duties_of({"license": name}, {})
    text = " ".join(path.read_text("utf-8").split())
    assert duties.notice in text
    assert re.findall("prominently display “(.*?)”", text) == [duties.credit] * bool(duties.credit)
    assert "".join(re.findall("include “(.*?)” at the beginning", text)) == duties.name_start


def test_a_llama_gets_its_credit_and_notice(out, published):
    notice = DUTIES["llama3.1"].notice
    put(out, "LICENSE", "LLAMA 3.1 COMMUNITY LICENSE AGREEMENT")
    files, said = published("me/tuned")
    assert files["NOTICE"] == f"{notice}\n"
    assert "M\n\n**Built with Llama**\n\n" in files["README.md"]
    assert "me/tuned does not" in said
    put(out, "Notice", "Of the fine-tune.")
    files, said = published("me/Llama-tuned")
    assert (files["Notice"], files["NOTICE.txt"]) == ("Of the fine-tune.", f"{notice}\n")
    assert "Warning" not in said
    put(out, "Notice", notice)
    assert "NOTICE.txt" not in published("me/Llama-tuned")[0]


def test_scores_that_an_earlier_version_called_too_good_are_not_published(out, built):
    def flatter(manifest):
        manifest["source"]["warnings"] = ["It overlaps, so the scores are too good. Validate on"]
        manifest["targets"]["a"]["calibration"] = manifest["targets"]["a"]["validation"]
        del manifest["targets"]["a"]["content_sha256"]  # which that version did not write

    change(out, flatter)
    assert "scores are too good" in publish(out, "--repo", "me/x", "--dry-run", status=2)
    # This replaces the warnings.
    build(built.parent / "model", out, {"a": F16})
    assert "Build it again" in publish(out, "--repo", "me/x", "--dry-run", status=2)


def test_another_model_does_not_take_a_repository_unasked(out, published):
    published()
    change(out, lambda m: m["source"].update(path="me/other", fingerprint="0"))
    assert "holds another model, ./model" in publish(out, "--repo", "me/x", status=2)
    assert "me/other" in published("me/x", "--replace")[0]["README.md"]


def card_of(out):
    return publish(out, "--repo", "me/x", "--dry-run")


def test_a_file_that_the_report_advises_against_gets_no_praise(out):
    def add_larger_copies(manifest):
        first = manifest["targets"]["a"]
        for name, device in (("b", "cpu"), ("c", "gpu")):
            shutil.copytree(out / "a", out / name)
            larger = {"weight_bytes": first["weight_bytes"] + 1}
            manifest["targets"][name] = first | larger | {"settings": F16 | {"device": device}}

    change(out, add_larger_copies)
    card = card_of(out)
    qualities = dict(re.findall(r"^\| \[(\w)\].* \| (.*) \|$", card, re.MULTILINE))
    assert qualities == {"a": "near lossless", "b": "take `a` instead", "c": "near lossless"}
    assert "Not `b`: `a` is no larger" in card
    assert "- For llama.cpp and Ollama (GPU): `c`." in card
    assert "b is not worth taking" in publish(out, "--repo", "me/{target}", "--dry-run")


def test_the_card_tells_of_a_quantized_source_and_of_smoothing(out):
    assert not re.search("already quantized|LoRA", card_of(out))
    change(out, lambda m: m["source"].update(quantization="FP8"))
    change(out, lambda m: m["targets"]["a"].update(smoothed=True))
    card = card_of(out)
    assert "The source was already quantized, to FP8." in card
    assert re.search("`a` were rescaled.* approximately.\n.*`smoothing: false`, or merge", card)


def test_a_stored_description_that_is_boilerplate_is_left_out(out):
    said = "Use the code below to get started with the model."
    change(out, lambda m: m["source"].update(description=said))
    assert said not in card_of(out)


def test_a_licences_name_is_spelled_as_the_hub_requires(out, published):
    terms = {"license": "Other", "license_name": "Tongyi Qianwen_Research"}
    change(out, lambda m: m["source"].update(licence=terms))
    card = ModelCard(published()[0]["README.md"])
    assert (card.data.license, card.data.license_name) == ("other", "tongyi-qianwen-research")
    assert "under Tongyi Qianwen_Research" in card.text
