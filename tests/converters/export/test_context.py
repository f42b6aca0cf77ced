"""An artifact declares only the context that its engine computes correctly."""

import llama_cpp
import numpy as np
import onnxruntime_genai
import openvino as ov
import openvino_genai
import pytest
import torch

from converters.errors import InputError
from converters.openvino.engine import FLOAT32_HINTS
from converters.runtime.engine import EngineOptions
from pipelines.serving.replies import load_generator
from tests.converters.families.test_families import LONGROPE
from tests.support.checkpoints import make_checkpoint, read
from tests.support.engines import FLOAT_TARGETS, build, engine_for, kld, oracle_logits, random_ids

pytestmark = pytest.mark.usefixtures("no_children")

TARGETS = FLOAT_TARGETS | {"dml": {"format": "onnx", "type": "fp16", "provider": "dml"}}
WINDOW, SWITCH, FULL = 100, 256, 512


@pytest.fixture(scope="module")
def windowed(tmp_path_factory, no_children):
    folder = tmp_path_factory.mktemp("windowed")
    oracle = make_checkpoint(folder / "source", "phi3", config={"sliding_window": WINDOW})
    return folder, oracle, build(folder / "source", folder, TARGETS)["targets"]


@pytest.fixture(scope="module")
def switching(tmp_path_factory, no_children):
    folder = tmp_path_factory.mktemp("switching")
    oracle = make_checkpoint(folder / "source", "phi3", config=LONGROPE)
    long = {f"{name}-long": target | {"long_context": True} for name, target in TARGETS.items()}
    return folder, oracle, build(folder / "source", folder, TARGETS | long)["targets"]


def load_with_default_context(folder):
    (path,) = folder.glob("*.gguf")
    return llama_cpp.Llama(str(path), n_ctx=0, logits_all=True, n_threads=1, verbose=False)


def greedy_gap(logits, reply):
    """Return the largest gap in logits between the greedy choice and a token of the reply."""
    return float((logits.max(-1).values - logits[range(len(reply)), reply]).max())


def declared(folder):
    """Return every context length that the folder's files state."""
    if any(folder.glob("*.gguf")):
        return {int(load_with_default_context(folder).metadata["phi3.context_length"])}
    found = {read(folder / "config.json")["max_position_embeddings"]}
    found.add(read(folder / "tokenizer_config.json")["model_max_length"])
    if (folder / "genai_config.json").exists():
        config = read(folder / "genai_config.json")
        found |= {config["model"]["context_length"], config["search"]["max_length"]}
    return found


@pytest.mark.parametrize("name", TARGETS)
def test_an_engine_without_the_window_gets_only_the_windows_tokens(windowed, name):
    folder, oracle, records = windowed
    context = WINDOW if name in ("gguf", "dml") else FULL
    assert declared(folder / name) == {context}
    warnings = [text for text in records[name]["warnings"] if "declares 100 tokens" in text]
    assert len(warnings) == (context == WINDOW)
    engine, ids = load_generator(folder / name, EngineOptions()).engine, random_ids(context)
    assert engine.context == context
    found = engine.eval(ids.tolist()).copy()
    assert kld(oracle_logits(oracle, ids)[-1], found) < 1e-2


def test_validation_allocates_no_more_than_is_declared(windowed):
    folder, oracle, _ = windowed
    ids = random_ids(WINDOW)
    found = engine_for(folder / "dml", context=FULL).score(ids.tolist())
    assert kld(oracle_logits(oracle, ids), found) < 1e-3


@pytest.mark.parametrize("backend", [{}, {"ATTENTION_BACKEND": "SDPA"}], ids=["paged", "sdpa"])
def test_openvino_genai_applies_the_window(windowed, backend):
    folder, oracle, _ = windowed
    pipeline = openvino_genai.LLMPipeline(folder / "openvino", "CPU", **FLOAT32_HINTS, **backend)
    for length in (WINDOW - 10, 3 * WINDOW):
        prompt = random_ids(length)
        result = pipeline.generate(
            ov.Tensor(prompt[None].numpy()), max_new_tokens=40, ignore_eos=True, do_sample=False
        )
        (reply,) = result.tokens
        expected = oracle_logits(oracle, torch.cat([prompt, torch.tensor(reply)]))[length - 1 : -1]
        assert greedy_gap(expected, reply) < 0.02


