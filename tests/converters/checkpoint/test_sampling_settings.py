"""The sampling settings in generation_config.json reach each engine."""

import json
from collections import Counter

import llama_cpp
import numpy as np
import onnxruntime_genai
import openvino
import openvino_genai
import pytest
from transformers import GenerationConfig

from converters.checkpoint.generation_config import read_sampling
from converters.gguf.ollama.modelfile import hub_settings
from pipelines import InputError
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import FLOAT_TARGETS, build, random_ids

DEFAULTS = {"temperature": 1, "top_k": 50, "top_p": 1, "min_p": 0}
GREEDY = {"temperature": 0}


def with_settings(folder, settings, name="generation_config.json"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(settings), "utf-8")
    return folder


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {}),
        ({"temperature": 0.9, "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"do_sample": False, "temperature": 0.9, "repetition_penalty": 1.0}, GREEDY),
        ({"do_sample": True, "top_k": None}, DEFAULTS),
        ({"do_sample": True, "temperature": 0.15}, DEFAULTS | {"temperature": 0.15}),
        ({"do_sample": True, "top_k": 20.0, "top_p": 2}, DEFAULTS | {"top_k": 20}),
        *(({"do_sample": True, "top_k": k}, DEFAULTS | {"top_k": 0}) for k in (-1, 0, 1000)),
        *(({"do_sample": True, key: 0}, GREEDY) for key in ("temperature", "top_p")),
    ],
)
def test_settings_are_read_as_in_transformers(tmp_path, given, expected):
    with_settings(tmp_path, {"vocab_size": 512}, "config.json")
    assert read_sampling([with_settings(tmp_path, given)]) == expected


def test_the_last_generation_config_overrides_the_others(tmp_path):
    base = with_settings(tmp_path / "base", {"do_sample": True}, "config.json")
    assert read_sampling([base, tmp_path / "adapter"]) == DEFAULTS
    assert read_sampling([with_settings(base, {})]) == {}
    adapter = with_settings(tmp_path / "adapter", {"do_sample": False})
    assert read_sampling([base, adapter]) == GREEDY


@pytest.mark.parametrize("value", ["0.7", -1, True, float("nan")])
def test_an_invalid_value_is_refused(tmp_path, value):
    with pytest.raises(InputError, match=r"generation_config\.json: temperature must be a number"):
        read_sampling([with_settings(tmp_path, {"do_sample": True, "temperature": value})])


def source_probs(model, settings, ids):
    """Return the next token's probabilities. transformers writes vLLM's top_k of -1 as 0."""
    model.generation_config = GenerationConfig(**{k: max(v, 0) for k, v in settings.items()})
    out = model.generate(
        ids[None], max_new_tokens=1, output_scores=True, return_dict_in_generate=True
    )
    scores = out.scores[0][0]
    return (scores if model.generation_config.do_sample else scores * 1e6).softmax(-1).numpy()


def onnx_samples(folder, ids, seeds):
    model = onnxruntime_genai.Model(str(folder))
    for seed in seeds:
        parameters = onnxruntime_genai.GeneratorParams(model)
        parameters.set_search_options(max_length=len(ids) + 1, random_seed=seed)
        generator = onnxruntime_genai.Generator(model, parameters)
        generator.append_tokens(ids.numpy().astype(np.int32))
        generator.generate_next_token()
        yield int(generator.get_next_tokens()[0])


def openvino_samples(folder, ids, seeds):
    pipeline = openvino_genai.LLMPipeline(folder, "CPU", INFERENCE_PRECISION_HINT="f32")
    prompt = openvino.Tensor(ids[None].numpy())
    for seed in seeds:
        yield pipeline.generate(prompt, max_new_tokens=1, rng_seed=seed).tokens[0][0]


def check_samples(samples, probs):
    """Check that no token was filtered out by transformers, and that frequencies match `probs`."""
    counts = Counter(samples)
    assert all(probs[token] > 0 for token in counts)
    order = np.argsort(-probs)
    frequencies = np.array([counts[token] for token in order]) / counts.total()
    assert np.abs((frequencies - probs[order]).cumsum()).max() < 0.12


SETTINGS = [
    {"do_sample": True, "temperature": 0.6, "top_p": 0.7, "repetition_penalty": 1.5},
    {"do_sample": True, "temperature": 2.0, "top_k": -1},
    {"do_sample": False, "temperature": 0.6},
]


@pytest.mark.parametrize("settings", SETTINGS)
def test_engines_sample_as_transformers_does(tmp_path, settings, no_children):
    oracle = make_checkpoint(tmp_path / "source")
    build(with_settings(tmp_path / "source", settings), tmp_path / "out", FLOAT_TARGETS)
    ids = random_ids(60)
    probs = source_probs(oracle, settings, ids)
    for format_name, samples in (("onnx", onnx_samples), ("openvino", openvino_samples)):
        check_samples(samples(tmp_path / "out" / format_name, ids, range(1, 201)), probs)


def test_the_gguf_and_its_modelfile_state_every_value(folder, tmp_path, no_children):
    """llama-server and Ollama are tested with these values in tests/programs."""
    build(with_settings(folder, SETTINGS[0]), tmp_path / "out", {"a": FLOAT_TARGETS["gguf"]})
    (path,) = (tmp_path / "out" / "a").glob("*.gguf")
    keys = llama_cpp.Llama(str(path), vocab_only=True, verbose=False).metadata
    names = ("temp", "top_k", "top_p", "min_p", "penalty_repeat")
    assert [float(keys[f"general.sampling.{name}"]) for name in names] == [0.6, 50, 0.7, 0, 1.5]
    _, parameters = hub_settings(path.with_name("Modelfile").read_text("utf-8"))
    assert json.dumps(parameters | {"stop": []}) == (
        '{"stop": [], "temperature": 0.6, "top_k": 50, "top_p": 0.7, "min_p": 0.0, '
        '"repeat_penalty": 1.5}'
    )
