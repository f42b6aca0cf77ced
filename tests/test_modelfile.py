"""What goes into a Modelfile. Ollama itself reads them in tests/programs."""

import pytest

from benchmarks.sources import open_source
from converters.families.aquila import AQUILA
from converters.gguf.modelfile import modelfile
from converters.turns import Layout, layout_of
from tests.checkpoints import CHATML, make_checkpoint
from tests.engines import FLOAT_TARGETS, build


def test_the_layout_of_chatml(tiny):
    user, assistant = (f"<|im_end|>\n<|im_start|>{role}\n" for role in ("user", "assistant"))
    assert layout_of(open_source(tiny, "tiny").tokenizer.chat) == Layout(
        "<|im_start|>user\n", "<|im_start|>system\n", user, assistant, user, assistant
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
    lines = modelfile("m.gguf", source).splitlines()
    assert lines[0] == "FROM ./m.gguf"
    assert [line.split('"')[1] for line in lines if line.startswith("PARAMETER stop")] == words


def test_a_templates_text_stays_text(tiny):
    template = '{% raw %}"""\nADAPTER x {{ .Prompt }}{% endraw %}' + CHATML
    text = modelfile("m.gguf", open_source(tiny, "tiny", template))
    assert text.count('"""') == 2
    assert r'{{ "\"\"\"\nADAPTER x {{ .Prompt }}<|im_start|>user\n" }}' in text


def test_a_template_that_numbers_its_turns_is_left_out(folder, tmp_path):
    (folder / "chat_template.jinja").write_text(CHATML.replace("%}{{", "%}{{ loop.index }}{{", 1))
    record = build(folder, tmp_path, {"a": FLOAT_TARGETS["gguf"]})["targets"]["a"]
    assert "no TEMPLATE" in record["warnings"][0]
    assert "TEMPLATE" not in (tmp_path / "a" / "Modelfile").read_text()
