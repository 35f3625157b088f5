"""A hub on loopback, which serves folders and notes each request."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches, self.requests = {}, {}, []
        self.gated, self.status = False, 200
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, name, folder, branch="main"):
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.commits[commit] = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.branches[name, branch] = self.branches[name, commit] = commit
        return commit

    def downloads(self):
        return sorted(
            path.rpartition("/")[2] for verb, path in self.requests if verb == "GET" and "/resolve/" in path
        )

    def api_calls(self):
        return sum(path.startswith("/api/models/") for _, path in self.requests)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append((self.command, path))
        listing = re.fullmatch(r"/api/models/(\w+/\w+)(?:/revision/(\w+))?", path)
        found = listing or re.fullmatch(r"/(\w+/\w+)/resolve/(\w+)/(.+)", path)
        if hub.status != 200:
            return self.answer(hub.status)
        if not found or (found[1], "main") not in hub.branches:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if not (commit := hub.branches.get((found[1], found[2] or "main"))):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if listing:
            info = {
                "id": found[1],
                "sha": commit,
                "siblings": [{"rfilename": x, "size": len(files[x])} for x in files],
            }
            return self.answer(200, body=json.dumps(info).encode())
        if hub.gated:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if (body := files.get(found[3])) is None:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body)

    do_HEAD = do_GET

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *args):
        pass
