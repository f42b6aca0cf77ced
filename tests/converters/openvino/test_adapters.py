"""Check that openvino-genai can apply a LoRA for the source to our models at run time."""

import openvino as ov
import openvino_genai
import pytest
import torch

from fixtures.sources import open_source
from tests.converters.openvino.test_layers import write_floats
from tests.support.engines import build, failed_checks, oracle_logits, random_ids
from tests.support.families import make_family
from tests.support.lora import save_lora

pytestmark = pytest.mark.usefixtures("no_children")
IDS = random_ids(20)


def reply_with(adapter, folder, **options):
    adapters = openvino_genai.AdapterConfig(
        openvino_genai.Adapter(adapter / "adapter_model.safetensors"), 1.0
    )
    options |= {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    pipeline = openvino_genai.LLMPipeline(folder, "CPU", adapters=adapters, **options)
    prompt = ov.Tensor(IDS[None].numpy())
    return pipeline.generate(prompt, max_new_tokens=16, ignore_eos=True).tokens[0]


def greedy_along(model, reply):
    return oracle_logits(model, torch.tensor([*IDS, *reply]))[len(IDS) - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize(
    ("family", "wrapped", "backend"),
    [
        ("llama", False, "PA"),
        ("phi3", False, "SDPA"),  # fused projections
        ("glm4", False, "PA"),  # interleaved RoPE
        ("gemma3", True, "SDPA"),  # a multimodal model's names
    ],
)
def test_the_reply_is_the_merged_models(tmp_path, family, wrapped, backend):
    # With a tied head, a random model only repeats the last token.
    oracle = make_family(tmp_path / "source", family, wrapped, tie_word_embeddings=False)
    merged = save_lora(oracle, tmp_path / "lora")
    source = open_source(tmp_path / "source", "tiny")
    write_floats(tmp_path / "t", source, source.decoder)
    reply = reply_with(tmp_path / "lora", tmp_path / "t", ATTENTION_BACKEND=backend)
    assert greedy_along(merged, reply) == reply
    assert greedy_along(oracle, reply) != reply


@pytest.mark.parametrize(
    "keys",
    [
        {"size": "11bpw"},
        {"type": "int4", "ratio": 0.5},
        {"type": "int4", "tensors": {"0.k": "int8"}},
    ],
    ids=["size", "ratio", "pin"],
)
def test_a_fused_module_has_one_type_in_a_mix(tmp_path, keys):
    make_family(tmp_path / "source", "phi3", hidden_size=128, intermediate_size=512)
    target = {"format": "openvino", "method": "rtn", **keys}
    record = build(tmp_path / "source", tmp_path, {"t": target}, validate=True)["targets"]["t"]
    assert failed_checks(record) == {}
    types = record["tensors"]
    assert len({kind for name, kind in types.items() if name != "embedding"}) > 1
    for index in range(2):
        assert types[f"{index}.q"] == types[f"{index}.k"] == types[f"{index}.v"]
        assert types[f"{index}.gate"] == types[f"{index}.up"]
