"""The context grows with a prompt or a reply. Chat and the server survive a lack of memory."""

import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import openai
import psutil
import pytest

from converters.errors import InputError
from converters.runtime.engine import EngineLostError, EngineOptions
from pipelines.serving.chat import run_chat
from pipelines.serving.replies import GenerationRequest, load_generator
from pipelines.serving.requests import ChatRequest
from pipelines.serving.worker import EngineProcess, handle_requests, run_request
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import FLOAT_TARGETS, build
from tests.support.mock_engines import echo_generator
from tests.support.serving import ask_both_ways, serving

LONG = "abcdefghij" * 9  # its prompt takes 109 tokens, and with the reply 200


def user_says(text):
    return [{"role": "user", "content": text}]


def limit_context(generator, limit):
    """Make larger contexts fail. As in llama.cpp, the old KV cache is gone by then."""
    reserve = generator.engine.reserve

    def limited(context):
        reserve(context if context <= limit else 0)
        if context > limit:
            raise ValueError("Failed to create llama_context")

    generator.engine.reserve = limited
    return generator


@pytest.mark.parametrize(
    ("max_context", "expected"), [(1024, (LONG, "stop")), (180, (LONG[:71], "length"))]
)
def test_a_reply_goes_on_past_the_first_context(max_context, expected):
    generator = echo_generator(context=160, max_context=max_context)
    with serving(generator) as (client, _):
        assert ask_both_ways(client, user_says("a"), max_tokens=16000) == ("a", "stop")
        assert generator.engine.context == 160
        assert ask_both_ways(client, user_says(LONG), max_tokens=16000) == expected
    assert generator.engine.context == min(320, max_context)


def test_a_seeded_reply_is_computed_alike_before_and_after_the_context_has_grown():
    generator, lengths = echo_generator(context=160, max_context=1024), []
    read = generator.engine.eval
    generator.engine.eval = lambda ids: lengths.append(len(ids)) or read(ids)
    with serving(generator) as (client, _):
        ask_both_ways(client, user_says(LONG), seed=1)
    assert [length for length in lengths if length > 1] == [109, 160] * 2


@pytest.mark.parametrize("context", [32, 160])
def test_chat_grows_it_too(capsys, context):
    run_chat(
        echo_generator(context, max_context=1024), GenerationRequest([]), None, LONG, timing=False
    )
    assert capsys.readouterr().out == f"{LONG}\n"


@pytest.mark.parametrize("predicted", [False, True])
def test_without_memory_a_prompt_is_refused_and_a_reply_is_cut(predicted):
    generator = echo_generator(context=128, max_context=1024)
    if predicted:
        generator.engine.cache_bytes_per_token = psutil.virtual_memory().total
    else:
        limit_context(generator, 128)
    with serving(generator) as (client, _):
        with pytest.raises(openai.BadRequestError, match="no memory for a prompt of 199 tokens"):
            ask_both_ways(client, user_says(LONG * 2))
        assert ask_both_ways(client, user_says(LONG)) == (LONG[:19], "length")
        assert ask_both_ways(client, user_says("a")) == ("a", "stop")
    with pytest.raises(InputError, match="no memory for a prompt"):
        run_chat(generator, GenerationRequest([]), None, LONG * 2, timing=False)


def test_a_smaller_context_is_tried_when_the_larger_one_fails():
    generator = limit_context(echo_generator(context=64, max_context=1024), 128)
    with serving(generator) as (client, _):
        assert ask_both_ways(client, user_says(LONG)) == (LONG[:19], "length")


def test_an_engine_that_cannot_get_its_cache_back_ends_its_process():
    worker = handle_requests(limit_context(echo_generator(context=64, max_context=1024), 0))
    next(worker)
    with pytest.raises(EngineLostError):
        worker.send(ChatRequest(messages=user_says(LONG)))


def test_tokenizing_stops_once_a_prompt_is_too_long():
    generator, texts = echo_generator(context=512), []
    encode = generator.codec.encode_plain
    generator.codec = replace(generator.codec, encode_plain=lambda t: texts.append(t) or encode(t))
    with serving(generator) as (client, _), pytest.raises(openai.BadRequestError, match="not fit"):
        ask_both_ways(client, user_says("") * 500)
    assert len(texts) == 128  # of 1,001: a turn is two texts and eight tokens


def test_logits_that_are_not_numbers_are_an_error():
    generator = echo_generator()
    generator.engine.eval = lambda ids: np.full(258, np.nan, np.float32)
    with serving(generator) as (client, _), pytest.raises(openai.InternalServerError):
        ask_both_ways(client, user_says("a"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits another process's memory")
def test_llama_cpp_outlives_a_cache_that_cannot_be_allocated(tmp_path, no_children):
    config, sizes = {"max_position_embeddings": 32768}, {"hidden": 256, "kv_heads": 2, "blocks": 8}
    make_checkpoint(tmp_path / "source", config=config, **sizes)
    build(tmp_path / "source", tmp_path, {"t": FLOAT_TARGETS["gguf"]})
    options = EngineOptions(threads=1)
    assert load_generator(tmp_path / "t", options).engine.cache_bytes_per_token == 8 * 2 * 256 * 2

    def last_output(send, text):
        outputs = []
        run_request(send, ChatRequest(messages=user_says(text), max_tokens=2), outputs.append, bool)
        return outputs[-1]

    others = set(psutil.Process().children())
    with closing(EngineProcess(str(tmp_path / "t"), options)) as worker:
        worker.start()
        usage = last_output(worker.send, "a")
        (engine,) = set(psutil.Process().children()) - others
        limit = engine.memory_info().vms + (160 << 20)  # the largest context needs 256 MiB
        engine.rlimit(psutil.RLIMIT_AS, (limit, limit))
        assert (
            "no memory for a prompt"
            in last_output(worker.send, "~" * 20_000).body["error"]["message"]
        )
        assert last_output(worker.send, "a").prompt_tokens == usage.prompt_tokens
        assert engine.is_running()
