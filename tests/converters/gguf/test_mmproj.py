"""A multimodal model's GGUF targets see an image as transformers does, on llama.cpp's libmtmd."""

import ctypes
import shutil

import gguf
import llama_cpp
import numpy as np
import peft
import pytest
import torch
from llama_cpp import mtmd_cpp
from safetensors.torch import load_file, save_file
from torch.nn.functional import cosine_similarity

import pipelines
from converters.checkpoint.shards import Folder
from converters.checkpoint.source import read_source
from converters.gguf import mtmd
from converters.gguf.reader import read_gguf
from fixtures.sources import open_source
from pipelines import InputError
from pipelines.planning.preflight import preflight
from pipelines.planning.request import Request
from pipelines.planning.summary import plan_json, plan_text
from pipelines.recipe.reading import load_recipe
from pipelines.validation.vision import engine_image, probe_image
from tests.support.checkpoints import edit, read, resave, write
from tests.support.engines import LITTLE_TEXT, build, engine_for, failed_checks, kld, visible
from tests.support.families import IMAGE_TOKEN, MROPE, make_family

pytestmark = [pytest.mark.usefixtures("no_children"), pytest.mark.filterwarnings("ignore:::peft")]

FAMILIES = ("llama", "gemma3", "gemma4", "qwen3-vl", "qwen3.5", "qwen3.5-moe")
PROCESSOR = {"image_mean": [0.3, 0.5, 0.6], "image_std": [0.2, 0.4, 0.3]}
PROCESSOR["size"] = {"longest_edge": 64}
F32, MMPROJ = {"format": "gguf", "type": "f32"}, "mmproj-f16.gguf"


def make_source(folder, family, **changes):
    oracle = make_family(folder, family, wrapped=True, **changes)
    write(folder / "preprocessor_config.json", {} if family == "gemma4" else PROCESSOR)
    return oracle


def image_inputs(family, picture, copies=1):
    """Prepare a picture as the family's image processor does."""
    if family == "gemma4":
        patches = (picture / 255).unfold(0, 4, 4).unfold(1, 4, 4).permute(0, 1, 3, 4, 2)
        places = [(column, row) for row, column in np.ndindex(*patches.shape[:2])]
        pixels = patches.reshape(1, len(places), -1)
        return {"pixel_values": pixels, "image_position_ids": torch.tensor([places])}
    mean, std = (torch.tensor(PROCESSOR[key]) for key in ("image_mean", "image_std"))
    pixels = ((picture / 255 - mean) / std).permute(2, 0, 1)
    if not family.startswith("qwen"):
        pixels = pixels.repeat(copies, 1, 1, 1)
        return {"pixel_values": pixels[None] if family == "llama" else pixels}
    rows, columns = len(picture) // 4, picture.shape[1] // 4
    cut = pixels.expand(2, -1, -1, -1).reshape(2, 3, rows // 2, 2, 4, columns // 2, 2, 4)
    patches = cut.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(rows * columns, -1)
    return {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, rows, columns]])}


@torch.no_grad()
def oracle_embeddings(oracle, family, picture):
    output = oracle.get_image_features(**image_inputs(family, picture))
    rows = output.pooler_output if family == "gemma4" else output.pooler_output[0]
    return torch.cat([rows, *(output.get("deepstack_features") or ())], dim=1)


def engine_cosine(folder, file, source, expected):
    rows = engine_for(folder).embed_image(folder / file, engine_image(source))
    return cosine_similarity(torch.from_numpy(rows), expected).min()


def plan_for(source, target, **request):
    recipe = {"source": str(source), "targets": {"t": target}, "validation": LITTLE_TEXT}
    return preflight(load_recipe(recipe, None, {})[1], Request(source.parent / "out", **request))


