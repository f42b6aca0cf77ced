"""These tests cover the codec that chat and the server build from llama.cpp's tokenizer."""

import pytest
import tokenizers

from converters.errors import InputError
from converters.gguf.engine import MAX_RUN_LENGTH
from converters.tokenizer.pre_tokenizer import make_pre_tokenizer
from tests.support.checkpoints import CHATML, edit
from tests.support.engines import FLOAT_TARGETS, build, engine_for
from tests.support.families import make_family


def build_engine(folder, tokenizer, output):
    tokenizer.save(str(folder / "tokenizer.json"))
    build(folder, output, {"gguf": FLOAT_TARGETS["gguf"]})
    return engine_for(output / "gguf")


@pytest.mark.parametrize("rule", ["Tekken", "GPT-4o"])
def test_a_long_run_is_tokenized_as_by_the_source(folder, tmp_path, no_children, rule):
    """std::regex overflows an ordinary stack on each of these."""
    source = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    source.pre_tokenizer = make_pre_tokenizer(rule)
    engine = build_engine(folder, source, tmp_path)
    codec = engine.codec()
    for text in ("ACGT" * 7500, " " * 60_000, "-" * 60_000, "a" * MAX_RUN_LENGTH):
        assert codec.encode_plain(text) == source.encode(text).ids
    assert engine.native_tokenizer().encode("ACGT" * 7500) == source.encode("ACGT" * 7500).ids
    with pytest.raises(InputError, match="over 400,000 characters"):
        codec.encode_plain("a" * (MAX_RUN_LENGTH + 1))


@pytest.mark.parametrize("ends_turns", [False, True])
def test_a_text_token_that_looks_like_a_stop_token(tmp_path, no_children, ends_turns):
    """Gemma's `</s>` closes an HTML tag, but llama.cpp stops on that string in any model."""
    make_family(folder := tmp_path / "source", "gemma3")
    source = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    source.add_tokens(["</s>"])
    template = CHATML.replace("<|im_end|>", "</s>") if ends_turns else CHATML
    edit(folder / "tokenizer_config.json", chat_template=template)
    engine, token = build_engine(folder, source, tmp_path), source.token_to_id("</s>")
    codec = engine.codec()
    assert engine.stops_on(token)
    assert source.token_to_id("<|im_end|>") in codec.stops
    assert (token in codec.stops, "</s>" in codec.specials) == (ends_turns, ends_turns)
    if not ends_turns:
        assert codec.pieces[token] == b"</s>"
        assert codec.encode_plain("<s>old</s> new") == source.encode("<s>old</s> new").ids
