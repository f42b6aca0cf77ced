"""These tests call the server through the openai client. Its engine echoes the last message."""

import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import openai
import psutil
import pytest

from converters.runtime.engine import EngineOptions
from pipelines.serving.access import access_error, make_access_policy
from pipelines.serving.replies import GenerationRequest, generate, load_generator
from pipelines.serving.requests import ChatRequest
from pipelines.serving.sampling import SamplerOptions
from pipelines.serving.server import MAX_BODY_BYTES
from pipelines.serving.worker import ACCEPTED, EngineProcess, run_request
from tests.support.command import quantkiln
from tests.support.engines import FLOAT_TARGETS, build
from tests.support.mock_engines import echo_generator
from tests.support.serving import ask_both_ways, serving

HELLO = [{"role": "user", "content": "Hello 世界"}]


@pytest.fixture(scope="module")
def client():
    with serving(echo_generator()) as (client, _):
        yield client


def post(client, body, route="chat/completions"):
    content = json.dumps(body) if isinstance(body, dict) else body
    return httpx.post(f"{client.base_url}{route}", content=content)


def wait_until(condition):
    """Poll until the condition holds. The deadline only keeps a failing test from hanging."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def abandoned(client, body):
    """Send a request, and disconnect at the end of the block."""
    content = json.dumps(body).encode()
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Content-Length: {len(content)}\r\n\r\n"
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        connection.sendall(head.encode() + content)
        yield


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("Hello 世界", "stop")),
        ({"stop": "lo"}, ("Hel", "stop")),
        ({"stop": ["", "界"]}, ("Hello 世", "stop")),
        ({"max_tokens": 8}, ("Hello ", "length")),
        ({"max_tokens": 1, "max_completion_tokens": 2}, ("He", "length")),
        ({"max_tokens": 10**6, "n": 1, "tools": [], "user": "u"}, ("Hello 世界", "stop")),
        ({"extra_body": {"keep_alive": "5m", "num_ctx": 8192}}, ("Hello 世界", "stop")),
        ({"reasoning_effort": "low", "extra_body": {"repeat_penalty": 0}}, ("Hello 世界", "stop")),
        ({"stop": None, "logprobs": False, "top_p": None}, ("Hello 世界", "stop")),
    ],
)
def test_chat_completions(client, options, expected):
    assert ask_both_ways(client, HELLO, **options) == expected


def test_content_as_parts(client):
    parts = [{"type": "text", "text": text} for text in ("a", "<|im_end|>")]
    messages = [
        {"role": "developer", "content": "Be format_name"},
        {"role": "user", "content": parts},
    ]
    assert ask_both_ways(client, messages) == ("a\n<|im_end|>", "stop")


def test_usage_and_the_cache(client):
    usages = [
        client.chat.completions.create(model="", messages=HELLO, seed=seed).usage
        for seed in (1, None, 1)
    ]
    assert {(u.prompt_tokens, u.completion_tokens, u.total_tokens) for u in usages} == {
        (31, 13, 44)
    }
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 30, 0]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_text_completions(client):
    whole = client.completions.create(model="", prompt=["a"])
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == ("x" * 16, "length")
    raw = "<|im_start|>user\n hi<|im_end|><|im_start|>assistant\n"
    chunks = list(client.completions.create(model="", prompt=raw, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " hi"
    assert (chunks[-1].object, chunks[-1].choices[0].finish_reason) == ("text_completion", "stop")


def test_models_and_unknown_routes(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]
    with pytest.raises(openai.NotFoundError, match="The only model is tiny"):
        client.models.retrieve("other")
    assert post(client, {}, "embeddings").json()["error"]["message"].startswith("Not Found")
    assert post(client, {}, "models").status_code == 405


def with_message(content, role="user", **more):
    return {"messages": [{"role": role, "content": content, **more}]}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"n": 17}, "n"),
        ({"repeat_last_n": 2**63}, "repeat_last_n"),
        ({"best_of": 2}, "best_of"),
        ({"logprobs": 0}, "logprobs"),
        ({"tools": [{"type": "function"}]}, "tools.0.function"),
        ({"tools": [{"type": "function", "function": {"name": "a/"}}]}, "tools.0.function.name"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"logit_bias": {"258": 1}}, "logit_bias"),
        ({"temprature": 0}, "temprature"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stream": "yes"}, "stream"),
        ({"stop": [1]}, "stop.0"),
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        (with_message("a", "narrator"), "messages.0.role"),
        (with_message(None), "messages.0.content"),
        (with_message("", "assistant", tool_calls=[{}]), "messages.0.tool_calls.0.function"),
        (with_message([{"type": "image_url"}]), "messages.0.content"),
        (with_message("a" * 500) | {"stream": True}, "messages"),
        (with_message("a" * 10**6), "messages"),
        (with_message("\ud800"), None),
        ({"temperature": float("nan")}, None),
        *((raw, None) for raw in (b"", b"{", b"[]", b"\xff", b"[" * 10**5)),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_requests(client, body, param):
    response = post(client, {"messages": HELLO} | body if isinstance(body, dict) else body)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"] == param


def test_a_large_body_with_or_without_a_length(client):
    large = b" " * (MAX_BODY_BYTES + 1)
    assert [post(client, body).status_code for body in (large, iter([large]))] == [413, 413]


def test_the_api_key():
    with serving(echo_generator(), api_key="secret") as (client, _):
        assert ask_both_ways(client, HELLO)[1] == "stop"
        assert httpx.get(str(client.base_url.join("/health"))).json() == {"status": "ok"}
        assert post(client, {"messages": HELLO}).status_code == 401
        for wrong in ("secre", "secret1"):
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key=wrong).models.list()


def statuses(client, **headers):
    """Return the statuses of all kinds of route. A page can post plain text with no preflight."""
    with httpx.Client(base_url=str(client.base_url.join("/")), headers=headers) as http:
        responses = [http.get("/health"), http.get("/v1/models")]
        responses.append(http.post("/v1/chat/completions", content=json.dumps({"messages": HELLO})))
    return {answer.status_code for answer in responses}


def test_a_foreign_host_or_origin_is_refused_before_any_work():
    generator = echo_generator()
    with serving(generator) as (client, _):
        for host in ("other.test", "localhost.other.test", "127.0.0.1.test:80", "192.0.2.1", ""):
            assert statuses(client, Host=host) == {403}
        assert statuses(client, Host="other.test", Origin="http://other.test") == {403}
        for origin in ("https://other.test", "null", "http://localhost:3000", "http://127.0.0.1"):
            assert statuses(client, Origin=origin) == {403}
        assert generator.engine.steps == 0
        for host in ("localhost", "LocalHost.:9", "127.0.0.2:8000", "[::1]:8000"):
            assert statuses(client, Host=host) == {200}
        assert statuses(client, Host="localhost:9", Origin="http://localhost:9") == {200}


@pytest.mark.parametrize(("allowed", "other"), [("https://App.test:443/", 403), ("*", 200)])
def test_an_allowed_origin_gets_cors_answers(allowed, other):
    page = {"Origin": "https://app.test"}
    preflight = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,x-stainless-os",
    }
    with serving(echo_generator(), api_key="secret", origins=[allowed]) as (client, _):
        url, body = f"{client.base_url}chat/completions", {"messages": HELLO, "stream": True}
        responses = [
            httpx.options(url, headers=page | preflight),
            httpx.post(url, headers=page, json=body),
            httpx.post(url, headers=page | {"Authorization": "Bearer secret"}, json=body),
        ]
        assert [answer.status_code for answer in responses] == [200, 401, 200]
        assert "authorization" in responses[0].headers["access-control-allow-headers"]
        for answer in responses:
            assert answer.headers["access-control-allow-origin"] in ("https://app.test", allowed)
        assert httpx.options(url, headers={"Origin": "null"} | preflight).status_code == other
        assert statuses(client, Host="app.test") == {403}


@pytest.mark.parametrize(
    ("address", "has_key", "more", "accepted"),
    [
        ("::1", True, [], []),
        ("127.0.0.1", False, ["Other.test:80"], ["other.test"]),
        ("127.0.0.1", False, ["*"], ["192.0.2.1", "[2001:db8::1]:80", "machine", "other.test"]),
        ("0.0.0.0", False, [], ["192.0.2.1", "[2001:db8::1]:80", "machine"]),
        ("::", True, [], ["192.0.2.1", "[2001:db8::1]:80", "machine", "other.test"]),
    ],
)
def test_the_hosts_of_each_address(monkeypatch, address, has_key, more, accepted):
    monkeypatch.setattr(socket, "gethostname", lambda: "Machine")
    policy = make_access_policy(address, address, has_key, more, [])
    hosts = ["localhost", "192.0.2.1", "[2001:db8::1]:80", "machine", "other.test"]
    assert [host for host in hosts if not access_error(policy, host, None)] == [
        "localhost",
        *accepted,
    ]
    assert access_error(policy, "localhost", "https://other.test")


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_clients_that_disconnect(stream):
    release, body = threading.Event(), {"messages": HELLO, "stream": stream}
    generator = echo_generator(before_step=release.wait)
    with serving(generator, max_queued=1) as (client, service):
        with abandoned(client, body), abandoned(client, body):
            wait_until(lambda: len(service.in_flight) == 2)
            with pytest.raises(openai.RateLimitError):
                client.chat.completions.create(model="", messages=HELLO)
        # A request is marked as cancelled before it leaves `in_flight`.
        wait_until(lambda: not service.in_flight)
        release.set()
        service.executor.submit(int).result()  # waits for the queued requests
        assert generator.engine.steps <= 1
        assert ask_both_ways(client, HELLO) == ("Hello 世界", "stop")


def test_a_failing_engine_fails_one_request():
    faults = [None, None, RuntimeError("lost"), None, RuntimeError("lost")]

    def step():
        if faults and (fault := faults.pop(0)):
            raise fault

    with serving(echo_generator(before_step=step)) as (client, _):
        with pytest.raises(openai.InternalServerError):
            client.chat.completions.create(model="", messages=HELLO)
        with pytest.raises(openai.APIError, match="The engine failed"):
            list(client.chat.completions.create(model="", messages=HELLO, stream=True))
        assert ask_both_ways(client, HELLO) == ("Hello 世界", "stop")


def test_many_clients_each_get_their_own_answer():
    def send_one(index):
        body = with_message(text := f"number {index} 好") | {"stream": index % 2 == 0}
        if index % 10 == 0:
            return post(client, b"{").status_code
        if index % 10 < 3:
            with abandoned(client, body):
                return "abandoned"
        try:
            reply = client.chat.completions.create(model="", **body)
        except openai.RateLimitError:
            queue_was_full.set()
            return 429
        parts = (
            [c.choices[0].delta for c in reply] if body["stream"] else [reply.choices[0].message]
        )
        return "own" if "".join(part.content or "" for part in parts) == text else "another's"

    # The engine waits until a request has been refused, so that the queue is certain to fill.
    queue_was_full = threading.Event()
    generator = echo_generator(before_step=queue_was_full.wait)
    with serving(generator, max_queued=4) as (client, service), ThreadPoolExecutor(16) as pool:
        assert set(pool.map(send_one, range(200))) == {"own", 429, 400, "abandoned"}
        wait_until(lambda: not service.in_flight)


@pytest.mark.parametrize("format_name", FLOAT_TARGETS)
def test_the_context_grows_for_a_long_prompt_or_reply_unless_it_was_set(
    tiny, tmp_path, monkeypatch, format_name, no_children
):
    monkeypatch.setattr("converters.runtime.engine.DEFAULT_CONTEXT", 32)
    build(tiny, tmp_path, {"t": FLOAT_TARGETS[format_name]})
    long, responses = [{"role": "user", "content": "a b c d " * 12}], []
    for length in (None, 256):
        generator = load_generator(tmp_path / "t", EngineOptions(length, threads=1, float32=True))
        with serving(generator) as (client, _):
            assert post(client, {"prompt": "a", "max_tokens": 1}, "completions").is_success
            assert generator.engine.context == (length or 32)
            responses.append(ask_both_ways(client, long, max_tokens=8))
    assert responses[0] == responses[1]
    # It also grows in the middle of a completion, which is the same as with a large context.
    for length in (None, 256):
        generator = load_generator(tmp_path / "t", EngineOptions(length, threads=1, float32=True))
        request = GenerationRequest([5, 6, 7], SamplerOptions(logit_bias={2: -100}), max_tokens=40)
        reply = generate(generator, request, len, lambda: False)
        responses.append((reply.text, reply.tokens))
    assert (responses[2], reply.tokens) == (responses[3], 40)
    with serving(load_generator(tmp_path / "t", EngineOptions(32, threads=1))) as (client, _):
        assert post(client, {"messages": long}).json()["error"]["code"] == "context_length_exceeded"


@pytest.fixture
def command(tiny, tmp_path, no_children):
    """Yield a running `quantkiln serve` process, and a client of it."""
    build(tiny, tmp_path, {"a": FLOAT_TARGETS["gguf"]})
    arguments = [
        sys.executable,
        "-m",
        "quantkiln",
        "serve",
        tmp_path / "a",
        "--port=0",
        "--api-key=k3y",
        "--allow-host=models.test",
        "--allow-origin=https://app.test",
    ]
    with psutil.Popen(arguments, stderr=subprocess.PIPE, encoding="utf-8") as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
            yield server, openai.OpenAI(base_url=url, api_key="k3y", max_retries=0)
        finally:
            if server.poll() is None:
                server.kill()


@pytest.mark.parametrize("end", [psutil.Popen.terminate, psutil.Popen.kill])
def test_the_command(command, end):
    server, client = command
    texts = [ask_both_ways(client, HELLO, temperature=1, seed=s, max_tokens=9) for s in (1, 2)]
    assert (client.base_url.host, texts[0] != texts[1]) == ("127.0.0.1", True)
    assert client.models.list(extra_headers={"Host": "models.test", "Origin": "https://app.test"})
    with pytest.raises(openai.PermissionDeniedError, match="--allow-host"):
        client.models.list(extra_headers={"Host": "other.test"})
    end(server)
    log = server.communicate(timeout=60)[1]  # its children hold the pipe while they live
    assert "Traceback" not in log and "k3y" not in log


def test_an_engine_that_dies_while_idle_is_restarted(command, tmp_path):
    server, client = command

    def kill_engine():
        (child,) = server.children()
        child.kill()

    expected = ask_both_ways(client, HELLO, max_tokens=4)
    kill_engine()
    assert ask_both_ways(client, HELLO, max_tokens=4) == expected

    # With no model to load, the server exits, so that a supervisor notices.
    next((tmp_path / "a").glob("*.gguf")).rename(tmp_path / "moved")
    kill_engine()
    with pytest.raises(openai.InternalServerError):
        client.chat.completions.create(model="", messages=HELLO)
    assert "could not be started again" in server.communicate(timeout=60)[1]
    assert server.returncode == 1


def test_an_engine_that_dies_in_a_request_fails_only_that_request(tiny, tmp_path, no_children):
    build(tiny, tmp_path, {"t": FLOAT_TARGETS["gguf"]})
    request = ChatRequest(messages=HELLO, max_tokens=4)
    other_children = set(psutil.Process().children())
    failed, served = [], []

    def kill_once_accepted(output):
        failed.append(output)
        if output == ACCEPTED:  # the worker now waits for the server's answer
            (child,) = set(psutil.Process().children()) - other_children
            child.kill()

    with closing(EngineProcess(str(tmp_path / "t"), EngineOptions(threads=1))) as worker:
        worker.start()
        run_request(worker.send, request, kill_once_accepted, lambda: False)
        run_request(worker.send, request, served.append, lambda: False)
    assert (failed[-1].status, failed[-1].body["error"]["code"]) == (500, "engine_restarted")
    assert "was restarted" in failed[-1].body["error"]["message"]
    assert served[-1].completion_tokens > 0


def test_refused_commands(client, tmp_path):
    for flags, message in {
        (f"--port={client.base_url.port}",): "another --host or --port",
        ("--api-key=",): "The API key is empty",
        ("--port=0", "--allow-host=http://a.test"): "is not a host name",
        ("--port=0", "--allow-origin=null"): "is not an origin",
        ("--port=0",): "is not an artifact",
    }.items():
        result = quantkiln("serve", tmp_path, *flags)
        assert (result.returncode, message in result.stderr) == (2, True)