@pytest.fixture(scope="module", params=FAMILIES)
def built(request, tmp_path_factory):
    root, family = tmp_path_factory.mktemp("vision"), request.param
    # In an image, llama.cpp can follow M-RoPE's sections exactly only if they are even.
    even = {"rope_scaling": MROPE | {"mrope_section": [6, 5, 5]}} if family == "qwen3-vl" else {}
    # As in the published models, an image fits in the sliding window.
    wide = {"sliding_window": 80} if family == "gemma4" else {}
    oracle = make_source(root / "source", family, **even, **wide)
    build(root / "source", root / "out", {"t": F32, "q8": F32 | {"vision": "q8_0"}})
    return root, family, oracle, open_source(root / "source", "tiny")


def test_image_embeddings_are_those_of_transformers(built):
    root, family, oracle, source = built
    encoder = source.vision.encoder
    expected = oracle_embeddings(oracle, family, probe_image(encoder))
    ours = encoder.embeddings(source.vision.weight, probe_image(encoder))
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)
    assert engine_cosine(root / "out" / "t", MMPROJ, source, expected) > 0.99999
    assert engine_cosine(root / "out" / "q8", "mmproj-Q8_0.gguf", source, expected) > 0.999
    types = {t.dtype.name for t in read_gguf(root / "out" / "q8" / "mmproj-Q8_0.gguf")[1].values()}
    assert types == {"Q8_0", "F16", "F32"}  # rows of 48 take no Q8_0


def test_gemma_4_12b_has_an_encoder_without_blocks(tmp_path):
    """transformers has it only from 5.27 on, so the check `vision` compares it with libmtmd."""
    make_source(source := tmp_path / "source", "gemma4")
    config = read(source / "config.json") | {"model_type": "gemma4_unified"}
    config["text_config"]["model_type"] = "gemma4_unified_text"
    config["vision_config"] = {"patch_size": 4, "mm_embed_dim": 32, "mm_posemb_size": 64}
    write(source / "config.json", config)
    shapes = {"patch_dense.weight": (32, 432), "pos_embedding": (64, 2, 32)}
    for module, width in {"patch_ln1": 432, "patch_ln2": 32, "pos_norm": 32}.items():
        shapes |= {f"{module}.{kind}": (width,) for kind in ("weight", "bias")}
    shapes |= {
        "patch_dense.bias": (32,),
        "multimodal_embedder.embedding_projection.weight": (64, 32),
    }
    tensors = {
        n: t for n, t in load_file(source / "model.safetensors").items() if "vision" not in n
    }
    tensors |= {f"model.embed_vision.{name}": torch.randn(shape) for name, shape in shapes.items()}
    save_file(tensors, source / "model.safetensors")
    record = build(source, tmp_path / "out", {"t": F32}, validate=True)["targets"]["t"]
    assert not failed_checks(record) and "vision" in [check["name"] for check in record["checks"]]


def logits_after_image(folder, image):
    """Return libmtmd's prompt, with placeholders for the image's tokens, and the next logits."""
    llama, ids, images = engine_for(folder).llama, [], 0
    with mtmd.image_prompt(llama, folder / MMPROJ, image, "Look: ", " What is it?") as prompt:
        context, chunks = prompt
        for index in range(mtmd_cpp.mtmd_input_chunks_size(chunks)):
            chunk, size = mtmd_cpp.mtmd_input_chunks_get(chunks, index), ctypes.c_size_t()
            count = mtmd_cpp.mtmd_input_chunk_get_n_tokens(chunk)
            text = mtmd_cpp.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(size))
            ids += text[:count] if text else [IMAGE_TOKEN] * count
            images += not text
        end = ctypes.pointer(llama_cpp.llama_pos())
        assert not mtmd_cpp.mtmd_helper_eval_chunks(
            context, llama.ctx, chunks, 0, 0, 256, True, end
        )
    logits = llama_cpp.llama_get_logits_ith(llama.ctx, -1)
    return torch.tensor([ids]), images, np.ctypeslib.as_array(logits, (llama.n_vocab(),)).copy()


