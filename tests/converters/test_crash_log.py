"""A crash gives one line, which names a file that has the whole traceback."""

import re
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from converters import child
from pipelines import cli
from pipelines.building import builder
from tests.support.engines import build, failed_checks

TOKEN = "hf_" + "x" * 34


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def log_of(message):
    return Path(re.search(r"the traceback is in (.+\.log)", str(message))[1]).read_text("utf-8")


def test_an_exception_in_a_child_is_kept_whole_but_for_secrets(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "sesame-1234")
    name = f"{'long ' * 200} {TOKEN} sesame-1234"
    with pytest.raises(child.ChildError) as raised:
        child.call("importlib:import_module", name)
    log = log_of(raised.value)
    assert re.search(r"in import_module\n.*'(long ){200} \*\*\* \*\*\*'", log, re.S)
    assert not re.search("hf_x|sesame", log + str(raised.value))


def test_a_child_that_dies_leaves_its_stack():
    with pytest.raises(child.ChildError, match="the child process") as raised:
        child.call("os:abort")
    assert re.search(r'child\.py", line \d+ in results', log_of(raised.value))


def crash(error):
    def crashing_step(*_):
        raise error

    return crashing_step


def test_a_target_that_crashes_names_its_log(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "made", crash(RuntimeError("no memory")))
    record = build(tiny, tmp_path / "out", {"t": {"format": "gguf", "type": "f16"}})["targets"]["t"]
    assert "in crashing_step" in log_of(failed_checks(record)["build"])


def test_so_does_a_command(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("pipelines.planning.recipes.plans_of", crash(KeyError("odd")))
    result = CliRunner().invoke(cli.commands, ["plan", "anything"], catch_exceptions=False)
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert "in crashing_step" in log_of(result.stderr)
