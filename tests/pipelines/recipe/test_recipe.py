"""Recipes are read in every accepted form, and a mistake is reported with its line."""

import os

import pytest

from pipelines import InputError
from pipelines.recipe.reading import load_recipe, parse_override, shipped_recipes
from pipelines.recipe.sections import Recipe

GOOD = "source: me/model\ntargets:\n  q: {format: gguf, type: Q4_0}\n"
ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)
)


def load(tmp_path, text, source=None, **overrides):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_recipe(path, source, overrides)[1]


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_load_and_survive_the_manifest(name):
    recipe = load_recipe(name, None, {})[1]
    assert Recipe.model_validate(recipe.model_dump(mode="json")).targets == recipe.targets


@pytest.mark.parametrize(
    "saved",
    [
        GOOD.encode("utf-8-sig"),
        GOOD.encode("utf-16"),
        GOOD.replace("\n", "\r\n"),
        GOOD.replace("Q4_0", "q4_0"),
        GOOD.replace("gguf", "GGUF, method: GPTQ"),
        GOOD.replace("me/model", "https://huggingface.co/me/model"),
        GOOD.replace("me/model", "hf.co/me/model/tree/main"),
        GOOD.replace("me/model", "https://huggingface.co/me/model/blob/main/config.json?x=1"),
        GOOD + "calibration:\n",
    ],
)
def test_equivalent_forms_give_the_same_recipe(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, GOOD)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD + "calibraton: {}", "line 4: calibraton: unknown key. Did you mean calibration?"),
        (
            GOOD + "  o: {format: onnx, type: int4, groupsize: 32}",
            "targets.o.groupsize: unknown key. Did you mean group_size?",
        ),
        (GOOD + "  o: {format: gguf, type: Q4_0, ratio: 0.5}", "Valid keys: format, type, size"),
        (GOOD + "  o: {format: gguf}", "give one of type, size and max_kld."),
        (GOOD + "  o: {format: onnx, type: int4, size: 1GB}", "not type and size"),
        (GOOD + "  o: {format: openvino, size: 1GB, method: nncf}", "NNCF needs a type"),
        (GOOD + "  o: {format: openvino, size: 1GB, ratio: 0.5}", "need type: int4"),
        *(
            (GOOD + f"  o: {{format: gguf, size: {size}}}", "is not a size; write")
            for size in ("4G", "4.5", "'4,5GB'", "0MB", "-1", "true", "[1]", "1e9", "4 bits")
        ),
        (GOOD + "  q: {format: gguf, type: f16}", "line 4: q is given twice"),
        (GOOD + "  o: {format: mlx}", "format must be one of: gguf, onnx"),
        (
            GOOD + "  o: {format: gguf, type: Q9}",
            "'Q9' is not a type of this format; choose from f32",
        ),
        (
            GOOD + "  o: {format: onnx, type: int4, group_size: 48}",
            "16, 32, 64, 128 or 256, not 48",
        ),
        (GOOD + "  o: {format: onnx, type: int4, method: nncf}", "choose from gptq, awq, rtn."),
        (GOOD + "  o: {format: onnx, type: fp32, provider: dml}", "use type: fp16"),
        (GOOD + "  o: {format: openvino, type: int8, ratio: 0.5}", "need type: int4"),
        (GOOD + "  o: {format: openvino, type: int4, awq: true}", "set method: nncf"),
        (GOOD + "  ../o: {format: gguf, type: f16}", "cannot name a folder"),
        (GOOD + "  Q: {format: gguf, type: f16}", "differ only in case"),
        (GOOD + "validation: {samples: 0}", "validation.samples: should be greater"),
        ("source: me/model", "targets: this key is required"),
        (GOOD.replace("  q", "\tq"), "line 3: not valid YAML"),
        ("", "needs the keys source and targets"),
        ("a: &a [*a]", "too deeply nested"),
        pytest.param(ALIAS_BOMB, "once its aliases are expanded", id="aliases"),
        pytest.param("a: " + "[" * 5000, "too deeply nested", id="brackets"),
        pytest.param(GOOD + "#" * 300_000, "is over 256 KiB", id="length"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(InputError) as raised:
        load(tmp_path, text)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        *((typed, 4_500_000_000) for typed in ("4.5GB", "4.5 GB", "4.5gb", "4500 MB")),
        *((typed, 92_000_000) for typed in ("92000000", "92_000_000", "'92000000'")),
        ("4GiB", 4 << 30),
        ("4.10 BPW", "4.1bpw"),
    ],
)
def test_sizes_as_people_type_them(tmp_path, typed, size):
    recipe = load(tmp_path, GOOD.replace("type: Q4_0", f"size: {typed}"))
    assert recipe.targets["q"].size == size
    assert Recipe.model_validate(recipe.model_dump(mode="json")).targets == recipe.targets


def test_paths_are_relative_to_where_they_were_written(tmp_path, monkeypatch):
    (tmp_path / "me" / "model").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "me")
    text = GOOD + "calibration: {text: a.txt}"
    recipe = load(tmp_path, text, **{"validation.text": "b.txt"})
    assert recipe.source.path == str(tmp_path / "me" / "model")
    assert recipe.calibration.text == str(tmp_path / "a.txt")
    assert recipe.validation.text == str(tmp_path / "me" / "b.txt")
    assert (
        load(tmp_path, GOOD.replace("me/model", "x/y"), "model").source.path == recipe.source.path
    )


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path / "home"))
    text = GOOD.replace("me/model", "{path: ~/m, adapter: ~/a}") + "calibration: {text: ~/t.txt}"
    recipe = load(tmp_path, text)
    paths = [recipe.source.path, recipe.source.adapter, recipe.calibration.text]
    assert paths == [str(tmp_path / "home" / name) for name in ("m", "a", "t.txt")]


def test_an_address_may_name_a_revision(tmp_path):
    source = load(tmp_path, GOOD, "https://huggingface.co/me/model/tree/v2").source
    assert (source.path, source.revision) == ("me/model", "v2")


def test_set_changes_one_key(tmp_path):
    text = "source: me/model\ntargets:\n  v1.5: &t {format: onnx, type: int4}\n  b: *t\n"
    changes = dict(map(parse_override, ["targets.v1.5.symmetric=false", "calibration.samples=8"]))
    recipe = load(tmp_path, text, **changes)
    assert [target.symmetric for target in recipe.targets.values()] == [False, None]
    assert recipe.calibration.samples == 8
