"""SmolVLM's files describe a picture in llama.cpp's programs and in Ollama."""

import base64
import struct
import subprocess
import zlib

import httpx
import numpy as np
import pytest

from fixtures.sources import fetch_model
from tests.programs.test_programs import ollama, program
from tests.support.engines import build

QUESTION = "What colour is the shape in this picture, and what shape is it?"
# A wide picture is cut into few tiles, which saves time.
ROWS, COLUMNS = abs(np.mgrid[-256:256, -1024:1024])
SHAPES = {
    ("red", "circle"): (np.hypot(ROWS, COLUMNS) < 180, (220, 0, 0)),
    ("blue", "square"): (np.maximum(ROWS, COLUMNS) < 150, (0, 0, 220)),
}


def png(mask, colour):
    rows = np.where(mask[..., None], colour, 255).astype(np.uint8)
    header = b"IHDR" + struct.pack(">IIBBBBB", *mask.shape[::-1], 8, 2, 0, 0, 0)
    data = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
        for chunk in (header, data, b"IEND")
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("smolvlm")
    target = {"format": "gguf", "type": "Q8_0"}
    build(fetch_model("HuggingFaceTB/SmolVLM-256M-Instruct"), root, {"t": target})
    return root / "t"


@pytest.mark.parametrize("words", SHAPES)
def test_llama_mtmd_cli_describes_a_picture(folder, tmp_path, words):
    (picture := tmp_path / "picture.png").write_bytes(png(*SHAPES[words]))
    files = ["-m", folder / "model-Q8_0.gguf", "--mmproj", folder / "mmproj-f16.gguf"]
    flags = ["--image", picture, "-p", QUESTION, "--temp", "0", "-n", "60"]
    reply = subprocess.check_output([program("llama-mtmd-cli"), *files, *flags], encoding="utf-8")
    assert all(word in reply.lower() for word in words), reply


def test_ollama_describes_a_picture(folder, tmp_path):
    words, shape = next(iter(SHAPES.items()))
    message = {"role": "user", "content": QUESTION}
    message["images"] = [base64.b64encode(png(*shape)).decode()]
    body = {"model": "t", "messages": [message], "stream": False}
    body["options"] = {"temperature": 0, "num_predict": 60}
    with ollama(tmp_path) as (url, create):
        create(folder / "Modelfile")
        answer = httpx.post(f"{url}/api/chat", json=body, timeout=600).json()
    assert "error" not in answer
    assert all(word in answer["message"]["content"].lower() for word in words), answer
