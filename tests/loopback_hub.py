"""A stand-in for the Hugging Face Hub on 127.0.0.1, with as much of its API as the real client needs here."""

import base64
import hashlib
import json
import re
import shutil
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

TOKEN = "hf_loopback_test_token"
USER = "tester"
API = re.compile(r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/([\w-]+))?(?:/([^/]+))?(?:/(.*))?")
RESOLVE = re.compile(r"/(datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


@dataclass
class Repo:
    folder: Path
    revision: str = "main"
    private: bool = False
    gated: bool = False
    writable: bool = True
    others: dict = field(default_factory=dict)  # Further revisions: a folder for each name.

    def at(self, revision):
        repos = [self, *(Repo(Path(folder), name) for name, folder in self.others.items())]
        return next((repo for repo in repos if revision in (repo.revision, repo.commit())), None)

    def files(self):
        return sorted(path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file())

    def oid(self, name):
        stat = (self.folder / name).stat()
        return hashlib.sha1(f"{self.folder / name} {stat.st_size} {stat.st_mtime_ns}".encode()).hexdigest()

    def commit(self):
        return hashlib.sha1("".join(map(self.oid, self.files())).encode()).hexdigest()

    def entry(self, name):
        kind = "file" if (self.folder / name).is_file() else "directory"
        return {"type": kind, "path": name, "oid": self.oid(name), "size": (self.folder / name).stat().st_size}


class LoopbackHub(ThreadingHTTPServer):
    """`serve` publishes a folder; `repos[kind, id]` holds what was pushed; `downloads` lists the files fetched.

    `faults` maps a piece of a path, such as "/commit/", to an HTTP status or to "drop", which hangs up. A list of
    them is used up, one for each request. `commits` lists the number of files in each commit.
    """

    daemon_threads = True

    def __init__(self, storage):
        super().__init__(("127.0.0.1", 0), Handler)
        self.storage, self.url = storage, f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.repos, self.downloads, self.faults, self.commits = {}, [], {}, []
        self.requests = []
        shutil.rmtree(self.storage, ignore_errors=True)

    def serve(self, repo_id, folder, kind="model", **options):
        self.repos[kind, repo_id] = Repo(Path(folder), **options)
        return self.repos[kind, repo_id]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content, status=200, code=None):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def refuse(self, status, code=None):
        self.reply({"error": code or "refused"}, status, code)

    def route(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.is_known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        path = urlsplit(self.path).path
        self.server.requests.append(path)
        if fault := next((fault for piece, fault in self.server.faults.items() if piece in path and fault), None):
            fault = fault.pop(0) if isinstance(fault, list) else fault
            return None if fault == "drop" else self.refuse(fault)
        if path == "/api/validate-yaml":
            return self.reply({})
        if path in ("/api/whoami-v2", "/api/repos/create") and not self.is_known:
            return self.refuse(401)
        if path == "/api/whoami-v2":
            return self.reply({"name": USER, "type": "user", "auth": {"accessToken": {"role": "write"}}})
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        if match := API.fullmatch(path):
            kind, repo_id, action, revision, name = match.groups()
        elif match := RESOLVE.fullmatch(path):
            kind, action, (repo_id, revision, name) = "dataset" if match[1] else "model", "resolve", match.groups()[1:]
        else:
            return self.refuse(404)
        if not (repo := self.server.repos.get((kind, repo_id))):
            return self.refuse(404, "RepoNotFound")
        if action == "auth-check":
            return self.reply({}) if self.is_known and repo.writable else self.refuse(403)
        if revision and not (repo := repo.at(unquote(revision))):
            return self.refuse(404, "RevisionNotFound")
        return getattr(self, (action or "revision").replace("-", "_"))(repo, repo_id, unquote(name or ""))

    do_GET = do_HEAD = do_POST = route

    def create(self, request):
        kind, repo_id = request.get("type") or "model", f"{request.get('organization') or USER}/{request['name']}"
        url = f"{self.server.url}/{'datasets/' * (kind == 'dataset')}{repo_id}"
        if (kind, repo_id) in self.server.repos:
            return self.reply({"url": url, "error": "You already created this repo"}, 409)
        (folder := self.server.storage / kind / repo_id).mkdir(parents=True)
        self.server.serve(
            repo_id, folder, kind, private=request.get("private") or request.get("visibility") == "private"
        )
        return self.reply({"url": url})

    def revision(self, repo, repo_id, _):
        siblings = [{"rfilename": name} for name in repo.files()]
        self.reply({"id": repo_id, "sha": repo.commit(), "private": repo.private, "siblings": siblings, "tags": []})

    def tree(self, repo, _, name):
        if not (repo.folder / name).is_dir():
            return self.refuse(404, "EntryNotFound")
        paths = (repo.folder / name).glob("**/*" if "recursive=true" in self.path.lower() else "*")
        return self.reply([repo.entry(path.relative_to(repo.folder).as_posix()) for path in sorted(paths)])

    def paths_info(self, repo, *_):
        names = [unquote(pair[6:].replace("+", " ")) for pair in self.body.decode().split("&") if pair[:6] == "paths="]
        self.reply([repo.entry(name) for name in names if (repo.folder / name).exists()])

    def resolve(self, repo, _, name):
        if repo.gated:
            return self.refuse(403, "GatedRepo")
        if not (path := repo.folder / name).is_file():
            return self.refuse(404, "EntryNotFound")
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        size = path.stat().st_size
        start, end = (int(span[1]), min(size, int(span[2] or size) + 1)) if span else (0, size)
        self.send_response(206 if span else 200)
        self.send_header("X-Repo-Commit", repo.commit())
        self.send_header("ETag", f'"{repo.oid(name)}"')
        self.send_header("Content-Length", end - start)
        if span:
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
        self.end_headers()
        if self.command == "GET":
            self.server.downloads.append(name)
            with path.open("rb") as file:
                end > start and self.connection.sendfile(file, start, end - start)
        return None

    def preupload(self, *_):
        files = json.loads(self.body)["files"]
        self.reply(
            {"files": [{"path": each["path"], "uploadMode": "regular", "shouldIgnore": False} for each in files]}
        )

    def commit(self, repo, repo_id, _):
        if not (self.is_known and repo.writable):
            return self.refuse(403)
        self.server.commits.append(len(self.body.splitlines()) - 1)
        for operation in map(json.loads, self.body.splitlines()):
            if operation["key"] == "file":
                (path := repo.folder / operation["value"]["path"]).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(base64.b64decode(operation["value"]["content"]))
            elif operation["key"] == "deletedFile":
                (repo.folder / operation["value"]["path"]).unlink()
        url = f"{self.server.url}/{repo_id}/commit/{repo.commit()}"
        return self.reply({"commitUrl": url, "commitOid": repo.commit()})
