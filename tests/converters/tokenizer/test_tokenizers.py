"""Artifacts keep the source's token ids and prompts, and what an engine gets wrong is refused."""

import shutil

import gguf
import pytest
import sentencepiece
import tokenizers
import transformers

from converters.families.aquila import AQUILA
from converters.families.chatglm import ROUNDS
from converters.gguf.vocabulary import pre_tokenizer
from converters.registry import FORMATS
from converters.tokenizer.pre_tokenizer import (
    PRE_TOKENIZERS,
    identify_pre_tokenizer,
    make_pre_tokenizer,
)
from converters.tokenizer.tokenizer import CHAT
from fixtures.sources import open_source
from pipelines import InputError
from pipelines.building import builder
from pipelines.inputs.model import open_model
from pipelines.planning.tokenizer_check import check_tokenizer
from pipelines.recipe.sections import SourceSettings
from pipelines.validation.text_checks import TEXTS, text_checks, text_inputs
from pipelines.validation.text_probe import observe_text
from tests.support.checkpoints import (
    FAMILIES,
    SHARED,
    edit,
    make_checkpoint,
    read,
    write,
)
from tests.support.engines import (
    FLOAT_TARGETS,
    build,
    engine_for,
    kld,
    oracle_logits,
    random_ids,
)
from tests.support.variants import make_variant

pytestmark = pytest.mark.usefixtures("no_children")

CONFIG, SETTINGS, TOKENIZER = "config.json", "tokenizer_config.json", "tokenizer.json"
GGUF, ONNX = ({format_name: FLOAT_TARGETS[format_name]} for format_name in ("gguf", "onnx"))
HI = [{"role": "user", "content": "Hi"}]


def tokenizer_of(folder, template=None):
    return open_source(folder, "tiny", template).tokenizer


def remove_key(path, key):
    write(path, {name: value for name, value in read(path).items() if name != key})


def failed_text_checks(folder, output, format_name):
    tokenizer = tokenizer_of(folder)
    inputs = text_inputs(tokenizer, FORMATS[format_name].converter.text_limits(tokenizer))
    checks = text_checks(tokenizer, inputs, observe_text(engine_for(output / format_name), inputs))
    return {check.name: check.detail for check in checks if not check.passed}


def try_engines(folder, formats=FLOAT_TARGETS, template=None):
    model = open_model(SourceSettings(path=str(folder), chat_template=template))
    for format_name in formats:
        check_tokenizer(model, format_name)
    return model.source.tokenizer


def test_chatglm2_divides_positions_and_has_its_own_prompt(tmp_path):
    folder = tmp_path / "model"
    oracle = make_checkpoint(folder, "chatglm3")
    oracle.model.rotary_emb.inv_freq /= 16
    edit(folder / CONFIG, _name_or_path="THUDM/chatglm2-6b-32k", rope_ratio=16)
    remove_key(folder / SETTINGS, "chat_template")
    source = {"path": str(folder), "chat_template": "chatglm2"}
    manifest, ids = build(folder, tmp_path, FLOAT_TARGETS, source=source), random_ids(100)
    assert manifest["source"]["family"] == "chatglm2"
    prompt = "[Round 1]\n\n问：{}\n\n答：{}\n\n[Round 2]\n\n问：{}\n\n答："
    processor = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    expected = [501, 503, *processor.encode(prompt.format(*(turn["content"] for turn in CHAT)))]
    for format_name in FLOAT_TARGETS:
        engine = engine_for(tmp_path / format_name)
        assert kld(oracle_logits(oracle, ids), engine.score(ids.tolist())) < 1e-4
        assert engine.native_tokenizer().encode_chat(CHAT) == expected


def test_chatglm2_is_known_by_any_file_that_names_it(tmp_path):
    make_variant(tmp_path, "chatglm2", rope_ratio=16, _name_or_path="runs/best")
    source = open_source(tmp_path, "tiny")
    rope = source.decoder.global_rope
    assert (rope.base, rope.linear_factor) == (10000, 16)
    assert (source.tokenizer.template, source.tokenizer.stops) == (None, (2,))
    assert "such as chatglm2" in source.warnings[0]
    remove_key(tmp_path / SETTINGS, "name_or_path")
    with pytest.raises(InputError, match="Set _name_or_path"):
        open_source(tmp_path, "tiny", ROUNDS)


