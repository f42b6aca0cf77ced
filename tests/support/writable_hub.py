"""This is a mock Hugging Face Hub on loopback. It accepts commits, and can inject faults."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

TOKEN, SIGNATURE = "hf_a_token_that_can_write", "a-signature-for-uploads"
MIN_LFS_BYTES = 50_000
REPO = r"(?P<repo>[\w.-]+/[\w.-]+)"
ROUTES = {
    "create": "POST /api/repos/create",
    "validate": "POST /api/validate-yaml",
    "access": f"GET /api/models/{REPO}/auth-check/write",
    "info": f"GET /api/models/{REPO}(/revision/\\w+)?",
    "refs": f"GET /api/models/{REPO}/refs",
    "tree": f"GET /api/models/{REPO}/tree/\\w+",
    "preupload": f"POST /api/models/{REPO}/preupload/main",
    "batch": f"POST /{REPO}\\.git/info/lfs/objects/batch",
    "put": "PUT /storage/(?P<oid>\\w+)",
    "commit": f"POST /api/models/{REPO}/commit/main",
    "resolve": f"(GET|HEAD) /{REPO}/resolve/\\w+/(?P<path>.+)",
}
VALID_METADATA = {
    "license": r"apache-2\.0|mit|other",
    "license_name": r"[a-z0-9.-]+",
    "language": r"[a-z]{2,3}|code|multilingual",
}
# These faults close the connection, before or after the request has been carried out.
DROP, DROP_AFTER = "drop", "drop after"


@dataclass
class ErrorResponse:
    status: int
    body: dict = field(default_factory=dict)
    headers: dict = field(default_factory=dict)


@dataclass
class Repo:
    private: bool = False
    commits: list = field(default_factory=lambda: [{".gitattributes": b"*.gguf filter=lfs\n"}])
    has_main: bool = True

    @property
    def files(self):
        return self.commits[-1]

    @property
    def sha(self):
        return f"{len(self.commits):040x}"


def git_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def content_id(content):
    return hashlib.sha256(content).hexdigest() if len(content) >= MIN_LFS_BYTES else git_id(content)


class Handler(BaseHTTPRequestHandler):
    def dispatch(self):
        """Answer with the route's next fault, or else by the method of the route's name."""
        hub, line = self.server, f"{self.command} {unquote(urlsplit(self.path).path)}"
        self.body, self.extra_headers = (
            self.rfile.read(int(self.headers["Content-Length"] or 0)),
            {},
        )
        matches = ((name, re.fullmatch(route, line)) for name, route in ROUTES.items())
        route, route_match = next((match for match in matches if match[1]), (None, None))
        if not route:
            return self.reply(404, {"error": "no such route"})
        parameters = route_match.groupdict()
        with hub.lock:
            hub.requests.append(route)
            fault = hub.faults[route].pop(0) if hub.faults.get(route) else None
            fault = fault() if callable(fault) else fault
            if fault == DROP:
                return None
            if isinstance(fault, int):
                return self.reply(fault, b"<html>A proxy's page</html>")
            if isinstance(fault, ErrorResponse):
                self.extra_headers |= fault.headers
                return self.reply(fault.status, fault.body)
            is_public_route = route in ("info", "refs", "tree", "resolve", "put")
            if not is_public_route and self.headers["Authorization"] != f"Bearer {TOKEN}":
                return self.reply(401, {"error": "Invalid credentials in Authorization header"})
            if "repo" in parameters:
                self.repo_id = parameters.pop("repo")
                if self.repo_id not in hub.repos:
                    self.extra_headers["X-Error-Code"] = "RepoNotFound"
                    return self.reply(404, {"error": "Repository not route_match"})
                if not is_public_route and not self.repo_id.startswith("me/"):
                    return self.reply(403, {"error": "Forbidden"})
                self.repo = hub.repos[self.repo_id]
            status, value = getattr(self, route)(**parameters)
        return None if fault == DROP_AFTER else self.reply(status, value)

    do_GET = do_HEAD = do_POST = do_PUT = dispatch  # noqa: N815

    def reply(self, status, value):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for key, text in (self.extra_headers | {"Content-Length": len(body)}).items():
            self.send_header(key, text)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass

    def create(self):
        request = json.loads(self.body)
        name = f"{request['organization']}/{request['name']}"
        if request["organization"] != "me":
            return 403, {"error": "Forbidden"}
        status = 409 if name in self.server.repos else 200
        self.server.repos.setdefault(name, Repo(request.get("visibility") == "private"))
        return status, {"url": f"{self.server.address}/{name}"}

    def validate(self):
        front_matter = yaml.safe_load(json.loads(self.body)["content"].split("---\n")[1])
        errors = [
            {"message": f'"{key}" with value "{value}" is not valid'}
            for key, pattern in VALID_METADATA.items()
            for value in (
                front_matter.get(key, [])
                if key == "language"
                else filter(None, [front_matter.get(key)])
            )
            if not re.fullmatch(pattern, value)
        ]
        return (400, {"errors": errors}) if errors else (200, {})

    def access(self):
        return 200, b"OK"

    def info(self):
        if "/revision/" in self.path and not self.repo.has_main:
            self.extra_headers["X-Error-Code"] = "RevisionNotFound"
            return 404, {}
        siblings = [{"rfilename": f["path"], "blobId": f["oid"], **f} for f in self.tree()[1]]
        summary = {"id": self.repo_id, "sha": self.repo.sha, "private": self.repo.private}
        return 200, summary | {"siblings": siblings}

    def refs(self):
        return 200, {"branches": [{"name": "main", "targetCommit": self.repo.sha}]}

    def tree(self):
        def entry(path, content):
            fields = {"type": "file", "path": path, "size": len(content), "oid": git_id(content)}
            lfs = dict.fromkeys(("sha256", "oid"), content_id(content))
            lfs |= {"size": len(content), "pointerSize": 130}
            return fields | ({"lfs": lfs, "oid": "0" * 40} if len(content) >= MIN_LFS_BYTES else {})

        return 200, [entry(*file) for file in self.repo.files.items()]

    def preupload(self):
        request = json.loads(self.body)
        ignored = request.get("gitIgnore", self.repo.files.get(".gitignore", b"").decode()).split()

        def mode(file):
            upload_mode = "lfs" if file["size"] >= MIN_LFS_BYTES else "regular"
            return {
                "path": file["path"],
                "uploadMode": upload_mode,
                "shouldIgnore": file["path"] in ignored,
            }

        return 200, {"files": list(map(mode, request["files"]))}

    def batch(self):
        def action(oid):
            href = f"{self.server.address}/storage/{oid}?signature={SIGNATURE}"
            return {} if oid in self.server.stored else {"actions": {"upload": {"href": href}}}

        return 200, {"objects": [o | action(o["oid"]) for o in json.loads(self.body)["objects"]]}

    def put(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            return 400, {}
        self.server.stored[oid] = self.body
        self.server.received.append(oid)
        return 200, {}

    def commit(self):
        files = dict(self.repo.files)
        for line in map(json.loads, self.body.splitlines()):
            match line["key"], line["value"]:
                case "header", value if value.get("parentCommit", self.repo.sha) != self.repo.sha:
                    return 412, {"error": "A commit has happened since"}
                case "file", value:
                    files[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile", value:
                    files[value["path"]] = self.server.stored[value["oid"]]
                case "deletedFile", value:
                    del files[value["path"]]
        self.repo.commits.append(files)
        address = f"{self.server.address}/{self.repo_id}/commit/{self.repo.sha}"
        return 200, {"commitUrl": address, "commitOid": self.repo.sha}

    def resolve(self, path):
        if path not in self.repo.files:
            self.extra_headers["X-Error-Code"] = "EntryNotFound"
            return 404, {}
        content = self.repo.files[path]
        self.extra_headers |= {"X-Repo-Commit": self.repo.sha, "ETag": content_id(content)}
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return 206, content[int(byte_range[1]) : int(byte_range[2]) + 1]
        return 200, content


@contextmanager
def writable_hub():
    """Run the mock Hub.

    `hub.faults[route]` lists what the route's next requests get: None, a status, an
    `ErrorResponse`, `DROP`, `DROP_AFTER`, or a function that returns one of those. `hub.requests`
    records the routes that were called, and `hub.received` the ids of the uploaded LFS files.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.address, hub.lock = f"http://127.0.0.1:{hub.server_port}", threading.Lock()
        hub.repos, hub.stored, hub.faults, hub.requests, hub.received = {}, {}, {}, [], []
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
