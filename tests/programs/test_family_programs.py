"""These tests run each family in other releases of llama.cpp: llama-server's and Ollama's."""

import httpx
import pytest
import torch

from fixtures.layouts import copy_published
from fixtures.sources import open_source
from tests.programs.test_programs import llama_server, ollama
from tests.support.checkpoints import SHARED, need_shared, read, write
from tests.support.engines import build, oracle_logits
from tests.support.families import CONFIGS, make_family, make_with_draft

PROMPT = "def f(x):\n\n\t\tif x:\n        return 12  # The keeper wrote down the weather every hour"
# For these, Ollama splits text as the published tokenizers do, whatever the file says.
FIXED_SPLITTING = ("gemma4", "gpt-oss", "lfm2", "ministral3", "qwen3.5")
# The server refuses to send half a character.
ASCII_ONLY = {"grammar": "root ::= [ -~]*", "ignore_eos": True}
# Ollama supports these families only with the settings of their published models.
AS_PUBLISHED = {
    "gemma3": {"sliding_window_pattern": 6, "num_hidden_layers": 6, "rope_local_base_freq": 1e4}
    | {"vocab_size": 262208, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    | {"sliding_window": 64},  # Ollama's window is a token too long, which a short one shows
    "glm4-0414": {"head_dim": 16},
    "gpt-oss": {"sliding_window": 64},
}
for name in ("gemma4", "gemma4-e2b", "gemma4-moe"):
    AS_PUBLISHED[name] = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 262208)
    AS_PUBLISHED[name]["sliding_window"] = 64


@pytest.mark.parametrize("family", CONFIGS)
def test_the_top_logprobs_match_transformers(tmp_path, family):
    oracle = make_family(tmp_path / "source", family, **AS_PUBLISHED.get(family, {}))
    if family.startswith(("gemma3", "gemma4")):  # Ollama takes their vocabularies to be Gemma's
        need_shared()
        config = read(tmp_path / "source" / "config.json")
        copy_published(tmp_path / "source", SHARED / "gemma3")
        write(tmp_path / "source" / "config.json", config)
    build(tmp_path / "source", tmp_path, {"t": {"format": "gguf", "type": "f32"}})
    tokenizer, words = open_source(tmp_path / "source", "tiny").tokenizer, PROMPT.split(" ")
    words = words[-8:] if family.startswith(FIXED_SPLITTING) else words
    # The servers give no logprobs for half a character, or for a token that has no text.
    for count in range(len(words), 0, -1):
        ids = [*tokenizer.prefix, *tokenizer.encode(prompt := " ".join(words[:count]))]
        best = oracle_logits(oracle, torch.tensor(ids))[-1].log_softmax(-1).topk(3)
        if tokenizer.backend.decode(best.indices[:1].tolist()).strip().encode().isalpha():
            break
    expected = best.values.tolist()

    with llama_server(tmp_path / "t" / "model-f32.gguf") as url:
        body = {"prompt": ids, "n_predict": 1, "n_probs": 3, "temperature": 0}
        (first,) = httpx.post(f"{url}/completion", json=body).json()["completion_probabilities"]
    assert [top["logprob"] for top in first["top_logprobs"]] == pytest.approx(expected, abs=0.03)

    if family == "qwen3-vl":  # Ollama 0.24 runs only files that it converted itself
        return
    with ollama(tmp_path) as (url, create):
        create(tmp_path / "t" / "Modelfile")
        body = {"model": "t", "prompt": prompt, "raw": True, "stream": False, "logprobs": True}
        body |= {"top_logprobs": 3, "options": {"num_predict": 1, "temperature": 0}}
        answer = httpx.post(f"{url}/api/generate", json=body, timeout=120).json()
    assert "error" not in answer
    logprobs = [top["logprob"] for top in answer["logprobs"][0]["top_logprobs"]]
    assert logprobs == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe"])
def test_drafts_are_proposed_and_change_no_greedy_output(tmp_path, family):
    make_with_draft(tmp_path / "source", family)
    build(tmp_path / "source", tmp_path, {"t": {"format": "gguf", "type": "f32"}})
    body = {"prompt": PROMPT, "n_predict": 40, "temperature": 0, "return_tokens": True}
    replies = []
    for flags in ((), ("--spec-type", "draft-mtp", "--spec-draft-p-min", 0)):
        with llama_server(tmp_path / "t" / "model-f32.gguf", *flags) as url:
            replies.append(httpx.post(f"{url}/completion", json=body | ASCII_ONLY).json())
    plain, drafted = replies
    assert drafted["timings"]["draft_n"] > 0 and not plain["timings"].get("draft_n")
    assert drafted["tokens"] == plain["tokens"] and len(plain["tokens"]) == 40
