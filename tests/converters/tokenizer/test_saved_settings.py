"""Named chat templates, the padding side and tekken.json reach the artifacts."""

import base64

import gguf
import openvino_genai
import pytest
import transformers

from converters.tokenizer.pre_tokenizer import PRE_TOKENIZERS
from converters.tokenizer.tokenizer import CHAT
from fixtures.sources import open_source
from pipelines.inputs.model import open_model
from pipelines.recipe.sections import SourceSettings
from pipelines.validation.text_checks import TEXTS
from tests.support.checkpoints import CHATML, edit, read, write
from tests.support.engines import FLOAT_TARGETS, build, failed_checks
from tests.support.families import make_family
from tests.support.writable_hub import Repo

pytestmark = pytest.mark.usefixtures("no_children")

SETTINGS = "tokenizer_config.json"
TOOL_USE = "{% for tool in tools %}{{ tool.function.name }}\n{% endfor %}" + CHATML
TOOLS = [{"type": "function", "function": {"name": "weather"}}]


def test_a_second_template_and_left_padding_reach_every_format(folder, tmp_path):
    named = [{"name": "tool_use", "template": TOOL_USE}, {"name": "default", "template": CHATML}]
    edit(folder / SETTINGS, chat_template=named, bos_token="<|endoftext|>", add_bos_token=True)
    records = build(folder, tmp_path, FLOAT_TARGETS)["targets"]
    fields = gguf.GGUFReader(tmp_path / records["gguf"]["path"]).fields
    assert fields["tokenizer.chat_template.tool_use"].contents() == "{{ bos_token }}" + TOOL_USE
    assert fields["tokenizer.chat_templates"].contents() == ["tool_use"]
    assert "not tool_use" in records["gguf"]["warnings"][0]
    source = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for format_name in ("onnx", "openvino"):
        exported = transformers.AutoTokenizer.from_pretrained(tmp_path / format_name)
        for tools in (None, TOOLS):
            actual, expected = (
                t.apply_chat_template(CHAT, tools, tokenize=False) for t in (exported, source)
            )
            assert actual == "<|endoftext|>" + expected
            assert ("weather" in actual) == bool(tools)
        assert exported(["a", "a b c"], padding=True).attention_mask[0][0] == 0
    engine = openvino_genai.Tokenizer(tmp_path / "openvino")
    assert engine.encode(["a", "a b c"]).attention_mask.data[0][0] == 0
    assert engine.apply_chat_template(CHAT, False) == exported.apply_chat_template(
        CHAT, tokenize=False
    )


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_stated_padding_side_is_kept(folder, tmp_path, side):
    edit(folder / SETTINGS, padding_side=side)
    build(folder, tmp_path, {"t": FLOAT_TARGETS["onnx"]})
    assert read(tmp_path / "t" / SETTINGS)["padding_side"] == side


def make_tekken_checkpoint(folder, **more):
    """Write the tiny vocabulary as a tekken.json, with more tokens than the model has."""
    make_family(folder, "mistral")
    tokens = sorted(
        open_source(folder, "tiny").tokenizer.token_bytes[3:], key=lambda token: len(token) > 1
    )
    for name in ("tokenizer.json", SETTINGS):
        (folder / name).unlink()
    vocab = [{"rank": i, "token_bytes": base64.b64encode(w).decode()} for i, w in enumerate(tokens)]
    config = {"pattern": PRE_TOKENIZERS["Tekken"][0], "version": "v7"}
    config |= {"default_vocab_size": 520, "default_num_special_tokens": 40}
    write(folder / "tekken.json", {"config": config, "vocab": vocab, **more})
    return tokens


def test_tekken_json_is_enough(tmp_path):
    tokens = make_tekken_checkpoint(folder := tmp_path / "model")
    source = {"path": str(folder), "chat_template": "mistral-v7-tekken"}
    tokenizer = open_model(SourceSettings(**source)).source.tokenizer
    assert (tokenizer.prefix, tokenizer.stops, tokenizer.pad) == ((1,), (2,), 11)
    assert tokenizer.token_bytes == [b""] * 40 + tokens[:480]
    assert tokenizer.encode("[INST]<SPECIAL_39>") == [3, 39]
    assert all(tokenizer.backend.decode(tokenizer.encode(text)) == text for text in TEXTS)
    targets = {"t": FLOAT_TARGETS["gguf"]}
    manifest = build("", tmp_path / "out", targets, validate=True, source=source)
    assert failed_checks(manifest["targets"]["t"]) == {}


def test_tekken_json_on_the_hub_with_its_own_special_tokens(tmp_path, hub):
    named = [{"token_str": text} for text in ("<unk>", "<s>", "</s>", "[THINK]")]
    make_tekken_checkpoint(folder := tmp_path / "model", special_tokens=named)
    hub.repos["me/model"] = Repo(commits=[{p.name: p.read_bytes() for p in folder.iterdir()}])
    tokenizer = open_model(SourceSettings(path="me/model")).source.tokenizer
    assert tokenizer.encode("[THINK]<SPECIAL_4>") == [3, 4]
