"""What training tools save is converted, or refused with the real cause, locally and on the Hub."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from converters.checkpoint.non_generative import VALUE_HEAD_LEFT_OUT
from converters.checkpoint.source import describe
from converters.config import Config
from converters.families import FAMILIES
from fixtures.sources import open_source
from pipelines import InputError
from pipelines.inputs.model import download_weights, open_model
from pipelines.recipe.sections import SourceSettings
from tests.support.checkpoints import edit, read, resave, write
from tests.support.families import make_family
from tests.support.writable_hub import Repo

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

CONFIG, TOKENIZER, INDEX = "config.json", "tokenizer.json", "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
ADAPTER, UP = "adapter_model.safetensors", "model.layers.0.mlp.up_proj"
VALUE_HEAD = {"v_head.summary.weight": torch.ones(1, 64), "v_head.summary.bias": torch.ones(1)}


def open_path(address):
    return open_model(SourceSettings(path=str(address)))


@pytest.fixture(params=["folder", "Hub"])
def address_of(request):
    """Return a function that gives a folder's address, after uploading it if the case asks."""

    def upload(folder):
        paths = filter(lambda path: path.is_file(), folder.rglob("*"))
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        request.getfixturevalue("hub").repos["me/model"] = Repo(commits=[files])
        return "me/model"

    return upload if request.param == "Hub" else str


def assert_same_weights(actual, expected, **tolerances):
    assert actual.decoder == expected.decoder
    for name in expected.decoder.shapes():
        torch.testing.assert_close(actual.weight(name), expected.weight(name), **tolerances)


def remove_keys(path, *keys):
    write(path, {key: value for key, value in read(path).items() if key not in keys})


def as_adapter(folder, model=None, **options):
    """Replace the checkpoint by an adapter for it, and return peft's model."""
    base = folder.rename(folder.with_name("base"))
    model = model or transformers.AutoModelForCausalLM.from_pretrained(base)
    model.name_or_path = str(base)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False}
    model = peft.get_peft_model(model, peft.LoraConfig(**defaults | options))
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def change_adapter(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / ADAPTER).items()}
    save_file(change(tensors), folder / ADAPTER)


@pytest.mark.parametrize("prefix", ["", "pretrained_model."])
def test_a_value_head_is_left_out(folder, tiny, address_of, prefix):
    resave(folder, lambda tensors: {prefix + n: t for n, t in tensors.items()} | VALUE_HEAD)
    source = download_weights(open_path(address_of(folder))).source
    assert source.warnings == (VALUE_HEAD_LEFT_OUT,)
    assert_same_weights(source, open_path(tiny).source)


def test_a_value_head_beside_an_adapter_or_in_it(folder, address_of):
    as_adapter(folder)
    clean = open_path(shutil.copytree(folder, folder.with_name("clean"))).source
    torch.save(VALUE_HEAD, folder / "pytorch_model.bin")  # as TRL does
    change_adapter(folder, lambda tensors: tensors | VALUE_HEAD)
    assert_same_weights(download_weights(open_path(address_of(folder))).source, clean)


def test_shards_need_no_index(folder, tiny, address_of):
    (folder / INDEX).unlink()
    assert (
        download_weights(open_path(address_of(folder))).fingerprint == open_path(tiny).fingerprint
    )


def test_named_templates_are_read_from_their_folder(folder, address_of):
    before = open_path(folder).tokenizer_digest
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": "{{ tools }}"}
    tokenizer.save_chat_templates(str(folder), {}, None, True)
    model = open_path(address_of(folder))
    assert model.source.tokenizer.named_templates == {"tool_use": "{{ tools }}"}
    assert model.tokenizer_digest != before


def test_templates_that_lie_in_different_files_are_all_read(folder):
    default = open_path(folder).source.tokenizer.template
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_bytes(b"{{ tools }}")
    actual = open_path(folder).source.tokenizer
    assert (actual.template, actual.named_templates) == (default, {"tool_use": "{{ tools }}"})


def saved_by(loader, **options):
    def save(folder):
        model = loader.from_pretrained(folder, **options)
        for path in folder.glob("model*"):
            path.unlink()
        model.save_pretrained(folder)

    return save


def sentence_transformer(*steps):
    listed = [{"type": f"sentence_transformers.models.{step}"} for step in steps]
    return lambda folder: write(folder / "modules.json", listed)


