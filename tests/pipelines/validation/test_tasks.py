"""Tests task scores against the harness's transformers model, and a recipe's custom prompts."""

import json
import linecache
from pathlib import Path

import lm_eval
import pytest
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import PreTrainedTokenizerFast

import pipelines
from fixtures.sources import open_source
from pipelines import InputError
from pipelines.publishing.card import model_card
from pipelines.publishing.layout import Repository
from pipelines.store.manifest import Manifest
from pipelines.validation.tasks.harness import content_hash
from pipelines.validation.tasks.models import SourceModel
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import FLOAT_TARGETS, LITTLE_TEXT, build

pytestmark = pytest.mark.usefixtures("no_children")

WORDS = ["the river", "a", "some old stones", "I", "nothing at all", "bread"]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "question",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "question",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 5, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder, count=12):
    documents = (
        {"question": f"What lies near {WORDS[i % 5]}?", "choices": WORDS[i % 3 :], "answer": i % 4}
        for i in range(count)
    )
    (data := folder / "data.jsonl").write_text("\n".join(map(json.dumps, documents)), "utf-8")
    shared = {"dataset_path": "json", "test_split": "test", "doc_to_text": "Q: {{question}}\nA:"}
    shared["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "c")}
    for name, keys in TASKS.items():
        (folder / f"{name}.yaml").write_text(
            yaml.safe_dump({"task": name} | shared | keys), "utf-8"
        )
    return [str(folder / f"{name}.yaml") for name in TASKS]


def evaluate(model, tasks):
    manager = TaskManager(include_defaults=False)
    output = lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0)
    answers = {
        name: [s["filtered_resps"] for s in each] for name, each in output["samples"].items()
    }
    return output["results"], answers


@pytest.fixture(scope="module")
def scored(tiny, tmp_path_factory, no_children):
    folder = tmp_path_factory.mktemp("tasks")
    tasks = write_tasks(folder)
    settings = LITTLE_TEXT | {"tasks": tasks, "engine_precision": "f32", "prompts": "Hi " * 60}
    manifest = build(tiny, folder / "out", FLOAT_TARGETS, validate=True, validation=settings)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tiny)
    oracle = HFLM(make_checkpoint(folder / "again"), tokenizer=tokenizer, backend="causal")
    return folder / "out", manifest, tasks, *evaluate(oracle, tasks)


def test_the_source_and_its_float_files_score_as_transformers_does(scored):
    _, manifest, _, expected, _ = scored
    for record in (manifest["source"], *manifest["targets"].values()):
        for task, keys in TASKS.items():
            for metric in (each["metric"] for each in keys["metric_list"]):
                expected_score = expected[task][f"{metric},none"]
                assert record["tasks"][task][metric] == pytest.approx(expected_score, rel=1e-3)


def test_every_answer_is_that_of_transformers(scored, tiny):
    folder, _, tasks, _, expected = scored
    for model in (
        pipelines.harness_model(folder / "onnx"),
        SourceModel(open_source(tiny, "t"), 99),
    ):
        _, answers = evaluate(model, tasks)
        assert answers["write"] == expected["write"]
        for ours, theirs in zip(answers["choose"], expected["choose"], strict=True):
            assert [each for each, _ in ours] == pytest.approx(
                [each for each, _ in theirs], abs=1e-3
            )


def test_the_report_and_the_model_card_show_the_scores_and_the_recipes_prompt(scored):
    folder, manifest, *_ = scored
    choose = manifest["source"]["tasks"]["choose"]
    figure = f"{choose['acc']:.3f} ± {choose['acc_stderr']:.3f}"
    page = (folder / "report.html").read_text("utf-8")
    assert f"| (source) | {figure} |" in model_card(
        Repository("a/b", Manifest(**manifest), {}, False)
    )
    assert (figure in page, str(folder.parent) in page) == (True, False)
    for record in (manifest["source"], *manifest["targets"].values()):
        assert list(record["replies"]) == ["Hi " * 60]


def test_changed_data_is_scored_again(tiny, tmp_path):
    def scores(count):
        settings = LITTLE_TEXT | {"tasks": write_tasks(tmp_path, count)[1]}
        targets = {"t": FLOAT_TARGETS["onnx"]}
        manifest = build(tiny, tmp_path / "out", targets, validate=True, validation=settings)
        return [each["tasks"]["read"] for each in (manifest["source"], manifest["targets"]["t"])]

    before, after = scores(1), scores(2)
    assert before[0] != after[0] == pytest.approx(after[1], rel=1e-3)


def write_task_with_include(folder):
    """Write a task whose prompt comes from an included file, by way of a function's helper."""
    base = yaml.safe_load(Path(write_tasks(folder, 2)[1]).read_bytes())
    del base["doc_to_target"]
    (folder / "base.yaml").write_text(yaml.safe_dump(base | {"description": "one"}), "utf-8")
    code = "def helper():\n    return 'one'\ndef target(doc):\n    return helper()\n"
    (folder / "utils.py").write_text(code, "utf-8")
    task = "include: base.yaml\ndoc_to_target: !function utils.target\n"
    (folder / "task.yaml").write_text(task, "utf-8")
    return str(folder / "task.yaml")


def reword(path):
    path.write_bytes(path.read_bytes().replace(b"one", b"another"))


def test_a_tasks_hash_covers_every_file_that_it_reads(tmp_path):
    task = write_task_with_include(tmp_path)
    (first,), (again,) = content_hash([task]), content_hash([task])
    hashes = {first, again}
    assert len(hashes) == 1
    for name in ("base.yaml", "utils.py"):
        reword(tmp_path / name)
        linecache.clearcache()
        hashes.update(content_hash([task]))
    assert len(hashes) == 3


def test_scores_from_before_an_included_file_changed_are_not_published(tiny, tmp_path):
    overrides = {"validation": LITTLE_TEXT | {"tasks": write_task_with_include(tmp_path)}}
    pipelines.build(tiny, tmp_path / "out", to="gguf:f16", overrides=overrides)
    reword(tmp_path / "base.yaml")
    pipelines.build(tiny, tmp_path / "out", to="gguf:f32")
    with pytest.raises(InputError, match="gguf-f16 was built before"):
        pipelines.publish(tmp_path / "out", "me/x", dry_run=True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tasks": ["absent.yaml"]}, "there is no .*absent.yaml"),
        ({"tasks": ["bad.yaml"]}, "validation.tasks: .*lm-eval ls tasks"),
        ({"prompts": ["word " * 2000]}, "validation.prompts: .* Shorten it"),
    ],
)
def test_refusals_come_before_any_quantization(tiny, tmp_path, monkeypatch, keys, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.yaml").write_text("description: not a task", "utf-8")
    with pytest.raises(InputError, match=message):
        build(tiny, "out", FLOAT_TARGETS, validate=True, validation=LITTLE_TEXT | keys)
    assert not (tmp_path / "out" / "gguf").exists()
