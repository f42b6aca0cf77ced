"""The tokenizer, as llama.cpp's keys describe it."""

import re

from gguf import GGUFWriter, Keys, TokenType
from tokenizers import models, normalizers

from converters.errors import InputError
from converters.tokenizer.tokenizer import Tokenizer
from converters.tokenizer.vocabulary import spellings_of, unmerged_ids

# llama.cpp has its splitting rules built in. A name also says whether words are looked up whole.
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
# llama.cpp stops on these whatever the keys say. Any other stop id needs a key.
BUILT_IN_STOPS = (
    *("</s>", "<|endoftext|>", "<|end|>", "<|im_end|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<end_of_turn>"),
)
# The last three are meant for filling in code, but end a reply as well.
STOP_KEYS = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")


def pre_tokenizer(tokenizer: Tokenizer) -> str:
    """llama.cpp's name for how text is split; `default` is SentencePiece's way."""
    codec = tokenizer.codec
    if isinstance(codec.model, models.BPE):
        if codec.model.byte_fallback:
            return "default"
        composes = isinstance(codec.normalizer, normalizers.NFC | None)
        if composes and (names := PRE_TOKENIZERS.get(tokenizer.rule or "")):
            if codec.model.ignore_merges in names:
                return names[codec.model.ignore_merges]
            if not unmerged_ids(codec):
                return names[not codec.model.ignore_merges]
    raise InputError(
        "tokenizer.json splits text in a way that has no known name in llama.cpp, so a GGUF would "
        f"tokenize differently. Known: SentencePiece BPE, {', '.join(PRE_TOKENIZERS)}. "
        "Choose another format."
    )


def model_name(name: str, tokenizer: Tokenizer) -> str:
    """In llama.cpp special tokens swallow the whitespace after them only in a model named Phi-3."""
    if tokenizer.swallows_like_phi3:
        return name if re.search("phi-?3", name, re.IGNORECASE) else f"{name} (Phi-3)"
    return re.sub("(phi)-?3", r"\1 3", name, flags=re.IGNORECASE)


def stop_keys(tokenizer: Tokenizer) -> dict[str, int]:
    """For the stop ids after the first."""
    further = tokenizer.stops[1:]
    built_in = [stop for stop in further if tokenizer.spelling(stop) in BUILT_IN_STOPS]
    needing = [stop for stop in further if stop not in built_in]
    if len(needing) > len(STOP_KEYS):
        raise InputError(
            f"GGUF has room for {len(STOP_KEYS) + 1} stop ids, so llama.cpp would not stop on "
            f"{tokenizer.spelling(needing[-1])}. Choose another format."
        )
    return dict(zip(STOP_KEYS, needing + built_in[: max(0, 2 - len(needing))], strict=False))


def _merged_runs(tokenizer: Tokenizer) -> set[str]:
    """Gemma's added runs of line breaks and tabs. Ollama cuts a text at added tokens in the order
    of their ids, so it would never find a second break. Ordinary pieces of one score grow from the
    left, and so come out as the longest added token would."""
    added = tokenizer.codec.get_added_tokens_decoder().values()
    words = {token.content for token in added if not token.special}
    others = "".join(piece for piece in tokenizer.codec.get_vocab() if len(set(piece)) > 1)
    runs = set[str]()
    for space in "\n\t" * (not tokenizer.adds_space):
        own = {word for word in words if set(word) == {space}}
        if space not in others and own == {space * (n + 1) for n in range(len(own))}:
            runs |= own
    return runs


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer, rows: int) -> None:
    spec, pre = tokenizer.spec(), pre_tokenizer(tokenizer)
    added = tokenizer.codec.get_added_tokens_decoder()
    spellings = spellings_of(tokenizer.codec, range(rows))
    runs = _merged_runs(tokenizer) if pre == "default" else set()

    def token_type(index: int, spelling: str) -> TokenType:
        if not spelling:
            return TokenType.UNUSED
        if pre == "default" and spelling == spec["model"]["unk_token"]:
            return TokenType.UNKNOWN
        if index in added and spelling not in runs:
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
        ranks |= dict.fromkeys(runs, len(merges))
        writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in spellings])
        writer.add_add_space_prefix(tokenizer.adds_space)
    else:
        writer.add_token_merges([f"{left} {right}" for left, right in merges])
        # Or `llama_detokenize` would take the space out of " ." and " 's".
        writer.add_bool("tokenizer.ggml.clean_spaces", False)

    eos = tokenizer.stops[0]
    writer.add_eos_token_id(eos)
    # Without the key llama.cpp would take an ordinary token for BOS.
    writer.add_bos_token_id(eos if tokenizer.bos is None else tokenizer.bos)
    for role, stop in stop_keys(tokenizer).items():
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", stop)
    if tokenizer.unknown is not None:
        writer.add_unk_token_id(tokenizer.unknown)
    if tokenizer.padding is not None:
        writer.add_pad_token_id(tokenizer.padding)
    # A longer prefix cannot be added by llama.cpp; the chat template has it.
    writer.add_add_bos_token(tokenizer.prefix == (tokenizer.bos,))
    if tokenizer.template:
        writer.add_chat_template(tokenizer.template)
    # The library would list the names in the order of a set, which differs from run to run.
    for name, template in tokenizer.named_templates.items():
        writer.add_string(Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name), template)
    writer.add_array(Keys.Tokenizer.CHAT_TEMPLATES, list(tokenizer.named_templates))
