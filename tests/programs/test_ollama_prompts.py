"""Ollama's prompt from the Modelfile must equal transformers' from the published template."""

import json
import lzma
from dataclasses import replace
from datetime import date

import httpx
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from converters.gguf.ollama.modelfile import modelfile
from fixtures.sources import SMALL_MODEL, fetch_model, open_source
from tests.programs.test_programs import ollama
from tests.support.checkpoints import CHATML, SHARED, need_shared
from tests.support.engines import FLOAT_TARGETS, build

TRICKY_TEXT = ' \u3000a <b> & "c": {d, [e]} \\ \\u003c 世界\u2028\t\x01🙂\xa0\n'
PLACE = {"type": "string", "description": TRICKY_TEXT, "enum": ["a", "b"]}
TOOLS = [
    {"type": "function", "function": function}
    for function in (
        {
            "name": "weather",
            "description": "Today's",
            "parameters": {
                "type": "object",
                "properties": {
                    "days": {"type": "array", "items": {"type": "integer"}},
                    "in": PLACE,
                },
                "required": ["in"],
            },
        },
        {"name": "time", "parameters": {"type": "object", "properties": {}}},
    )
]
CALLS = [
    {"function": {"name": "weather", "arguments": {"days": [1, 2.5, None, {}], "in": TRICKY_TEXT}}},
    {"function": {"name": "time", "arguments": {}}},
]
MESSAGES = {
    "s": {"role": "system", "content": " Be kind.\n"},
    "u": {"role": "user", "content": TRICKY_TEXT},
    "_": {"role": "user", "content": " "},
    "a": {"role": "assistant", "content": " Yes. "},
    "k": {"role": "assistant", "content": "<think>\nHm é.\n</think>\n\nYes."},
    "c": {"role": "assistant", "content": "", "tool_calls": CALLS[:1]},
    "r": {"role": "assistant", "content": "Wait.", "tool_calls": CALLS[1:]},
    "2": {"role": "assistant", "content": "", "tool_calls": CALLS},
    "t": {"role": "tool", "content": TRICKY_TEXT},
}
# A conversation is written with one letter of MESSAGES for each message.
PLAIN = ["u", "su", "uau", "suaua_", "ukuau"]
ANY_ORDER = [*PLAIN, "au", "sau", "uasu", "suasuau"]
WITH_RESULTS = ["uct", "suctau", "urtctt", "uctu"]
# For each template's folder, this gives the conversations that Ollama can render, those that it
# must refuse, and whether the template takes tools.
TEMPLATES = {
    "llama3": (ANY_ORDER + WITH_RESULTS, ["u2tt"], True),
    "variants/llama-3.2-3b-instruct": (ANY_ORDER + WITH_RESULTS, ["u2tt"], True),
    "qwen2.5": ([*ANY_ORDER, *WITH_RESULTS, "u2tt"], [], True),
    "qwen3": ([*ANY_ORDER, *WITH_RESULTS, "u2tt"], [], True),
    **dict.fromkeys(
        (SMALL_MODEL, "phi4-mini", "chatglm3", "variants/yi-6b-chat"),
        (ANY_ORDER + WITH_RESULTS, [], False),
    ),
    **dict.fromkeys(
        ("phi3", "phi4", "variants/phi-3.5-mini-instruct", "mistral-small"),
        (ANY_ORDER, ["uct"], False),
    ),
    "llama2": (PLAIN, ["uct"], False),
    "variants/deepseek-coder-6.7b-instruct": (PLAIN, [], False),
}


def published(name):
    need_shared()
    folder = fetch_model(name) if name == SMALL_MODEL else SHARED / name
    (path,) = folder.glob("tokenizer_config.json*")
    data = path.read_bytes()
    return json.loads(lzma.decompress(data) if path.suffix == ".xz" else data)["chat_template"]


