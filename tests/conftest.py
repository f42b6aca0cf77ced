import os
import shutil
import signal
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

import converters  # noqa: F401  (switches usage reporting off before any engine is imported)
from converters import child
from converters.powerinfer.library import SETTING
from pipelines.inputs import hub_client
from pipelines.store.cache import cache_folder
from tests.support.checkpoints import make_checkpoint
from tests.support.writable_hub import TOKEN, writable_hub

# These tests give the same results on a machine with a GPU. `tests/gpu` runs without this file.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Turn a skip into a failure in CI, which has all that the tests need except PowerInfer."""
    report = yield
    if report.skipped and os.environ.get("CI") and SETTING not in report.longrepr[2]:
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Give the tests an empty Quantkiln cache, and keep the user's downloads."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Return an empty cache, for a test that patches or observes work that would be cached."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path.with_name(f"{tmp_path.name}-cache")))
    return cache_folder(None)


@pytest.fixture(scope="module")
def no_children():
    """Run exporters and engines in this process: each child takes seconds to import them."""

    def stream(function, *arguments):
        try:
            yield from child.iterate_here(function, arguments)
        except Exception as error:
            raise child.ChildError(child.error_summary(error)) from error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(child, "iterate", stream)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Return the folder of a tiny Llama. All tests share it, so none may change it."""
    folder = tmp_path_factory.mktemp("tiny")
    make_checkpoint(folder)
    return folder


@pytest.fixture
def folder(tiny, tmp_path):
    """Return a copy of the tiny Llama that a test may change."""
    return shutil.copytree(tiny, tmp_path / "a model é")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Point huggingface_hub at a mock Hub. Sleeps are recorded in `hub.waits`, and skipped."""
    with writable_hub() as hub:
        hub.waits = []
        clock = SimpleNamespace(sleep=hub.waits.append, time=time.time)
        monkeypatch.setattr(hub_client, "time", clock)
        monkeypatch.setattr(huggingface_hub.utils._http, "time", clock)
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.address)
        for name, value in {
            "ENDPOINT": hub.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_CACHE": str(tmp_path / "downloads"),
            "HF_TOKEN_PATH": str(tmp_path / "no token"),
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield hub


@pytest.fixture
def no_shortlist(monkeypatch):
    """Make the CPU run GPTQ's column loop under every candidate, as a GPU does."""
    monkeypatch.setattr("quantizers.qtypes.error_feedback.SHORTLIST", 1000)
