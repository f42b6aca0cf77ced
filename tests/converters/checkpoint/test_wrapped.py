"""Multimodal models, experts and their adapters are read in each layout that is published."""

import re

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from converters.checkpoint.shards import Folder
from converters.checkpoint.source import read_source
from converters.gguf import GgufTarget
from fixtures.sources import open_source
from pipelines import InputError
from pipelines.inputs.model import download_weights, open_model
from pipelines.planning.jobs import plan_job
from pipelines.planning.preflight import preflight
from pipelines.planning.request import Request
from pipelines.planning.summary import plan_text
from pipelines.publishing.card import Repository, model_card
from pipelines.recipe.reading import load_recipe
from pipelines.recipe.sections import SourceSettings
from pipelines.store.manifest import Manifest
from quantizers.model.forward import final_states, logits
from tests.support.checkpoints import edit, read, resave, write
from tests.support.engines import FLOAT_TARGETS, LITTLE_TEXT, build, kld, oracle_logits, random_ids
from tests.support.families import WRAPPERS, make_family
from tests.support.writable_hub import Repo

pytestmark = [pytest.mark.usefixtures("no_children"), pytest.mark.filterwarnings("ignore:::peft")]

IDS, TIE, FACTORS = random_ids(40), "tie_word_embeddings", "adapter_model.safetensors"


def forward_kld(oracle, source):
    decoder, weights = source.decoder, source.weight
    states = final_states(decoder, weights, IDS[None], lambda: None)
    return kld(oracle_logits(oracle, IDS), logits(decoder, weights, states)[0])


def as_in_transformers_4(name):
    name = re.sub(r"\bmodel\.language_model\.", "language_model.model.", name)
    return re.sub(r"^lm_head", "language_model.lm_head", re.sub(r"^model\.", "", name))


@pytest.mark.parametrize("family", WRAPPERS)
def test_each_naming_gives_the_language_model(tmp_path, family):
    oracle = make_family(tmp_path, family, wrapped=True)
    assert forward_kld(oracle, open_source(tmp_path, "as saved")) < 1e-9
    state = oracle.state_dict() | {"mtp.layers.0.mlp.up_proj.weight": torch.ones(128, 64)}
    for renamed in (str, as_in_transformers_4):
        resave(tmp_path, lambda _, rename=renamed: {rename(name): t for name, t in state.items()})
        source = open_source(tmp_path, "tiny")
        assert forward_kld(oracle, source) < 1e-9
        assert (source.warnings, source.decoder.tied) == ((), family.startswith("gemma"))


@pytest.mark.parametrize("tied", [False, True])
def test_the_header_decides_tying_if_the_two_configs_disagree(tmp_path, tied):
    make_family(tmp_path, "mistral", wrapped=True, tie_word_embeddings=tied)
    header = {name: t.to("meta") for name, t in load_file(tmp_path / "model.safetensors").items()}
    text = read(tmp_path / "config.json")["text_config"]
    for outer in (False, True):
        edit(tmp_path / "config.json", **{TIE: outer}, text_config=text | {TIE: not outer})
        source = read_source(Folder(tmp_path, {"model.safetensors": header}), None, "tiny", None)
        assert source.decoder.tied == tied


def test_the_wrappers_stop_ids_count(tmp_path):
    make_family(tmp_path, "gemma3", wrapped=True)
    edit(tmp_path / "config.json", eos_token_id=[2, 0])
    assert 0 in open_source(tmp_path, "tiny").tokenizer.stops


@pytest.mark.parametrize(("family", "format_name"), [("gemma3", "onnx"), ("mistral", "gguf")])
def test_the_plan_and_the_model_card_say_that_vision_is_left_out(tmp_path, family, format_name):
    make_family(tmp_path / "source", family, wrapped=True)
    targets = {"t": FLOAT_TARGETS[format_name]}
    recipe = {"source": str(tmp_path / "source"), "targets": targets, "validation": LITTLE_TEXT}
    plan = preflight(load_recipe(recipe, None, {})[1], Request(tmp_path / "out"))
    assert "Vision is left out" in plan_text(plan)
    manifest = build(tmp_path / "source", tmp_path / "out", targets, validate=True)
    assert manifest["targets"]["t"]["passed"]
    assert "Vision is left out" in model_card(Repository("me/x", Manifest(**manifest), {}, []))


@pytest.mark.parametrize(("family", "shards"), [("mistral", "text"), ("gemma3", "text vision")])
def test_a_shard_of_vision_alone_is_fetched_if_it_can_be_converted(tmp_path, hub, family, shards):
    oracle = make_family(folder := tmp_path / "source", family, wrapped=True)
    write(folder / "preprocessor_config.json", {"image_mean": [0.25] * 3})
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    index = {name: f"{'vision' if 'vision' in name else 'text'}.safetensors" for name in tensors}
    for shard in set(index.values()):
        save_file({name: t for name, t in tensors.items() if index[name] == shard}, folder / shard)
    write(folder / "model.safetensors.index.json", {"weight_map": index})
    hub.repos["me/x"] = Repo(commits=[{path.name: path.read_bytes() for path in folder.iterdir()}])
    model = download_weights(open_model(SourceSettings(path="me/x")))
    assert sorted(path.stem for path in model.folders[0].glob("*.safetensors")) == shards.split()
    vision = model.source.vision
    assert family == "mistral" or (vision.tensors and vision.encoder.mean == (0.25,) * 3)
    assert forward_kld(oracle, model.source) < 1e-9


