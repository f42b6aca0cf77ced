"""The real huggingface_hub client downloads from a mock Hub on the loopback interface."""

import hashlib
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from pipelines.inputs.hub import fetch_text
from tests.support.checkpoints import TEXTS, make_checkpoint
from tests.support.command import quantkiln

COMMIT, TOKEN = "c0" * 20, "hf_a_token_for_tests"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.do_HEAD()
        if self.path.endswith(".safetensors") and "Range" not in self.headers:
            self.server.weights_sent += 1
        broken = self.server.truncates_weights and self.path.endswith(".safetensors")
        self.wfile.write(b"" if broken and "Range" not in self.headers else body)

    def do_HEAD(self):
        files, name = self.server.files, self.path.split("/resolve/")[-1].partition("/")[2]
        status, error, body = 200, "", b""
        if self.server.overloaded:
            status = 503
        elif "/me/model" not in self.path:
            status, error = 404, "RepoNotFound"
        elif "/tree/" in self.path:
            listed = [{"path": path, "size": len(data)} for path, data in files.items()]
            body = json.dumps(
                [{"type": "file", "oid": COMMIT} | entry for entry in listed]
            ).encode()
        elif self.path.startswith("/api/"):
            siblings = [{"rfilename": file} for file in files]
            body = json.dumps({"id": "me/model", "sha": COMMIT, "siblings": siblings}).encode()
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            status, error = 401, "GatedRepo"
        else:
            self.server.fetched.add(name)
            body = files[name]
            if byte_range := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
                status, body = 206, body[int(byte_range[1]) : int(byte_range[2]) + 1]
        self.send_response(status)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        for key, value in (headers | {"X-Error-Code": error, "Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in tiny.iterdir()}
        server.needed, server.fetched = set(server.files), set()
        server.weights_sent, server.truncates_weights, server.overloaded = 0, False, False
        server.files |= dict.fromkeys(
            ["original/model.pth", "pytorch_model.bin", "modeling.py"], b""
        )
        server.files["a.txt"] = (TEXTS / "prose.txt").read_bytes()
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def build_from(hub, folder, source="me/model", token=TOKEN, more="", command="build"):
    (folder / "r.yaml").write_text(
        f"source: {source}\ntargets: {{t: {{format: gguf, type: f16}}}}\n{more}", "utf-8"
    )
    address = f"http://127.0.0.1:{hub.server_port}"
    flags = [] if more else ["--no-validate"]
    return quantkiln(
        command,
        "r.yaml",
        *flags,
        cwd=folder,
        HF_ENDPOINT=address,
        HF_HOME=folder / "hf",
        HF_TOKEN=token,
    )


def test_only_needed_files_are_fetched_and_later_builds_work_offline(hub, tmp_path):
    result = build_from(
        hub, tmp_path, more="validation: {text: 'hf://datasets/me/model/a.txt', samples: 1}"
    )
    manifest = (tmp_path / "artifacts" / "r" / "manifest.json").read_text("utf-8")
    assert result.returncode == 0, result.stderr
    assert hub.fetched == hub.needed | {"a.txt"}
    assert json.loads(manifest)["source"]["revision"] == COMMIT
    assert TOKEN not in manifest + result.stdout + result.stderr

    hub.overloaded = True
    assert build_from(hub, tmp_path).returncode == 0
    hub.shutdown()
    hub.server_close()
    assert build_from(hub, tmp_path).returncode == 0
    unreachable = build_from(hub, tmp_path, source="me/another")
    assert unreachable.returncode == 2
    assert "set HF_ENDPOINT to a mirror" in unreachable.stderr


def test_an_unsupported_model_is_refused_before_its_weights(hub, tmp_path):
    hub.files["config.json"] = b'{"model_type": "gpt2"}'
    assert build_from(hub, tmp_path).returncode == 2
    assert hub.fetched == {"config.json"}


def test_plan_reads_the_headers_and_fetches_no_weights(hub, tmp_path):
    result = build_from(hub, tmp_path, "https://huggingface.co/me/model/tree/main", command="plan")
    assert (result.returncode, hub.weights_sent) == (0, 0)
    assert "15 F16" in result.stdout
    assert "download 429.3 kB" in result.stdout


def test_a_wrong_shape_is_refused_before_the_weights(hub, tmp_path):
    config = json.loads(hub.files["config.json"]) | {"intermediate_size": 96}
    hub.files["config.json"] = json.dumps(config).encode()
    result = build_from(hub, tmp_path)
    assert (result.returncode, hub.weights_sent) == (2, 0)
    assert "has shape [128, 64], but config.json implies [96, 64]" in result.stderr


def test_a_broken_download_is_explained_and_can_be_repeated(hub, tmp_path):
    hub.truncates_weights = True
    result = build_from(hub, tmp_path)
    assert result.returncode == 1
    assert "broke off" in result.stderr
    assert not (tmp_path / "artifacts").exists()
    hub.truncates_weights = False
    assert build_from(hub, tmp_path).returncode == 0


@pytest.mark.parametrize(
    ("source", "advice"), [("me/model", "Accept its licence"), ("me/typo", "Check the spelling")]
)
def test_a_gated_or_missing_model_says_what_to_do(hub, tmp_path, source, advice):
    result = build_from(hub, tmp_path, source, token="")
    assert result.returncode == 2
    assert advice in result.stderr


def test_predictors_are_fetched_for_a_build_and_not_for_a_plan(hub, tmp_path):
    make_checkpoint(tmp_path / "relu", "llama2", config={"hidden_act": "relu"}, ffn=1024)
    state = io.BytesIO()
    torch.save({"fc1.weight": torch.ones(40, 64), "fc2.weight": torch.ones(1024, 40)}, state)
    hub.files = dict.fromkeys(["model_0.pt", "model_1.pt", "train.py"], state.getvalue())
    target = {"format": "powerinfer", "type": "Q4_0", "predictors": "https://hf.co/me/model"}
    recipe = {"source": "relu", "targets": {"t": target}, "calibration": {"samples": 1}}
    (tmp_path / "r.yaml").write_text(json.dumps(recipe), "utf-8")
    variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": tmp_path / "hf"}
    for command, fetched in (("plan", set()), ("build", {"model_0.pt", "model_1.pt"})):
        flags = ("r.yaml", "--no-validate")
        result = quantkiln(command, *flags, cwd=tmp_path, HF_TOKEN=TOKEN, **variables)
        assert (result.returncode, hub.fetched) == (0, fetched), result.stderr
    record = json.loads((tmp_path / "artifacts/r/manifest.json").read_bytes())["targets"]["t"]
    assert (record["predictors"]["revision"], record["tensors"]["0.fc2"]) == (COMMIT, "F16")
    hub.overloaded = True
    assert "t is up to date" in quantkiln("build", *flags, cwd=tmp_path, **variables).stderr


@pytest.mark.parametrize(
    ("place", "revision"),
    [("", None), ("@v2", "v2"), ("@refs/convert/parquet", "refs/convert/parquet")],
)
def test_a_data_sets_address_may_name_any_revision(monkeypatch, place, revision):
    calls = []
    monkeypatch.setattr(
        "pipelines.inputs.hub.hf_hub_download",
        lambda *a, **k: calls.append((*a, k["revision"])) or "t",
    )
    fetch_text(f"hf://datasets/me/texts{place}/train/0.parquet")
    assert calls == [("me/texts", "train/0.parquet", revision)]
