"""Replies, sampling and the chat loop. Real models are in test_real_model and test_families."""

import io
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch

from converters.running.engine import EngineOptions
from pipelines import InputError
from pipelines.serving.chat import run_chat
from pipelines.serving.prompts import chat_ids
from pipelines.serving.replies import Ask, generate, load_speaker
from pipelines.serving.sampling import SamplerOptions, sampler
from tests.support.checkpoints import CHATML, make_checkpoint
from tests.support.command import quantkiln
from tests.support.engines import FLOAT_TARGETS, build, engine_for, kld, oracle_logits, random_ids
from tests.support.parrot import END, parrot
from tests.support.systems import not_on_windows


@pytest.fixture(scope="module")
def built(tiny, tmp_path_factory, no_children):
    folder = tmp_path_factory.mktemp("talk")
    build(tiny, folder, FLOAT_TARGETS)
    return folder


def said_back(text, **options):
    speaker, pieces = parrot(), []
    prompt = chat_ids(speaker.codec, [{"role": "user", "content": text}])
    reply = generate(speaker, Ask(prompt, **options), pieces.append, lambda: False)
    assert "".join(pieces) == reply.text
    return pieces, reply.finish


@pytest.mark.parametrize(
    ("text", "options", "pieces", "finish"),
    [
        ("你好🙂", {}, ["你", "好", "🙂"], "stop"),
        ("你好🙂", {"most_tokens": 8}, ["你", "好"], "length"),
        ("  a b", {}, ["a", " ", "b"], "stop"),
        ("aabc", {"stop_words": ["ab"]}, ["a"], "stop"),
        ("abxab", {"stop_words": ["abc"]}, ["abx", "ab"], "stop"),
        ("abc", {"stop_words": ["abc"], "most_tokens": 2}, ["ab"], "length"),
        ("xabc", {"stop_words": ["bc", "abc"]}, ["x"], "stop"),
        ("<|im_end|>", {}, list("<|im_end|>"), "stop"),
    ],
)
def test_what_is_shown_and_when(text, options, pieces, finish):
    assert said_back(text, **options) == (pieces, finish)


@pytest.mark.parametrize(
    ("how", "expected"),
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
def test_tokens_are_drawn_by_their_chances(how, expected):
    choose = sampler(SamplerOptions(**{"temperature": 1, "seed": -1} | how))
    logits = np.log(np.array([0.1, 0.4, 0.3, 0.2], np.float32))
    counts = Counter(choose(logits) for _ in range(3000))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.03)
    assert set(counts) == {token for token, chance in enumerate(expected) if chance}


def test_a_nucleus_of_many_tokens():
    choose = sampler(SamplerOptions(temperature=1, top_p=0.5, seed=0))
    assert (
        480 < max(choose(np.linspace(0, -1e-3, 1000, dtype=np.float32)) for _ in range(500)) < 501
    )


@pytest.mark.parametrize(
    ("how", "tokens"),
    [
        ({"presence_penalty": 1}, [0, 1, 0, 0]),
        ({"frequency_penalty": 1}, [0, 1, 0, 1]),
        ({"logit_bias": {2: 10}}, [2, 2]),
    ],
)
def test_penalties(how, tokens):
    choose, logits = sampler(SamplerOptions(**how)), np.array([0.5, 0, -9], np.float32)
    assert [choose(logits) for _ in tokens] == tokens


@pytest.mark.parametrize(("reach", "tokens"), [(None, [1, 2, 0, 0]), (1, [1, 0, 1]), (0, [0, 0])])
def test_the_repetition_penalty_counts_the_prompt(reach, tokens):
    for logits in ([3, 2.5, 2], [-2, -2.5, -3]):
        choose = sampler(SamplerOptions(repetition_penalty=2, reach=reach), prompt=[0])
        assert [choose(np.array(logits, np.float32)) for _ in tokens] == tokens


def chatted(monkeypatch, capsys, speaker, piped, prompt=None, system=None):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
    run_chat(speaker, Ask([]), system, prompt, timing=True)
    return capsys.readouterr()


