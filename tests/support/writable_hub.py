"""A Hub on loopback that takes commits, with faults to inject."""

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
LEAST_IN_LFS = 50_000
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
METADATA = {
    "license": r"apache-2\.0|mit|other",
    "license_name": r"[a-z0-9.-]+",
    "language": r"[a-z]{2,3}|code|multilingual",
}
# Faults other than a status: the connection closes before the request is carried out, or after.
DROP, DROP_AFTER = "drop", "drop after"


@dataclass
class Refusal:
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
    return hashlib.sha256(content).hexdigest() if len(content) >= LEAST_IN_LFS else git_id(content)


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        hub, line = self.server, f"{self.command} {unquote(urlsplit(self.path).path)}"
        self.body, self.extra = self.rfile.read(int(self.headers["Content-Length"] or 0)), {}
        matches = ((name, re.fullmatch(route, line)) for name, route in ROUTES.items())
        route, found = next((match for match in matches if match[1]), (None, None))
        if not route:
            return self.reply(404, {"error": "no such route"})
        places = found.groupdict()
        with hub.lock:
            hub.requests.append(route)
            fault = hub.faults[route].pop(0) if hub.faults.get(route) else None
            fault = fault() if callable(fault) else fault
            if fault == DROP:
                return None
            if isinstance(fault, int):
                return self.reply(fault, b"<html>A proxy's page</html>")
            if isinstance(fault, Refusal):
                self.extra |= fault.headers
                return self.reply(fault.status, fault.body)
            reading = route in ("info", "refs", "tree", "resolve", "put")
            if not reading and self.headers["Authorization"] != f"Bearer {TOKEN}":
                return self.reply(401, {"error": "Invalid credentials in Authorization header"})
            if "repo" in places:
                self.repo_id = places.pop("repo")
                if self.repo_id not in hub.repos:
                    self.extra["X-Error-Code"] = "RepoNotFound"
                    return self.reply(404, {"error": "Repository not found"})
                if not reading and not self.repo_id.startswith("me/"):
                    return self.reply(403, {"error": "Forbidden"})
                self.repo = hub.repos[self.repo_id]
            status, value = getattr(self, route)(**places)
        return None if fault == DROP_AFTER else self.reply(status, value)

    do_GET = do_HEAD = do_POST = do_PUT = answer  # noqa: N815

    def reply(self, status, value):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for key, text in (self.extra | {"Content-Length": len(body)}).items():
            self.send_header(key, text)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        if asked["organization"] != "me":
            return 403, {"error": "Forbidden"}
        status = 409 if name in self.server.repos else 200
        self.server.repos.setdefault(name, Repo(asked.get("visibility") == "private"))
        return status, {"url": f"{self.server.address}/{name}"}

    def validate(self):
        front = yaml.safe_load(json.loads(self.body)["content"].split("---\n")[1])
        errors = [
            {"message": f'"{key}" with value "{value}" is not valid'}
            for key, pattern in METADATA.items()
            for value in (
                front.get(key, []) if key == "language" else filter(None, [front.get(key)])
            )
            if not re.fullmatch(pattern, value)
        ]
        return (400, {"errors": errors}) if errors else (200, {})

    def access(self):
        return 200, b"OK"

    def info(self):
        if "/revision/" in self.path and not self.repo.has_main:
            self.extra["X-Error-Code"] = "RevisionNotFound"
            return 404, {}
        siblings = [{"rfilename": f["path"], "blobId": f["oid"], **f} for f in self.tree()[1]]
        about = {"id": self.repo_id, "sha": self.repo.sha, "private": self.repo.private}
        return 200, about | {"siblings": siblings}

    def refs(self):
        return 200, {"branches": [{"name": "main", "targetCommit": self.repo.sha}]}

    def tree(self):
        def entry(path, content):
            plain = {"type": "file", "path": path, "size": len(content), "oid": git_id(content)}
            lfs = dict.fromkeys(("sha256", "oid"), content_id(content))
            lfs |= {"size": len(content), "pointerSize": 130}
            return plain | ({"lfs": lfs, "oid": "0" * 40} if len(content) >= LEAST_IN_LFS else {})

        return 200, [entry(*file) for file in self.repo.files.items()]

    def preupload(self):
        asked = json.loads(self.body)
        ignored = asked.get("gitIgnore", self.repo.files.get(".gitignore", b"").decode()).split()

        def mode(file):
            how = "lfs" if file["size"] >= LEAST_IN_LFS else "regular"
            return {
                "path": file["path"],
                "uploadMode": how,
                "shouldIgnore": file["path"] in ignored,
            }

        return 200, {"files": list(map(mode, asked["files"]))}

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
            self.extra["X-Error-Code"] = "EntryNotFound"
            return 404, {}
        content = self.repo.files[path]
        self.extra |= {"X-Repo-Commit": self.repo.sha, "ETag": content_id(content)}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return 206, content[int(wanted[1]) : int(wanted[2]) + 1]
        return 200, content


@contextmanager
def writable_hub():
    """`faults` has, for a route, what its next requests meet: None, a status, a `Refusal`, a
    drop, or a function that gives one of those."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.address, hub.lock = f"http://127.0.0.1:{hub.server_port}", threading.Lock()
        hub.repos, hub.stored, hub.faults, hub.requests, hub.received = {}, {}, {}, [], []
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
