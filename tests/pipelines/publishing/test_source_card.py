"""These tests cover what passes from the source's README.md to our card and a GGUF's metadata."""

import gguf
import pytest
from huggingface_hub import ModelCard, ModelCardData

import pipelines
from converters.gguf.reader import read_gguf
from pipelines.inputs.model_card import read_card
from pipelines.inputs.readme import description_of
from tests.support.engines import build

README = """\
---
license: apache-2.0
language: [en, no, zh-Hans, /home/alice/en]
datasets: [me/sea-tales, train.jsonl, /home/alice/tales]
base_model: Qwen/Qwen3-8B
pipeline_tag: text-generation
tags: [pirate, transformers, safetensors, generated_from_trainer, {a: b}]
---
<!-- A comment that the author did not mean anyone to read. -->
# Pirate

[![badge](https://a.test/b.svg)](https://a.test) ![logo](logo.png)

A **pirate** model that says [arr](https://a.test) often,
trained in /home/alice/runs/one for <b>fun</b> &amp; &lt;script&gt; profit.

Load it like this, with a recent transformers library:

```python
load("a sentence in code is not prose, however long it is.")
```

## Training

The second section is left out, though it has a whole sentence.
"""


@pytest.mark.parametrize(
    ("body", "description"),
    [
        ("# A\n\nThis model card has been automatically generated for you.\n\n- [More]", ""),
        ("Title\n=====\n" + "a" * 50 + ".\n\n" + "b" * 1200 + ".", "a" * 50 + "."),
        (
            "# A\n| a table row, long enough to be a paragraph by itself. |\n## B\n"
            + "好" * 40
            + "。",
            "好" * 40 + "。",
        ),
        ("[" * 10**5, ""),
        (linked := "A small model that runs anywhere. The paper: https://a.test/1", linked),
        (
            "It *thinks* between `<think>` tags, with 2*3 heads, as `__init__` says.",
            "It thinks between <think> tags, with 2*3 heads, as __init__ says.",
        ),
        ("# A\n\n## Citation\n\nIf you find this model helpful, then please cite our paper.", ""),
    ],
    ids=["template", "long", "table", "brackets", "link", "code", "citation"],
)
def test_descriptions(body, description):
    assert description_of(body) == description


def test_the_card_that_peft_saves_gives_a_description_only_once_it_is_filled_in():
    assert description_of(ModelCard.from_template(ModelCardData()).text) == ""
    sentence = "This adapter teaches the model to answer like a pirate."
    filled = ModelCard.from_template(ModelCardData(), model_description=sentence)
    assert description_of(filled.text) == sentence


WESTERN = "Un modèle “français” pour la conversação – rien de plus, rien de moins."
CHINESE = "这是一个用于对话的小模型。" * 4


@pytest.mark.parametrize(
    ("encoding", "keys", "prose", "description"),
    [
        ("cp1252", "author: José\n", WESTERN, WESTERN),
        ("utf-16", "", WESTERN, WESTERN),
        ("gbk", "author: 张三\n", f"{CHINESE} It chats, in Chinese and also in English.", ""),
        ("utf-8", "title: Pirate: the model\n", CHINESE, CHINESE),
        ("utf-8", "model-index:\n" + "- name: one more result\n" * 10_000, CHINESE, CHINESE),
    ],
    ids=["cp1252", "utf-16", "gbk", "invalid-yaml", "long-results"],
)
def test_the_licence_is_read_however_the_card_was_saved(
    tmp_path, encoding, keys, prose, description
):
    text = f"---\n{keys}license: cc-by-nc-4.0\nlanguage:\n- pt_BR\n---\n# A\n\n{prose}\n"
    (tmp_path / "README.md").write_text(text, encoding, newline="\r\n")
    card = read_card([tmp_path], [None])
    assert (card.licence, card.languages) == ({"license": "cc-by-nc-4.0"}, ("pt-BR",))
    assert card.description == description


@pytest.mark.usefixtures("no_children")
def test_the_card_and_the_gguf_keep_what_is_true_and_public(folder, tmp_path, hub):
    folder = folder.rename(tmp_path / "Pirate-0.1M-Instruct-v2")
    (folder / "README.md").write_bytes(README.replace("\n", "\r\n").encode())
    build(folder, tmp_path / "out", {"t": {"format": "gguf", "type": "f16"}}, validate=True)
    file = "Pirate-0.1M-Instruct-v2-F16.gguf"
    assert file in pipelines.publish(tmp_path / "out", "me/pirate")["me/pirate"]
    files = hub.repos["me/pirate"].files
    card = ModelCard(files["README.md"].decode())
    assert (card.data.language, card.data.datasets) == (["en", "no", "zh"], ["me/sea-tales"])
    assert card.data["language_bcp47"] == ["zh-Hans"]
    assert card.data.tags == ["quantkiln", "gguf", "conversational", "pirate"]
    sentence = r"A pirate model that says arr often, trained in ./one for fun \& \<script\> profit."
    assert f"The source's model card says:\n\n> {sentence}\n\n## Which" in card.text
    assert "<|im_start|>system\n{system_prompt}<|im_end|>\n<|im_start|>user\n{prompt}" in card.text
    row = f"| [t](https://huggingface.co/me/pirate/blob/main/{file}) | llama.cpp and Ollama | "
    assert row in card.text and "| 0.5 GB | near lossless |" in card.text
    assert not any(b"alice" in content for content in files.values())

    keys, _ = read_gguf(tmp_path / "out/t/model-f16.gguf")
    parameters = pipelines.plan(folder, tmp_path / "p", to="gguf:f16")["source"]["parameters"]
    expected = gguf.Metadata.load(model_path=folder, total_params=parameters)
    for key in ("basename", "finetune", "version", "size_label", "license"):
        assert keys[f"general.{key}"] == getattr(expected, key)
    assert keys["general.base_model.0.repo_url"] == expected.base_models[0]["repo_url"]
    assert keys["general.dataset.0.repo_url"] == expected.datasets[0]["repo_url"]
    assert keys["general.tags"] == ["pirate", "text-generation"]
