"""Compare the shipped workflows' families with transformers, on tiny and published tokenizers."""

from datetime import date

import pytest
import torch

from converters.checkpoint.source import describe
from converters.config import Config
from converters.runtime.codec import text_ids
from converters.runtime.engine import EngineOptions
from converters.tokenizer.tokenizer import CHAT as THREE_TURNS
from fixtures.sources import open_source
from pipelines.serving.chat import run_chat
from pipelines.serving.prompts import chat_ids
from pipelines.serving.replies import GenerationRequest, load_generator
from quantizers.model.forward import final_states, logits
from tests.support.checkpoints import FAMILIES, SHARED, make_checkpoint, need_shared, read
from tests.support.engines import (
    FLOAT_TARGETS,
    build,
    engine_for,
    failed_checks,
    kld,
    oracle_logits,
    random_ids,
)
from tests.support.serving import ask_both_ways, serving
from tests.support.stock import CHAT
from tests.support.trained import ANSWER, QUESTION, make_trained

pytestmark = pytest.mark.usefixtures("no_children")


@pytest.fixture(
    scope="module",
    params=[
        *((family, "own") for family in FAMILIES),
        *(pytest.param((family, "published"), marks=pytest.mark.slow) for family in FAMILIES),
    ],
    ids="-".join,
)
def built(request, tmp_path_factory, no_children):
    family, tokenizer = request.param
    folder = tmp_path_factory.mktemp(family)
    oracle = make_checkpoint(folder / "source", family, tokenizer == "published")
    return folder, oracle, build(folder / "source", folder, FLOAT_TARGETS, validate=True)


