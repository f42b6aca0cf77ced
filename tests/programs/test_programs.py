"""`make test-programs` runs the GGUF files, unchanged, in llama.cpp's programs and in Ollama."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import pytest

from converters.tokenizer.tokenizer import CHAT
from fixtures.sources import SMALL_MODEL, fetch_model, open_source
from tests.support.checkpoints import FAMILIES
from tests.support.engines import build
from tests.support.trained import ANSWER, QUESTION, make_trained

SYSTEM = {"role": "system", "content": "Be kind."}


def program(name):
    return Path(os.environ.get("OLLAMA" if name == "ollama" else "LLAMA_CPP", ""), name).absolute()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(command, ready_url, environment=None):
    with subprocess.Popen(list(map(str, command)), env=environment) as process:
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(ready_url).is_success:
                        break
                time.sleep(0.1)
            yield
        finally:
            process.terminate()


@contextmanager
def ollama(home):
    """Run Ollama. Yield its URL, and a function that creates the model `t` from a Modelfile."""
    url = f"http://127.0.0.1:{free_port()}"
    settings = {"HOME": home, "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}

    def create(modelfile):
        command = [program("ollama"), "create", "t", "-f", modelfile]
        subprocess.run(command, env=settings, check=True, capture_output=True)

    with running([program("ollama"), "serve"], url, settings):
        yield url, create


@contextmanager
def llama_server(path, *flags):
    port = free_port()
    command = [program("llama-server"), "-m", path, "-c", 512, *flags]
    url = f"http://127.0.0.1:{port}"
    with running([*command, "--host", "127.0.0.1", "--port", port], f"{url}/health"):
        yield url


@pytest.fixture(scope="module", params=[*FAMILIES, SMALL_MODEL])
def built(request, tmp_path_factory):
    """Return the target's folder, its tokenizer, a question, and part of the right answer."""
    folder = tmp_path_factory.mktemp("programs")
    if request.param == SMALL_MODEL:
        source, answer = fetch_model(SMALL_MODEL), "Paris"
        question = [{"role": "user", "content": "What is the capital of France?"}]
    else:
        source, question, answer = folder / "source", QUESTION, ANSWER
        make_trained(source, request.param)
    build(source, folder, {"t": {"format": "gguf", "type": "Q4_0", "method": "rtn"}})
    return folder / "t", open_source(source, "tiny").tokenizer, question, answer


def check_chat(url, built):
    _, tokenizer, question, answer = built
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    reply = client.chat.completions.create(
        model="t", messages=question, temperature=0, max_tokens=99
    )
    assert answer in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"
    for messages in (CHAT, [SYSTEM, *CHAT]):
        usage = client.chat.completions.create(model="t", messages=messages, max_tokens=1).usage
        assert usage.prompt_tokens == len(tokenizer.encode(tokenizer.render_chat(messages)))


def test_llama_cli(built):
    folder, _, question, answer = built
    command = [program("llama-cli"), "-m", folder / "model-Q4_0.gguf", "-c", "512", "--temp", "0"]
    command += ["--single-turn", "--simple-io", "-p", question[0]["content"]]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", input="", timeout=120)
    assert (result.returncode, answer in result.stdout) == (0, True)


def test_llama_server(built):
    with llama_server(built[0] / "model-Q4_0.gguf") as url:
        check_chat(url, built)


def test_ollama(built, tmp_path):
    with ollama(tmp_path) as (url, create):
        create(built[0] / "Modelfile")
        check_chat(url, built)
        tokenizer = built[1]
        bos = tokenizer.token_string(tokenizer.bos) if tokenizer.prefix == (tokenizer.bos,) else ""
        for messages in (CHAT, [SYSTEM, *CHAT]):
            body = {"model": "t", "messages": messages, "stream": False, "_debug_render_only": True}
            debug = httpx.post(f"{url}/api/chat", json=body).json()["_debug_info"]
            assert bos + debug["rendered_template"] == tokenizer.render_chat(messages)
