"""What the author's README.md passes on, to our card and to a GGUF's keys."""

import gguf
import pytest
from huggingface_hub import ModelCard

import pipelines
from converters.gguf.reader import read_gguf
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
    ],
    ids=["template", "long", "table", "brackets", "link"],
)
def test_descriptions(body, description):
    assert description_of(body) == description


@pytest.mark.usefixtures("no_children")
def test_the_card_and_the_gguf_keep_what_is_true_and_public(folder, tmp_path, hub):
    folder = folder.rename(tmp_path / "Pirate-0.1M-Instruct-v2")
    (folder / "README.md").write_bytes(README.replace("\n", "\r\n").encode())
    build(folder, tmp_path / "out", {"t": {"format": "gguf", "type": "f16"}}, validate=True)
    file = "Pirate-0.1M-Instruct-v2-F16.gguf"
    assert file in pipelines.publish(tmp_path / "out", "me/pirate")["me/pirate"]
    files = hub.repos["me/pirate"].files
    card = ModelCard(files["README.md"].decode())
    assert (card.data.language, card.data.datasets) == (["en", "no", "zh-Hans"], ["me/sea-tales"])
    assert card.data.tags == ["quantkiln", "gguf", "conversational", "pirate"]
    said = r"A pirate model that says arr often, trained in ./one for fun \& \<script\> profit."
    assert f"\n\n{said}\n\n./Pirate" in card.text
    assert "<|im_start|>system\n{system_prompt}<|im_end|>\n<|im_start|>user\n{prompt}" in card.text
    row = f"| [t](https://huggingface.co/me/pirate/blob/main/{file}) | llama.cpp and Ollama | "
    assert row in card.text and "| 0.5 GB | near lossless |" in card.text
    assert not any(b"alice" in content for content in files.values())

    keys, _ = read_gguf(tmp_path / "out/t/model-f16.gguf")
    parameters = pipelines.plan(folder, tmp_path / "p", to="gguf:f16")["source"]["parameters"]
    theirs = gguf.Metadata.load(model_path=folder, total_params=parameters)
    for key in ("basename", "finetune", "version", "size_label", "license"):
        assert keys[f"general.{key}"] == getattr(theirs, key)
    assert keys["general.base_model.0.repo_url"] == theirs.base_models[0]["repo_url"]
    assert keys["general.dataset.0.repo_url"] == theirs.datasets[0]["repo_url"]
    assert keys["general.tags"] == ["pirate", "text-generation"]