def test_a_prefix_that_nothing_would_write_is_refused(tmp_path):
    make_checkpoint(tmp_path, "chatglm3")
    remove_key(tmp_path / SETTINGS, "chat_template")
    try_engines(tmp_path, ["openvino"])
    for format_name in ("gguf", "onnx"):
        with pytest.raises(InputError, match=r"cannot put \[gMASK\]<sop> before a plain prompt"):
            try_engines(tmp_path, [format_name])


def test_a_template_is_the_checkpoints_or_the_recipes(tmp_path):
    make_checkpoint(tmp_path / "glm", "chatglm3")
    edit(tmp_path / "glm" / SETTINGS, chat_template="[gMASK]sop Q: {{ messages[0].content }}")
    assert tokenizer_of(tmp_path / "glm").render_chat(HI) == "[gMASK]<sop> Q: Hi"
    make_checkpoint(tmp_path / "aquila", "aquila")
    remove_key(tmp_path / "aquila" / SETTINGS, "chat_template")
    assert tokenizer_of(tmp_path / "aquila").template is None
    named = tokenizer_of(tmp_path / "aquila", AQUILA.templates["aquila-chat"])
    assert named.render_chat(HI).endswith(".###Human: Hi###Assistant:")


def test_a_template_that_wants_a_system_turn_is_checked_with_one(tmp_path):
    make_checkpoint(tmp_path, "llama2")
    strict = (
        "{{ raise_exception('No system turn') if messages[0].role != 'system' else bos_token }}"
    )
    assert tokenizer_of(tmp_path, strict).sample_chats[0][1:] == CHAT
    (warning,) = open_source(tmp_path, "tiny", "{{ raise_exception('No') }}").warnings
    assert "chat is not checked" in warning


def test_deepseek_coder(tmp_path, monkeypatch):
    folder = tmp_path / "model"
    make_variant(folder, "deepseek")
    assert pre_tokenizer(try_engines(folder, ["gguf", "openvino"])) == "deepseek-coder"
    monkeypatch.delattr(builder, "check_values")
    with pytest.raises(InputError, match="cannot load the tokenizer"):
        build(folder, tmp_path / "out", ONNX)
    assert not (tmp_path / "out").exists()
    transformers.LlamaTokenizer.from_pretrained(folder).save_pretrained(folder)
    with pytest.raises(InputError, match="loses the spaces between words"):
        tokenizer_of(folder)


def test_yi_has_sentencepieces_ids(tmp_path):
    make_variant(tmp_path, "yi")
    tokenizer = try_engines(tmp_path)
    assert (tokenizer.prefix, tokenizer.stops) == ((), (2, 7))
    processor = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    awkward = (SHARED / "expected" / "inputs.inp").read_bytes().decode()
    for text in (
        *TEXTS,
        awkward,
        tokenizer.render_chat(CHAT),
        "<h1>a</h1>```\n" + " " * 37 + "---",
    ):
        assert tokenizer.encode(text) == processor.encode(text)


def test_phi_4s_inverted_pattern_and_special_tokens_that_strip_both_sides(folder):
    spec = read(folder / TOKENIZER)
    (pattern,) = PRE_TOKENIZERS["Llama 3"]
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}
    steps = [split, spec["pre_tokenizer"] | {"use_regex": False}]
    added = [token | {"lstrip": True, "rstrip": True} for token in spec["added_tokens"]]
    pre_tok = {"type": "Sequence", "pretokenizers": steps}
    edit(folder / TOKENIZER, pre_tokenizer=pre_tok, added_tokens=added)
    assert pre_tokenizer(try_engines(folder)) == "dbrx"


