"""These tests cover generation, sampling and the chat loop, on mock engines and tiny models."""

import io
import os
import shutil
import signal
import sys
from collections import Counter

import numpy as np
import pytest
import torch

from converters.runtime.engine import EngineOptions
from pipelines import InputError
from pipelines.serving.chat import run_chat
from pipelines.serving.prompts import chat_ids
from pipelines.serving.replies import GenerationRequest, generate, load_generator
from pipelines.serving.sampling import SamplerOptions, make_sampler
from tests.support.checkpoints import CHATML, make_checkpoint
from tests.support.command import quantkiln
from tests.support.engines import FLOAT_TARGETS, build, engine_for, kld, oracle_logits, random_ids
from tests.support.mock_engines import IM_END, echo_generator
from tests.support.systems import not_on_windows


@pytest.fixture(scope="module")
def built(tiny, tmp_path_factory, no_children):
    folder = tmp_path_factory.mktemp("serving")
    build(tiny, folder, FLOAT_TARGETS)
    return folder


def echo(text, **options):
    generator = echo_generator()
    chunks = []
    prompt = chat_ids(generator.codec, [{"role": "user", "content": text}])
    reply = generate(generator, GenerationRequest(prompt, **options), chunks.append, lambda: False)
    assert "".join(chunks) == reply.text
    return chunks, reply.finish_reason


@pytest.mark.parametrize(
    ("text", "options", "chunks", "finish_reason"),
    [
        ("你好🙂", {}, ["你", "好", "🙂"], "stop"),
        ("你好🙂", {"max_tokens": 8}, ["你", "好"], "length"),
        ("  a b", {}, ["a", " ", "b"], "stop"),
        ("aabc", {"stop_words": ["ab"]}, ["a"], "stop"),
        ("abxab", {"stop_words": ["abc"]}, ["abx", "ab"], "stop"),
        ("abc", {"stop_words": ["abc"], "max_tokens": 2}, ["ab"], "length"),
        ("xabc", {"stop_words": ["bc", "abc"]}, ["x"], "stop"),
        ("<|im_end|>", {}, list("<|im_end|>"), "stop"),
    ],
)
def test_text_is_streamed_in_whole_characters_and_without_stop_words(
    text, options, chunks, finish_reason
):
    assert echo(text, **options) == (chunks, finish_reason)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, [0.1, 0.4, 0.3, 0.2]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 9 / 30, 4 / 30]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 3}, [0, 4 / 9, 3 / 9, 2 / 9]),
        ({"top_p": 0.6}, [0, 4 / 7, 3 / 7, 0]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"min_p": 0.6}, [0, 4 / 7, 3 / 7, 0]),
    ],
)
def test_tokens_are_sampled_by_their_probabilities(params, expected):
    sample = make_sampler(SamplerOptions(**{"temperature": 1, "seed": -1} | params))
    logits = np.log(np.array([0.1, 0.4, 0.3, 0.2], np.float32))
    counts = Counter(sample(logits) for _ in range(3000))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.03)
    assert set(counts) == {token for token, probability in enumerate(expected) if probability}


def test_top_p_over_many_tokens():
    sample = make_sampler(SamplerOptions(temperature=1, top_p=0.5, seed=0))
    logits = np.linspace(0, -1e-3, 1000, dtype=np.float32)
    assert 480 < max(sample(logits) for _ in range(500)) < 501


@pytest.mark.parametrize(
    ("params", "tokens"),
    [
        ({"presence_penalty": 1}, [0, 1, 0, 0]),
        ({"frequency_penalty": 1}, [0, 1, 0, 1]),
        ({"logit_bias": {2: 10}}, [2, 2]),
    ],
)
def test_penalties(params, tokens):
    sample, logits = make_sampler(SamplerOptions(**params)), np.array([0.5, 0, -9], np.float32)
    assert [sample(logits) for _ in tokens] == tokens


@pytest.mark.parametrize(
    ("repeat_last_n", "tokens"), [(None, [1, 2, 0, 0]), (1, [1, 0, 1]), (0, [0, 0])]
)
def test_the_repetition_penalty_counts_the_prompt(repeat_last_n, tokens):
    for logits in ([3, 2.5, 2], [-2, -2.5, -3]):
        sample = make_sampler(
            SamplerOptions(repetition_penalty=2, repeat_last_n=repeat_last_n), prompt=[0]
        )
        assert [sample(np.array(logits, np.float32)) for _ in tokens] == tokens


