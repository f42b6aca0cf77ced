"""Published vocabularies and chat templates work on the engines.

The vocabularies are large, so each is tried once on each engine. Those of Llama, Phi-3, ChatGLM3
and Aquila are tried in their families' tests.
"""

import re
from dataclasses import replace
from datetime import date

import jinja2
import pytest
import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from converters.families.chatglm import UNSPACED
from converters.gguf.ollama.modelfile import modelfile
from converters.tokenizer.errata import TEKKEN_WARNING, fix_tekken_pre_tokenizer
from converters.tokenizer.portable_template import make_portable, rewrite_with_split, without_upper
from converters.tokenizer.pre_tokenizer import PRE_TOKENIZERS, identify_pre_tokenizer
from converters.tokenizer.tokenizer import CHAT
from fixtures.layouts import copy_published, write_hollow_weights
from fixtures.sources import open_source
from pipelines import InputError
from pipelines.planning import tokenizer_check
from tests.support.checkpoints import SHARED, edit, need_shared, read, write
from tests.support.variants import awkward_texts, published_template

pytestmark = pytest.mark.usefixtures("no_children")

SETTINGS, TOKENIZER = "tokenizer_config.json", "tokenizer.json"
GEMMA4_MARKERS = [
    f"{name}_token" for name in ["soc", "eoc", "stc", "etc", "std", "etd", "etr", "escape", "think"]
]
ENGINES = ("gguf", "onnx", "openvino")


def copy_checkpoint(folder, *names):
    need_shared()
    copy_published(folder, *(SHARED / name for name in names))
    write_hollow_weights(folder)
    return folder


def assert_published_ids(tokenizer, name):
    lines = (SHARED / "expected" / f"{name}.out").read_text("utf-8").splitlines()
    assert [*map(tokenizer.encode, awkward_texts())] == [[*map(int, s.split())] for s in lines]


@pytest.fixture
def try_engines(monkeypatch):
    """Return a function that runs the tokenizer trial uncached, with llama.cpp's test texts too."""
    need_shared()
    texts = (*tokenizer_check.EXTRA_TEXTS, *filter(None, awkward_texts()), "'The'")
    monkeypatch.setattr(tokenizer_check, "EXTRA_TEXTS", texts)

    def try_engines(source, formats=ENGINES):
        assert source.tokenizer.sample_chats
        faults = {name: tokenizer_check.find_faults(source, name) for name in formats}
        assert faults == {name: [] for name in formats}

    return try_engines


@pytest.mark.slow
def test_qwen(tmp_path, try_engines):
    source = open_source(copy_checkpoint(tmp_path, "qwen3"), "qwen3")
    tokenizer = source.tokenizer
    assert (tokenizer.prefix, tokenizer.stops) == ((), (151645, 151643))
    assert tokenizer.token_bytes[151667] == b"<think>"
    assert_published_ids(tokenizer, "qwen2")
    try_engines(source)


@pytest.mark.parametrize("removed", ["tokenizer.model", TOKENIZER])
def test_mistral_7b_in_either_form(tmp_path, try_engines, removed):
    (copy_checkpoint(tmp_path, "mistral") / removed).unlink()
    source = open_source(tmp_path, "mistral")
    assert (source.tokenizer.prefix, source.tokenizer.stops) == ((1,), (2,))
    assert_published_ids(source.tokenizer, "mistral")
    try_engines(source)


