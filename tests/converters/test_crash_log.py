"""A crash gives one line, which names a file that has the whole traceback."""

import re
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from converters import child
from converters.crash_log import redact_secrets
from pipelines import cli
from pipelines.building import builder
from tests.support.engines import build, failed_checks

TOKEN = "hf_" + "x" * 34


@pytest.fixture(autouse=True)
def isolated_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def read_log(message):
    return Path(re.search(r"the traceback is in (.+\.log)", str(message))[1]).read_text("utf-8")


def test_a_childs_exception_is_logged_in_full_without_secrets(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "sesame-1234")
    name = f"{'long ' * 200} {TOKEN} sesame-1234"
    with pytest.raises(child.ChildError) as raised:
        child.call("importlib:import_module", name)
    log = read_log(raised.value)
    assert re.search(r"in import_module\n.*'(long ){200} \*\*\* \*\*\*'", log, re.S)
    assert not re.search("hf_x|sesame", log + str(raised.value))


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        (f"token {TOKEN}.", "token ***."),
        ("Authorization: Bearer abc.def is wrong", "Authorization: *** is wrong"),
        ("at https://me:sesame@example.com/a", "at https://***@example.com/a"),
        (
            "at https://example.com/a?X-Amz.Sig%2F=se'same&b=1 now",
            "at https://example.com/a*** now",
        ),
        ("at https://example.com?to=me@example.com&sig=sesame now", "at https://*** now"),
        ("Is it? Yes, a=b at https://example.com/a", "Is it? Yes, a=b at https://example.com/a"),
    ],
)
def test_each_kind_of_secret_is_redacted(text, redacted):
    assert redact_secrets(text) == redacted


def test_a_child_that_dies_leaves_its_stack():
    with pytest.raises(child.ChildError, match="the child process") as raised:
        child.call("os:abort")
    assert re.search(r'child\.py", line \d+ in iterate_here', read_log(raised.value))


def crash(error):
    def crashing_step(*_):
        raise error

    return crashing_step


def test_a_target_that_crashes_names_its_log(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "write_target", crash(RuntimeError("no memory")))
    record = build(tiny, tmp_path / "out", {"t": {"format": "gguf", "type": "f16"}})["targets"]["t"]
    assert "in crashing_step" in read_log(failed_checks(record)["build"])


def test_a_command_that_crashes_names_its_log(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("pipelines.planning.recipes.plan_recipes", crash(KeyError("odd")))
    result = CliRunner().invoke(cli.commands, ["plan", "anything"], catch_exceptions=False)
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert "in crashing_step" in read_log(result.stderr)
