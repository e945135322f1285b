"""`gpuloom doctor --self-test`: serves a small model over each strategy and transport, and compares tokens.

The report is meant for a public bug report, so it names no user, folder, model, process or key.
"""

import os
import platform
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from backends.errors import WorkerError
from backends.protocol.environment import ALLOCATOR_VARIABLES
from backends.protocol.messages import WorkerPhase
from backends.protocol.transport import Transport, transports_for
from backends.serving.worker_group import PhaseError
from daemon.cli.doctor.checks import HOST, find_daemon, find_devices, is_too_full
from daemon.cli.doctor.links import check_pairs, describe_links
from daemon.cli.doctor.messages import Finding, Level, from_error
from daemon.cli.doctor.sample_model import Answers, SampleModel, Split, compare
from daemon.cli.doctor.software import check_shared_memory, check_torch, check_triton
from daemon.config.load import load_config
from loaders.devices.device import Device
from loaders.errors import GpuloomError
from loaders.planner.explain.phrases import format_devices
from loaders.settings.hardware import HardwareSettings
from loaders.version import VERSION

_FOLDERS = re.compile(r"(?<![\w/.~])(?!/dev/|/proc/|/sys/)~?/(?:[^\s/]+/)*(?=[\w.])")
_PLAIN_VALUE = re.compile(r"-?\d{1,12}|[A-Z]{2,5}|(?:\w+:[\w.]+,?)+")
_REPORT_REMEDY = "Look for Xid errors in `dmesg`. If there are none, send this report with a bug report."
_MISMATCH_REMEDY = (
    "A model served this way would give wrong output, and nothing would say so. Set hardware.link_route to a "
    "transport that passes, suspect risers, slots and power, and send this report with a bug report."
)


def run_self_test(config_file: Path | None, timeout_s: float) -> Iterator[Finding]:
    for finding in _findings(config_file, timeout_s):
        yield replace(finding, text=without_folders(finding.text))


def without_folders(text: str) -> str:
    """Leaves only the last part of each path, since the folders above it often hold a user's name."""
    text = re.sub(rf"{re.escape(str(Path.home()))}(?![\w-])", "~", text) if Path.home().name else text
    return _FOLDERS.sub(".../", text)


def describe_software(environment: Mapping[str, str]) -> Finding:
    system = f"{platform.system()} {platform.release()} on {platform.machine()}"
    lines = [f"gpuloom {VERSION}, Python {platform.python_version()}, {system}."]
    for name, value in sorted(environment.items()):
        if name.startswith("NCCL_") or name in ALLOCATOR_VARIABLES:
            # Some of NCCL's variables hold a host's name or address.
            is_plain = _PLAIN_VALUE.fullmatch(value) and (name in ALLOCATOR_VARIABLES or ":" not in value)
            lines.append(f"{name}={value}" if is_plain else f"{name} is set.")
    return Finding("versions", "ok", "\n".join(lines))


def _findings(config_file: Path | None, timeout_s: float) -> Iterator[Finding]:
    yield describe_software(os.environ)
    try:
        loaded = load_config(config_file)
    except GpuloomError:  # Its message may quote the file.
        yield Finding("config", "error", "The config cannot be read.", "`gpuloom doctor` says why.")
        return
    path = str(loaded.path) if loaded.path else None
    _, daemon = find_daemon(path, timeout_s)
    findings, devices = find_devices(path, daemon, timeout_s)
    for finding in findings:
        # A card's further lines name the processes on it.
        yield replace(finding, text=finding.text.partition("\n")[0]) if finding.check == "cards" else finding
    if not devices:
        return
    # Even a daemon with no workers may load a model at any moment, and would plan around ours.
    if daemon and devices[0].kind == "cuda":
        text = "The cards were not opened, since this config's daemon is running."
        yield Finding("self-test", "error", text, "Stop the daemon, and run this again.")
        return
    if busy := [device for device in devices if _is_busy(device)]:
        text = f"Leaving out {format_devices(own.index for own in busy)}, with too little free memory."
        level: Level = "error" if len(busy) == len(devices) else "warning"
        yield Finding("self-test", level, text, "Stop the programs that hold it, and run this again.")
    idle = [device for device in devices if device not in busy]
    indices = [device.index for device in idle]
    working = yield from check_torch(idle, indices, HOST, timeout_s)
    yield check_triton(idle, indices)
    yield check_shared_memory(idle)
    if len(working) > 1:
        links = describe_links(working, check_pairs(working, timeout_s))
        # Any other link_route keeps off direct transfers, so that a bad one does no harm.
        is_failure = links.level != "ok" and loaded.config.hardware.link_route == "auto"
        yield replace(links, level="error") if is_failure else links
    if working:
        yield from _serve_every_way(working, loaded.config.hardware)


