"""Tests that the scores follow their definitions, and that each check can fail."""

import shutil

import gguf
import numpy as np
import pytest
import torch

import pipelines
from converters.converter import Simulation
from converters.gguf.converter import GgufConverter
from converters.onnx.engine import OnnxRuntimeGenAI
from fixtures.sources import open_source
from pipelines.recipe.sections import Validation
from pipelines.validation.reference import KINDS, scoring_text
from quantizers.model.forward import final_states
from tests.support.checkpoints import FAMILIES, TEXTS, edit, make_checkpoint, read
from tests.support.engines import FLOAT_TARGETS, LITTLE_TEXT, build, engine_for, failed_checks, kld

pytestmark = pytest.mark.usefixtures("no_children")


@pytest.fixture(scope="module")
def original(tmp_path_factory, no_children):
    folder = tmp_path_factory.mktemp("original")
    make_checkpoint(folder / "source", "llama2")
    build(folder / "source", folder, FLOAT_TARGETS)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def failures(folder, format_name, source="source"):
    result = pipelines.validate(folder / format_name, folder / source, **LITTLE_TEXT)
    (record,) = result["targets"].values()
    assert record["passed"] == (not failed_checks(record))
    return failed_checks(record)


def test_figures_follow_their_definitions(tmp_path):
    oracle = make_checkpoint(tmp_path / "source", "llama2")
    settings = {"text": str(TEXTS / "prose.txt"), "samples": 3, "context": 40}
    target = {"format": "gguf", "type": "Q4_0", "method": "rtn"}
    manifest = build(
        tmp_path / "source", tmp_path, {"t": target}, validate=True, validation=settings
    )

    codec = open_source(tmp_path / "source", "tiny").tokenizer.backend
    encoding = codec.encode((TEXTS / "prose.txt").read_text("utf-8"))
    sequences = torch.tensor(encoding.ids[:120]).view(3, 40)
    sequences[:, 0] = 1
    engine = engine_for(tmp_path / "t", context=128)
    actual = torch.tensor(np.stack([engine.score(ids[:-1].tolist())[20:] for ids in sequences]))
    expected = oracle(sequences).logits[:, 20:39].detach()

    def perplexity(logits):
        return float(torch.nn.functional.cross_entropy(logits.mT, sequences[:, 21:]).exp())

    record = manifest["targets"]["t"]
    assert manifest["source"]["perplexity"] == pytest.approx(perplexity(expected), rel=1e-4)
    assert record["perplexity"] == pytest.approx(perplexity(actual), rel=1e-3)
    assert record["kld"] == pytest.approx(kld(expected, actual), rel=1e-2)
    assert record["top1"] == pytest.approx(
        float((actual.argmax(-1) == expected.argmax(-1)).double().mean())
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_the_built_in_text_fills_the_default_samples(tmp_path, family):
    make_checkpoint(tmp_path, family, published=True)
    text = scoring_text(open_source(tmp_path, "tiny"), Validation())
    assert text.sequences.shape == (16, 512)
    assert [text.kinds.count(kind) for kind in KINDS] == [4, 4, 4, 4]


def test_nan_fails(folder):
    tensors = gguf.GGUFReader(folder / "gguf" / "model-f16.gguf", "r+").tensors
    next(t for t in tensors if t.name == "output.weight").data[7] = np.nan
    assert "NaN" in failures(folder, "gguf")["logits"]


def test_an_artifact_of_another_model_fails(folder):
    make_checkpoint(folder / "other", "llama2", config={"vocab_size": 528})
    assert "another model" in failures(folder, "gguf", source="other")["logits"]


def test_a_tokenizer_with_missing_merges_fails(folder):
    path = folder / "onnx" / "tokenizer.json"
    model = read(path)["model"]
    edit(path, model=model | {"merges": model["merges"][:20]})
    assert "tokenizer" in failures(folder, "onnx")


def test_a_doubled_prefix_fails(folder):
    path = folder / "onnx" / "tokenizer_config.json"
    template = "{{ bos_token }}" + read(path)["chat_template"]
    edit(path, chat_template=template)
    (folder / "onnx" / "chat_template.jinja").write_text(template, "utf-8")
    assert list(failures(folder, "onnx")) == ["templates", "chat"]
    # Also where the source's own template has the fault, so that the two agree.
    edit(folder / "source" / "tokenizer_config.json", chat_template=template)
    assert "twice" in failures(folder, "onnx")["chat"]


@pytest.mark.parametrize("format_name", FLOAT_TARGETS)
def test_a_lost_stop_id_fails(folder, format_name):
    edit(folder / "source" / "config.json", eos_token_id=[2, 1])
    assert failures(folder, format_name) == {"stops": "the engine does not stop on <s>"}


def test_a_printed_stop_token_fails(folder):
    path = folder / "onnx" / "tokenizer.json"
    edit(path, added_tokens=[token | {"special": False} for token in read(path)["added_tokens"]])
    edit(folder / "onnx" / "tokenizer_config.json", eos_token="<unk>", pad_token="<unk>")
    assert "prints" in failures(folder, "onnx")["stops"]


def test_an_engine_that_loses_its_cache_fails(folder, monkeypatch):
    monkeypatch.setattr(OnnxRuntimeGenAI, "step", lambda self, token: self.score([token])[0])
    assert list(failures(folder, "onnx")) == ["stepwise"]


@pytest.mark.parametrize("wrong", [False, True])
def test_an_engine_is_compared_with_its_formats_simulation(folder, monkeypatch, wrong):
    source = open_source(folder / "source", "tiny")

    def simulate(self, path, sequences):
        states = final_states(source.decoder, source.weight, sequences, lambda: None)
        head = source.weight("head").float()
        return Simulation({}, states, -head if wrong else head, {"extra": 1}, "simulated")

    monkeypatch.setattr(GgufConverter, "simulate", simulate)
    result = pipelines.validate(folder / "gguf", folder / "source", **LITTLE_TEXT)
    (record,) = result["targets"].values()
    assert list(failed_checks(record)) == (["replay"] if wrong else [])
    assert (record["simulated"] != pytest.approx(record["perplexity"], rel=1e-3)) == wrong
    assert (record["extra"], record["engine"]["device"], record["kld"] < 1e-4) == (1, "cpu", True)


MANY_LINES = """{{ bos_token }}{% for message in messages %}
  {% generation %}
{{ '<|im_start|>' + message['role'] }} {{ message['content'] + eos_token }}
  {% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}
assistant:
{% endif %}
"""


def test_a_fine_tunes_template_and_added_token_work_everywhere(folder):
    added = {"500": {"content": "<|im_start|>", "normalized": True, "special": False}}
    edit(folder / "source" / "tokenizer_config.json", added_tokens_decoder=added)
    (folder / "chat.jinja").write_text(MANY_LINES, "utf-8")
    recipe = {"source": {"path": folder / "source", "chat_template": folder / "chat.jinja"}}
    pipelines.build(recipe | {"targets": FLOAT_TARGETS}, folder, validate=False)
    assert [failures(folder, format_name) for format_name in FLOAT_TARGETS] == [{}] * 3
    prompt = (
        engine_for(folder / "onnx")
        .native_tokenizer()
        .encode_chat([{"role": "user", "content": "Hi"}])
    )
    assert prompt[:2] == [1, 500]
