"""Write the tokenizer as llama.cpp's `tokenizer.*` keys."""

import re

from gguf import GGUFWriter, Keys, TokenType
from tokenizers import models, normalizers

from converters.errors import InputError
from converters.tokenizer.tokenizer import Tokenizer
from converters.tokenizer.vocabulary import token_strings, unmerged_ids

# llama.cpp has its pre-tokenizers built in, and knows them by name. The name also fixes BPE's
# `ignore_merges`, so this maps our name and the value of `ignore_merges` to llama.cpp's name.
PRE_TOKENIZERS = {
    "GPT-2": {False: "gpt-2"},
    "SmolLM": {False: "smollm"},
    "Llama 3": {True: "llama-bpe", False: "dbrx"},
    "Qwen2": {False: "qwen2"},
    "Qwen3.5": {False: "qwen35"},
    "GPT-4o": {False: "gpt-4o"},
    "Tekken": {True: "tekken"},
    "DeepSeek-Coder": {False: "deepseek-coder"},
}
# llama.cpp stops on these tokens whatever the keys say. Any other stop id needs a key.
BUILT_IN_STOPS = {"</s>", "<|endoftext|>", "<|end|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"}
BUILT_IN_STOPS |= {"<|end_of_text|>", "<end_of_turn>"}
# The last three are meant for fill-in-the-middle, but they end a reply as well.
STOP_KEYS = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# llama.cpp's chat parser finds Gemma 4's reasoning and tool calls only if it prints these.
VISIBLE = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'}


def printed_tokens(tokenizer: Tokenizer) -> set[str]:
    """Return the special tokens that llama.cpp prints, which include those of gpt-oss's replies."""
    stops = set(map(tokenizer.token_string, tokenizer.stops))
    harmony = {"<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"}
    return VISIBLE | harmony | ({"<|end|>"} if {"<|return|>", "<|call|>"} <= stops else set())


def pre_tokenizer(tokenizer: Tokenizer) -> str:
    """Return llama.cpp's name for the pre-tokenizer. `default` is SentencePiece's."""
    backend = tokenizer.backend
    if isinstance(backend.model, models.BPE):
        if backend.model.byte_fallback:
            return "default"
        nfc_or_none = isinstance(backend.normalizer, normalizers.NFC | None)
        if nfc_or_none and (names := PRE_TOKENIZERS.get(tokenizer.pre_tokenizer_name or "")):
            if backend.model.ignore_merges in names:
                return names[backend.model.ignore_merges]
            if not unmerged_ids(backend):
                return names[not backend.model.ignore_merges]
    raise InputError(
        "tokenizer.json splits text in a way that has no known name in llama.cpp, so a GGUF would "
        f"tokenize differently. Known: SentencePiece BPE, {', '.join(PRE_TOKENIZERS)}. "
        "Choose another format."
    )


def model_name(name: str, tokenizer: Tokenizer) -> str:
    """Return general.name, which mentions Phi-3 if and only if the tokenizer acts like Phi-3's.

    llama.cpp strips the whitespace after special tokens only in a model with that name.
    """
    if tokenizer.strips_like_phi3:
        return name if re.search("phi-?3", name, re.IGNORECASE) else f"{name} (Phi-3)"
    return re.sub("(phi)-?3", r"\1 3", name, flags=re.IGNORECASE)


def stop_keys(tokenizer: Tokenizer) -> dict[str, int]:
    """Assign the stop ids after the first to STOP_KEYS. The first is the EOS."""
    others = tokenizer.stops[1:]
    built_in = [stop for stop in others if tokenizer.token_string(stop) in BUILT_IN_STOPS]
    need_key = [stop for stop in others if stop not in built_in]
    if len(need_key) > len(STOP_KEYS):
        raise InputError(
            f"GGUF holds at most {len(STOP_KEYS) + 1} stop ids, so llama.cpp would not stop on "
            f"{tokenizer.token_string(need_key[-1])}. Choose another format."
        )
    return dict(zip(STOP_KEYS, need_key + built_in[: max(0, 2 - len(need_key))], strict=False))