def pooling_the_last_token(folder):
    """Save the model as Qwen3-Embedding is saved, whose config names a chat model's class."""
    resave(folder, lambda tensors: {n.removeprefix("model."): t for n, t in tensors.items()})
    settings = {"pretrained_model_name_or_path": folder, "add_eos_token": True}
    transformers.PreTrainedTokenizerFast.from_pretrained(**settings).save_pretrained(folder)


def with_tensors(changes, **config):
    def save(folder):
        resave(folder, lambda tensors: tensors | changes)
        edit(folder / CONFIG, **config)

    return save


def zero3_adapter(folder):
    as_adapter(folder)
    change_adapter(folder, lambda tensors: {name: torch.empty(0) for name in tensors})


def partitioned_state(folder):
    for path in folder.glob("model*"):
        path.unlink()
    (folder / "zero_to_fp32.py").write_text("", "utf-8")
    (folder / "optimizer.pt").write_text("", "utf-8")


def mlx_adapter(folder):
    as_adapter(folder)
    (folder / ADAPTER).rename(folder / "adapters.safetensors")
    write(folder / "adapter_config.json", {"model": "a/b", "lora_parameters": {"rank": 8}})


def unindexed(change):
    def save(folder):
        (folder / INDEX).unlink()
        change(folder)

    return save