def test_the_language_model_reads_an_image_as_transformers_does(built):
    """This takes in M-RoPE's sections, DeepStack, and Gemma's attention among an image's tokens."""
    root, family, oracle, source = built
    # libmtmd sends Idefics3 each tile and then the whole. Here all are equal.
    picture = probe_image(source.vision.encoder)
    picture = picture[:1, :1].expand_as(picture) if family == "llama" else picture
    ids, images, actual = logits_after_image(root / "out" / "t", picture.numpy())
    types = {"gemma3": ["token_type_ids"], "llama": []}.get(family, ["mm_token_type_ids"])
    inputs = dict.fromkeys(types, (ids == IMAGE_TOKEN).long())
    with torch.no_grad():
        expected, other = (
            oracle(ids, **inputs, **image_inputs(family, each, images)).logits[0, -1]
            for each in (picture, 255 - picture)
        )
    assert kld(expected, actual) < min(1e-5, kld(expected, other) / 100)


def validated(root, folder):
    result = pipelines.validate([folder], root / "source", **LITTLE_TEXT)
    return result["targets"][str(folder)]


def test_validation_fails_swapped_matrices_and_a_wrong_key(built, tmp_path):
    root, *_ = built
    folder = shutil.copytree(root / "out" / "t", tmp_path / "t")
    record = validated(root, folder)
    assert record["passed"] and "vision" in [check["name"] for check in record["checks"]]

    reader = gguf.GGUFReader(folder / MMPROJ, "r+")
    first, second, *_ = (t.data for t in reader.tensors if t.name.endswith("attn_out.weight"))
    first[:], second[:] = second.copy(), first.copy()
    reader.fields["clip.vision.image_mean"].parts[-1][0] = 0.5
    reader.data.flush()
    (detail,) = failed_checks(validated(root, folder)).values()
    assert "v.blk.0.attn_out.weight is not the source's" in detail and "image_mean" in detail


@pytest.mark.parametrize("fault", [np.flipud, lambda rows: 1.2 * rows, lambda rows: rows[1:]])
def test_validation_fails_an_engine_that_computes_other_embeddings(tmp_path, monkeypatch, fault):
    make_source(tmp_path / "source", "qwen3-vl")
    right = mtmd.embed_image
    monkeypatch.setattr(mtmd, "embed_image", lambda *values: fault(right(*values)).copy())
    manifest = build(tmp_path / "source", tmp_path / "out", {"t": F32}, validate=True)
    assert list(failed_checks(manifest["targets"]["t"])) == ["vision"]


def test_targets_share_a_file_that_counts_in_no_size(tmp_path):
    source, output = tmp_path / "source", tmp_path / "out"
    make_source(source, "gemma3")
    targets = {"mix": {"format": "gguf", "size": "95kB"}, "q4": {"format": "gguf", "type": "Q4_0"}}
    targets["text"] = targets["mix"] | {"vision": False}
    records = build(source, output, targets, validate=True)["targets"]
    assert all(record["passed"] for record in records.values())
    assert (output / "mix" / MMPROJ).samefile(output / "q4" / MMPROJ)
    size = (output / "q4" / MMPROJ).stat().st_size
    assert records["q4"]["vision"] == {"file": MMPROJ, "type": "f16", "size": size}
    assert plan_json(plan_for(source, targets["q4"]))["targets"]["t"]["vision_bytes"] == size
    assert "vision" not in records["text"] and "Vision" not in str(records["text"]["warnings"])
    assert visible(output / "text") == ["Modelfile", "model-mixed.gguf"]
    assert records["text"]["weight_bytes"] == records["mix"]["weight_bytes"] <= 95_000
    assert records["text"]["memory_bytes"] == records["mix"]["memory_bytes"] - size
    lines = (output / "q4" / "Modelfile").read_text("utf-8").splitlines()
    assert lines[:2] == ["FROM ./model-Q4_0.gguf", f"FROM ./{MMPROJ}"]

    # The image processor's settings are not part of the weights' fingerprint.
    edit(source / "preprocessor_config.json", image_mean=[0.5] * 3)
    again = build(source, output, targets)["targets"]
    assert again["q4"]["files"][MMPROJ] != records["q4"]["files"][MMPROJ]
    assert again["text"]["content_sha256"] == records["text"]["content_sha256"]
    assert again["q4"]["content_sha256"] != records["q4"]["content_sha256"]