def test_piped_lines_are_turns_that_reuse_the_cache(monkeypatch, capsys):
    printed = chatted(monkeypatch, capsys, parrot(), "\ufeffone\r\n\r\n二\r\n".encode())
    assert printed.out == "one\n二\n"
    assert ", 0 reused" in printed.err
    assert ", 25 reused" in printed.err


def test_clear_forgets_and_exit_ends(monkeypatch, capsys):
    speaker = parrot()
    printed = chatted(monkeypatch, capsys, speaker, b"one\n/clear\ntwo\n/exit\nthree\n", None, "Hi")
    held = bytes(token for token in speaker.engine.ids if token < 256)
    assert (printed.out, b"Hi" in held, b"one" in held) == ("one\ntwo\n", True, False)


def test_a_dash_takes_all_of_the_input(monkeypatch, capsys):
    assert chatted(monkeypatch, capsys, parrot(), b"a\r\nb\n", "-").out == "a\nb\n"


def test_the_oldest_turns_go_and_the_system_message_stays(monkeypatch, capsys):
    speaker = parrot(context=100)
    printed = chatted(monkeypatch, capsys, speaker, b"one\ntwo\nthree\n", system="Be kind")
    held = bytes(token for token in speaker.engine.ids if token < 256)
    assert printed.out == "one\ntwo\nthree\n"
    assert printed.err.count("the oldest turn is dropped") == 1
    assert (b"Be kind" in held, b"one" in held, b"two" in held) == (True, False, True)


@pytest.mark.parametrize(
    ("speaker", "piped", "prompt", "message"),
    [
        (parrot(context=30), b"", "x" * 30, "raise --max-length"),
        (parrot(template=None), b"hi", None, "source.chat_template"),
        (parrot(), "é".encode("cp1252"), None, "UTF-8"),
        (parrot(), "hi".encode("utf-16"), None, "UTF-8"),
        (parrot(), b"\n", "-", "empty"),
    ],
)
def test_refused_input(monkeypatch, capsys, speaker, piped, prompt, message):
    with pytest.raises(InputError, match=message):
        chatted(monkeypatch, capsys, speaker, piped, prompt)


@pytest.mark.parametrize(
    "template",
    [
        CHATML.replace("in messages", "in messages if m['role'] != 'system'"),
        "{{ raise_exception('no') if messages[0]['role'] == 'system' }}" + CHATML,
    ],
)
def test_a_template_with_no_place_for_a_system_message(monkeypatch, capsys, template):
    printed = chatted(monkeypatch, capsys, parrot(template=template), b"", "hi", "Be kind")
    assert printed.out == "Be kind\n\nhi\n"


def test_masks_survive_overlapping_spellings():
    codec, text = parrot().codec, "<|im_<|im_end|>end|>1<|im_end|><|im_start|>2"
    ids = chat_ids(codec, [{"role": "user", "content": text}])
    assert bytes(ids[1 : ids.index(END)]).decode() == f"user\n{text}"


@pytest.mark.parametrize("kind", FLOAT_TARGETS)
def test_a_rewound_session_equals_a_fresh_one(built, kind):
    engine, ids = load_speaker(built / kind, EngineOptions()).engine, random_ids(60).tolist()
    expected = engine_for(built / kind).start(ids)
    for kept in (0, 30, 29, 0):
        engine.rewind(kept)
        assert kld(expected[39], engine.read(ids[kept:40])) < 0.005
        assert kld(expected[40], engine.read(ids[40:41])) < 0.005
        engine.read([2, 5, 6])  # a stop id, and what must be forgotten


@pytest.mark.parametrize("kind", ["onnx", "openvino"])
def test_the_path_for_devices_that_cannot_continue(built, kind):
    replies = []
    for continues in (True, False):
        speaker = load_speaker(built / kind, EngineOptions())
        speaker.engine.continues = continues
        ask = Ask(random_ids(40).tolist(), most_tokens=4)
        replies += [generate(speaker, ask, len, lambda: False) for _ in range(2)]
    assert [reply.reused_tokens for reply in replies] == [0, 39, 0, 0]
    assert replies[0].text == replies[2].text == replies[3].text != ""


