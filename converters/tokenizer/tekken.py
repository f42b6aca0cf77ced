"""Mistral's tekken.json, as a `tokenizers.Tokenizer` that gives the ids of mistral-common."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, pre_tokenizers, processors

from converters.tokenizer.tiktoken_list import ranked_bpe

MOST_SPECIAL_TOKENS = 1 << 16
# Files up to version 7 may leave these out, since mistral-common has them built in.
EARLY_VERSIONS = ("v3", "v7")
EARLY_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


def from_tekken(saved: dict[str, Any]) -> Tokenizer:
    """The special tokens take the first ids. The file lists more words than the model has."""
    config = saved["config"]
    if config["version"] in EARLY_VERSIONS and not saved.get("special_tokens"):
        named = list(EARLY_SPECIAL_TOKENS)
    else:
        named = [token["token_str"] for token in saved["special_tokens"]]
    count = config["default_num_special_tokens"]
    if not len(named) <= count <= MOST_SPECIAL_TOKENS:
        raise ValueError(f"it names {len(named)} special tokens, and has room for {count}")
    special = named + [f"<SPECIAL_{index}>" for index in range(len(named), count)]
    words = saved["vocab"][: config["default_vocab_size"] - count]
    codec = ranked_bpe(((word["token_bytes"], word["rank"]) for word in words), special)
    split = pre_tokenizers.Split(Regex(config["pattern"]), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    codec.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    codec.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    start = [("<s>", special.index("<s>"))]
    codec.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    return codec
