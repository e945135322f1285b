"""A real `gpuloom serve` process on a free loopback port."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import yaml

from tests.support.fork_server import FOLDER_VARIABLE

if TYPE_CHECKING:
    import openai

CHECKOUT = Path(__file__).resolve().parents[2]
GPULOOM = (sys.executable, "-m", "daemon")
FORKING_GPULOOM = (sys.executable, "-m", "tests.support.forking_daemon")
STOP_TIMEOUT_S = 20


class DaemonError(Exception):
    """The daemon did not start."""


@dataclass
class Daemon:
    url: str
    """Without /v1."""
    process: "subprocess.Popen[bytes]"
    keys_file: Path
    log_file: Path

    @property
    def api_key(self) -> str:
        return self._key("api_key")

    @property
    def admin_key(self) -> str:
        return self._key("admin_key")

    def _key(self, name: str) -> str:
        if not self.keys_file.exists():
            return "auth-is-disabled"
        value = yaml.safe_load(self.keys_file.read_bytes())[name]
        return str(value[0] if isinstance(value, list) else value)

    def child_processes(self) -> list[psutil.Process]:
        """Its children, and the workers that were forked for it: those lead a session in its folder."""
        folder, found = str(self.log_file.parent.resolve()), psutil.Process(self.process.pid).children()
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error, ProcessLookupError):
                if os.getsid(process.pid) == process.pid and process.cwd() == folder and process not in found:
                    found.append(process)
        return found

    def log(self) -> str:
        return self.log_file.read_text(encoding="utf-8", errors="replace")

    def request(self, path: str, body: object = None, *, timeout_s: float = 120) -> Any:
        """GET `path`, or POST `body` to it, with the admin key. An error status raises HTTPError."""
        headers = {"Authorization": f"Bearer {self.admin_key}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        with _open(urllib.request.Request(self.url + path, data, headers), timeout_s) as response:
            return json.load(response)

    @contextmanager
    def reconfiguring(self) -> Iterator[Callable[..., None]]:
        """Yields a function that changes keys of the config, by section. The original is put back."""
        file = self.log_file.with_name("config.yml")
        original = yaml.safe_load(file.read_text())

        def configure(**sections: dict[str, object]) -> None:
            changed = {name: original.get(name, {}) | keys for name, keys in sections.items()}
            draft = file.with_suffix(".draft")
            draft.write_text(yaml.safe_dump(original | changed))
            draft.replace(file)
            self.request("/v1/config/reload", {})

        yield configure
        configure()

    def status(self) -> Any:
        return self.request("/v1/status")

    def client(self) -> "openai.OpenAI":
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.api_key, max_retries=0, timeout=300)

    def wait_listening(self, timeout_s: float = 60) -> None:
        self._wait("open its port", timeout_s, wanted_status=None)

    def wait_ready(self, timeout_s: float = 300) -> None:
        self._wait("become ready", timeout_s, wanted_status=200)

    def _wait(self, goal: str, timeout_s: float, wanted_status: int | None) -> None:
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            status = self._ready_status()
            if status is not None and wanted_status in (None, status):
                return
            if self.process.poll() is not None:
                raise DaemonError(f"the daemon exited with {self.process.returncode}:\n{self.log()}")
            if status is not None and any(model["state"] == "failed" for model in self._models()):
                raise DaemonError(f"a model failed to load:\n{self.log()}")
            time.sleep(0.05)
        raise DaemonError(f"the daemon did not {goal} in {timeout_s} s:\n{self.log()}")

    def _ready_status(self) -> int | None:
        try:
            with _open(urllib.request.Request(f"{self.url}/ready"), 5) as response:
                return int(response.status)
        except urllib.error.HTTPError as error:
            with error:
                return error.code
        except OSError:
            return None

    def _models(self) -> Any:
        try:
            return self.status()["models"]
        except OSError:
            return []


def _open(request: urllib.request.Request, timeout_s: float) -> Any:
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=timeout_s)


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def clean_environment() -> dict[str, str]:
    """This process's environment, less the variables that would override a config file."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("GPULOOM_", "TABBY_"))}


def checkout_environment() -> dict[str, str]:
    """An environment in which `GPULOOM` runs this checkout from any folder, installed or not."""
    inherited = [
        Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
    ]
    search_path = os.pathsep.join(map(str, [CHECKOUT, *inherited]))
    return {**clean_environment(), "PYTHONPATH": search_path}


@contextmanager
def running_daemon(
    folder: Path,
    config: Mapping[str, Any],
    *,
    environment: Mapping[str, str] | None = None,
    wait_ready: bool = True,
    fork_workers: bool = True,
) -> Iterator[Daemon]:
    """Serve `config` from folder/config.yml. With `wait_ready=False`, wait only until the port is open.

    Workers come from the fork servers if those run, as they do under pytest, unless `fork_workers` is off.
    """
    folder.mkdir(parents=True, exist_ok=True)
    network = {"host": "127.0.0.1", "port": free_port(), **config.get("network", {})}
    # The trip through JSON turns paths into text and tuples into lists.
    plain = json.loads(json.dumps({**config, "network": network}, default=str))
    (folder / "config.yml").write_text(yaml.safe_dump(plain), encoding="utf-8")
    with running_command(
        [*(FORKING_GPULOOM if fork_workers and FOLDER_VARIABLE in os.environ else GPULOOM), "serve"],
        folder,
        port=network["port"],
        environment={**checkout_environment(), **(environment or {})},
    ) as daemon:
        if wait_ready:
            daemon.wait_ready()
        else:
            daemon.wait_listening()
        yield daemon


@contextmanager
def running_command(
    command: Sequence[str | Path], folder: Path, *, port: int, environment: Mapping[str, str]
) -> Iterator[Daemon]:
    """Run a command that serves on `port`, in `folder`, and end it and its workers afterwards."""
    log_file = folder / "daemon.log"
    with log_file.open("wb") as log:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**environment, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
    keys_file = folder / environment.get("GPULOOM_NETWORK_API_TOKENS_FILE", "api_tokens.yml")
    try:
        yield Daemon(f"http://127.0.0.1:{port}", process, keys_file, log_file)
    finally:
        _stop(process)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is not None:
        return
    workers = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    try:
        process.wait(STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            worker.kill()
