"""Make tiny checkpoints with the tokenizers of published models that share a family's layout."""

import json
import lzma

from tests.support.checkpoints import SHARED, make_checkpoint, need_shared, read

# This gives each variant's family, and the shared folders that are copied over one another.
VARIANTS = {
    "chatglm2": ("chatglm3", ["chatglm3", "variants/chatglm2-6b"]),
    "deepseek": ("llama3", ["variants/deepseek-coder-6.7b-instruct"]),
    "yi": ("llama3", ["variants/yi-6b-chat"]),
}


def make_variant(folder, name, **config):
    """Save a tiny checkpoint with a variant's published tokenizer, and return the oracle."""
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


def published_template(name):
    need_shared()
    if (path := SHARED / name / "chat_template.jinja").exists():
        return path.read_bytes().decode()
    (path,) = (SHARED / name).glob("tokenizer_config.json*")
    data = path.read_bytes()
    return json.loads(lzma.decompress(data) if path.suffix == ".xz" else data)["chat_template"]


def awkward_texts():
    """Return llama.cpp's 46 tokenizer test texts, whose ids are in the `expected` folder."""
    content = (SHARED / "expected" / "inputs.inp").read_bytes().decode()
    return content.split("\n__ggml_vocab_test__\n")[:-1]
