"""The checks in their order. Each goes on with what the earlier ones could find out."""

import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TypeVar

from backends.workers.environment import worker_environment
from daemon.config.load import load_config
from daemon.console.status import Status
from daemon.doctor.children import Broken, run_children
from daemon.doctor.findings import Finding, from_error
from daemon.doctor.links import check_links
from daemon.doctor.messages import (
    CheckCards,
    CheckModels,
    CheckPort,
    Found,
    Inventory,
    Layout,
    Order,
    OwnDaemon,
    Reply,
)
from daemon.doctor.software import STALL_REMEDY, check_shared_memory, check_torch, check_triton
from loaders.devices.device import Device
from loaders.errors import GpuloomError
from loaders.planning.memory import GIB
from loaders.planning.phrases import numbered_devices

Result = TypeVar("Result", OwnDaemon, Inventory, Layout)

_HOST = Device(index=0, kind="cpu", name="CPU", total_bytes=0, free_bytes=0)
_ROOM_TO_OPEN_BYTES = 2 * GIB  # for a CUDA context, NCCL and the test data
_PORT_REMEDY = "Check that network.host resolves, and stop whatever holds the port."
_DISK_REMEDY = "Check the disk or mount that holds the models. On a slow one, raise --timeout."


def examine(config_file: Path | None, timeout_s: float) -> Iterator[Finding]:
    try:
        loaded = load_config(config_file)
    except GpuloomError as error:
        yield from_error("config", str(error), "Mend that, and run this again for the other checks.")
        return
    path = str(loaded.path) if loaded.path else None
    yield Finding(
        "config", "ok", f"{path} is valid." if path else "There is no config.yml here, so defaults apply."
    )
    yield from (
        Finding("config", "warning", text, "Edit or remove that setting.") for text in loaded.warnings
    )

    own = yield from _ask("port", CheckPort(path), OwnDaemon, _PORT_REMEDY, timeout_s)
    workers = [worker for model in own.status.every_model for worker in model.workers] if own else []
    inventory = yield from _ask("driver", CheckCards(path, workers), Inventory, STALL_REMEDY, timeout_s)
    devices = inventory.devices if inventory else []
    may_download = os.environ.get("HF_HUB_OFFLINE", "").upper() not in ("1", "ON", "YES", "TRUE")
    layout = yield from _ask(
        "models", CheckModels(path, devices, may_download), Layout, _DISK_REMEDY, timeout_s
    )
    used = layout.used if layout else {device.index for device in devices}

    # A context of ours would take memory that the daemon has planned with.
    is_serving = bool(workers) and any(device.kind == "cuda" for device in devices)
    full = [device for device in devices if _is_too_full(device)]
    openable = [] if is_serving else [device for device in devices if device not in full]
    working = yield from check_torch(openable, used, _HOST, timeout_s)
    yield check_triton(devices, used)
    yield check_shared_memory(devices)
    if own and is_serving:
        yield _links_of_daemon(own.status)
    elif full:
        text = (
            f"Too little is free to try torch and links on {numbered_devices(each.index for each in full)}."
        )
        yield Finding("links", "warning", text, "Free 2 GiB there, and run this again.")
    if len(working) > 1:
        joined = sorted(layout.joined) if layout else []
        yield from check_links(working, joined, loaded.config.hardware.link_route, timeout_s)


def _ask(
    check: str, order: Order, kind: type[Result], remedy: str, timeout_s: float
) -> Generator[Finding, None, Result | None]:
    environment = worker_environment(_HOST, [], None, os.environ) | {"HF_HUB_OFFLINE": "1"}
    # This child is to see the cards that the daemon would.
    del environment["CUDA_VISIBLE_DEVICES"]
    result = None
    for _, reply in run_children(
        "daemon.doctor.main", [(order, {**os.environ, **environment})], Reply, timeout_s
    ):
        if isinstance(reply, Found):
            yield reply.finding
        elif isinstance(reply, Broken):
            yield from_error(check, f"The check was given up: {reply.problem}", remedy)
        elif isinstance(reply, kind):
            result = reply
    return result


def _is_too_full(device: Device) -> bool:
    return device.kind == "cuda" and not device.virtual and device.free_bytes < _ROOM_TO_OPEN_BYTES


def _links_of_daemon(status: Status) -> Finding:
    replicas = [(model.id, replica) for model in status.models for replica in model.replicas]
    lines = ["The cards were not opened, since the daemon runs on them. Stop it for the link matrix."]
    lines += dict.fromkeys(
        f"{name!r} is linked by {each.route}, verified." for name, each in replicas if each.route
    )
    if findings := dict.fromkeys(finding for _, each in replicas for finding in each.link_findings):
        return Finding("links", "warning", "\n".join([*lines, *findings]), "See the routes in docs/links.md.")
    return Finding("links", "ok", "\n".join(lines))