ADAPTERS = {
    "llama": {"target_modules": "all-linear", "use_dora": True},
    "gemma3": {"target_modules": ["fc1", "q_proj"], "modules_to_save": ["multi_modal_projector"]},
    "qwen3-vl": {"target_modules": ["qkv", "proj", "linear_fc1", "pos_embed"]},
}


@pytest.mark.parametrize("family", ADAPTERS)
def test_an_adapter_is_merged_into_the_encoder(tmp_path, family):
    config = peft.LoraConfig(r=4, lora_alpha=8, **ADAPTERS[family])
    oracle = peft.get_peft_model(make_source(tmp_path / "base", family), config).eval()
    with torch.no_grad():
        for tensor in (each for each in oracle.parameters() if each.requires_grad):
            tensor.add_(torch.randn_like(tensor), alpha=0.08)
    oracle.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    merged = read_source(Folder(tmp_path / "base"), Folder(tmp_path / "adapter"), "tiny", None)
    encoder, base = merged.vision.encoder, open_source(tmp_path / "base", "tiny")
    picture = probe_image(encoder)
    expected = oracle_embeddings(oracle, family, picture)
    assert (encoder.embeddings(merged.vision.weight, picture) - expected).abs().max() < 1e-3
    assert (encoder.embeddings(base.vision.weight, picture) - expected).abs().max() > 0.1


def test_the_processor_is_read_wherever_it_was_saved(tmp_path):
    source = tmp_path / "source"
    make_family(source, "llama", wrapped=True)
    assert "normalized as in the published models" in plan_text(plan_for(source, F32))
    write(source / "preprocessor_config.json", {"image_mean": [0.1] * 3})
    write(source / "processor_config.json", {"image_processor": PROCESSOR})
    vision = open_source(source, "tiny").vision
    assert (vision.encoder.mean, vision.encoder.tiles, vision.warnings) == ((0.3, 0.5, 0.6), 2, ())


def with_vision_config(folder, **changes):
    config = read(folder / "config.json")["vision_config"]
    edit(folder / "config.json", vision_config=config | changes)


def without(word):
    return lambda folder: resave(folder, lambda old: {n: old[n] for n in old if word not in n})


PROBLEMS = {
    "has no weights for it": lambda f: (without("vision")(f), without("projector")(f)),
    "lacks the encoder's post_layernorm": without("post_layernorm"),
    "has no place for": lambda folder: with_vision_config(folder, num_hidden_layers=1),
    "config.json implies": lambda folder: with_vision_config(folder, intermediate_size=64),
    "hidden_act": lambda folder: with_vision_config(folder, hidden_act="relu"),
    "do not divide": lambda folder: with_vision_config(folder, image_size=8),
    "not valid JSON": lambda folder: (folder / "preprocessor_config.json").write_text("{", "utf-8"),
}


@pytest.mark.parametrize("reason", PROBLEMS)
def test_an_encoder_that_cannot_be_converted_stops_only_a_target_that_asks_for_it(tmp_path, reason):
    make_source(source := tmp_path / "source", "gemma3")
    PROBLEMS[reason](source)
    (job,) = plan_for(source, F32).jobs
    assert not job.file.vision
    assert "Vision is left out" in job.file.warnings[-1] and reason in job.file.warnings[-1]
    with pytest.raises(InputError, match=f"targets.t.vision: f16 cannot be built.*{reason}"):
        plan_for(source, F32 | {"vision": True})


def test_a_config_alone_plans_the_file_or_says_that_it_is_left_out(tmp_path):
    make_source(source := tmp_path / "source", "gemma3")
    planned = plan_for(source, F32).jobs[0].file.vision
    (source / "model.safetensors").unlink()
    assert plan_for(source, F32, plan_only=True).jobs[0].file.vision == planned
    assert f"Vision: {MMPROJ}" in plan_text(plan_for(source, F32, plan_only=True))
    for target in ({"format": "onnx", "type": "int4"}, {"format": "openvino", "type": "int4"}):
        assert "Vision is left out" in plan_text(plan_for(source, target, plan_only=True))
    with pytest.raises(InputError, match="write f16, Q8_0 or false"):
        plan_for(source, F32 | {"vision": "Q4_0"})