def _whitespace_runs(tokenizer: Tokenizer) -> set[str]:
    """Return Gemma's added runs of newlines and tabs, which are written as normal tokens.

    Ollama splits a text at added tokens in the order of their ids, so it would never match two
    newlines. Normal tokens of equal score merge from the left, which gives the longest run, as
    matching the added tokens would.
    """
    added = tokenizer.backend.get_added_tokens_decoder().values()
    words = {token.content for token in added if not token.special}
    mixed = "".join(token for token in tokenizer.backend.get_vocab() if len(set(token)) > 1)
    runs = set[str]()
    for space in "\n\t":
        repeats = {word for word in words if set(word) == {space}}
        if space not in mixed and repeats == {space * (n + 1) for n in range(len(repeats))}:
            runs |= repeats
    return runs


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer, rows: int) -> None:
    spec, pre = tokenizer.to_dict(), pre_tokenizer(tokenizer)
    added = tokenizer.backend.get_added_tokens_decoder()
    tokens = token_strings(tokenizer.backend, range(rows))
    is_spm = pre == "default"  # SentencePiece
    plain_spm = is_spm and not tokenizer.adds_prefix_space
    by_merges = plain_spm and writer.arch == "gemma4"  # its own kind of tokenizer reads the merges
    runs = _whitespace_runs(tokenizer) if plain_spm and not by_merges else set()

    def token_type(index: int, text: str) -> TokenType:
        if not text:
            return TokenType.UNUSED
        if is_spm and text == spec["model"]["unk_token"]:
            return TokenType.UNKNOWN
        if index in added and text not in runs:
            hidden = added[index].special and text not in VISIBLE
            return TokenType.CONTROL if hidden else TokenType.USER_DEFINED
        is_byte = is_spm and re.fullmatch("<0x[0-9A-F]{2}>", text)
        return TokenType.BYTE if is_byte else TokenType.NORMAL

    writer.add_tokenizer_model("gemma4" if by_merges else "llama" if is_spm else "gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([text or f"[PAD{index}]" for index, text in enumerate(tokens)])
    writer.add_token_types([token_type(index, text) for index, text in enumerate(tokens)])
    merges = spec["model"]["merges"]
    if is_spm:
        # llama.cpp merges the pair whose token has the best score, so earlier merges score higher.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        ranks |= dict.fromkeys(runs, len(merges))
        writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in tokens])
        writer.add_add_space_prefix(tokenizer.adds_prefix_space)
    if by_merges or not is_spm:
        writer.add_token_merges([f"{left} {right}" for left, right in merges])
        # Otherwise `llama_detokenize` would remove the space from " ." and " 's".
        writer.add_bool("tokenizer.ggml.clean_spaces", False)

    eos = tokenizer.stops[0]
    writer.add_eos_token_id(eos)
    # Without the key llama.cpp would take an ordinary token for BOS.
    writer.add_bos_token_id(eos if tokenizer.bos is None else tokenizer.bos)
    for role, stop in stop_keys(tokenizer).items():
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", stop)
    if tokenizer.unk is not None:
        writer.add_unk_token_id(tokenizer.unk)
    if tokenizer.pad is not None:
        writer.add_pad_token_id(tokenizer.pad)
    # llama.cpp cannot add a longer prefix, but the chat template has it.
    writer.add_add_bos_token(tokenizer.prefix == (tokenizer.bos,))
    if tokenizer.template:
        writer.add_chat_template(tokenizer.template)
    # The gguf package would list the names in the order of a set, which varies between runs.
    for name, template in tokenizer.named_templates.items():
        writer.add_string(Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name), template)
    writer.add_array(Keys.Tokenizer.CHAT_TEMPLATES, list(tokenizer.named_templates))
