"""These functions run other tools. Each makes one artifact, and returns its path and the time."""

import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import gguf
from tokenizers import Tokenizer

from benchmarks.running import llama_cpp, run
from converters.files import read_text
from converters.gguf.writer import tensor_bytes

CONTEXT = 512
PeerFile = tuple[Path, float]


def importance_matrix(float_file: Path, text: Path, samples: int, folder: Path) -> PeerFile:
    path = folder / "imatrix.gguf"
    flags = ("-f", text, "-c", CONTEXT, "--chunks", samples, "--no-ppl")
    return path, llama_cpp("imatrix", "-m", float_file, *flags, "-o", path).seconds


def llama_quantize(float_file: Path, preset: str, path: Path, *flags: object) -> PeerFile:
    return path, llama_cpp("quantize", *flags, float_file, path, preset).seconds


def mix_flags(
    float_file: Path, types: Mapping[str, str], fallbacks: Sequence[tuple[str, str]], max_bytes: int
) -> list[str]:
    """Return `llama-quantize`'s flags for a mix of types, as people make one by hand.

    `types` gives a type for each kind of tensor, with `*` for the others. The kinds in `fallbacks`
    then take their narrower types, from the first block on, until the file fits.
    """
    tensors = gguf.GGUFReader(float_file).tensors
    shapes = {t.name: tuple(map(int, t.shape)) for t in tensors if len(t.shape) == 2}
    other_bytes = float_file.stat().st_size - sum(t.n_bytes for t in tensors if t.name in shapes)
    chosen = {name: types.get(name.split(".")[-2], types["*"]) for name in shapes}
    steps = [(name, to) for kind, to in fallbacks for name in shapes if f".{kind}." in name]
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


def nncf(source: Path, text: Path, samples: int, folder: Path, *options: str) -> PeerFile:
    arguments = (source, text, samples, folder, *options)
    return folder, run(sys.executable, "-m", "benchmarks.with_nncf", *arguments).seconds


def autoround(source: Path, text: Path, samples: int, folder: Path, *options: object) -> PeerFile:
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    ids, path = tokenizer.encode(read_text(text)).ids, folder / "samples.json"
    # AutoRound takes strings, and drops any that has fewer tokens than a whole sequence.
    texts = [tokenizer.decode(ids[i * CONTEXT : (i + 1) * CONTEXT + 8]) for i in range(samples)]
    path.write_text(json.dumps(texts), "utf-8")
    script = Path(__file__).with_name("with_autoround.py")
    seconds = run(os.environ["AUTOROUND_PYTHON"], script, source, path, folder, *options).seconds
    (gguf_file,) = folder.rglob("*.gguf")
    return gguf_file, seconds
