"""The context grows with a prompt or a reply, and a lack of memory ends neither chat nor server."""

import sys
from dataclasses import replace

import numpy as np
import openai
import psutil
import pytest

from converters.errors import InputError
from converters.running.engine import EngineOptions
from pipelines.serving.chat import run_chat
from pipelines.serving.replies import Ask, EngineLostError, load_speaker
from pipelines.serving.requests import ChatRequest
from pipelines.serving.worker import answer_requests, engine_process, relay
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import FLOAT_TARGETS, build
from tests.support.parrot import parrot
from tests.support.serving import ask_both_ways, serving

LONG = "abcdefghij" * 9  # its prompt takes 109 tokens, and with the reply 200


def saying(text):
    return [{"role": "user", "content": text}]


def short_of_memory(speaker, most):
    """As in llama.cpp, the old cache is gone by the time that the new one fails."""
    reserve = speaker.engine.reserve

    def limited(context):
        reserve(context if context <= most else 0)
        if context > most:
            raise ValueError("Failed to create llama_context")

    speaker.engine.reserve = limited
    return speaker


@pytest.mark.parametrize(
    ("longest", "expected"), [(1024, (LONG, "stop")), (180, (LONG[:71], "length"))]
)
def test_a_reply_goes_on_past_the_first_context(longest, expected):
    speaker = parrot(context=160, longest=longest)
    with serving(speaker) as (client, _):
        assert ask_both_ways(client, saying("a"), max_tokens=16000) == ("a", "stop")
        assert speaker.engine.context == 160
        assert ask_both_ways(client, saying(LONG), max_tokens=16000) == expected
    assert speaker.engine.context == min(320, longest)


def test_a_seeded_reply_is_computed_alike_before_and_after_the_context_has_grown():
    speaker, lengths = parrot(context=160, longest=1024), []
    read = speaker.engine.read
    speaker.engine.read = lambda ids: lengths.append(len(ids)) or read(ids)
    with serving(speaker) as (client, _):
        ask_both_ways(client, saying(LONG), seed=1)
    assert [length for length in lengths if length > 1] == [109, 160] * 2


@pytest.mark.parametrize("context", [32, 160])
def test_chat_grows_it_too(capsys, context):
    run_chat(parrot(context, longest=1024), Ask([]), None, LONG, timing=False)
    assert capsys.readouterr().out == f"{LONG}\n"


@pytest.mark.parametrize("foreseen", [False, True])
def test_without_memory_a_prompt_is_refused_and_a_reply_is_cut(foreseen):
    speaker = parrot(context=128, longest=1024)
    if foreseen:
        speaker.engine.cache_bytes_per_token = psutil.virtual_memory().total
    else:
        short_of_memory(speaker, 128)
    with serving(speaker) as (client, _):
        with pytest.raises(openai.BadRequestError, match="no memory for a prompt of 199 tokens"):
            ask_both_ways(client, saying(LONG * 2))
        assert ask_both_ways(client, saying(LONG)) == (LONG[:19], "length")
        assert ask_both_ways(client, saying("a")) == ("a", "stop")
    with pytest.raises(InputError, match="no memory for a prompt"):
        run_chat(speaker, Ask([]), None, LONG * 2, timing=False)


def test_a_smaller_context_is_tried_when_the_wanted_one_fails():
    speaker = short_of_memory(parrot(context=64, longest=1024), 128)
    with serving(speaker) as (client, _):
        assert ask_both_ways(client, saying(LONG)) == (LONG[:19], "length")


def test_an_engine_that_cannot_get_its_cache_back_ends_its_process():
    next(answers := answer_requests(short_of_memory(parrot(context=64, longest=1024), 0)))
    with pytest.raises(EngineLostError):
        answers.send(ChatRequest(messages=saying(LONG)))


def test_tokenizing_stops_once_a_prompt_is_too_long():
    speaker, texts = parrot(context=512), []
    encode = speaker.codec.encode_plain
    speaker.codec = replace(speaker.codec, encode_plain=lambda t: texts.append(t) or encode(t))
    with serving(speaker) as (client, _), pytest.raises(openai.BadRequestError, match="not fit"):
        ask_both_ways(client, saying("") * 500)
    assert len(texts) == 128  # of 1,001: a turn is two texts and eight tokens


def test_logits_that_are_not_numbers_are_an_error():
    speaker = parrot()
    speaker.engine.read = lambda ids: np.full(258, np.nan, np.float32)
    with serving(speaker) as (client, _), pytest.raises(openai.InternalServerError):
        ask_both_ways(client, saying("a"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits another process's memory")
def test_llama_cpp_outlives_a_cache_that_cannot_be_allocated(tmp_path, no_children):
    config, sizes = {"max_position_embeddings": 32768}, {"hidden": 256, "kv_heads": 2, "blocks": 8}
    make_checkpoint(tmp_path / "source", config=config, **sizes)
    build(tmp_path / "source", tmp_path, {"t": FLOAT_TARGETS["gguf"]})
    options = EngineOptions(threads=1)
    assert load_speaker(tmp_path / "t", options).engine.cache_bytes_per_token == 8 * 2 * 256 * 2

    def answer(send, text):
        reports = []
        relay(send, ChatRequest(messages=saying(text), max_tokens=2), reports.append, bool)
        return reports[-1]

    others = set(psutil.Process().children())
    with engine_process(str(tmp_path / "t"), options) as send:
        usage = answer(send, "a")
        (engine,) = set(psutil.Process().children()) - others
        limit = engine.memory_info().vms + (160 << 20)  # the longest context needs 256 MiB
        engine.rlimit(psutil.RLIMIT_AS, (limit, limit))
        assert "no memory for a prompt" in answer(send, "~" * 20_000).body["error"]["message"]
        assert answer(send, "a").prompt_tokens == usage.prompt_tokens
        assert engine.is_running()
