"""Shorthands for tests of a running daemon."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests.support.daemon import Daemon, checkout_environment
from tests.support.fault_site.sitecustomize import require_targets


def virtual_cpus(*memory_gib: float, **hardware: object) -> dict[str, object]:
    return {"virtual_gpus": [{"device": "cpu", "memory_gib": size} for size in memory_gib], **hardware}


def with_faults(**faults: object) -> dict[str, str]:
    """The environment of a daemon whose workers suffer these faults, which fault_site/ injects."""
    require_targets(faults)
    search_path = [checkout_environment()["PYTHONPATH"], str(Path(__file__).with_name("fault_site"))]
    return {"PYTHONPATH": os.pathsep.join(search_path), "FAULTS": json.dumps(faults, default=str)}


def wait_for(condition: Callable[[], Any], timeout_s: float = 120) -> Any:
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {timeout_s} s"
        time.sleep(0.05)
    return result


def model_status(daemon: Daemon, model_id: str | None = None) -> Any:
    return next(model for model in daemon.status()["models"] if model_id in (None, model["id"]))


def wait_for_state(daemon: Daemon, state: str, model_id: str | None = None, timeout_s: float = 120) -> Any:
    return wait_for(lambda: (model := model_status(daemon, model_id))["state"] == state and model, timeout_s)


def greedy(daemon: Daemon, prompt: list[int] | str, count: int, model: str = "any", **extra: object) -> Any:
    body = {"model": model, "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    return daemon.request("/v1/completions", {**body, **extra}, timeout_s=500)["choices"][0]
