"""Tiny checkpoints with the tokenizers of published models that share a family's layout."""

import lzma

from tests.support.checkpoints import SHARED, make_checkpoint, need_shared, read

# The layout, and the folders that are copied over one another.
VARIANTS = {
    "chatglm2": ("chatglm3", ["chatglm3", "variants/chatglm2-6b"]),
    "deepseek": ("llama3", ["variants/deepseek-coder-6.7b-instruct"]),
    "yi": ("llama3", ["variants/yi-6b-chat"]),
    "glm4": ("chatglm3", ["variants/glm-4-9b-chat"]),
    "phi4-mini": ("phi3", ["phi4-mini"]),
    "qwen3": ("llama3", ["qwen3"]),
}


def make_variant(folder, name, **config):
    """Returns the oracle."""
    need_shared()
    family, sources = VARIANTS[name]
    published = read(SHARED / sources[-1] / "config.json")
    keys = ("vocab_size", "padded_vocab_size", "bos_token_id", "eos_token_id", "_name_or_path")
    kept = {key: published[key] for key in keys if key in published}
    sizes = {"hidden": 32, "ffn": 32, "heads": 1, "blocks": 1}
    oracle = make_checkpoint(folder, family, config=kept | config, **sizes)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    for path in (path for source in sources for path in (SHARED / source).iterdir()):
        if path.name != "config.json" and not path.name.endswith(".index.json"):
            content = path.read_bytes()
            unpacked = lzma.decompress(content) if path.suffix == ".xz" else content
            (folder / path.name.removesuffix(".xz")).write_bytes(unpacked)
    return oracle