@pytest.mark.parametrize("name", TARGETS)
def test_longrope_stops_at_its_switch_unless_asked(switching, name):
    folder, oracle, records = switching
    assert (declared(folder / name), declared(folder / f"{name}-long")) == ({SWITCH}, {FULL})
    assert "long_context: true" in records[name]["warnings"][0]
    for each, length in ((name, SWITCH), (f"{name}-long", SWITCH + 1)):
        ids = random_ids(length)
        found = engine_for(folder / each, context=length).score(ids.tolist())
        assert kld(oracle_logits(oracle, ids), found) < 1e-3


def test_llama_cpps_own_context_takes_the_short_factors(switching):
    folder, oracle, _ = switching
    ids, scores = random_ids(50), {}
    for name in ("gguf", "gguf-long"):
        llama = load_with_default_context(folder / name)
        llama.eval(ids.tolist())
        scores[name] = kld(oracle_logits(oracle, ids), llama.scores[:50])
    assert scores["gguf"] < 1e-4 < 0.1 < scores["gguf-long"]


def test_openvino_genai_stops_at_the_switch(switching):
    pipeline = openvino_genai.LLMPipeline(switching[0] / "openvino", "CPU")
    result = pipeline.generate(ov.Tensor(random_ids(SWITCH - 5)[None].numpy()), ignore_eos=True)
    assert len(result.tokens[0]) == 5


def test_chat_passes_the_switch_on_llama_cpp_only_when_asked(switching):
    options = (EngineOptions(), EngineOptions(max_length=FULL))
    speakers = (load_generator(switching[0] / "gguf-long", each) for each in options)
    assert [generator.engine.context for generator in speakers] == [SWITCH, FULL]


def test_the_other_engines_do_go_wrong_across_the_switch(switching):
    """When this fails, that engine can be given the whole context."""
    folder, oracle, _ = switching
    ids = random_ids(SWITCH + 8)
    model = onnxruntime_genai.Model(str(folder / "onnx-long"))
    generator = onnxruntime_genai.Generator(model, onnxruntime_genai.GeneratorParams(model))
    for turn in (ids[:200], ids[200:]):
        generator.append_tokens(turn.numpy().astype(np.int32))
    assert kld(oracle_logits(oracle, ids)[-1], generator.get_logits()[0, -1]) > 0.1

    pipeline = openvino_genai.LLMPipeline(folder / "openvino-long", "CPU", **FLOAT32_HINTS)
    prompt = ids[: SWITCH - 2]
    result = pipeline.generate(ov.Tensor(prompt[None].numpy()), max_new_tokens=24, ignore_eos=True)
    whole = torch.cat([prompt, torch.tensor(result.tokens[0])])
    assert greedy_gap(oracle_logits(oracle, whole)[SWITCH:-1], whole[SWITCH + 1 :]) > 0.5


def test_a_switch_between_llama_cpps_contexts_is_refused(tmp_path):
    config = LONGROPE | {"original_max_position_embeddings": 200}
    make_checkpoint(tmp_path / "source", "phi3", config=config)
    with pytest.raises(InputError, match="steps of 256"):
        build(tmp_path / "source", tmp_path, {"t": FLOAT_TARGETS["gguf"]})


def test_validation_sequences_past_the_declared_context_are_refused(windowed, tmp_path):
    targets, text = {"t": TARGETS["gguf"]}, {"samples": 1, "context": WINDOW + 1}
    with pytest.raises(InputError, match=r"Set validation\.context to at most 100"):
        build(windowed[0] / "source", tmp_path, targets, validate=True, validation=text)