@pytest.fixture(scope="module")
def install(tiny, tmp_path_factory):
    """Yield a function that installs a tiny model in Ollama with a given chat template.

    That returns a client, and a function that renders the prompt with transformers.
    """
    folder, source = tmp_path_factory.mktemp("prompts"), open_source(tiny, "tiny")
    build(tiny, folder, {"t": FLOAT_TARGETS["gguf"]})
    (path,) = (folder / "t").glob("*.gguf")

    def install(template):
        tokenizer = replace(source.tokenizer, template=template)
        text = modelfile([path.name], replace(source, tokenizer=tokenizer))
        path.with_name("Modelfile").write_text(text, encoding="utf-8")
        create(path.with_name("Modelfile"))
        bos, eos = map(tokenizer.token_string, (tokenizer.bos, tokenizer.stops[0]))

        def expected(messages, tools=None):
            given = {"chat_template": template, "bos_token": bos, "eos_token": eos}
            texts, _ = render_jinja_template([messages], tools, add_generation_prompt=True, **given)
            return texts[0].removeprefix(bos if tokenizer.prefix == (tokenizer.bos,) else "")

        return client, expected

    with ollama(folder) as (url, create), httpx.Client(base_url=url, timeout=120) as client:
        yield install


def prompt(client, messages, tools=None, truncate=False):
    body = {"model": "t", "messages": messages, "tools": tools, "truncate": truncate}
    answer = client.post("/api/chat", json=body | {"stream": False, "_debug_render_only": True})
    return answer.json().get("error") or answer.json()["_debug_info"]["rendered_template"]


def conversation(letters):
    return [MESSAGES[letter] for letter in letters]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_prompt_is_the_sources(install, name):
    client, expected = install(published(name))
    supported, refused, takes_tools = TEMPLATES[name]
    for messages in map(conversation, supported):
        for tools in (None, TOOLS, TOOLS[:1]) if takes_tools else (None,):
            assert prompt(client, messages, tools) == expected(messages, tools)
    for messages in map(conversation, refused):
        assert 'template "This ' in prompt(client, messages)
    assert takes_tools or "does not support tools" in prompt(client, conversation("u"), TOOLS)


def test_every_form_of_the_date(install):
    client, _ = install("{{ strftime_now('%Y-%m-%d, %-d %B, %b %y') }}" + CHATML)
    today = date.today()
    assert prompt(client, conversation("u")).startswith(f"{today}, {today.day} {today:%B, %b %y}<")


def test_a_templates_text_stays_text(install):
    client, expected = install('{% raw %}"""\nADAPTER x {{ .Prompt }}\u200b{% endraw %}' + CHATML)
    assert prompt(client, conversation("u")) == expected(conversation("u"))


def test_a_reply_is_continued_and_an_unknown_role_refused(install):
    client, expected = install(CHATML)
    assert prompt(client, conversation("ua")) == expected(conversation("u")) + " Yes. "
    unknown = {"role": "developer", "content": "Be kind."}
    assert "cannot give the prompt" in prompt(client, [unknown, MESSAGES["u"]])


def test_a_full_context_loses_whole_turns(install):
    client, expected = install(published("llama2"))
    messages = [{"role": "user", "content": "a b " * 9999}, *conversation("auau")]
    assert prompt(client, messages, truncate=True) == expected(messages[2:])


def test_an_unsupported_template_is_refused(install):
    client, _ = install(CHATML.replace("%}{{", "%}{{ loop.index }}{{", 1))
    assert "Use llama-server" in prompt(client, conversation("u"))


@pytest.mark.parametrize(
    ("name", "reply", "text"),
    [
        ("llama3", {"name": "weather", "parameters": {}}, ""),
        ("qwen2.5", "Wait.<tool_call>weather{}", '"Wait.'),
    ],
)
def test_a_tool_call_in_a_reply_is_parsed(install, name, reply, text):
    """A schema forces the tiny model to generate the call, though only as JSON."""
    client, _ = install(published(name))
    body = {"model": "t", "messages": conversation("u"), "tools": TOOLS[:1], "stream": False}
    message = client.post("/api/chat", json=body | {"format": {"const": reply}}).json()["message"]
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["weather"]
    assert message["content"].strip() == text


def test_a_stop_word_of_two_lines(install):
    turn = "{{ 'Q: ' + m.content if m.role == 'user' else 'A: ' + m.content + '[end]' }}"
    client, _ = install("{% for m in messages %}" + turn + "\n{% endfor %}A:")
    assert r'"[end]\nQ:"' in client.post("/api/show", json={"model": "t"}).json()["parameters"]
