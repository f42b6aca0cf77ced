"""These tests cover a Modelfile's contents. In tests/programs, Ollama itself reads them."""

import pytest

from converters.families.aquila import AQUILA
from converters.gguf.ollama.go_template import go_template, raise_error
from converters.gguf.ollama.modelfile import (
    UNSUPPORTED,
    hub_settings,
    modelfile,
    modelfile_warnings,
)
from converters.gguf.ollama.template_analysis import (
    END,
    START,
    SYSTEM_START,
    analyze_template,
    slot,
)
from converters.tokenizer.turns import TurnLayout, infer_turn_layout
from fixtures.sources import open_source
from tests.support.checkpoints import CHATML, make_checkpoint
from tests.support.variants import published_template


def test_the_layout_of_chatml(tiny):
    user, assistant = (f"<|im_end|>\n<|im_start|>{role}\n" for role in ("user", "assistant"))
    assert infer_turn_layout(open_source(tiny, "tiny").tokenizer.render_chat) == TurnLayout(
        "<|im_start|>user\n", "<|im_start|>system\n", assistant, user
    )


@pytest.mark.parametrize(
    ("family", "template", "words"),
    [
        ("llama2", None, ["</s>"]),
        ("chatglm3", None, ["</s>", "<|user|>", "<|observation|>"]),
        ("phi3", None, ["<|endoftext|>", "<|end|>", "<|assistant|>"]),
        ("aquila", "aquila-chat", ["</s>", "###"]),
        ("aquila", "aquila-v1", ["</s>"]),
    ],
)
def test_stop_words(tmp_path, family, template, words):
    make_checkpoint(tmp_path, family)
    source = open_source(tmp_path, "tiny", AQUILA.templates.get(template))
    lines = modelfile(["m.gguf"], source).splitlines()
    assert lines[0] == "FROM ./m.gguf"
    assert [line.split('"')[1] for line in lines if line.startswith("PARAMETER stop")] == words


def test_a_templates_text_stays_text(tiny):
    template = '{% raw %}"""\nADAPTER x {{ .Prompt }}{% endraw %}' + CHATML
    text = modelfile(["m.gguf"], open_source(tiny, "tiny", template))
    assert text.count('"""') == 2
    assert r'{{ "\"\"\"\nADAPTER x {{ .Prompt }}<|im_start|>user\n" }}' in text


def test_a_stop_word_of_two_lines(tiny):
    turn = "{{ 'Q: ' + m.content if m.role == 'user' else 'A: ' + m.content + '[end]' }}"
    template = "{% for m in messages %}" + turn + "\n{% endfor %}A:"
    text = modelfile(["m.gguf"], open_source(tiny, "tiny", template))
    assert hub_settings(text)[1]["stop"][-1] == "[end]\nQ:"


def test_the_hubs_files_from_the_first_releases_modelfile():
    text = 'FROM ./m\nTEMPLATE """a\nb"""\nPARAMETER stop "</s>"\nPARAMETER repeat_penalty 1\n'
    assert hub_settings(text) == ("a\nb", {"stop": ["</s>"], "repeat_penalty": 1})


def published_table(tiny, name):
    return analyze_template(open_source(tiny, "tiny", published_template(name)).tokenizer)


def test_a_word_that_changes_the_prompt_is_refused_in_a_system_message(tiny):
    table = published_table(tiny, "smollm3")
    assert table.switches == ("/no_think", "/think", "/system_override")
    assert "cannot follow /no_think in a system message" in go_template(table, "")
    assert published_table(tiny, "qwen3").switches == ()


@pytest.mark.parametrize(
    "name",
    ["qwen3.5", "mistral", "variants/mistral-nemo", "gemma2", "gemma3", "smollm3", "granite"],
)
def test_the_system_message_has_one_place(tiny, name):
    """Nemo's template puts it before the last user message."""
    table, last = published_table(tiny, name), "nemo" in name
    assert ("$content = print $system" in go_template(table, "")) == last
    assert (slot("system")[:-1] in table.transitions[SYSTEM_START, "user"]) != last


def test_the_date_is_left_to_ollama(tiny):
    table = published_table(tiny, "variants/llama-3.2-3b-instruct")
    today = " ".join(slot("date", form) for form in ("%d", "%b", "%Y"))
    for opening in (table.transitions[START, "user"], table.tool_starts[SYSTEM_START, "user"]):
        assert f"Today Date: {today}\n" in opening
    assert "currentDate" in go_template(table, "")
    assert "2025" not in go_template(table, "")


@pytest.mark.parametrize(
    ("name", "tag", "indent", "result", "several"),
    [("llama3", "{", "    ", "json", False), ("qwen2.5", "<tool_call>", "", "", True)],
)
def test_tools_calls_and_results(tiny, name, tag, indent, result, several):
    table = published_table(tiny, name)
    assert slot("tools", indent) in table.tool_starts[START, "user"]
    assert table.transitions["call", "result"].endswith(slot("content", result))
    assert (table.calls.tag, table.calls.separator is not None) == (tag, several)


def test_what_a_template_has_no_place_for_is_not_made_up(tiny):
    table = published_table(tiny, "phi3")
    assert (table.calls, table.tool_starts) == (None, {})
    assert {current for _, current in table.transitions} == {"system", "user", "assistant", END}


@pytest.mark.parametrize(
    "template",
    [
        CHATML.replace("%}{{", "%}{{ loop.index }}{{", 1),
        CHATML.replace("m['content']", "m['content'] | lower"),
        CHATML + "{{ messages[-1].content }}{{ messages[0].content }}",
        "{{ strftime_now('%A') }}" + CHATML,
        "{{ strftime_now('%Y')[2:] }}" + CHATML,
    ],
)
def test_an_unsupported_template_makes_ollama_refuse(tiny, template):
    source = open_source(tiny, "tiny", template)
    assert "Ollama will refuse" in modelfile_warnings(source.tokenizer)[0]
    assert hub_settings(modelfile(["m.gguf"], source))[0] == raise_error(UNSUPPORTED)
