"""Runs the checks in order. Each uses whatever the earlier ones were able to find out."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from backends.protocol.environment import worker_environment
from daemon.cli.console.status import Status, Worker
from daemon.cli.doctor.children import ChildFailure, run_children
from daemon.cli.doctor.links import check_links
from daemon.cli.doctor.messages import (
    CheckDevices,
    CheckModels,
    CheckPort,
    Finding,
    Found,
    HostCheck,
    Inventory,
    PlannedDevices,
    Reply,
    RunningDaemon,
    from_error,
)
from daemon.cli.doctor.software import STALL_REMEDY, check_shared_memory, check_torch, check_triton
from daemon.config.load import load_config
from loaders.devices.device import GIB, Device
from loaders.errors import GpuloomError
from loaders.planner.explain.phrases import format_devices

Result = TypeVar("Result", RunningDaemon, Inventory, PlannedDevices)

HOST = Device(index=0, kind="cpu", name="CPU", total_bytes=0, free_bytes=0)
_MIN_FREE_BYTES = 2 * GIB  # Enough for a CUDA context, NCCL and the test data.
_PORT_REMEDY = "Check that network.host resolves, and stop whatever holds the port."
_DISK_REMEDY = "Check the disk or mount that holds the models. On a slow one, raise --timeout."


def run_checks(config_file: Path | None, timeout_s: float) -> Iterator[Finding]:
    try:
        loaded = load_config(config_file)
    except GpuloomError as error:
        yield from_error("config", str(error), "Fix that, and run this again for the other checks.")
        return
    path = str(loaded.path) if loaded.path else None
    yield Finding(
        "config", "ok", f"{path} is valid." if path else "There is no config.yml here, so defaults apply."
    )
    yield from (
        Finding("config", "warning", text, "Edit or remove that setting.") for text in loaded.warnings
    )

    findings, daemon = find_daemon(path, timeout_s)
    yield from findings
    findings, devices = find_devices(path, daemon, timeout_s)
    yield from findings
    may_download = os.environ.get("HF_HUB_OFFLINE", "").upper() not in ("1", "ON", "YES", "TRUE")
    findings, planned = _run_in_child(
        "models", CheckModels(path, devices, may_download), PlannedDevices, _DISK_REMEDY, timeout_s
    )
    yield from findings
    used = planned.used if planned else {device.index for device in devices}

    # Opening a CUDA context would take memory that the running daemon has budgeted.
    is_serving = bool(_workers_of(daemon)) and any(device.kind == "cuda" for device in devices)
    full = [device for device in devices if is_too_full(device)]
    openable = [] if is_serving else [device for device in devices if device not in full]
    working = yield from check_torch(openable, used, HOST, timeout_s)
    yield check_triton(devices, used)
    yield check_shared_memory(devices)
    if daemon and is_serving:
        yield _links_of_daemon(daemon.status)
    elif full:
        text = f"Too little memory is free to check {format_devices(gpu.index for gpu in full)}."
        yield Finding("links", "warning", text, "Free 2 GiB there, and run this again.")
    if len(working) > 1:
        split_replicas = sorted(planned.split_replicas) if planned else []
        yield from check_links(working, split_replicas, loaded.config.hardware.link_route, timeout_s)


def find_daemon(path: str | None, timeout_s: float) -> tuple[list[Finding], RunningDaemon | None]:
    return _run_in_child("port", CheckPort(path), RunningDaemon, _PORT_REMEDY, timeout_s)


def find_devices(
    path: str | None, daemon: RunningDaemon | None, timeout_s: float
) -> tuple[list[Finding], list[Device]]:
    request = CheckDevices(path, _workers_of(daemon))
    findings, inventory = _run_in_child("driver", request, Inventory, STALL_REMEDY, timeout_s)
    return findings, inventory.devices if inventory else []


def _workers_of(daemon: RunningDaemon | None) -> list[Worker]:
    return [worker for model in daemon.status.all_models for worker in model.workers] if daemon else []


def _run_in_child(
    check: str, request: HostCheck, result_type: type[Result], remedy: str, timeout_s: float
) -> tuple[list[Finding], Result | None]:
    environment = worker_environment(HOST, [], None, os.environ) | {"HF_HUB_OFFLINE": "1"}
    # This child must see the same GPUs as the daemon would.
    del environment["CUDA_VISIBLE_DEVICES"]
    findings, result = [], None
    for _, reply in run_children(
        "daemon.cli.doctor.main", [(request, {**os.environ, **environment})], Reply, timeout_s
    ):
        if isinstance(reply, Found):
            findings.append(reply.finding)
        elif isinstance(reply, ChildFailure):
            findings.append(from_error(check, f"The check was given up: {reply.problem}", remedy))
        elif isinstance(reply, result_type):
            result = reply
    return findings, result


def is_too_full(device: Device) -> bool:
    return device.kind == "cuda" and not device.virtual and device.free_bytes < _MIN_FREE_BYTES


def _links_of_daemon(status: Status) -> Finding:
    replicas = [(model.id, replica) for model in status.models for replica in model.replicas]
    lines = ["The cards were not opened, since the daemon runs on them. Stop it for the link matrix."]
    lines += dict.fromkeys(
        f"{name!r} is linked by {replica.route}, verified." for name, replica in replicas if replica.route
    )
    if findings := dict.fromkeys(finding for _, replica in replicas for finding in replica.link_findings):
        return Finding("links", "warning", "\n".join([*lines, *findings]), "See docs/links.md.")
    return Finding("links", "ok", "\n".join(lines))
