"""A small Hugging Face Hub on loopback, for what the real one cannot be made to do: move a branch, stall, go away."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """`fetched` lists the files that were downloaded. While `flowing` is clear, weights stop half-way."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.gated, self.fetched = {}, set(), []
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def push(self, model, files):
        """Moves main to a new commit, and gives that."""
        files = {name: as_bytes(content) for name, content in files.items()}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.revisions.setdefault(model, {}).update({"main": (commit, files), commit: (commit, files)})
        return commit

    def variables(self, home):
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN": ""}

    def close(self):
        self.flowing.set()
        self.shutdown()
        self.server_close()


def as_bytes(content):
    return (
        content
        if isinstance(content, bytes)
        else (content if isinstance(content, str) else json.dumps(content)).encode()
    )


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)"
        if not (found := re.fullmatch(route, urlsplit(self.path).path)):
            return self.reply(404)
        model, action, revision, name = map(unquote, found.groups())
        if model not in self.server.revisions:
            return self.reply(401, X_Error_Code="RepoNotFound")
        if revision not in self.server.revisions[model]:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        commit, files = self.server.revisions[model][revision]
        if action == "revision":
            return self.reply(200, {"id": model, "sha": commit})
        if action == "tree":
            return self.reply(200, [{"type": "file", "path": n, "size": len(c), "oid": "0"} for n, c in files.items()])
        if model in self.server.gated:
            return self.reply(401, X_Error_Code="GatedRepo")
        if self.command == "GET":
            self.server.fetched.append(name)
        digest = hashlib.sha1(files[name]).hexdigest()
        self.reply(200, files[name], name.endswith(".safetensors"), X_Repo_Commit=commit, ETag=f'"{digest}"')

    do_HEAD = do_GET

    def reply(self, status, content=b"", may_stall=False, **headers):
        body = as_bytes(content)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            if may_stall:
                self.server.flowing.wait()
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *args):
        pass