def test_a_pre_tokenizer_is_identified_by_its_splits():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    for name in PRE_TOKENIZERS:
        backend.pre_tokenizer = make_pre_tokenizer(name, alternating=True)
        assert identify_pre_tokenizer(backend) == name
    (pattern,) = PRE_TOKENIZERS["Llama 3"]
    for digits, name in ((r"\p{N}\p{N}?\p{N}?", "Llama 3"), (r"\p{N}{1,4}", None)):
        steps = tokenizers.pre_tokenizers
        split = steps.Split(tokenizers.Regex(pattern.replace(r"\p{N}{1,3}", digits)), "isolated")
        backend.pre_tokenizer = steps.Sequence([split, steps.ByteLevel(False, use_regex=False)])
        assert identify_pre_tokenizer(backend) == name


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_llama_cpp_has_each_pre_tokenizer(folder, name):
    backend = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER))
    backend.pre_tokenizer = make_pre_tokenizer(name)
    backend.save(str(folder / TOKENIZER))
    assert try_engines(folder, ["gguf"]).pre_tokenizer_name == name


@pytest.mark.parametrize("vocabulary", ["tokenizer.model", TOKENIZER])
def test_an_early_llama_export(tmp_path, vocabulary):
    make_checkpoint(tmp_path, "llama2")
    if vocabulary == TOKENIZER:
        write(tmp_path / TOKENIZER, tokenizer_of(tmp_path).to_dict())
    write(tmp_path / SETTINGS, {"bos_token": "", "eos_token": "", "unk_token": ""})
    for file in (CONFIG, "generation_config.json"):
        ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": -1}
        write(tmp_path / file, read(tmp_path / CONFIG) | ids)
    tokenizer = tokenizer_of(tmp_path)
    assert (tokenizer.prefix, tokenizer.bos, tokenizer.stops) == ((1,), 1, (2,))


@pytest.mark.parametrize("start", ["{{ bos_token }}", ""])
def test_chat_has_the_spaces_of_a_tokenizer_that_transformers_saved(tmp_path, start):
    """It adds a space at the very start only. The prefix comes first, whatever the template."""
    folder = tmp_path / "model"
    make_checkpoint(folder, "llama2")
    pre_tok = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    spec = tokenizer_of(folder).to_dict() | {"normalizer": None, "pre_tokenizer": pre_tok}
    write(folder / TOKENIZER, spec)
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content + eos_token }}{% endfor %}"
    edit(folder / SETTINGS, chat_template=start + turns)
    hf_tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    ids = hf_tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert build(folder, tmp_path, FLOAT_TARGETS)["source"]["warnings"] == []
    for format_name in FLOAT_TARGETS:
        assert (
            engine_for(tmp_path / format_name).native_tokenizer().encode_chat(CHAT)
            == [1] * (not start) + ids
        )


def test_add_prefix_space_false_is_kept(tmp_path):
    make_checkpoint(tmp_path, "llama2")
    edit(tmp_path / SETTINGS, add_prefix_space=False)
    assert not try_engines(tmp_path).adds_prefix_space


