"""These tests cover report.html, its ranking of files, and the reading of licences."""

import re
from html.parser import HTMLParser

import pytest
import torch
import yaml

import pipelines
from converters.checkpoint.licence import licence_names
from fixtures.sources import open_source
from pipelines import InputError
from pipelines.inputs.licence import licence_terms
from pipelines.report.charts import kld_against_size
from pipelines.report.page import report_page
from pipelines.report.ranking import rank
from pipelines.store.manifest import Manifest, Measured
from pipelines.validation.samples import sample_prompts
from tests.support.checkpoints import make_checkpoint, read
from tests.support.engines import FLOAT_TARGETS, build

pytestmark = pytest.mark.usefixtures("no_children")
Q4_0 = {"format": "gguf", "type": "Q4_0", "method": "rtn"}
TARGETS = {"q4": Q4_0, "exact": FLOAT_TARGETS["onnx"]}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def built(tmp_path_factory, no_children):
    """Return the build's folder, and the same model in transformers."""
    folder = tmp_path_factory.mktemp("reported")
    reference = make_checkpoint(folder / "tiny")
    build(folder / "tiny", folder / "out", TARGETS, validate=True)
    return folder / "out", reference


def test_the_page_has_the_scores_checks_types_and_replies(built):
    manifest = read(built[0] / "manifest.json")
    page = Page((built[0] / "report.html").read_text("utf-8"))
    record = manifest["targets"]["q4"]
    assert f"{record['kld']:.4f} ± {record['kld_stderr']:.4f}" in page.text
    assert all(check["detail"] in page.text for check in record["checks"])
    assert all(reply in page.text for reply in record["replies"].values())
    titles = {attributes.get("title") for _, attributes in page.tags}
    assert {"1.down: Q4_0", "embedding: Q8_0", "0.q: fp32"} < titles
    assert [tag for tag, _ in page.tags].count("circle") == 2
    assert not [a for tag, a in page.tags if tag in ("script", "link") or {"src", "href"} & set(a)]


def test_the_sources_replies_are_those_of_transformers_and_of_a_float_artifact(built):
    output, reference = built
    manifest = read(output / "manifest.json")
    tokenizer = open_source(output.parent / "tiny", "tiny").tokenizer
    prompts = sample_prompts(tokenizer, 64, 128)
    assert len(prompts) == 3
    for prompt in prompts:
        ids = reference.generate(
            torch.tensor([prompt.ids]),
            max_new_tokens=16,
            do_sample=False,
            eos_token_id=list(tokenizer.stops),
            suppress_tokens=list(range(tokenizer.size, 520)),
        )
        expected = tokenizer.backend.decode(ids[0, len(prompt.ids) :].tolist())
        assert manifest["source"]["replies"][prompt.text].removesuffix("…") == expected
    assert manifest["targets"]["exact"]["replies"] == manifest["source"]["replies"]


def test_the_pages_recipe_builds_the_same_files(built, tmp_path, monkeypatch):
    monkeypatch.chdir(built[0].parent)
    recipe = Page(
        re.search("<pre>(.*?)</pre>", (built[0] / "report.html").read_text("utf-8"), re.S)[1]
    )
    again = pipelines.build(yaml.safe_load(recipe.text), tmp_path, validate=False)["targets"]
    first = read(built[0] / "manifest.json")["targets"]
    assert [r["files"] for r in again.values()] == [r["files"] for r in first.values()]
    assert "no target has passed" in (tmp_path / "report.html").read_text("utf-8")


def test_text_from_models_and_recipes_is_escaped(built):
    manifest, markup = read(built[0] / "manifest.json"), '"></pre></title><marquee>'
    expected_tags = [tag for tag, _ in Page(report_page(Manifest(**manifest))).tags]
    record = manifest["targets"]["q4"]
    manifest["source"] |= {"name": markup, "path": markup}
    manifest["recipe"]["source"]["chat_template"] = record["checks"][0]["detail"] = markup
    record["replies"] = dict.fromkeys(record["replies"], markup)
    record["tensors"]["0.q"] += markup
    page = Page(report_page(Manifest(**manifest)))
    assert [tag for tag, _ in page.tags] == expected_tags
    assert page.text.count(markup) >= 9


def test_a_report_that_we_did_not_write_is_refused(tiny, tmp_path):
    (tmp_path / "report.html").write_text("mine", "utf-8")
    with pytest.raises(InputError, match=r"report\.html exists, and no build wrote it"):
        build(tiny, tmp_path, {"a": Q4_0})


def scores(**files):
    return {
        name: Measured(
            format="gguf", weight_bytes=size, kld=kld, kld_stderr=0.002, passed=name != "broken"
        )
        for name, (size, kld) in files.items()
    }


def test_a_file_is_recommended_only_if_no_smaller_one_is_as_good():
    ranking = rank(
        scores(a=(90, 0.06), b=(100, 0.03), c=(95, 0.1), d=(120, 0.029), broken=(50, 0.0))
    )
    assert (ranking.recommended, ranking.dominated) == (["b", "a"], {"c": "a", "d": "b"})


@pytest.mark.parametrize("klds", [(0.0,), (0.05, 0.05), (0.0, 0.07, 40.0)])
def test_every_point_lies_inside_the_plot(klds):
    plot = kld_against_size(scores(**{f"t{i}": (10**8 * 3**i, k) for i, k in enumerate(klds)}))
    assert all(0 < point.x < 100 and 0 < point.y < 100 for point in plot.points)
    assert len({point.label_y for point in plot.points}) == len(klds)
    assert len(plot.x_ticks) > 1
    assert plot.y_ticks


def test_licence_files_are_told_from_others():
    licences = ["BAAI Aquila Model License Agreement.pdf", "LICENSE-2.0.txt", "MODEL_LICENSE"]
    others = ["README.md", "license.py", "unnoticed.txt", "original/LICENSE", "notice.safetensors"]
    assert licence_names([*others, *licences]) == licences


@pytest.mark.parametrize(
    ("card", "terms"),
    [
        (
            "---\nlicense: [mit, gpl]\ntags: [a]\n---\nlicense: other",
            {"license": "gpl", "model_license": "mit and gpl"},
        ),
        ("---\nlicense: other\nlicense_name: x\n---", {"license": "other", "license_name": "x"}),
        ("---\nlicense:\n---\n", {}),
        ("---\nlicense: [\n---\n", {}),
        ("# license: mit", {}),
    ],
)
def test_the_licence_comes_from_the_front_matter(tmp_path, card, terms):
    (tmp_path / "README.md").write_text(card, "utf-8")
    assert licence_terms([tmp_path]) == terms