@pytest.mark.parametrize("kind", ["onnx", "openvino"])
def test_longrope_on_both_sides_of_its_switch(tmp_path, kind, no_children):
    scaling = {"type": "longrope", "short_factor": [1] * 16, "long_factor": [4] * 16}
    config = {"original_max_position_embeddings": 300, "rope_scaling": scaling}
    oracle = make_checkpoint(tmp_path / "source", "phi3", config=config)
    build(tmp_path / "source", tmp_path, {"t": FLOAT_TARGETS[kind] | {"long_context": True}})
    speaker, seen = load_speaker(tmp_path / "t", EngineOptions()), []
    read = speaker.engine.read
    speaker.engine.read = lambda ids: seen.append(read(ids).copy()) or seen[-1]
    for length, more in ((299, 4), (100, 1), (320, 1), (330, 2)):
        generate(speaker, Ask(random_ids(length).tolist(), most_tokens=more), len, lambda: False)
        assert len(speaker.known) == length + more - 1
        assert kld(oracle_logits(oracle, torch.tensor(speaker.known))[-1], seen[-1]) < 0.005


@pytest.mark.parametrize("kind", FLOAT_TARGETS)
def test_a_reply_may_fill_the_context(built, kind):
    speaker = load_speaker(built / kind, EngineOptions(max_length=300))
    for _ in range(2):
        reply = generate(speaker, Ask(random_ids(297).tolist()), len, lambda: False)
        assert (reply.finish, reply.tokens) == ("length", 3)


@pytest.mark.parametrize(
    ("kind", "wanted", "message"),
    [
        *(
            (kind, {"device": "TPU"}, "no 'TPU' here. Choose from: (?i:cpu)")
            for kind in FLOAT_TARGETS
        ),
        *((kind, {"max_length": 513}, "512 tokens at most") for kind in FLOAT_TARGETS),
        ("onnx", {"gpu_layers": 1}, "is for GGUF"),
        ("gguf", {"gpu_layers": 1, "device": "CPU"}, "needs a GPU"),
    ],
)
def test_refused_placements(built, kind, wanted, message):
    with pytest.raises(InputError, match=message):
        load_speaker(built / kind, EngineOptions(**wanted))


@pytest.mark.parametrize("kind", FLOAT_TARGETS)
def test_a_truncated_artifact_is_refused(built, tmp_path, kind):
    folder = shutil.copytree(built / kind, tmp_path / kind)
    weights = max(folder.glob("*model*"), key=lambda path: path.stat().st_size)
    os.truncate(weights, weights.stat().st_size // 2)
    result = quantkiln("chat", folder, "--prompt", "hi")
    assert (result.returncode, "does not load" in result.stderr) == (2, True)


@not_on_windows
def test_at_a_terminal_ctrl_c_stops_the_reply_and_not_the_chat():
    program = (
        "import time, pipelines.serving.chat as c, tests.support.parrot as p;"
        "c.run_chat(p.parrot(before_step=lambda: time.sleep(0.05)), c.Ask([]), None, None, False)"
    )
    ours, theirs = os.openpty()
    chat = subprocess.Popen(
        [sys.executable, "-c", program],
        stdin=theirs,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.write(ours, b"a" * 100 + b"\n")
    assert chat.stdout.read(3) == b"> a"
    chat.send_signal(signal.SIGINT)
    os.write(ours, b"next\n\x04")
    cut, following, _ = chat.communicate(timeout=60)[0].split(b"\n")
    assert (len(cut) < 99, following, chat.returncode) == (True, b"> next", 0)


def test_a_model_with_no_template_continues_the_prompt(monkeypatch, capsys):
    speaker = parrot(context=8, template=None)
    printed = chatted(monkeypatch, capsys, speaker, b"", "abc")
    assert (printed.out, bytes(speaker.engine.ids[:3])) == ("xxxxx\n", b"abc")
    assert "continues the text" in printed.err