def test_our_decoder_matches_transformers(built):
    folder, oracle, _ = built
    source, ids = open_source(folder / "source", "tiny"), random_ids(100)
    states = final_states(source.decoder, source.weight, ids[None], lambda: None)
    found = logits(source.decoder, source.weight, states)[0]
    torch.testing.assert_close(found, oracle_logits(oracle, ids), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", FLOAT_TARGETS)
def test_engine_matches_transformers(built, kind):
    folder, oracle, _ = built
    ids, engine = random_ids(100), engine_for(folder / kind)
    expected = oracle_logits(oracle, ids)
    assert kld(expected[:-1], engine.score(ids[:-1].tolist())) < 1e-4
    assert kld(expected[-1], engine.step(int(ids[-1]))) < 1e-4


@pytest.mark.parametrize("kind", FLOAT_TARGETS)
def test_behaviour_checks_pass(built, kind):
    record = built[2]["targets"][kind]
    assert failed_checks(record) == {}
    assert {"tokenizer", "chat", "stops", "stepwise"} <= {c["name"] for c in record["checks"]}


@pytest.fixture(scope="module", params=FAMILIES)
def trained(request, tmp_path_factory, no_children):
    family, folder = request.param, tmp_path_factory.mktemp("trained")
    make_trained(folder / "source", family)
    types = {"gguf": "Q4_0", "onnx": "int4", "openvino": "int4"}
    targets = {
        kind: {"format": kind, "type": name, "method": "rtn"} for kind, name in types.items()
    }
    build(folder / "source", folder, targets)
    return family, folder


@pytest.mark.parametrize("kind", FLOAT_TARGETS)
def test_trained_model_answers_and_stops(trained, kind):
    assert CHAT[kind](trained[1] / kind, QUESTION).strip() == ANSWER


@pytest.mark.parametrize("kind", FLOAT_TARGETS)
def test_trained_model_in_chat_and_the_server(trained, kind, capsys):
    generator = load_generator(trained[1] / kind, EngineOptions(max_length=256))
    run_chat(generator, GenerationRequest([]), None, QUESTION[0]["content"], timing=False)
    assert capsys.readouterr().out == f"{ANSWER}\n"
    with serving(generator) as (client, _):
        assert ask_both_ways(client, QUESTION) == (ANSWER, "stop")


@pytest.mark.parametrize("kind", FLOAT_TARGETS)
def test_chat_has_the_sources_ids_and_user_text_gives_no_special_tokens(trained, kind):
    tokenizer = open_source(trained[1] / "source", "tiny").tokenizer
    codec = load_generator(trained[1] / kind, EngineOptions(max_length=256)).codec
    expected = tokenizer.encode(tokenizer.render_chat(THREE_TURNS, today=date.today()))
    assert chat_ids(codec, THREE_TURNS) == expected
    assert text_ids(codec, "A b") == [*tokenizer.prefix, *tokenizer.encode("A b")]
    assert set(tokenizer.stops) <= set(codec.stops)

    added = tokenizer.backend.get_added_tokens_decoder()
    specials = {index: token.content for index, token in added.items() if token.special}
    text = "".join(specials.values()) + " 你好🙂 é" + "-" * 64 + "."
    plain, literal = (chat_ids(codec, [{"role": "user", "content": t}]) for t in ("a", text))
    assert [i for i in literal if i in specials] == [i for i in plain if i in specials]
    assert text in b"".join(codec.pieces[i] for i in literal).decode()


@pytest.mark.parametrize("kind", FLOAT_TARGETS)
def test_awkward_strings_tokenize_as_published(trained, kind):
    family, folder = trained
    inputs = (SHARED / "expected" / "inputs.inp").read_bytes().decode()
    texts = inputs.split("\n__ggml_vocab_test__\n")[:-1]
    lines = (SHARED / "expected" / f"{family}.out").read_text("utf-8").split("\n")
    tokenizer = engine_for(folder / kind).native_tokenizer()
    wrong = [
        text
        for text, line in zip(texts, lines[: len(texts)], strict=True)
        if tokenizer.encode(text) != list(map(int, line.split()))
    ]
    assert len(texts) == 46
    assert wrong == []


@pytest.mark.parametrize(
    ("family", "ids"),
    [
        ("chatglm3", [64790, 64792, 64795, 30910, 13, 36474, 54591, 64796]),
        ("phi3", [32010, 29871, 30919, 31076, 32007, 32001]),
    ],
)
def test_chat_prompt_has_the_published_ids(tmp_path, family, ids):
    make_checkpoint(tmp_path, family, published=True)
    tokenizer = open_source(tmp_path, "tiny").tokenizer
    assert tokenizer.encode(tokenizer.render_chat([{"role": "user", "content": "你好"}])) == ids


@pytest.mark.parametrize(
    ("family", "kept", "prefix", "stops"),
    [
        ("llama2", "tokenizer.model", (1,), {2}),
        ("llama3", "tokenizer.json", (128000,), {128001, 128008, 128009}),
        ("aquila", "vocab.json", (), {100007}),
        ("chatglm3", "tokenizer.model", (64790, 64792), {2, 64795, 64797}),
        ("phi3", "tokenizer.model", (), {32000, 32001, 32007}),
    ],
)
def test_special_ids_from_the_base_vocabulary_file(tmp_path, family, kept, prefix, stops):
    make_checkpoint(tmp_path, family, published=True)
    text = "people philosophy  #1 你好 🙂"
    whole = open_source(tmp_path, "tiny").tokenizer
    if kept != "tokenizer.json":
        (tmp_path / "tokenizer.json").unlink(missing_ok=True)
    tokenizer = open_source(tmp_path, "tiny").tokenizer
    assert (tokenizer.prefix, set(tokenizer.stops)) == (prefix, stops)
    assert tokenizer.encode(text) == whole.encode(text)


LLAMA3_SCALING = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3_SCALING |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "original_max_position_embeddings": 256,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1 + i / 8 for i in range(16)],
        "long_factor": [2 + i / 2 for i in range(16)],
    },
}
VARIANTS = {
    "llama3-scaling": ("llama3", {"rope_scaling": LLAMA3_SCALING}, 100),
    "linear-scaling": ("llama3", {"rope_scaling": {"type": "linear", "factor": 4.0}}, 100),
    "head-dim": ("llama3", {"head_dim": 48}, 100),
    "narrow-head": ("llama3", {"head_dim": 24}, 100),
    "multi-head": ("llama3", {"num_key_value_heads": 2}, 100),
    "rope-ratio": ("chatglm3", {"rope_ratio": 50}, 100),
    "partial-rope": ("phi3", {"partial_rotary_factor": 0.5}, 100),
    "longrope-short": ("phi3", LONGROPE, 100),
    "longrope-long": ("phi3", LONGROPE, 300),
    "window": ("phi3", {"sliding_window": 20}, 100),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_config_variants_match_transformers(tmp_path, variant):
    family, config, length = VARIANTS[variant]
    oracle = make_checkpoint(tmp_path / "source", family, config=config)
    long = {"long_context": variant == "longrope-long"}
    build(tmp_path / "source", tmp_path, {k: target | long for k, target in FLOAT_TARGETS.items()})
    source, ids = open_source(tmp_path / "source", "tiny"), random_ids(length)
    expected = oracle_logits(oracle, ids)
    states = final_states(source.decoder, source.weight, ids[None], lambda: None)
    assert kld(expected, logits(source.decoder, source.weight, states)[0]) < 1e-6
    for kind in FLOAT_TARGETS:
        found = engine_for(tmp_path / kind, context=length + 8).score(ids.tolist())
        declared = 20 if (variant, kind) == ("window", "gguf") else length  # the declared context
        assert kld(expected[:declared], found[:declared]) < 1e-4, kind


@pytest.mark.parametrize(
    ("folder", "parameters"),
    [
        ("aquila", 7_295_537_152),
        ("chatglm3", 6_243_584_000),
        ("llama2", 6_738_415_616),
        ("llama3", 8_030_261_248),
        ("phi3", 3_821_079_552),
        ("variants/llama-3.2-3b-instruct", 3_212_749_824),
        ("variants/phi-3.5-mini-instruct", 3_821_079_552),
    ],
)
def test_published_configs_describe_the_published_models(folder, parameters):
    need_shared()
    _, decoder = describe(Config(folder, read(SHARED / folder / "config.json")))
    assert decoder.parameters == parameters


@pytest.mark.parametrize("family", ["aquila", "chatglm3", "phi3"])
@pytest.mark.parametrize("method", ["gptq", "awq", "rtn"])
def test_every_method_in_every_format(tmp_path, family, method):
    oracle = make_checkpoint(tmp_path / "source", family)
    types = {"gguf": "Q8_0", "onnx": "int8", "openvino": "int8"}
    targets = {
        kind: {"format": kind, "type": name, "method": method} for kind, name in types.items()
    }
    build(tmp_path / "source", tmp_path, targets)
    ids = random_ids(64)
    for kind in targets:
        assert (
            0
            < kld(oracle_logits(oracle, ids), engine_for(tmp_path / kind).score(ids.tolist()))
            < 0.01
        )
