"""Each family's keys and tensors in other releases of llama.cpp: its server's, and Ollama's."""

import httpx
import pytest
import torch

from stand_ins.sources import open_source
from tests.programs.test_programs import llama_server, ollama
from tests.support.engines import build, oracle_logits
from tests.support.families import CONFIGS, make_family

PROMPT = "The keeper of the lighthouse wrote down the weather every hour, all through the night."


@pytest.mark.parametrize("family", CONFIGS)
def test_the_likeliest_tokens_have_transformers_chances(tmp_path, family):
    # Ollama's own Gemma 3 knows only the published pattern of windows.
    usual = {"sliding_window_pattern": 6, "num_hidden_layers": 6} if family == "gemma3" else {}
    oracle = make_family(tmp_path / "source", family, **usual)
    build(tmp_path / "source", tmp_path, {"t": {"format": "gguf", "type": "f32"}})
    ids = open_source(tmp_path / "source", "tiny").tokenizer.encode(PROMPT)
    expected = oracle_logits(oracle, torch.tensor(ids))[-1].log_softmax(-1).topk(3).values.tolist()

    with llama_server(tmp_path / "t" / "model-f32.gguf") as url:
        body = {"prompt": ids, "n_predict": 1, "n_probs": 3, "temperature": 0}
        (first,) = httpx.post(f"{url}/completion", json=body).json()["completion_probabilities"]
    assert [each["logprob"] for each in first["top_logprobs"]] == pytest.approx(expected, abs=0.03)

    with ollama(tmp_path) as (url, create):
        create(tmp_path / "t" / "Modelfile")
        body = {"model": "t", "prompt": PROMPT, "raw": True, "stream": False, "logprobs": True}
        body |= {"top_logprobs": 3, "options": {"num_predict": 1, "temperature": 0}}
        answer = httpx.post(f"{url}/api/generate", json=body, timeout=120).json()
    assert "error" not in answer
    found = [each["logprob"] for each in answer["logprobs"][0]["top_logprobs"]]
    assert found == pytest.approx(expected, abs=0.03)