@pytest.mark.parametrize("family", ["mixtral", "qwen3-moe"])
def test_experts_saved_fused(tmp_path, family):
    oracle = make_family(tmp_path, family)
    assert "model.layers.0.mlp.experts.gate_up_proj" in oracle.state_dict()
    resave(tmp_path, lambda _: oracle.state_dict())
    assert forward_kld(oracle, open_source(tmp_path, "tiny")) < 1e-9

    fp8 = {n: t.to(torch.float8_e4m3fn) for n, t in oracle.state_dict().items() if t.ndim == 3}
    resave(tmp_path, lambda tensors: tensors | fp8)
    edit(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(InputError, match="experts quantized together"):
        open_source(tmp_path, "tiny")


def test_granites_experts_under_the_names_of_newer_transformers(tmp_path):
    oracle = make_family(tmp_path, "granite-moe")
    newer = {"input_linear.weight": "experts.gate_up_proj", "layer.weight": "weight"}
    newer |= {"output_linear.weight": "experts.down_proj"}

    def renamed(name):
        return next((name.replace(old, newer[old]) for old in newer if old in name), name)

    resave(tmp_path, lambda tensors: {renamed(name): t for name, t in tensors.items()})
    assert "model.layers.0.block_sparse_moe.router.weight" in load_file(
        tmp_path / "model.safetensors"
    )
    assert forward_kld(oracle, open_source(tmp_path, "tiny")) < 1e-9


def adapted(root, family, wrapped, **options):
    model = make_family(root / "base", family, wrapped)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
    model = peft.get_peft_model(model, peft.LoraConfig(**defaults | options)).eval()
    with torch.no_grad():
        for tensor in model.parameters():
            if tensor.requires_grad:
                tensor.add_(torch.randn_like(tensor), alpha=0.08)
    model.save_pretrained(root / "adapter", save_embedding_layers=False)
    return model


def merged(root):
    return read_source(Folder(root / "base"), Folder(root / "adapter"), "tiny", None)


# The second matches nothing in the wrapper, though it would in a plain model.
PATTERNS = {"^model.language_model.layers.0.mlp.up_proj": 30, "^model.layers.1.mlp.up_proj": 1}
NORMS = ["input_layernorm", "post_feedforward_layernorm", "q_norm", "norm"]
ADAPTERS = {
    "gemma3": (True, {"alpha_pattern": PATTERNS | {"q_proj": 3}, "modules_to_save": NORMS}),
    "gemma2": (False, {"modules_to_save": NORMS, "use_dora": True}),
    "mistral": (True, {"modules_to_save": ["lm_head", "multi_modal_projector"]}),
    "qwen3.5": (True, {"modules_to_save": ["conv1d", "linear_attn.norm"]}),
    "mixtral": (False, {"target_modules": ["q_proj", "v_proj"]}),
    "granite-moe": (False, {}),
    "qwen3-moe": (False, {}),  # all-linear takes in the fused experts and the router
}


@pytest.mark.parametrize("family", ADAPTERS)
def test_an_adapter_is_merged_as_peft_applies_it(tmp_path, family):
    wrapped, options = ADAPTERS[family]
    oracle = adapted(tmp_path, family, wrapped, **options)
    assert any("vis" in name for name in load_file(tmp_path / "adapter" / FACTORS)) == wrapped
    assert forward_kld(oracle, merged(tmp_path)) < 1e-9
    assert forward_kld(oracle, open_source(tmp_path / "base", "tiny")) > 1e-3


def test_an_adapter_for_vision_alone_needs_a_target_with_vision(tmp_path):
    adapted(tmp_path, "gemma3", True, target_modules=["fc1"])
    source = merged(tmp_path)
    assert plan_job(source, "t", GgufTarget(format="gguf", type="f16"), False).file.vision
    with pytest.raises(InputError, match="changes only vision"):
        plan_job(source, "t", GgufTarget(format="gguf", type="f16", vision=False), False)


@pytest.mark.parametrize(
    ("family", "module"),
    [
        ("mixtral", "block_sparse_moe.experts.2.w3"),
        ("mixtral", "mlp.experts.2.up_proj"),
        ("qwen3-moe", "mlp.experts.2.up_proj"),
    ],
)
def test_an_adapter_on_one_expert(tmp_path, family, module):
    """transformers 5 has no module for an expert, so the test computes B @ A itself."""
    make_family(tmp_path / "base", family)
    base = open_source(tmp_path / "base", "tiny")
    peft.LoraConfig(r=2, alpha_pattern={module: 6}).save_pretrained(tmp_path / "adapter")
    a, b = torch.randn(2, 64), torch.randn(len(base.weight("1.up#2")), 2)
    name = f"base_model.model.model.layers.1.{module}"
    save_file(
        {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}, tmp_path / "adapter" / FACTORS
    )
    source = merged(tmp_path)
    torch.testing.assert_close(source.weight("1.up#2"), base.weight("1.up#2") + 3 * b @ a)
    assert list(source.derived_matrices()) == ["1.up#2"]
