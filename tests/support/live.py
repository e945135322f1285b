"""For tests that change a running daemon: its file, its admin routes, and clients that keep asking."""

import json
import threading
import urllib.error
import urllib.request
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import yaml

from tests.support.daemon import Daemon, running_daemon
from tests.support.serving import virtual_cpus, wait_for, with_faults


def single_model(model_dir: Path, name: str, *memory_gib: float, **settings: object) -> dict[str, Any]:
    """A config with one model, and a virtual GPU of each size."""
    model = {"model_dir": model_dir, "model_name": name, **settings}
    return {"hardware": virtual_cpus(*memory_gib), "model": model}


def holdable_daemon(
    folder: Path, config: Mapping[str, Any], **options: Any
) -> AbstractContextManager[Daemon]:
    """A daemon whose workers `hold` can pause, and whose loads wait while its folder has `hold-loads`."""
    environment = with_faults(holdable=True, holdable_loads=True)
    return running_daemon(folder, config, environment=environment, **options)


def hold(daemon: Daemon, pid: int) -> Callable[[], None]:
    """The worker runs no step, though its heartbeats go on, until the result is called."""
    (marker := daemon.log_file.with_name(f"hold-{pid}")).touch()
    return marker.unlink


def config_text(daemon: Daemon, config: Mapping[str, Any]) -> str:
    network = {"host": "127.0.0.1", "port": int(daemon.url.rpartition(":")[2]), **config.get("network", {})}
    return yaml.safe_dump(json.loads(json.dumps({**config, "network": network}, default=str)))


def config_file(daemon: Daemon) -> Path:
    return daemon.log_file.with_name("config.yml")


def save(daemon: Daemon, config: Mapping[str, Any] | str) -> str | None:
    """Writes the file, waits until the watcher has dealt with it, and returns the config's error."""

    def reloads() -> int:
        return daemon.log().count("The config is in force") + daemon.log().count("The config was not applied")

    before = reloads()
    config_file(daemon).write_text(config if isinstance(config, str) else config_text(daemon, config))
    wait_for(lambda: reloads() > before and not daemon.status()["config"]["applying"])
    return daemon.status()["config"]["error"]  # type: ignore[no-any-return]


def events(daemon: Daemon, path: str, body: object) -> Generator[Any, None, None]:
    headers = {"Authorization": f"Bearer {daemon.admin_key}", "Content-Type": "application/json"}
    request = urllib.request.Request(daemon.url + path, json.dumps(body, default=str).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
        for line in response:
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])


def load(daemon: Daemon, name: str, **fields: object) -> str | None:
    """Loads a model through the admin route, and returns the error, if any."""
    *_, last = events(daemon, "/v1/model/load", {"model_name": name, **fields})
    assert "error" in last or last["status"] == "finished"
    return last["error"]["message"] if "error" in last else None


def stream(daemon: Daemon, tokens: int, model: str = "any") -> Iterator[Any]:
    body = {"model": model, "prompt": [5, 6, 7], "max_tokens": tokens, "temperature": 0, "logprobs": 0}
    return events(daemon, "/v1/completions", {**body, "ignore_eos": True, "stream": True})


def logprobs_of(chunks: list[Any]) -> list[float]:
    assert "error" not in chunks[-1], chunks[-1]
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    return [value for chunk in chunks for value in chunk["choices"][0]["logprobs"]["token_logprobs"]]


def refusal(call: Callable[[], object]) -> tuple[int, str]:
    """The status and body of a call that must fail."""
    try:
        call()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    raise AssertionError("the call succeeded")


def pids(daemon: Daemon) -> dict[str, list[int]]:
    models = daemon.status()["models"]
    return {
        model["id"]: [worker["pid"] for worker in model["workers"]] for model in models if model["workers"]
    }


@contextmanager
def repeating(threads: int, work: Callable[[], Any]) -> Iterator[list[Any]]:
    """Repeats `work` in threads, and yields the growing list of results. Leaving raises any failure."""
    results: list[Any] = []
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(0.05):
            results.append(work())

    with ThreadPoolExecutor(threads) as pool:
        futures = [pool.submit(repeat) for _ in range(threads)]
        try:
            yield results
        finally:
            done.set()
        for future in futures:
            future.result()