def test_float_weights_under_a_stale_quantization_config(folder):
    clean = open_source(folder, "tiny").decoder
    edit(folder / CONFIG, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": 1})
    assert open_source(folder, "tiny").decoder == clean


def test_refusals_name_the_true_cause(folder):
    edit(folder / CONFIG, rope_scaling={"type": "ntk", "factor": 4})
    with pytest.raises(InputError, match="Keep it, since it acts at every position"):
        tokenizer_of(folder)
    edit(folder / CONFIG, model_type="chatglm", position_encoding_2d=True)
    with pytest.raises(InputError, match="the first ChatGLM-6B"):
        tokenizer_of(folder)


def test_llama_cpp_stops_on_six_ids_and_more_are_refused(tmp_path):
    folder = tmp_path / "model"
    make_checkpoint(folder, "llama2", config={"eos_token_id": [2, *range(500, 505)]})
    write(folder / "added_tokens.json", {f"<stop{i}>": 500 + i for i in range(6)})
    build(folder, tmp_path, GGUF)
    assert [engine_for(tmp_path / "gguf").stops_on(i) for i in (504, 505)] == [True, False]
    assert failed_text_checks(folder, tmp_path, "gguf") == {}
    edit(folder / CONFIG, eos_token_id=[2, *range(500, 506)])
    with pytest.raises(InputError, match="would not stop on <stop5>"):
        build(folder, tmp_path, GGUF)


@pytest.mark.parametrize("family", FAMILIES)
def test_auto_tokenizer_gives_the_sources_ids_under_any_model_type(tmp_path, family):
    make_checkpoint(tmp_path / "model", family)
    build(tmp_path / "model", tmp_path, {k: FLOAT_TARGETS[k] for k in ("onnx", "openvino")})
    tokenizer = tokenizer_of(tmp_path / "model")
    for format_name in ("onnx", "openvino"):
        for model_type in ("llama", "glm", "phi3", "chatglm"):
            write(tmp_path / format_name / CONFIG, {"model_type": model_type})
            hf_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / format_name)
            ids = hf_tokenizer.apply_chat_template(
                CHAT, add_generation_prompt=True, return_dict=False
            )
            assert ids == tokenizer.encode(tokenizer.render_chat(CHAT))
            for text in TEXTS:
                assert hf_tokenizer(text).input_ids == [*tokenizer.prefix, *tokenizer.encode(text)]


@pytest.fixture(scope="module")
def good_build(tmp_path_factory, no_children):
    """Build a model with a prefix, special tokens that strip whitespace, and an added word."""
    root = tmp_path_factory.mktemp("sound")
    make_checkpoint(root / "model", "phi3")
    edit(root / "model" / SETTINGS, add_bos_token=True)
    write(root / "model" / "added_tokens.json", {"<word>": 504})
    build(root / "model", root, GGUF | ONNX)
    assert (
        failed_text_checks(root / "model", root, "gguf")
        == failed_text_checks(root / "model", root, "onnx")
        == {}
    )
    return root


def set_key(key, index, value):
    def change(folder):
        field = gguf.GGUFReader(next(folder.glob("*.gguf")), "r+").fields[key]
        field.parts[field.data[index]][-1] = value

    return change


def with_added(**changes):
    def change(folder):
        added = read(folder / TOKENIZER)["added_tokens"]
        edit(folder / TOKENIZER, added_tokens=[token | changes for token in added])

    return change


FAULTS = {
    "no prefix": ("gguf", set_key("tokenizer.ggml.add_bos_token", 0, False), "a plain prompt"),
    "a silent word": ("gguf", set_key("tokenizer.ggml.token_type", 499, 5), "near id 499"),
    "a silent byte": ("gguf", set_key("tokenizer.ggml.token_type", 0xF3 + 3, 5), "engine prints"),
    "a printed special token": ("gguf", set_key("tokenizer.ggml.token_type", 503, 4), "'<|user|>"),
    "a lost added token": ("gguf", set_key("tokenizer.ggml.token_type", 504, 1), "from position"),
    "kept whitespace": ("onnx", with_added(rstrip=False), "from position"),
    "a silent added word": ("onnx", with_added(special=True), "near id 504"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_tokenizer_check_finds_an_injected_fault(good_build, tmp_path, fault):
    format_name, change, message = FAULTS[fault]
    change(shutil.copytree(good_build / format_name, tmp_path / format_name))
    assert message in failed_text_checks(good_build / "model", tmp_path, format_name)["tokenizer"]


def test_special_tokens_that_are_saved_as_normalized_keep_their_strings(tmp_path):
    make_checkpoint(tmp_path, "llama2")
    spec = tokenizer_of(tmp_path).to_dict()
    spec["added_tokens"] = [token | {"normalized": True} for token in spec["added_tokens"]]
    write(tmp_path / TOKENIZER, spec)
    tokenizer = tokenizer_of(tmp_path)
    assert list(map(tokenizer.token_string, (tokenizer.bos, *tokenizer.stops))) == ["<s>", "</s>"]
    assert tokenizer.backend.get_vocab() == spec["model"]["vocab"]
    assert tokenizer.backend.decode([tokenizer.bos] * 2, skip_special_tokens=False) == "<s><s>"
