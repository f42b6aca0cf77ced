"""A format, a method, a family and a layer kind can each be added from outside."""

import ast
import re
from collections import Counter
from dataclasses import dataclass, replace

import pytest
import torch
import transformers
from click.testing import CliRunner

from converters.checkpoint.layout import hf_layout
from converters.config import Config
from converters.families import FAMILIES, llama
from converters.gguf.architectures import ARCHITECTURES
from converters.gguf.plan import file_tensors
from converters.registry import FORMATS, find_artifact
from fixtures.sources import open_source
from pipelines import InputError, cli
from quantizers.methods import METHODS
from quantizers.methods.method import Calibrated, Method
from quantizers.model.decoder import Decoder, with_layers
from quantizers.model.forward import final_states, logits
from quantizers.model.layers import MLP, Attention, Layer
from quantizers.model.rope import Rope
from quantizers.model.sampling import sample
from quantizers.qtypes.nearest import quantize_nearest, quantize_with_search
from tests.support.checkpoints import ROOT, edit
from tests.support.engines import FLOAT_TARGETS, build, failed_checks, kld, oracle_logits
from tests.support.toy_format import TOY


def by_importance(observed, requests):
    """Quantize each matrix by the importance of its inputs, as llama.cpp does."""
    for request in requests:
        sums = {observed.layer.output_projection: observed.inner}
        yield {
            role: quantize_with_search(
                observed.weights(role), qtype, sums.get(role, observed.inputs).squares
            )
            for role, qtype in request.qtypes.items()
        }


def plain_head(decoder, weights, qtype, hessian):
    return {decoder.head: quantize_nearest(weights(decoder.head), qtype)}


IMATRIX = Method(quantize_with_search, Calibrated(by_importance, plain_head))


@pytest.fixture
def toys(monkeypatch):
    monkeypatch.setitem(FORMATS, "toy", TOY)
    monkeypatch.setitem(METHODS, "imatrix", f"{__name__}:IMATRIX")
    monkeypatch.setattr("signal.signal", lambda *_: None)


def test_a_toy_format_and_method_build_validate_and_report(toys, tiny, tmp_path):
    """The engine runs in a child process, where neither is registered."""
    targets = {
        "a": {"format": "Toy", "type": "SIX", "method": "imatrix", "flavour": "sweet"},
        "b": {"format": "gguf", "type": "Q5_1", "method": "imatrix"},
    }
    records = build(tiny, tmp_path, targets, validate=True)["targets"]
    assert [(r["passed"], r["calibration"]["samples"]) for r in records.values()] == [(True, 4)] * 2
    made = {check["name"] for check in records["a"]["checks"]}
    assert made >= {"header", "tensors", "replay", "kld", "stepwise", "tokenizer", "chat", "stops"}
    assert 0 < records["a"]["kld"] < 0.05
    assert find_artifact(tmp_path / "a").format is TOY

    report = (tmp_path / "report.html").read_text("utf-8")
    assert all(text in report for text in ("For the toy engine", "it tastes sweet", "imatrix"))
    flags = ["--repo", "me/toys", "--dry-run"]
    card = CliRunner().invoke(cli.commands, ["publish", str(tmp_path), *flags]).output
    assert "Play with a/model.toy." in card
    with pytest.raises(InputError, match="Did you mean flavour"):
        build(tiny, tmp_path, {"a": {"format": "toy", "type": "six", "flavor": "sour"}})


@dataclass(frozen=True, kw_only=True)
class WithAlibi(Attention):
    alibi: bool = False


CHANGES = {
    "alibi": lambda index, attention, mlp: (WithAlibi(**vars(attention), alibi=True), mlp),
    "activation gelu": lambda index, attention, mlp: (attention, replace(mlp, activation="gelu")),
    "epsilon by block": lambda index, attention, mlp: (replace(attention, epsilon=index + 1), mlp),
    "order of layers": lambda index, attention, mlp: (mlp, attention),
}


