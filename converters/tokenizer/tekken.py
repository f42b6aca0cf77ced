"""Convert Mistral's tekken.json to a `tokenizers.Tokenizer` with the ids of mistral-common."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, pre_tokenizers, processors

from converters.tokenizer.tiktoken_list import ranked_bpe

MAX_SPECIAL_TOKENS = 1 << 16
# Files up to version 7 may omit the special tokens, since mistral-common has them built in.
EARLY_VERSIONS = ("v3", "v7")
EARLY_SPECIAL_TOKENS = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]",
    "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]",
    "[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]",
    "[TOOL_CONTENT]",
)  # fmt: skip


def from_tekken(tekken: dict[str, Any]) -> Tokenizer:
    """Build the tokenizer. The special tokens take the first ids."""
    config = tekken["config"]
    if config["version"] in EARLY_VERSIONS and not tekken.get("special_tokens"):
        named = list(EARLY_SPECIAL_TOKENS)
    else:
        named = [token["token_str"] for token in tekken["special_tokens"]]
    count = config["default_num_special_tokens"]
    if not len(named) <= count <= MAX_SPECIAL_TOKENS:
        raise ValueError(f"it names {len(named)} special tokens, but reserves {count} ids")
    special = named + [f"<SPECIAL_{index}>" for index in range(len(named), count)]
    # The file lists more tokens than the model uses.
    tokens = tekken["vocab"][: config["default_vocab_size"] - count]
    backend = ranked_bpe(((token["token_bytes"], token["rank"]) for token in tokens), special)
    split = pre_tokenizers.Split(Regex(config["pattern"]), "isolated")
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    bos = [("<s>", special.index("<s>"))]
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    return backend
