"""Qwen3.5's draft head goes into its GGUF files. `tests/programs` drafts with it."""

import gguf
import pytest
import torch

import pipelines
from converters.gguf.contents import file_tensor
from converters.gguf.reader import read_gguf
from pipelines import InputError
from tests.converters.gguf.test_mmproj import plan_for
from tests.support.checkpoints import resave
from tests.support.engines import (
    LITTLE_TEXT,
    build,
    engine_for,
    failed_checks,
    kld,
    oracle_logits,
    random_ids,
)
from tests.support.families import make_with_draft

pytestmark = pytest.mark.usefixtures("no_children")
F32 = {"format": "gguf", "type": "f32"}


def values(path):
    return {name: file_tensor(raw).values() for name, raw in read_gguf(path)[1].items()}


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe"])
def test_the_head_is_the_last_block_and_changes_no_logits(tmp_path, family):
    oracle, head = make_with_draft(source := tmp_path / "source", family)
    targets = {"f32": F32, "plain": F32 | {"draft": False}}
    targets["mix"] = {"format": "gguf", "size": "8bpw", "smoothing": True}
    records = build(source, tmp_path, targets, validate=True)["targets"]
    assert [failed_checks(record) for record in records.values()] == [{}] * 3
    assert [record.get("draft") for record in records.values()] == ["F32", None, "Q4_K"]
    for name, target in targets.items():
        planned = plan_for(source, target).jobs[0].file.size_range[1]
        assert planned * (0.97 if name == "mix" else 1) <= records[name]["weight_bytes"] <= planned
    ids = random_ids(40)
    assert kld(oracle_logits(oracle, ids), engine_for(tmp_path / "f32").score(ids.tolist())) < 1e-5

    exact, mix = values(tmp_path / "f32/model-f32.gguf"), values(tmp_path / "mix/model-mixed.gguf")
    assert exact["blk.3.nextn.eh_proj.weight"].equal(head["mtp.fc.weight"])
    assert exact["blk.3.nextn.hnorm.weight"].equal(1 + head["mtp.pre_fc_norm_hidden.weight"])
    # The head reads the smoothed final state, and feeds the smoothed output matrix.
    scales = exact["output_norm.weight"] / mix["output_norm.weight"]
    assert scales.std() > 0.03
    for name, power in (("hnorm", 1), ("shared_head_norm", -1)):
        name = f"blk.3.nextn.{name}.weight"
        torch.testing.assert_close(mix[name], exact[name] * scales**power)

    reader = gguf.GGUFReader(tmp_path / "f32/model-f32.gguf", "r+")
    k, v = (
        t.data for t in reader.tensors if t.name in ("blk.3.attn_k.weight", "blk.3.attn_v.weight")
    )
    k[:], v[:] = v.copy(), k.copy()
    reader.data.flush()
    (record,) = pipelines.validate([tmp_path / "f32"], source, **LITTLE_TEXT)["targets"].values()
    assert "blk.3.attn_k.weight" in failed_checks(record)["header"]


@pytest.mark.parametrize(("word", "reason"), [("mtp.", "no weights for it"), ("mtp.fc", "missing")])
def test_a_missing_head_stops_only_a_target_that_asks_for_it(tmp_path, word, reason):
    make_with_draft(source := tmp_path / "source", "qwen3.5")
    resave(source, lambda old: {name: old[name] for name in old if word not in name})
    assert reason in " ".join(plan_for(source, F32).jobs[0].file.warnings)
    assert reason not in " ".join(plan_for(source, F32 | {"draft": False}).jobs[0].file.warnings)
    with pytest.raises(InputError, match=f"draft: true cannot be built.*{reason}"):
        plan_for(source, F32 | {"draft": True})
