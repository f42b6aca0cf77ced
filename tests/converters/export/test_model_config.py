"""Check that transformers and optimum-intel read an exported config.json correctly."""

import pytest
import torch
import transformers

from converters import child
from tests.converters.families.test_families import LLAMA3_SCALING, LONGROPE
from tests.support.checkpoints import FAMILIES, make_checkpoint, read
from tests.support.engines import FLOAT_TARGETS, build, kld, oracle_logits, random_ids

MODELS = {family: (family, {}) for family in FAMILIES} | {
    "llama2": ("llama2", {"rope_scaling": {"type": "linear", "factor": 4.0}, "head_dim": 48}),
    "llama3": ("llama3", {"rope_scaling": LLAMA3_SCALING, "rms_norm_eps": 0.01}),
    "phi3": ("phi3", {"sliding_window": 20, "partial_rotary_factor": 0.5}),
    "longrope": ("phi3", LONGROPE),
    "long-context": ("phi3", LONGROPE),
}
PROMPT, REPLY = 252, 4


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, oracles = tmp_path_factory.mktemp("configs"), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            child, "iterate", lambda function, *given: child.iterate_here(function, given)
        )
        for name, (family, config) in MODELS.items():
            oracles[name] = make_checkpoint(folder / name / "source", family, config=config)
            long = {"long_context": name == "long-context"}
            targets = {kind: FLOAT_TARGETS[kind] | long for kind in ("onnx", "openvino")}
            build(folder / name / "source", folder / name, targets)
    return folder, oracles


@pytest.mark.parametrize("name", MODELS)
def test_the_config_describes_the_source_without_remote_code(built, name):
    folder, oracle = built[0] / name, built[1][name]
    assert read(folder / "onnx" / "config.json") == read(folder / "openvino" / "config.json")
    config = transformers.AutoConfig.from_pretrained(folder / "onnx", trust_remote_code=False)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    assert config.architectures == [type(model).__name__]
    switch = 256 if name.startswith("long") else config.max_position_embeddings
    assert getattr(config, "original_max_position_embeddings", switch) == switch
    model.load_state_dict(oracle.state_dict())
    for length in (100, config.max_position_embeddings):
        ids = random_ids(length)
        assert kld(oracle_logits(oracle, ids), oracle_logits(model, ids)) < 1e-8


def test_optimum_intel_runs_every_family(built):
    pytest.importorskip("optimum")
    folder, oracles = built
    ids, folders = random_ids(PROMPT), [folder / name / "openvino" for name in oracles]
    found = child.iterate("tests.support.with_optimum:run", folders, ids.tolist(), REPLY)
    for (name, oracle), (logits, whole) in zip(oracles.items(), found, strict=True):
        assert kld(oracle_logits(oracle, ids), logits) < 1e-4, name
        expected = oracle_logits(oracle, torch.tensor(whole))[PROMPT - 1 : -1].argmax(-1)
        assert whole[PROMPT:] == expected.tolist() and len(expected) == REPLY, name
