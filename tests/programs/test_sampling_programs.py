"""llama-server and Ollama must use the source's sampling settings if a request sets none."""

import httpx
import pytest

from tests.converters.checkpoint.test_sampling_settings import (
    SETTINGS,
    source_probs,
    with_settings,
)
from tests.programs.test_programs import llama_server, ollama
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import FLOAT_TARGETS, build, random_ids


@pytest.mark.parametrize("settings", SETTINGS)
def test_llama_server_samples_as_transformers_does(tmp_path, settings):
    oracle, ids = make_checkpoint(tmp_path / "source"), random_ids(60)
    build(with_settings(tmp_path / "source", settings), tmp_path, {"t": FLOAT_TARGETS["gguf"]})
    body = {"prompt": ids.tolist(), "n_predict": 1, "n_probs": 999, "post_sampling_probs": True}
    with llama_server(next(tmp_path.glob("t/*.gguf"))) as url:
        # It fails a reply that is half a character, so a few seeds are tried.
        answers = (httpx.post(f"{url}/completion", json=body | {"seed": s}) for s in range(20))
        answer = next(answer.json() for answer in answers if answer.is_success)
    expected = source_probs(oracle, settings, ids)
    probs = {top["id"]: top["prob"] for top in answer["completion_probabilities"][0]["top_probs"]}
    assert sum(abs(probs.get(token, 0) - p) for token, p in enumerate(expected)) < 0.05


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (SETTINGS[0], {"temperature": 0.6, "top_k": 50, "top_p": 0.7, "repeat_penalty": 1.5}),
        (SETTINGS[1], {"temperature": 2, "top_k": 0, "top_p": 1}),
        (SETTINGS[2], {"temperature": 0}),
    ],
)
def test_ollama_samples_as_if_the_request_had_set_them(folder, tmp_path, settings, options):
    build(with_settings(folder, settings), tmp_path, {"t": FLOAT_TARGETS["gguf"]})

    def text(**options):
        body = {"model": "t", "prompt": "Hello", "stream": False}
        body["options"] = options | {"seed": 1, "num_predict": 30}
        return httpx.post(f"{url}/api/generate", json=body, timeout=120).json()["response"]

    with ollama(tmp_path) as (url, create):
        create(tmp_path / "t" / "Modelfile")
        text()  # so that all three find the prompt in the cache
        assert text() == text(**options) != text(temperature=0.8, top_k=40, top_p=0.9)
