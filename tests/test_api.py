"""These tests use `import quantkiln` as a user's script would."""

import os
import sys

import pytest

import pipelines
import quantkiln
from tests.support.checkpoints import ROOT
from tests.support.command import quantkiln as run

PACKAGES = ("converters", "pipelines", "quantizers")


def run_script(folder, text, *arguments):
    """Run a script from the folder, which Python then puts first on the import path."""
    (folder / "script.py").write_text(text, "utf-8")
    path = os.pathsep.join([str(folder), str(ROOT)])  # so that child processes see the folder too
    result = run(*arguments, program=[sys.executable, "script.py"], cwd=folder, PYTHONPATH=path)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def project(tmp_path):
    """Return a user's project, in which a package shadows each of ours."""
    for package in PACKAGES:
        (tmp_path / package).mkdir()
        for module in ("__init__", "run", "errors"):
            (tmp_path / package / f"{module}.py").write_text("OWNER = 'user'", "utf-8")
    return tmp_path


def test_the_released_import_name_gives_the_same_objects():
    assert quantkiln.__all__ == pipelines.__all__
    for name in quantkiln.__all__:
        assert getattr(quantkiln, name) is getattr(pipelines, name)


def test_the_import_loads_only_the_standard_library_and_keeps_the_path(tmp_path):
    script = """
import sys
modules, path = set(sys.modules), list(sys.path)
import quantkiln
assert sys.path == path
print(*{name.partition(".")[0] for name in set(sys.modules) - modules} - sys.stdlib_module_names)
"""
    assert set(run_script(tmp_path, script).split()) == {"quantkiln", *PACKAGES}


@pytest.mark.parametrize("first", ["import pipelines.run, converters.errors", ""])
def test_a_users_own_packages_stay_theirs(project, first):
    script = f"""
{first}
import inspect, pickle, sys
before = dict(sys.modules)
import quantkiln
try:
    quantkiln.build("absent")
except quantkiln.InputError as error:
    print(error)
assert sys.modules.items() >= before.items()
import converters.errors, pipelines.run, quantizers
assert converters.errors.OWNER == pipelines.run.OWNER == quantizers.OWNER == "user"
assert pickle.loads(pickle.dumps(quantkiln.build)) is quantkiln.build
assert "overrides" in inspect.signature(quantkiln.build).parameters
"""
    assert "There is no recipe absent" in run_script(project, script)


def test_every_function_works_beside_a_users_own_packages(project, tiny):
    script = """
import sys
import pipelines.run
import quantkiln

model, text = sys.argv[1], {"samples": 2, "context": 64}
recipe = {"source": model, "targets": {"a": {"format": "gguf", "type": "f16"}}, "validation": text}
assert list(quantkiln.plan(recipe, "out")["targets"]) == ["a"]
assert quantkiln.build(recipe, "out")["targets"]["a"]["passed"]
(record,) = quantkiln.validate("out/a", model, **text)["targets"].values()
assert record["passed"]
assert list(quantkiln.publish("out", "me/x", dry_run=True)) == ["me/x"]
harness = quantkiln.harness_model("out/a", max_length=64)
assert "Ahoy" in harness.apply_chat_template([{"role": "user", "content": "Ahoy"}])

from pipelines import errors, run
assert errors.OWNER == run.OWNER == "user"
"""
    run_script(project, script, tiny)
