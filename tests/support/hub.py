"""A small Hugging Face hub on loopback, for the real hub client to download from."""

import hashlib
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = json.dumps({"weight_map": dict(enumerate(SHARDS))}).encode()
TEXT_FILES = ["config.json", "tokenizer.json"]
CLUTTER = ["README.md", "onnx/model.onnx", "original/consolidated.00.pth", "training_args.bin", "modeling.py"]
REPOSITORIES = {
    "owner/sharded": [
        *TEXT_FILES,
        *SHARDS,
        *CLUTTER,
        "model.safetensors.index.json",
        "consolidated.safetensors",
        "pytorch_model.bin",
    ],
    "owner/pickled": [*TEXT_FILES, *CLUTTER, "pytorch_model.bin"],
    "owner/gguf": [*TEXT_FILES, "model.gguf"],
    "owner/endless": [*TEXT_FILES, "endless.bin"],
    "owner/broken": [*TEXT_FILES, "forbidden.bin"],
}


def content_of(name):
    return INDEX if name.endswith("index.json") else name.encode()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.server.credentials.add(self.headers["Authorization"])
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        repository, action = "/".join(parts[:2]), parts[2:3]
        names = REPOSITORIES.get(repository)
        if names is None:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif parts[-1] == "forbidden.bin":
            self.answer(403, b"", {"X-Error-Message": f"No access for {self.headers['Authorization']}"})
        elif parts[-1] == "endless.bin" and self.command == "GET":
            self.drip()
        elif action == ["resolve"]:
            self.answer(200, content_of("/".join(parts[4:])))
        elif action == ["tree"]:
            files = [{"type": "file", "path": n, "size": len(content_of(n)), "oid": COMMIT} for n in names]
            self.answer(200, json.dumps(files).encode())
        else:
            siblings = [{"rfilename": name} for name in names]
            self.answer(200, json.dumps({"id": repository, "sha": COMMIT, "siblings": siblings}).encode())

    def do_HEAD(self):
        self.do_GET()

    def drip(self):
        """Sends a byte now and then, for as long as the client stays."""
        self.send_response(200)
        self.end_headers()
        self.server.dripping.set()
        try:
            while True:
                self.wfile.write(b"x")
                time.sleep(0.02)
        except OSError:
            self.server.dripping.clear()

    def answer(self, status, content, headers=None):
        self.send_response(status)
        etag = hashlib.sha1(content).hexdigest()
        usual = {"Content-Length": len(content), "ETag": f'"{etag}"', "X-Repo-Commit": COMMIT}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def running_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = 0
        server.credentials = set()
        server.dripping = threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def hub_environment(hub, home):
    """Returns variables that point the hub client at `hub`, with an empty cache and no token."""
    return {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(home),
        "HF_HUB_OFFLINE": "0",
        "HF_TOKEN": "",
        "no_proxy": "127.0.0.1",
    }
