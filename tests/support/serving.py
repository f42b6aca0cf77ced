"""Our server on a free loopback port, and its engine, in threads of the test's process."""

import json
import threading
from contextlib import contextmanager

import openai
import uvicorn

from pipelines.serving.callers import allowed_callers
from pipelines.serving.server import Service, application, reserve
from pipelines.serving.worker import answer_requests

QUESTION = [{"role": "user", "content": "How warm is Paris?"}]


@contextmanager
def serving(speaker, api_key=None, most_waiting=16, hosts=(), origins=()):
    """Yields the real client, and the service."""
    next(answers := answer_requests(speaker))
    callers = allowed_callers("127.0.0.1", "127.0.0.1", bool(api_key), hosts, origins)
    service = Service(answers.send, "tiny", api_key, most_waiting, callers)
    listener = reserve("127.0.0.1", 0)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    # Configuring the log would close other libraries' handlers, and with them pytest's capture.
    server = uvicorn.Server(uvicorn.Config(application(service), log_config=None))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        with openai.OpenAI(base_url=url, api_key=api_key or "none", max_retries=0) as client:
            yield client, service
    finally:
        server.should_exit = True
        thread.join(10)


def ask_both_ways(client, messages, **options):
    """The text and the finish reason, which streaming must not change."""
    options = {"model": "any", "messages": messages, "temperature": 0, "seed": 0} | options
    whole = client.chat.completions.create(**options)
    *chunks, counts = client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert (text, counts.usage) == (whole.choices[0].message.content, whole.usage)
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    return text, whole.choices[0].finish_reason


def both_ways(client, messages=QUESTION, **options):
    """The reasoning, content, calls and finish reason, which streaming must not change."""
    options = {"model": "any", "messages": messages, "temperature": 0} | options
    (whole,) = client.chat.completions.create(**options).choices
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**options, stream=True)]

    def gathered(parts):
        texts = (
            "".join(getattr(part, key, None) or "" for part in parts)
            for key in ("reasoning_content", "content")
        )
        calls = [call.function for part in parts for call in part.tool_calls or ()]
        return *texts, [(call.name, json.loads(call.arguments)) for call in calls]

    streamed = (*gathered([chunk.delta for chunk in chunks]), chunks[-1].finish_reason)
    assert streamed == (*gathered([whole.message]), whole.finish_reason)
    return streamed