MLX = {f"{UP}.weight": torch.ones(128, 8).to(torch.uint32), f"{UP}.scales": torch.ones(128, 1)}
CAUSES = {
    "an embedding model (it has the modules.json": sentence_transformer("Transformer", "Pooling"),
    "a reranker or encoder (it has the modules.json": sentence_transformer("Transformer"),
    "an embedding model (AutoModel saved it, and its tokenizer": pooling_the_last_token,
    "an embedding model (AutoModel saved it, which": saved_by(
        transformers.AutoModel, tie_word_embeddings=False
    ),
    "a reranker (its README.md says": lambda folder: (folder / "README.md").write_text(
        "---\npipeline_tag: text-ranking\n---\n", "utf-8"
    ),
    "reward model (its class is": saved_by(transformers.AutoModelForSequenceClassification),
    "reward model (it has the head score.weight": with_tensors({"score.weight": torch.ones(1, 64)}),
    "a reward model or critic": with_tensors(VALUE_HEAD, tie_word_embeddings=False),
    "its class is …RewardModel": with_tensors(VALUE_HEAD, architectures=["RewardModel"]),
    "its task_type is SEQ_CLS": lambda folder: as_adapter(folder, task_type="SEQ_CLS"),
    f"{UP}.weight is empty, because": with_tensors({f"{UP}.weight": torch.empty(0)}),
    "lora_A.weight is empty, because": zero3_adapter,
    "only DeepSpeed's partitioned state": partitioned_state,
    "while FSDP had it sharded": with_tensors({f"{UP}.weight": torch.ones(4096)}),
    "was quantized by MLX": with_tensors(MLX, quantization_config={"group_size": 64, "bits": 4}),
    "was saved by MLX, which has a layout": with_tensors(
        {"model.layers.0.mlp.switch_mlp.up_proj.weight": torch.ones(2, 128, 64)}
    ),
    "this adapter was saved by MLX": mlx_adapter,
    f"lacks the shard {FIRST}": unindexed(lambda folder: (folder / FIRST).unlink()),
    "shards of several saves": unindexed(
        lambda folder: shutil.copy(folder / FIRST, folder / "model-00001-of-00003.safetensors")
    ),
    "in two shards": unindexed(lambda folder: shutil.copy(folder / FIRST, folder / SECOND)),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_true_cause_is_named_before_any_weight_is_downloaded(folder, address_of, cause):
    CAUSES[cause](folder)
    with pytest.raises(InputError) as raised:
        open_path(address_of(folder))
    assert cause in str(raised.value)
    assert "config.json" not in str(raised.value).replace("adapter_config.json", "")


def test_a_tied_model_that_automodel_saved_converts_with_a_warning(folder, tiny):
    saved_by(transformers.AutoModel)(folder)
    source = open_path(folder).source
    assert "saved by AutoModel" in source.warnings[0]
    assert_same_weights(source, open_path(tiny).source)


EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
GRANITE_EXPERTS = ["input_linear.weight", "output_linear.weight"]
FUSED = {
    "all-linear": ("qwen3-moe", {}),
    "Mixtral, whose gate_up_proj is square": ("mixtral", {"use_rslora": True}),
    "a shared expert": ("qwen3.5-moe", {"target_parameters": EXPERTS}),
    "down_proj alone": ("mixtral", {"target_modules": [], "target_parameters": EXPERTS[1:]}),
    "GraniteMoE": (  # PEFT ignores the names that this release of transformers lacks.
        "granite-moe",
        {"target_modules": ["q_proj"], "alpha_pattern": {"output_linear.weight": 30}}
        | {"target_parameters": [*GRANITE_EXPERTS, *(name[4:] for name in EXPERTS)]},
    ),
    "patterns": (
        "qwen3-moe",
        {"target_modules": ["q_proj"], "target_parameters": [*EXPERTS, "mlp.gate.weight"]}
        | {"rank_pattern": {"experts.down_proj": 2}, "alpha_pattern": {"gate.weight": 30}},
    ),
}


def fused_adapter(folder, family, options):
    """Save the adapter, and return the source that peft's merge gives."""
    sizes = {"intermediate_size": 32} if family == "mixtral" else {}
    model = as_adapter(folder, make_family(folder, family, **sizes), **options)
    assert read(folder / "adapter_config.json")["target_parameters"]
    merged = shutil.copytree(folder.with_name("base"), folder.with_name("merged"))
    model.merge_and_unload().save_pretrained(merged)
    return open_source(merged, "merged")


@pytest.mark.parametrize("case", FUSED)
def test_lora_on_fused_experts_merges_as_in_peft(tmp_path, case):
    merged = fused_adapter(tmp_path / "lora", *FUSED[case])
    source = open_path(tmp_path / "lora").source
    assert_same_weights(source, merged)
    assert not torch.allclose(source.weight("0.down"), source.without_adapter.weight("0.down"))


def test_fused_factors_of_peft_before_0_19_are_those_of_the_transpose(tmp_path, address_of):
    def transposed(tensors):
        for key in [key for key in tensors if ".experts." in key and ".lora_A" in key]:
            a, b = tensors[key], tensors[other := key.replace("lora_A", "lora_B")]
            tensors[key] = b.unflatten(1, (-1, 4)).permute(2, 1, 0).flatten(0, 1).contiguous()
            tensors[other] = a.unflatten(0, (4, -1)).permute(2, 1, 0).flatten(1).contiguous()
        return tensors

    merged = fused_adapter(folder := tmp_path / "lora", "mixtral", {})
    change_adapter(folder, transposed)
    edit(folder / "adapter_config.json", peft_version="0.18.1")
    assert_same_weights(download_weights(open_path(address_of(folder))).source, merged)


@pytest.mark.parametrize(
    "family", [f for f in FAMILIES.values() if not f.plain_type], ids=lambda f: f.name
)
def test_an_omitted_key_has_the_default_of_transformers(family):
    minimal = {"model_type": family.model_type}
    complete = transformers.AutoConfig.for_model(family.model_type).to_dict()
    assert describe(Config("bare", minimal))[1] == describe(Config("whole", complete))[1]


@pytest.mark.parametrize("kv_heads", [8, 16])
def test_the_tensors_say_how_many_key_heads_a_config_omits(tmp_path, address_of, kv_heads):
    sizes = {"num_attention_heads": 16, "num_key_value_heads": kv_heads, "rms_norm_eps": 1e-6}
    make_family(folder := tmp_path / "model", "mistral", **sizes)
    stated = open_path(folder).fingerprint
    remove_keys(folder / CONFIG, "num_key_value_heads", "rms_norm_eps")
    model = download_weights(open_path(address_of(folder)))
    assert model.fingerprint == stated
    assert model.source.warnings == (
        "config.json has no rms_norm_eps, so it is 1e-06, as in transformers.",
    )


def test_a_warning_when_an_adapters_pre_tokenizer_differs_from_its_bases(folder, address_of):
    steps = [
        {"type": "Digits", "individual_digits": True},
        read(folder / TOKENIZER)["pre_tokenizer"],
    ]
    edit(folder / TOKENIZER, pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    as_adapter(folder)
    base = folder.with_name("base")
    transformers.PreTrainedTokenizerFast.from_pretrained(base).save_pretrained(folder)
    assert open_path(folder).source.warnings == ()
    transformers.GPT2Tokenizer.from_pretrained(base).save_pretrained(folder)  # SmolLM2's class
    (warning,) = open_path(address_of(folder)).source.warnings
    assert "splits text differently from its base's" in warning
