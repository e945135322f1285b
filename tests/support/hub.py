"""A small Hugging Face hub on loopback, for the real hub client to download from."""

import hashlib
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SHAPES = Path(__file__).parents[2] / "examples/shapes"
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
    if name == "config.json":
        return (SHAPES / "tiny/config.json").read_bytes()
    return INDEX if name.endswith("index.json") else name.encode()


def model_files(shape="tiny", **changes):
    """Returns a repository whose config.json is a shape with some changes, and whose weights are not real."""
    config = json.loads((SHAPES / shape / "config.json").read_bytes()) | changes
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": b"{}",
        "model.safetensors": b"weights",
    }


def _exl2_file():
    header = json.dumps({"lm_head.q_invperm": {"dtype": "I32", "shape": [1], "data_offsets": [0, 4]}})
    return len(header).to_bytes(8, "little") + header.encode() + bytes(4)


_MLX = {"group_size": 64, "bits": 4}  # mlx-lm writes this under two keys.
# The repositories that gpuloom cannot serve, each with words that its refusal has.
UNSERVABLE = {
    "owner/unknown": (model_files(model_type="mamba"), "cannot run model_type 'mamba'"),
    "owner/only-gguf": ({"README.md": b"", "Q4_K_M/model.gguf": b"GGUF"}, "model.gguf is cut short"),
    "owner/exl2": (model_files(quantization_config={"quant_method": "exl2"}), "EXL2"),
    "owner/old-exl2": (
        {"config.json": content_of("config.json"), "output.safetensors": _exl2_file()},
        "EXL2",
    ),
    "owner/mlx": (model_files(quantization=_MLX, quantization_config=_MLX), "MLX"),
    "owner/bnb": (model_files(quantization_config={"quant_method": "bitsandbytes"}), "bitsandbytes"),
    "owner/modelopt": (
        model_files() | {"hf_quant_config.json": b'{"quantization": {"quant_algo": "W4A8_AWQ"}}'},
        "W4A8_AWQ",
    ),
    "owner/native": ({"params.json": b"{}", "consolidated.safetensors": b"weights"}, "own format"),
    "owner/tekken": (
        {"config.json": content_of("config.json"), "tekken.json": b"{}", "model.safetensors": b"weights"},
        "neither tokenizer.json",
    ),
}
# A repository is a list of names, whose files hold `content_of` them, or a dictionary of contents.
REPOSITORIES |= {name: files for name, (files, _) in UNSERVABLE.items()}
REPOSITORIES["owner/large"] = model_files("Qwen3.8-27B")


def weights_fetched(hub):
    return [name for name in hub.fetched if name.endswith((".safetensors", ".bin", ".gguf"))]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.server.credentials.add(self.headers["Authorization"])
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        repository, action = "/".join(parts[:2]), parts[2:3]
        files = REPOSITORIES.get(repository)
        if isinstance(files, list):
            files = {name: content_of(name) for name in files}
        if files is None:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif parts[-1] == "forbidden.bin":
            self.answer(403, b"", {"X-Error-Message": f"No access for {self.headers['Authorization']}"})
        elif parts[-1] == "endless.bin" and self.command == "GET":
            self.drip()
        elif action == ["resolve"]:
            self.send_file("/".join(parts[4:]), files)
        elif action == ["tree"]:
            tree = [
                {"type": "file", "path": n, "size": len(data), "oid": COMMIT} for n, data in files.items()
            ]
            self.answer(200, json.dumps(tree).encode())
        else:
            siblings = [{"rfilename": name} for name in files]
            self.answer(200, json.dumps({"id": repository, "sha": COMMIT, "siblings": siblings}).encode())

    def do_HEAD(self):
        self.do_GET()

    def send_file(self, name, files):
        if name not in files:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
            return
        if self.command == "GET" and "Range" not in self.headers:
            self.server.fetched.append(name)
        first, _, last = self.headers.get("Range", "").removeprefix("bytes=").partition("-")
        if last and self.server.serves_ranges:
            self.server.range_bytes += len(content := files[name][int(first) : int(last) + 1])
            self.answer(206, content)
        else:
            self.answer(200, files[name])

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
        server.fetched = []  # the files that were asked for in full
        server.serves_ranges, server.range_bytes = True, 0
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
