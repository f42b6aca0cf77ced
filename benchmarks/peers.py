"""These functions run other tools. Each makes one artifact, and returns its path and the time."""

import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import gguf

from benchmarks.running import llama_cpp, run
from converters.gguf.writer import tensor_bytes
from fixtures.sources import open_source
from pipelines.inputs.texts import text_sequences

CONTEXT = 512
PeerFile = tuple[Path, float]


def importance_matrix(float_file: Path, text: Path, samples: int, folder: Path) -> PeerFile:
    path = folder / "imatrix.gguf"
    flags = ["-f", text, "-c", CONTEXT, "--chunks", samples, "--no-ppl"]
    flags += ["--parse-special", "--no-escape"]  # for the chats and the code in the text
    return path, llama_cpp("imatrix", "-m", float_file, *flags, "-o", path).seconds


def llama_quantize(float_file: Path, preset: str, path: Path, *flags: object) -> PeerFile:
    return path, llama_cpp("quantize", *flags, float_file, path, preset).seconds


def mix_flags(
    float_file: Path, types: Mapping[str, str], fallbacks: Sequence[tuple[str, str]], max_bytes: int
) -> list[str]:
    """Return `llama-quantize`'s flags for a mix of types, as people make one by hand.

    `types` gives a type for each kind of tensor. The kinds in `fallbacks` then take their narrower
    types until the file fits, from the middle blocks outwards, as in llama.cpp's own presets.
    """
    tensors = gguf.GGUFReader(float_file).tensors
    kinds = {t.name: t.name.split(".")[-2].removesuffix("_exps") for t in tensors}
    shapes = {t.name: tuple(map(int, t.shape)) for t in tensors if kinds[t.name] in types}
    other_bytes = float_file.stat().st_size - sum(t.n_bytes for t in tensors if t.name in shapes)
    chosen = {name: types[kinds[name]] for name in shapes}
    blocks = {name: int(name.split(".")[1]) for name in shapes if name.startswith("blk.")}
    middle = max(blocks.values()) / 2
    outwards = sorted(blocks, key=lambda name: abs(blocks[name] - middle))
    steps = [(name, to) for kind, to in fallbacks for name in outwards if kinds[name] == kind]
    # llama-quantize adds a few keys about the importance matrix.
    while other_bytes + sum(tensor_bytes(shapes[n], chosen[n]) for n in shapes) > max_bytes - 1024:
        chosen.update([steps.pop(0)])
    embedding = chosen.pop("token_embd.weight")
    rules = [("--tensor-type", f"^{re.escape(name)}={kind}") for name, kind in chosen.items()]
    return ["--token-embedding-type", embedding, *(word for rule in rules for word in rule)]


def llama_convert(source: Path, path: Path) -> PeerFile:
    script = os.environ["LLAMA_CPP_CONVERTER"]
    return path, run(sys.executable, script, source, "--outfile", path).seconds


def genai_builder(source: Path, folder: Path, *options: str) -> PeerFile:
    paths = ("-i", source, "-o", folder, "-c", folder / "cache")
    flags = ["-p", "int4", "-e", "cpu"]
    if options:
        flags += ["--extra_options", *options]
    result = run(sys.executable, "-m", "onnxruntime_genai.models.builder", *paths, *flags)
    return folder, result.seconds


def nncf(source: Path, text: Path, samples: int, folder: Path) -> PeerFile:
    arguments = (source, text, samples, folder)
    return folder, run(sys.executable, "-m", "benchmarks.with_nncf", *arguments).seconds


def olive(source: Path, text: Path, samples: int, folder: Path) -> PeerFile:
    tokenizer, path = open_source(source, "peer").tokenizer, folder / "sequences.json"
    sequences = text_sequences(str(text), tokenizer, samples, CONTEXT)
    path.write_text(json.dumps(sequences.tolist()), "utf-8")
    script = Path(__file__).with_name("with_olive.py")
    return folder, run(os.environ["OLIVE_PYTHON"], script, source, path, folder).seconds
