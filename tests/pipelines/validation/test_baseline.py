"""Tests `--baseline`, and how the summary and `build --json` report it."""

import copy
import json
import re
from statistics import fmean

import numpy as np
import pytest
from click.testing import CliRunner

import pipelines
from pipelines import InputError, cli
from pipelines.store.manifest import Scores
from pipelines.validation.baseline import allowed_rise
from tests.support.checkpoints import write
from tests.support.command import quantkiln
from tests.support.engines import LITTLE_TEXT, build, failed_checks

pytestmark = pytest.mark.usefixtures("no_children")

Q4_0 = {"format": "gguf", "type": "Q4_0", "method": "rtn"}


@pytest.fixture(scope="module")
def built(tiny, tmp_path_factory, no_children):
    return build(tiny, tmp_path_factory.mktemp("baseline"), {"q4": Q4_0}, validate=True)


@pytest.fixture
def earlier(built):
    return copy.deepcopy(built)


@pytest.fixture
def run(tiny, earlier, tmp_path, monkeypatch):
    """Build against `earlier`. Return the exit status, the JSON and the summary."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(targets=None, baseline="before.json", **validation):
        recipe = {"source": str(tiny), "targets": targets or {"q4": Q4_0}}
        write(tmp_path / "r.yaml", recipe | {"validation": LITTLE_TEXT | validation})
        write(tmp_path / "before.json", earlier)
        (summary := tmp_path / "summary.md").unlink(missing_ok=True)
        flags = ["--json", "--summary", summary.name, "--baseline", baseline]
        result = CliRunner().invoke(cli.commands, ["build", "r.yaml", *flags])
        return result.exit_code, json.loads(result.stdout or "{}"), summary.read_text("utf-8")

    return run


def lower_kld(manifest, factor):
    record = manifest["targets"]["q4"]
    record["kld_by_window"] = [kld / factor for kld in record["kld_by_window"]]
    record["kld"] /= factor


def within_limit(now, before):
    now, before = (Scores(kld=fmean(klds), kld_by_window=list(klds)) for klds in (now, before))
    return now.kld - before.kld <= allowed_rise(now, before, None, searched=False)


@pytest.mark.parametrize("sequences", [1, 4, 16, 64])
def test_noise_fails_under_one_build_in_a_hundred_and_a_real_loss_always(sequences):
    """Two equally good builds differ by a little everywhere, and by more on each sequence."""
    random = np.random.default_rng(0)

    def one_build(text):
        return text * random.lognormal(0, 0.01) * random.lognormal(0, 0.06, sequences)

    texts = random.lognormal(-3, 0.4, (1000, sequences))
    assert sum(not within_limit(one_build(text), one_build(text)) for text in texts) < 10
    assert not any(within_limit(2 * one_build(text), one_build(text)) for text in texts)


def test_damage_to_one_sequence_does_not_widen_the_limit():
    assert not within_limit([0.05] * 15 + [5.0], [0.05] * 16)


def test_a_target_that_did_not_get_worse_is_shown_beside_its_baseline(run, earlier):
    now = copy.deepcopy(earlier["targets"]["q4"])
    lower_kld(earlier, 1.04)
    status, outcome, summary = run()
    assert (status, outcome["failed"]) == (0, [])
    assert outcome["baseline"] == {"targets": {"q4": "held"}, "dropped": []}
    assert f"| {now['kld']:.4f} | {now['kld'] / 1.04:.4f} | held |" in summary


def test_a_worse_target_fails_again_on_its_own_manifest(run, earlier):
    lower_kld(earlier, 1.5)
    for baseline in ("before.json", "artifacts/r"):
        status, outcome, summary = run(baseline=baseline)
        assert (status, outcome["baseline"]["targets"]) == (1, {"q4": "worse"})
        assert "- q4: failed the baseline check: KLD" in summary


@pytest.mark.parametrize(("factor", "tolerance", "status"), [(1.04, 0.02, 1), (1.5, 0.6, 0)])
def test_a_recipe_sets_the_tolerance(run, earlier, factor, tolerance, status):
    lower_kld(earlier, factor)
    assert run(baseline_tolerance=tolerance)[0] == status


def test_worse_weights_and_a_larger_file_fail(run, earlier):
    record = earlier["targets"]["q4"]
    record["weight_bytes"] //= 7
    record["validation"]["source_perplexity"] *= 66 / 237
    status, outcome, _ = run()
    detail = failed_checks(outcome["targets"]["q4"])["baseline"]
    assert status == 1
    assert re.fullmatch(
        r"Size .*; it was .*\. The weights differ: the source's perplexity .*", detail
    )


def test_a_renamed_target_is_still_compared(run, earlier):
    lower_kld(earlier, 1.5)
    status, outcome, summary = run({"new": Q4_0})
    assert (status, outcome["baseline"]) == (1, {"targets": {"new": "worse"}, "dropped": []})
    assert "new: compared with the baseline's q4" in summary


def test_targets_that_were_not_compared_are_reported(run, earlier):
    earlier["targets"]["gone"] = {"kld": 0.1}
    earlier["targets"]["q4"] |= {"kld": None, "passed": None}
    status, outcome, summary = run({"q4": Q4_0, "new": Q4_0 | {"type": "Q8_0"}})
    assert (status, outcome["baseline"]["dropped"]) == (0, ["gone"])
    assert set(outcome["baseline"]["targets"].values()) == {"not compared"}
    assert "no score for new" in outcome["source"]["warnings"][-1]
    for note in (
        "q4: not compared: it was not validated in the baseline",
        "new: not compared: the baseline has no target of this name",
        "gone: the baseline has it, and the recipe does not",
    ):
        assert f"- {note}" in summary
        assert any(each.startswith(note) for each in outcome["notes"])


def test_a_broken_build_is_not_used_as_a_baseline(run, earlier):
    earlier["targets"]["q4"] |= {"kld": 5.0, "passed": False}
    assert "- q4: not compared: it failed in the baseline" in run()[2]


def test_a_refusal_is_in_the_summary_without_its_path(run, tiny, tmp_path):
    for options, message in [
        ({"samples": 8}, "scored on other tokens"),
        ({"baseline": str(tiny / "config.json")}, "Name a build's manifest"),
        ({"baseline": str(tmp_path / "absent.json")}, "there is no ./absent.json"),
    ]:
        status, _, summary = run(**options)
        assert (status, message in summary, tmp_path.name in summary) == (2, True, False)
    recipe = {"source": tiny, "targets": {"q4": Q4_0}}
    with pytest.raises(InputError, match="Leave out --no-validate"):
        pipelines.build(recipe, tmp_path, validate=False, baseline="before.json")


def test_a_plan_names_the_tokens_that_a_baseline_must_share(tiny, built, tmp_path):
    recipe = {"source": tiny, "targets": {"q4": Q4_0}, "validation": LITTLE_TEXT}
    planned = pipelines.plan(recipe, tmp_path)["validation"]
    assert planned["ids_sha256"] == built["targets"]["q4"]["validation"]["ids_sha256"]


def test_ci_gets_plain_lines_a_summary_and_a_status(tiny, tmp_path):
    recipe = {"source": str(tiny), "targets": {"q4": Q4_0}, "validation": LITTLE_TEXT}
    write(tmp_path / "r.yaml", recipe)
    write(tmp_path / "before.json", {"targets": {"q4": {"kld": 0.001}}})
    (tmp_path / "summary.md").write_text("earlier\n", "utf-8")
    flags = ("--baseline", "before.json", "--summary", "summary.md")
    result = quantkiln("build", "r.yaml", *flags, cwd=tmp_path, FORCE_COLOR=1)
    assert result.returncode == 1
    assert not re.search("[\r\x1b]", result.stdout + result.stderr)
    assert re.search(r"^q4 .* 0\.0010  worse$", result.stdout, re.M)
    summary = (tmp_path / "summary.md").read_text("utf-8")
    assert re.match(r"earlier\n## r\n\n\| target .*\| q4 \| gguf .* ± .*FAILED", summary, re.S)
    assert "- q4: failed the baseline check" in summary