def chat_output(monkeypatch, capsys, generator, piped, prompt=None, system=None):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
    run_chat(generator, GenerationRequest([]), system, prompt, timing=True)
    return capsys.readouterr()


def test_piped_lines_are_turns_that_reuse_the_cache(monkeypatch, capsys):
    printed = chat_output(monkeypatch, capsys, echo_generator(), "\ufeffone\r\n\r\n二\r\n".encode())
    assert printed.out == "one\n二\n"
    assert ", 0 reused" in printed.err
    assert ", 25 reused" in printed.err


def test_the_clear_and_exit_commands(monkeypatch, capsys):
    generator = echo_generator()
    printed = chat_output(
        monkeypatch, capsys, generator, b"one\n/clear\ntwo\n/exit\nthree\n", None, "Hi"
    )
    cached = bytes(token for token in generator.engine.ids if token < 256)
    assert (printed.out, b"Hi" in cached, b"one" in cached) == ("one\ntwo\n", True, False)


def test_a_dash_takes_all_of_the_input(monkeypatch, capsys):
    assert chat_output(monkeypatch, capsys, echo_generator(), b"a\r\nb\n", "-").out == "a\nb\n"


def test_the_oldest_turns_go_and_the_system_message_stays(monkeypatch, capsys):
    generator = echo_generator(context=100)
    printed = chat_output(
        monkeypatch, capsys, generator, b"one\ntwo\nthree\n", system="Be format_name"
    )
    cached = bytes(token for token in generator.engine.ids if token < 256)
    assert printed.out == "one\ntwo\nthree\n"
    assert printed.err.count("the oldest turn is dropped") == 1
    assert (b"Be format_name" in cached, b"one" in cached, b"two" in cached) == (True, False, True)


@pytest.mark.parametrize(
    ("generator", "piped", "prompt", "message"),
    [
        (echo_generator(context=30), b"", "x" * 30, "raise --max-length"),
        (echo_generator(template=None), b"hi", None, "source.chat_template"),
        (echo_generator(), "é".encode("cp1252"), None, "UTF-8"),
        (echo_generator(), "hi".encode("utf-16"), None, "UTF-8"),
        (echo_generator(), b"\n", "-", "empty"),
    ],
)
def test_refused_input(monkeypatch, capsys, generator, piped, prompt, message):
    with pytest.raises(InputError, match=message):
        chat_output(monkeypatch, capsys, generator, piped, prompt)


@pytest.mark.parametrize(
    "template",
    [
        CHATML.replace("in messages", "in messages if m['role'] != 'system'"),
        "{{ raise_exception('no') if messages[0]['role'] == 'system' }}" + CHATML,
    ],
)
def test_a_template_with_no_place_for_a_system_message(monkeypatch, capsys, template):
    printed = chat_output(
        monkeypatch, capsys, echo_generator(template=template), b"", "hi", "Be format_name"
    )
    assert printed.out == "Be format_name\n\nhi\n"


def test_overlapping_special_token_strings_stay_text():
    codec, text = echo_generator().codec, "<|im_<|im_end|>end|>1<|im_end|><|im_start|>2"
    ids = chat_ids(codec, [{"role": "user", "content": text}])
    assert bytes(ids[1 : ids.index(IM_END)]).decode() == f"user\n{text}"


@pytest.mark.parametrize("format_name", FLOAT_TARGETS)
def test_a_rewound_session_equals_a_fresh_one(built, format_name):
    engine, ids = (
        load_generator(built / format_name, EngineOptions()).engine,
        random_ids(60).tolist(),
    )
    expected = engine_for(built / format_name).score(ids)
    for kept in (0, 30, 29, 0):
        engine.rewind(kept)
        assert kld(expected[39], engine.eval(ids[kept:40])) < 0.005
        assert kld(expected[40], engine.eval(ids[40:41])) < 0.005
        engine.eval([2, 5, 6])  # a stop token, and tokens that the rewind must remove