def _is_busy(device: Device) -> bool:
    """A program that holds half of a card, such as another daemon, may be counting on the rest."""
    return is_too_full(device) or (device.kind == "cuda" and 2 * device.free_bytes < device.total_bytes)


def _serve_every_way(devices: Sequence[Device], hardware: HardwareSettings) -> Iterator[Finding]:
    try:
        transports = transports_for(devices, hardware.link_route)
        with tempfile.TemporaryDirectory(prefix="gpuloom-") as folder:
            runner = _Runner(SampleModel(Path(folder), devices, hardware), devices)
            yield runner.run(Split("replicas", num_replicas=len(devices)), None)
            if len(devices) == 1:
                text = "There is only one device, so nothing was split or compared."
                yield Finding("self-test", "warning", text, "hardware.virtual_gpus can cut it into several.")
            elif runner.expected:
                if hardware.link_route != "auto":
                    yield Finding("self-test", "ok", f"hardware.link_route starts at {hardware.link_route}.")
                yield from runner.run_splits(transports)
    except (GpuloomError, OSError) as error:
        yield from_error("self-test", str(error), "Fix that, and run this again.")


class _Runner:
    """The first run must be of replicas. Its first device's answers are what all others must give."""

    def __init__(self, model: SampleModel, devices: Sequence[Device]) -> None:
        self.expected: Answers = []
        self._model = model
        self._indices = [device.index for device in devices]

    def run_splits(self, transports: Sequence[Transport]) -> Iterator[Finding]:
        """Each collective runs over each transport. Where one split has them all, the others run once."""
        count = len(self._indices)
        simple = [Split("tensor", tp_size=count), Split("pipeline", pp_size=count)]
        if count < 4:
            yield from (self.run(split, transport) for transport in transports for split in simple)
            return
        passed = []
        for transport in transports:
            finding = self.run(Split("both", pp_size=2, tp_size=count // 2), transport)
            yield finding
            if finding.level == "ok":
                passed.append(transport)
        yield from (self.run(split, (passed or transports)[0]) for split in simple)

    def run(self, split: Split, transport: Transport | None) -> Finding:
        indices = self._indices[: split.num_devices]
        route = transport.name if transport else None
        started_s = time.monotonic()
        try:
            outcome, remedy = self._judge(self._model.serve(split, transport), transport)
        except WorkerError as error:
            outcome, remedy = str(error).rstrip("."), _REPORT_REMEDY
            if transport and isinstance(error, PhaseError) and error.phase == WorkerPhase.GROUP_SET_UP:
                remedy = f"The daemon would notice this, and not use the transport. {transport.failure_hint}"
        subject = f"On {format_devices(indices)}" + (f", over {route}" if route else "")
        text = f"{subject}: {outcome} ({time.monotonic() - started_s:.0f} s)."
        details = {"devices": indices, "route": route, "pp_size": split.pp_size, "tp_size": split.tp_size}
        return Finding(split.strategy, "error" if remedy else "ok", text, remedy, details)

    def _judge(self, replicas: list[Answers], transport: Transport | None) -> tuple[str, str | None]:
        """Returns the outcome in words, with a remedy if it is a failure."""
        reference = f"device {self._indices[0]}"
        if transport:
            compared = {"": replicas[0]}
        else:
            self.expected, *others = replicas
            compared = {
                f"on device {index}, ": own for index, own in zip(self._indices[1:], others, strict=True)
            }
        if not compared:
            return "the model runs", None
        comparisons = {place: compare(answers, self.expected) for place, answers in compared.items()}
        mismatches = [
            f"{place}{own.mismatch} as on {reference} alone"
            for place, own in comparisons.items()
            if own.mismatch
        ]
        if mismatches:
            return "; ".join(mismatches), _MISMATCH_REMEDY if transport else _REPORT_REMEDY
        num_tokens = sum(own.num_tokens for own in comparisons.values())
        largest = max(own.largest_difference for own in comparisons.values())
        return f"{num_tokens} tokens match {reference}'s, with logprobs within {largest:.0e}", None
