"""These helpers run the server and its engine in the test's process, on a free loopback port."""

import json
import threading
from contextlib import contextmanager

import openai
import uvicorn

from pipelines.serving.access import make_access_policy
from pipelines.serving.server import Service, bind_socket, create_app
from pipelines.serving.worker import handle_requests

QUESTION = [{"role": "user", "content": "How warm is Paris?"}]


@contextmanager
def serving(generator, api_key=None, max_queued=16, hosts=(), origins=()):
    """Yield an `openai` client of the running server, and the server's `Service`."""
    worker = handle_requests(generator)
    next(worker)
    access = make_access_policy("127.0.0.1", "127.0.0.1", bool(api_key), hosts, origins)
    service = Service(worker.send, "tiny", api_key, max_queued, access)
    listener = bind_socket("127.0.0.1", 0)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    # Configuring the log would close other libraries' handlers, and with them pytest's capture.
    server = uvicorn.Server(uvicorn.Config(create_app(service), log_config=None))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        with openai.OpenAI(base_url=url, api_key=api_key or "none", max_retries=0) as client:
            yield client, service
    finally:
        server.should_exit = True
        thread.join(60)


def ask_both_ways(client, messages, **options):
    """Return the text and the finish reason, and check that streaming gives the same."""
    options = {"model": "any", "messages": messages, "temperature": 0, "seed": 0} | options
    response = client.chat.completions.create(**options)
    *chunks, last = client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert (text, last.usage) == (response.choices[0].message.content, response.usage)
    assert chunks[-1].choices[0].finish_reason == response.choices[0].finish_reason
    return text, response.choices[0].finish_reason


def complete_chat(client, messages=QUESTION, **options):
    """Return the reasoning, content, tool calls and finish reason, and check the stream's too."""
    options = {"model": "any", "messages": messages, "temperature": 0} | options
    (response,) = client.chat.completions.create(**options).choices
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**options, stream=True)]

    def collect(parts):
        texts = (
            "".join(getattr(part, key, None) or "" for part in parts)
            for key in ("reasoning_content", "content")
        )
        calls = [call.function for part in parts for call in part.tool_calls or ()]
        return *texts, [(call.name, json.loads(call.arguments)) for call in calls]

    streamed = (*collect([chunk.delta for chunk in chunks]), chunks[-1].finish_reason)
    assert streamed == (*collect([response.message]), response.finish_reason)
    return streamed
