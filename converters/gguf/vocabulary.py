"""The tokenizer, as llama.cpp's keys describe it."""

import re
from typing import Any

from gguf import GGUFWriter, TokenType

from converters.checkpoint.tokenizer import Tokenizer
from converters.errors import InputError

LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp has its splitting rules built in, and knows them by name.
PRE_TOKENIZERS = {
    ("gpt-2 words",): "gpt-2",
    ("single digits", "gpt-2 words"): "smollm",
    (LLAMA3_SPLIT, "bytes"): "llama-bpe",
}
# llama.cpp stops on these whatever the keys say. Any other stop id needs one of three keys.
BUILT_IN_STOPS = (
    *("</s>", "<|endoftext|>", "<|end|>", "<|im_end|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<end_of_turn>"),
)


def _rule(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": words}:
            return "gpt-2 words" if words else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "single digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}:
            return pattern
    return str(step)


def pre_tokenizer(tokenizer: Tokenizer) -> str:
    """llama.cpp's name for how text is split; `default` is SentencePiece's way."""
    spec = tokenizer.spec()
    if spec["model"]["type"] == "BPE":
        if spec["model"]["byte_fallback"]:
            return "default"
        splitter = spec["pre_tokenizer"] or {}
        rules = tuple(map(_rule, splitter.get("pretokenizers", [splitter])))
        if rules in PRE_TOKENIZERS and not spec["normalizer"]:
            return PRE_TOKENIZERS[rules]
    raise InputError(
        "tokenizer.json splits text in a way that has no known name in llama.cpp, so a GGUF would "
        "tokenize differently. Known: SentencePiece BPE, GPT-2, SmolLM and Llama 3. "
        "Choose another format."
    )


def model_name(name: str, tokenizer: Tokenizer) -> str:
    """In llama.cpp special tokens swallow the whitespace after them only in a model named Phi-3."""
    added = tokenizer.codec.get_added_tokens_decoder().values()
    if any(token.rstrip and token.content == "<|end|>" for token in added):
        return name if re.search("phi-?3", name, re.IGNORECASE) else f"{name} (Phi-3)"
    return re.sub("(phi)-?3", r"\1 3", name, flags=re.IGNORECASE)


def _further_stops(tokenizer: Tokenizer) -> list[int]:
    """The stop ids after the first; those that need a key come first."""
    return sorted(tokenizer.stops[1:], key=lambda stop: tokenizer.spelling(stop) in BUILT_IN_STOPS)


def stop_warnings(tokenizer: Tokenizer) -> list[str]:
    return [
        f"GGUF has room for three stop ids, so llama.cpp will not stop on {spelling}."
        for spelling in map(tokenizer.spelling, _further_stops(tokenizer)[2:])
        if spelling not in BUILT_IN_STOPS
    ]


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer, rows: int) -> None:
    spec, pre = tokenizer.spec(), pre_tokenizer(tokenizer)
    added = tokenizer.codec.get_added_tokens_decoder()
    spellings = [tokenizer.codec.id_to_token(index) for index in range(rows)]

    def token_type(index: int, spelling: str | None) -> TokenType:
        if spelling is None:
            return TokenType.UNUSED
        if pre == "default" and spelling == spec["model"]["unk_token"]:
            return TokenType.UNKNOWN
        if index in added:
            return TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED
        is_byte = pre == "default" and re.fullmatch("<0x[0-9A-F]{2}>", spelling)
        return TokenType.BYTE if is_byte else TokenType.NORMAL

    writer.add_tokenizer_model("llama" if pre == "default" else "gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([text or f"[PAD{index}]" for index, text in enumerate(spellings)])
    writer.add_token_types([token_type(index, text) for index, text in enumerate(spellings)])
    merges = spec["model"]["merges"]
    if pre == "default":
        # llama.cpp joins the pair that makes the best-scoring piece: the earliest merge.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in spellings])
        writer.add_add_space_prefix(tokenizer.adds_space)
    else:
        writer.add_token_merges([f"{left} {right}" for left, right in merges])

    eos = tokenizer.stops[0]
    writer.add_eos_token_id(eos)
    # Without the key llama.cpp would take an ordinary token for BOS.
    writer.add_bos_token_id(eos if tokenizer.bos is None else tokenizer.bos)
    further = _further_stops(tokenizer)
    for add, stop in zip((writer.add_eot_token_id, writer.add_eom_token_id), further, strict=False):
        add(stop)
    if tokenizer.unknown is not None:
        writer.add_unk_token_id(tokenizer.unknown)
    if tokenizer.padding is not None:
        writer.add_pad_token_id(tokenizer.padding)
    # A longer prefix cannot be added by llama.cpp; the chat template has it.
    writer.add_add_bos_token(tokenizer.prefix == (tokenizer.bos,))
    if tokenizer.template:
        writer.add_chat_template(tokenizer.template)
