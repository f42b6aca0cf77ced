"""These are the parts of Gemma 4 that `test_every_feature.py` does not reach."""

import peft
import pytest
import torch

from converters.checkpoint.shards import Folder
from converters.checkpoint.source import describe, read_source
from converters.config import Config
from converters.registry import FORMATS
from fixtures.sources import open_source
from pipelines import InputError
from pipelines.building.calibration import default_sequences
from pipelines.inputs.model import open_model
from pipelines.recipe.sections import SourceSettings, Validation
from pipelines.validation.reference import scoring_text
from tests.converters.families.test_every_feature import IDS, our_logits
from tests.support.checkpoints import edit, resave
from tests.support.engines import build, failed_checks, kld, oracle_logits
from tests.support.families import CONFIGS, SIZES, make_family

pytestmark = pytest.mark.usefixtures("no_children")


def test_the_12b_and_newer_configs_describe_the_same_network():
    values = SIZES | CONFIGS["gemma4"][1] | {"model_type": "gemma4_text"}
    _, expected = describe(Config("old", values))
    for key in ("global_head_dim", "num_global_key_value_heads", "hidden_size_per_layer_input"):
        del values[key]
    values["per_layer_config"] = {"01": {"head_dim": 64, "num_key_value_heads": 1}}
    del values["model_type"]
    family, decoder = describe(
        Config("new", {"model_type": "gemma4_unified", "text_config": values})
    )
    assert (family.name, decoder) == ("gemma4-unified", expected)


def test_e2b_as_published_with_unused_tensors_and_an_adapter(tmp_path):
    oracle = make_family(base := tmp_path / "base", "gemma4-e2b")
    unused = {"model.layers.3.self_attn.k_proj.weight": torch.ones(128, 64)}
    unused["model.audio_tower.output_proj.weight"] = torch.ones(4, 4)
    resave(base, lambda old: old | unused)
    modules = ["embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection"]
    oracle = peft.get_peft_model(oracle, peft.LoraConfig(r=4, target_modules=modules)).eval()
    with torch.no_grad():
        for tensor in (each for each in oracle.parameters() if each.requires_grad):
            tensor.normal_(std=0.15)
    oracle.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    merged = read_source(Folder(base), Folder(tmp_path / "adapter"), "tiny", None)
    expected = oracle_logits(oracle, IDS)
    assert kld(expected, our_logits(merged.decoder, merged.weight)) < 1e-8
    assert kld(expected, our_logits(merged.decoder, merged.without_adapter.weight)) > 1e-3


def test_texts_are_replies_only_where_there_is_a_template(tmp_path):
    make_family(tmp_path, "gemma4")
    model, settings = open_model(SourceSettings(path=str(tmp_path))), Validation(context=128)
    decode = model.source.tokenizer.backend.decode
    for ids in (*default_sequences(model, 3, 128), *scoring_text(model.source, settings).sequences):
        assert decode(ids.tolist(), False).startswith(
            "<bos><|im_start|>user\nWrite a text.<|im_end|>\n<|im_start|>assistant\n"
        )
    with pytest.raises(InputError, match="Raise context to"):
        scoring_text(model.source, Validation(context=16))
    edit(tmp_path / "tokenizer_config.json", chat_template=None)
    tokenizer = open_source(tmp_path, "base").tokenizer
    assert tokenizer.text_prefix == tokenizer.prefix == (tokenizer.bos,)


def on_a_lattice(name, weight):
    """Round as QAT does, with scales that leave some groups' largest codes unused."""
    if weight.ndim < 2 or "embed" in name:
        return weight
    groups = weight.unflatten(1, (-1, 32))
    scales = groups.abs().amax(-1, keepdim=True) / torch.randint(4, 9, (*groups.shape[:2], 1))
    return ((groups / scales).round().clamp(-8, 7) * scales).flatten(1).bfloat16()


def test_a_qat_checkpoint_keeps_its_weights(tmp_path, capsys):
    make_family(folder := tmp_path / "source", "gemma4")
    resave(folder, lambda old: {name: on_a_lattice(name, old[name]) for name in old})
    targets = {"gptq": {"type": "Q4_0"}, "size": {"size": "Q5_0"}, "other": {"type": "IQ4_NL"}}
    targets = {name: target | {"format": "gguf"} for name, target in targets.items()}
    targets["rtn"] = targets["gptq"] | {"method": "rtn"}
    records = build(folder, tmp_path, targets, validate=True)["targets"]
    assert [failed_checks(record) for record in records.values()] == [{}] * 4
    assert capsys.readouterr().err.count("lie on a 4-bit lattice") == 1

    source = open_source(folder, "tiny")
    for name in ("gptq", "size", "rtn"):
        contents = FORMATS["gguf"].converter.contents(tmp_path / records[name]["path"], source)
        for matrix in source.decoder.projections():
            expected = source.weight(matrix).float()
            assert (contents.tensors[matrix].values() - expected).norm() < 0.004 * expected.norm()
        assert records[name]["kld"] < records["other"]["kld"] / 5