@pytest.mark.parametrize("feature", CHANGES)
@pytest.mark.parametrize("kind", FORMATS)
def test_a_feature_that_a_writer_lacks_is_refused_by_name(
    tiny, tmp_path, monkeypatch, kind, feature
):
    def describe(config):
        decoder = llama.describe(config)
        blocks = (CHANGES[feature](index, *block) for index, block in enumerate(decoder.blocks))
        return replace(decoder, blocks=tuple(blocks))

    monkeypatch.setitem(FAMILIES, "llama", replace(llama.LLAMA, describe=describe))
    with pytest.raises(InputError, match=f"{kind} cannot hold this model's .*{feature}"):
        build(tiny, tmp_path / "out", {"t": {"format": kind, "type": "f16"}})
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("no_children")
def test_the_manuals_family_builds_and_passes(folder, tmp_path, monkeypatch):
    example = re.findall(
        "```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text("utf-8"), re.S
    )[0]
    names = {"llama": llama, "Config": Config, "Decoder": Decoder}
    exec(
        example,
        names := names | {"replace": replace, "with_layers": with_layers, "Attention": Attention},
    )
    monkeypatch.setitem(FAMILIES, "windowed", names["WINDOWED"])
    edit(folder / "config.json", model_type="windowed", sliding_window=100)
    with pytest.raises(InputError, match=r"gguf .* windowed architecture\. Choose onnx"):
        build(folder, tmp_path / "out", FLOAT_TARGETS)
    monkeypatch.setitem(ARCHITECTURES, "windowed", ARCHITECTURES["llama"])
    records = build(folder, tmp_path / "out", FLOAT_TARGETS, validate=True)["targets"]
    assert [failed_checks(record) for record in records.values()] == [{}] * 3
    assert "long" in [check["name"] for check in records["onnx"]["checks"]]


def test_gguf_drops_no_tensor_that_it_has_no_name_for(tiny):
    source = open_source(tiny, "tiny")
    with pytest.raises(InputError, match=r"no name for 0\.attn_post_norm"):
        file_tensors(replace(source, decoder=with_layers(source.decoder, Layer, post_norm=True)))


def test_blocks_that_differ_run_and_sample_as_in_transformers():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    kinds = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 4}
    config = transformers.MinistralConfig(
        vocab_size=99, initializer_range=0.3, **sizes, **heads, **kinds
    )
    oracle = transformers.MinistralForCausalLM(config).eval()
    common = {"hidden": 32, "epsilon": config.rms_norm_eps}
    full = Attention(**common, heads=2, kv_heads=1, head_size=16, rope=Rope(10000.0, 16))
    mlp = MLP(**common, intermediate=48)
    decoder = Decoder(99, 64, ((full, mlp), (replace(full, window=4), mlp)))
    layout = hf_layout(FAMILIES["llama"], decoder)
    weights = {layout[name][0]: tensor for name, tensor in oracle.state_dict().items()}.get
    random = torch.Generator().manual_seed(0)
    (ids,) = sample(decoder, weights, [([5], 1e-5)], 24, 99, random, torch.float32, lambda: None)
    expected = oracle_logits(oracle, ids)
    assert torch.equal(expected.argmax(-1)[:-1], ids[1:])

    def found(decoder):
        return logits(decoder, weights, final_states(decoder, weights, ids[None], lambda: None))[0]

    assert (
        kld(expected, found(decoder))
        < 1e-6
        < 1e-2
        < kld(expected, found(with_layers(decoder, Attention, window=None)))
    )


def modules():
    for package in ("pipelines", "converters", "quantizers"):
        for path in sorted((ROOT / package).rglob("*.py")):
            yield path.relative_to(ROOT).as_posix(), ast.parse(path.read_bytes())


def test_a_format_or_method_is_named_only_in_its_folder_and_the_registry():
    homes = {kind: (f"converters/{kind}/", "converters/registry.py") for kind in FORMATS}
    homes |= dict.fromkeys(METHODS, ("quantizers/methods/__init__.py",))
    homes["nncf"] = ("converters/openvino/",)
    homes["awq"] += homes["nncf"]  # it has a key of that name
    # These name packages, and the ways in which other tools store a checkpoint.
    others = (
        "pipelines/store/hashes.py",
        "converters/extras.py",
        "converters/checkpoint/quantization_config.py",
    )
    strays = [
        (path, node.value)
        for path, tree in modules()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and node.value in homes
        if not path.startswith((*homes[node.value], *others))
    ]
    assert strays == []


def test_a_class_has_its_name_to_itself():
    names = (n.name for _, tree in modules() for n in tree.body if isinstance(n, ast.ClassDef))
    assert [name for name, count in Counter(names).items() if count > 1] == []