@pytest.mark.slow
def test_mistral_small_gets_tekkens_pre_tokenizer(tmp_path, try_engines):
    source = open_source(copy_checkpoint(tmp_path, "mistral-small"), "small")
    assert source.warnings == (TEKKEN_WARNING,)
    assert source.tokenizer.encode("'The'") == [1039, 1784, 1039]
    assert fix_tekken_pre_tokenizer(source.tokenizer.backend) == []
    try_engines(source)

    spec = read(tmp_path / TOKENIZER)
    ids = spec["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    write(tmp_path / TOKENIZER, spec)
    another = tokenizers.Tokenizer.from_file(str(tmp_path / TOKENIZER))
    assert (fix_tekken_pre_tokenizer(another), identify_pre_tokenizer(another)) == ([], "Llama 3")


@pytest.mark.slow
def test_gemma_3_prints_indents_and_the_1b_leaves_out_the_image_token(tmp_path, try_engines):
    source = open_source(copy_checkpoint(tmp_path, "gemma3", "variants/gemma-3-1b-it"), "1b")
    tokenizer, code = source.tokenizer, "if a:\n    b\n" + " " * 40 + "c"
    assert (tokenizer.size, tokenizer.prefix, tokenizer.stops) == (262144, (2,), (1, 106))
    assert (
        b"".join(tokenizer.token_bytes[index] for index in tokenizer.encode(code)) == code.encode()
    )
    assert_published_ids(tokenizer, "gemma3")
    try_engines(source)

    write(tmp_path / "added_tokens.json", {"<word>": 262145})
    with pytest.raises(InputError, match="262146 tokens but the embedding only 262144"):
        open_source(tmp_path, "1b")
    larger = open_source(copy_checkpoint(tmp_path, "gemma3"), "4b").tokenizer
    assert larger.encode("<image_soft_token>") == [262144]


@pytest.mark.slow
def test_gemma_4s_template_on_gemma_3s_vocabulary(tmp_path, try_engines):
    """Gemma 4's own vocabulary is Gemma 3's with other special tokens."""
    need_shared()
    copy_published(tmp_path, SHARED / "gemma3", SHARED / "gemma4")
    for name in ("added_tokens.json", "special_tokens_map.json"):
        (tmp_path / name).unlink()
    spec, settings = read(tmp_path / TOKENIZER), read(tmp_path / SETTINGS)
    markers = sorted({*map(settings.get, GEMMA4_MARKERS), *settings["extra_special_tokens"]})
    tokens = {105: "<|turn>", 106: "<turn|>", 50: "<|tool_response>"} | dict(enumerate(markers, 6))
    vocab = {index: token for token, index in spec["model"]["vocab"].items()} | tokens
    spec["model"]["vocab"] = {token: index for index, token in vocab.items()}
    added = [each for each in spec["added_tokens"] if each["id"] in (0, 1, 2, 3, *tokens)]
    spec["added_tokens"] = [
        each | {"content": vocab[each["id"]], "special": True} for each in added
    ]
    write(tmp_path / TOKENIZER, spec)
    write_hollow_weights(tmp_path)
    source = open_source(tmp_path, "gemma4")
    assert (source.tokenizer.prefix, source.tokenizer.stops) == ((2,), (1, 106, 50))
    try_engines(source, ["gguf"])  # the others read it as they read Gemma 3's


@pytest.mark.slow
def test_gpt_oss_has_phi_4_minis_vocabulary_and_does_not_stop_at_end(tmp_path, try_engines):
    copy_checkpoint(tmp_path, "phi4-mini", "gpt-oss")
    for name in ("added_tokens.json", "special_tokens_map.json", "generation_config.json"):
        (tmp_path / name).unlink()
    spec, added = read(tmp_path / TOKENIZER), read(tmp_path / SETTINGS)["added_tokens_decoder"]
    spec["model"]["vocab"] = {t: i for t, i in spec["model"]["vocab"].items() if i < 199998}
    spec["added_tokens"] = [each | {"id": int(index)} for index, each in added.items()]
    write(tmp_path / TOKENIZER, spec)
    source = open_source(tmp_path, "gpt-oss")
    assert source.tokenizer.stops == (200002, 200012, 199999)
    assert "<|end|>" not in re.findall('stop "(.*)"', modelfile([], source))
    try_engines(source, ["gguf"])


@pytest.mark.slow
def test_phi_4_mini(tmp_path, try_engines):
    """Under this name llama.cpp would look for Phi-3's tokens."""
    source = open_source(copy_checkpoint(tmp_path, "phi4-mini"), "Phi-3 tuned")
    assert source.tokenizer.pre_tokenizer_name == "GPT-4o"
    assert_published_ids(source.tokenizer, "phi4-mini")
    try_engines(source)


def test_smollm3_has_llama_3s_vocabulary_and_no_prefix(tmp_path, try_engines):
    copy_checkpoint(tmp_path, "llama3", "smollm3")
    for name in ("special_tokens_map.json", "generation_config.json"):
        (tmp_path / name).unlink()
    edit(tmp_path / "config.json", model_type="smollm3", eos_token_id=128012)
    listed = read(tmp_path / SETTINGS)["added_tokens_decoder"]
    added = [token | {"id": int(index)} for index, token in listed.items()]
    write(
        tmp_path / TOKENIZER,
        read(tmp_path / TOKENIZER) | {"added_tokens": added, "post_processor": None},
    )
    source = open_source(tmp_path, "smollm3")
    assert (source.tokenizer.prefix, source.tokenizer.stops[0]) == ((), 128012)
    try_engines(source, ["gguf"])  # llama.cpp adds BOS by default for this pre-tokenizer


@pytest.mark.slow
def test_glm_4s_tiktoken_list(tmp_path, try_engines):
    source = open_source(copy_checkpoint(tmp_path, "variants/glm-4-9b-chat"), "glm", UNSPACED)
    tokenizer = source.tokenizer
    assert (source.family.name, source.decoder.global_rope.base) == ("chatglm4", 5e6)
    assert (tokenizer.prefix, tokenizer.stops) == ((151331, 151333), (151329, 151336, 151338))
    assert (
        tokenizer.render_chat(CHAT[:1]) == "[gMASK]<sop><|user|>\nHello, who are you?<|assistant|>"
    )
    # tiktoken gives these ids, with the pattern in the model's code.
    ids = "2132 13264 220 108714 100461 31310 84821 4412 3554 220 220 108683 105578 11157 99 247"
    assert tokenizer.encode("It'S 12345 Quantkilns,\n\n  量化窑 🦙") == [*map(int, ids.split())]
    try_engines(source)


def test_a_tiktoken_list_needs_a_known_pre_tokenizer_and_valid_ranks(tmp_path):
    path = copy_checkpoint(tmp_path, "variants/glm-4-9b-chat") / "tokenizer.model"
    for content in ("IQ== 0\nIg== 2\n", "IQ== 0\n?? 1\n", "IQ== 0\n" + "IiIi" * 400 + " 1\n"):
        path.write_text(content, "utf-8")
        with pytest.raises(InputError, match=r"tokenizer\.model cannot be read"):
            open_source(tmp_path, "glm")
    (tmp_path / SETTINGS).unlink()
    edit(tmp_path / "config.json", padded_vocab_size=65024, rope_ratio=1)
    write_hollow_weights(tmp_path)
    with pytest.raises(InputError, match=r"is a tiktoken list.*Put the model's tokenizer\.json"):
        open_source(tmp_path, "glm")


@pytest.mark.parametrize(
    ("expression", "rewritten"),
    [
        ("1 if 'b' in m.text else 0", True),
        ("1 if 'x' not in m['text'] and not 'b' not in m.text.lower() else 0", True),
        ("1 if 'text' in m and 'b' in m.words or 'b' in absent else 0", True),
        ("m.text.strip().replace('a', '').replace('b', 'a').upper() ~ 1", True),
        ("1 if 'a' ~ 'b' in m.text or 'B' in m.text | upper or '' in m.text else 0", False),
        (
            "m.text.replace('a', 'c', 1) ~ m.text.replace('', '-') ~ (m).text.replace('a', 'b')",
            False,
        ),
        ("\"if 'b' in m and m.replace('a', 'b')\"", False),
    ],
)
def test_a_template_rewritten_with_split_renders_the_same(expression, rewritten):
    old = "if 'a' in m and {{ " + expression + " }}"
    new, given = rewrite_with_split(old), {"text": " a b a ", "words": ["abc"]}
    assert (new != old) == rewritten
    assert jinja2.Template(new).render(m=given) == jinja2.Template(old).render(m=given)


def test_a_template_without_upper_or_undefined_renders_the_same():
    old = (
        "{ {%- if a is undefined and m.words | length > 0 and m is not undefined %}"
        "{{ m['text'] | upper }}{{ a | upper }}{{ words | map('upper') | list }} | upper{% endif %}"
    )
    new, given = make_portable(without_upper(old)), {"text": "az 1,B", "words": ["x", "yy"]}
    assert "undefined" not in new and new.count("| upper") == 1 and "map" not in new
    old, new = (jinja2.Template(each).render(m=given, **given) for each in (old, new))
    assert old == new == "{AZ 1,B['X', 'YY'] | upper"


def test_qwen_3_5s_pattern_is_the_published_one():
    need_shared()
    assert PRE_TOKENIZERS["Qwen3.5"] == (read(SHARED / "qwen3.5" / SETTINGS)["pretokenize_regex"],)


@pytest.mark.parametrize(
    "name",
    [
        *("qwen2.5", "qwen3.5", "variants/mistral-nemo", "gemma2", "phi4", "smollm3", "granite"),
        *("next/qwen3.8-27b", "next/ministral3", "next/gemma4-31b-nvfp4"),
    ],
)
def test_the_other_templates_on_a_small_vocabulary(tiny, try_engines, name):
    source = open_source(tiny, "tiny", template := published_template(name))
    tokenizer = source.tokenizer
    bos, eos = map(tokenizer.token_string, (tokenizer.bos, tokenizer.stops[0]))
    given = {"chat_template": template, "bos_token": bos, "eos_token": eos}
    (expected,), _ = render_jinja_template([CHAT], add_generation_prompt=True, **given)
    unadjusted = replace(tokenizer, template=tokenizer.original_template)
    assert unadjusted.render_chat(CHAT, today=date.today()) == expected
    try_engines(source)
