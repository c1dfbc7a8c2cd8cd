"""A stand-in for the Hugging Face Hub on loopback, which takes a model's files in a commit."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

TOKEN, USER = "hf_dummy", "tester"
COMMIT = "0" * 40


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = self.answer(urlsplit(self.path).path.strip("/").split("/")[1:], body)
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST  # noqa: N815

    def answer(self, path, body):
        if path == ["validate-yaml"]:
            return 200, {}
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid token"}
        if path == ["repos", "create"]:
            return self.create(json.loads(body))
        name, action = "/".join(path[1:3]), path[3:4]
        if (repo := self.server.repos.get(name)) is None:
            return 404, {"error": "Not found"}
        if action == ["tree"]:
            return 200, [{"type": "file", "path": p, "size": 1, "oid": COMMIT} for p in repo.files]
        if action == ["preupload"]:
            usual = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [file | usual for file in json.loads(body)["files"]]}
        if action == ["commit"]:
            return self.commit(name, map(json.loads, body.splitlines()))
        return 200, {"id": name, "private": repo.private, "sha": COMMIT}

    def create(self, asked):
        name = f"{asked['organization'] or USER}/{asked['name']}"
        status = 409 if name in self.server.repos else 200
        private = asked.get("private") or asked.get("visibility") == "private"
        self.server.repos.setdefault(name, SimpleNamespace(private=private, files={}, commits=0))
        return status, {"url": f"{self.server.url}/{name}"}

    def commit(self, name, lines):
        if self.server.is_full:
            return 403, {"error": "The storage limit is reached"}
        repo = self.server.repos[name]
        repo.commits += 1
        for line in lines:
            if line["key"] == "file":
                repo.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del repo.files[line["value"]["path"]]
        return 200, {"commitUrl": f"{self.server.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT}

    def log_message(self, *arguments):
        pass


@contextmanager
def serving_hub(monkeypatch):
    """This process and its children then know no other Hub, and no other token."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.is_full = {}, False
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", "no-token")
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def download(repo, folder):
    folder.mkdir()
    for name, content in repo.files.items():
        (folder / name).write_bytes(content)
    return folder
