"""Checks copies between each pair of devices, and finds the first transport whose collectives work."""

import itertools
import os
import secrets
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing

import msgspec

from backends.errors import WorkerError
from backends.protocol.diagnostics import AllReduceResult, CheckLinks, CheckTransport, LinkResult, TorchInfo
from backends.protocol.environment import worker_environment
from backends.protocol.transport import DIRECT_TRANSFER_HINT, Transport, transports_for
from daemon.cli.doctor.children import ChildFailure, run_children
from daemon.cli.doctor.messages import Finding, Level, from_error
from daemon.cli.doctor.software import DIAGNOSTICS_MODULE
from loaders.devices.device import Device
from loaders.planner.explain.phrases import format_devices
from loaders.settings.hardware import LinkRoute

_MAX_STALLS = 2  # Each stall costs a whole timeout, and a machine with two probably has many more.


def check_links(
    devices: Sequence[Device],
    split_replicas: Sequence[Collection[int]],
    first_choice: LinkRoute,
    timeout_s: float,
) -> Iterator[Finding]:
    """Having no working transport is an error only among the devices of one of the `split_replicas`."""
    links = check_pairs(devices, timeout_s)
    yield describe_links(devices, links)
    groups = [[device for device in devices if device.index in indices] for indices in split_replicas]
    groups = [members for members in groups if len(members) > 1]
    for members in groups or [list(devices)]:
        yield from _find_transport(members, links, first_choice, "error" if groups else "warning", timeout_s)


def _find_transport(
    members: list[Device],
    links: Sequence[LinkResult],
    first_choice: LinkRoute,
    level: Level,
    timeout_s: float,
) -> Iterator[Finding]:
    indices = [device.index for device in members]
    try:
        transports = transports_for(members, first_choice)
    except WorkerError as error:
        yield from_error("route", str(error), "Change hardware.link_route.", level)
        return
    if any(not link.bytes_per_s for link in links if set(link.devices) <= set(indices)):
        transports = [transport for transport in transports if not transport.is_direct]
    for transport in transports:
        outcome = _check_transport(members, transport, timeout_s)
        subject = f"{transport.name} ({transport.description})"
        if isinstance(outcome, AllReduceResult):
            text = f"{subject} links {format_devices(indices)}, verified. An all-reduce reaches "
            details = {"route": transport.name, "devices": indices, "bytes_per_s": outcome.bytes_per_s}
            yield Finding("route", "ok", f"{text}{outcome.bytes_per_s / 1e9:.2f} GB/s.", details=details)
            return
        text = f"{subject} failed among {format_devices(indices)}: {outcome.problem}"
        is_last = transport is transports[-1]
        yield from_error("route", text, transport.failure_hint, level if is_last else "warning")


def check_pairs(devices: Sequence[Device], timeout_s: float) -> list[LinkResult]:
    """If the child fails or stalls on a pair, a new child continues with the next one."""
    pairs = list(itertools.combinations(range(len(devices)), 2))
    indices = [(devices[first].index, devices[second].index) for first, second in pairs]
    environment = worker_environment(devices[0], devices, None, os.environ)
    links: list[LinkResult] = []
    for _ in range(_MAX_STALLS):
        if len(links) == len(pairs):
            break
        has_begun = False
        requests = [(CheckLinks(list(devices), pairs[len(links) :]), environment)]
        for _, reply in run_children(DIAGNOSTICS_MODULE, requests, TorchInfo | LinkResult, timeout_s):
            if isinstance(reply, LinkResult):
                links.append(reply)
            elif isinstance(reply, TorchInfo):
                has_begun = True
            elif len(links) < len(pairs):
                links.append(
                    LinkResult(indices[len(links)], "failed" if has_begun else "untried", None, reply.problem)
                )
    return links + [LinkResult(pair, "untried") for pair in indices[len(links) :]]


def describe_links(devices: Sequence[Device], links: Sequence[LinkResult]) -> Finding:
    cells = {(device.index, device.index): "-" for device in devices}
    for link in links:
        mark = "*" if link.state == "indirect" else ""
        for direction, pair in enumerate((link.devices, link.devices[::-1])):
            cells[pair] = f"{link.bytes_per_s[direction] / 1e9:.1f}{mark}" if link.bytes_per_s else link.state
    lines = ["Copies of random data in GB/s, from row to column:"]
    lines.append("   " + "".join(f"{device.index:>8}" for device in devices))
    lines += [
        f"{row.index:>3}" + "".join(f"{cells[row.index, column.index]:>8}" for column in devices)
        for row in devices
    ]
    if any(link.state == "indirect" for link in links):
        lines.append("* through host memory: the driver offers no direct transfers")
    lines += [f"Between {format_devices(link.devices)}, {link.problem}." for link in links if link.problem]
    details = {"links": [msgspec.structs.asdict(link) for link in links]}
    if all(link.bytes_per_s for link in links):
        return Finding("links", "ok", "\n".join(lines), details=details)
    remedy = f"gpuloom falls back to a slower transport. {DIRECT_TRANSFER_HINT}"
    return Finding("links", "warning", "\n".join(lines), remedy, details)


def _check_transport(
    devices: list[Device], transport: Transport, timeout_s: float
) -> AllReduceResult | ChildFailure:
    speeds = []
    with tempfile.TemporaryDirectory(prefix="gpuloom-") as folder:
        seed = secrets.randbits(63)
        requests = [
            (
                CheckTransport(devices, rank, transport, f"{folder}/store", seed),
                worker_environment(device, devices, transport, os.environ),
            )
            for rank, device in enumerate(devices)
        ]
        with closing(
            run_children(DIAGNOSTICS_MODULE, requests, TorchInfo | AllReduceResult, timeout_s)
        ) as replies:
            for _, reply in replies:
                if isinstance(reply, ChildFailure):
                    return reply
                if isinstance(reply, AllReduceResult):
                    speeds.append(reply.bytes_per_s)
    return AllReduceResult(min(speeds))