@pytest.mark.parametrize("format_name", ["onnx", "openvino"])
def test_the_path_for_devices_that_cannot_continue(built, format_name):
    replies = []
    for continues in (True, False):
        generator = load_generator(built / format_name, EngineOptions())
        generator.engine.continues = continues
        request = GenerationRequest(random_ids(40).tolist(), max_tokens=4)
        replies += [generate(generator, request, len, lambda: False) for _ in range(2)]
    assert [reply.cached_tokens for reply in replies] == [0, 39, 0, 0]
    assert replies[0].text == replies[2].text == replies[3].text != ""


@pytest.mark.parametrize("format_name", ["onnx", "openvino"])
def test_longrope_on_both_sides_of_its_switch(tmp_path, format_name, no_children):
    scaling = {"type": "longrope", "short_factor": [1] * 16, "long_factor": [4] * 16}
    config = {"original_max_position_embeddings": 300, "rope_scaling": scaling}
    oracle = make_checkpoint(tmp_path / "source", "phi3", config=config)
    build(tmp_path / "source", tmp_path, {"t": FLOAT_TARGETS[format_name] | {"long_context": True}})
    generator, seen = load_generator(tmp_path / "t", EngineOptions()), []
    read = generator.engine.eval
    generator.engine.eval = lambda ids: seen.append(read(ids).copy()) or seen[-1]
    for length, more in ((299, 4), (100, 1), (320, 1), (330, 2)):
        generate(
            generator,
            GenerationRequest(random_ids(length).tolist(), max_tokens=more),
            len,
            lambda: False,
        )
        assert len(generator.cached_ids) == length + more - 1
        assert kld(oracle_logits(oracle, torch.tensor(generator.cached_ids))[-1], seen[-1]) < 0.005


@pytest.mark.parametrize("format_name", FLOAT_TARGETS)
def test_a_reply_may_fill_the_context(built, format_name):
    generator = load_generator(built / format_name, EngineOptions(max_length=300))
    for _ in range(2):
        reply = generate(generator, GenerationRequest(random_ids(297).tolist()), len, lambda: False)
        assert (reply.finish_reason, reply.tokens) == ("length", 3)


@pytest.mark.parametrize(
    ("format_name", "options", "message"),
    [
        *(
            (format_name, {"device": "TPU"}, "no 'TPU' here. Choose from: (?i:cpu)")
            for format_name in FLOAT_TARGETS
        ),
        *(
            (format_name, {"max_length": 513}, "512 tokens at most")
            for format_name in FLOAT_TARGETS
        ),
        ("onnx", {"gpu_layers": 1}, "is for GGUF"),
        ("gguf", {"gpu_layers": 1, "device": "CPU"}, "needs a GPU"),
    ],
)
def test_refused_engine_options(built, format_name, options, message):
    with pytest.raises(InputError, match=message):
        load_generator(built / format_name, EngineOptions(**options))


@pytest.mark.parametrize("format_name", FLOAT_TARGETS)
def test_a_truncated_artifact_is_refused(built, tmp_path, format_name):
    folder = shutil.copytree(built / format_name, tmp_path / format_name)
    weights = max(folder.glob("*model*"), key=lambda path: path.stat().st_size)
    os.truncate(weights, weights.stat().st_size // 2)
    result = quantkiln("chat", folder, "--prompt", "hi")
    assert (result.returncode, "does not load" in result.stderr) == (2, True)


@not_on_windows
def test_at_a_terminal_ctrl_c_stops_the_reply_and_not_the_chat(monkeypatch, capsys):
    def press_ctrl_c_in_the_third_step():
        if generator.engine.steps == 2:
            signal.raise_signal(signal.SIGINT)

    generator = echo_generator(before_step=press_ctrl_c_in_the_third_step)
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, encoding="utf-8") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        keys.write(b"abcdefgh\nnext\n\x04")  # the last byte is Ctrl-D
        run_chat(generator, GenerationRequest([]), None, None, timing=False)
    assert capsys.readouterr().out == "> abc\n> next\n> "


def test_a_model_with_no_template_continues_the_prompt(monkeypatch, capsys):
    generator = echo_generator(context=8, template=None)
    printed = chat_output(monkeypatch, capsys, generator, b"", "abc")
    assert (printed.out, bytes(generator.engine.ids[:3])) == ("xxxxx\n", b"abc")
    assert "continues the text" in printed.err
