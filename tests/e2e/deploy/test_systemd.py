"""The unit against systemd's own checker, and its commands against a real daemon. No systemd runs."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest

from loaders.version import VERSION
from tests.support.commands import call_command
from tests.support.daemon import (
    CHECKOUT,
    FORKING_GPULOOM,
    checkout_environment,
    free_port,
    running_command,
)
from tests.support.live import hold, logprobs_of, pids, stream
from tests.support.serving import model_status, virtual_cpus, with_faults

UNIT = CHECKOUT / "deploy/gpuloom.service"


def values_of(setting):
    lines = UNIT.read_text().splitlines()
    return [line.partition("=")[2] for line in lines if line.startswith(f"{setting}=")]


def complaints_about(unit):
    if not shutil.which("systemd-analyze"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs systemd-analyze")
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # An unknown setting is only a warning, and the machine's other units may have their own.
    return [line for line in done.stderr.splitlines() if done.returncode or unit.name in line]


def test_systemd_analyze_accepts_the_unit():
    assert complaints_about(UNIT) == []


@pytest.mark.parametrize(
    ("right", "wrong"), [("KillMode", "KilMode"), ("=/usr/bin/env", "=/usr/bin/missing")]
)
def test_a_mistake_in_the_unit_is_noticed(tmp_path, right, wrong):
    (unit := tmp_path / UNIT.name).write_text(UNIT.read_text().replace(right, wrong))
    assert wrong.lstrip("=") in "".join(complaints_about(unit))


class Service:
    """Stands in for systemd: it runs the unit's commands in `folder`, and receives the notifications."""

    def __init__(self, folder, listener):
        self.folder, self.listener, self.port = folder, listener, free_port()
        (folder / "bin").mkdir()
        (folder / "bin/gpuloom").write_text(f'#!/bin/sh\nexec {shlex.join(FORKING_GPULOOM)} "$@"\n')
        (folder / "bin/gpuloom").chmod(0o755)
        self.environment = checkout_environment() | with_faults(holdable=True, holdable_loads=True)
        self.environment["PATH"] = f"{folder}/bin:{os.environ['PATH']}"

    def configure(self, **sections):
        config = {"network": {"port": self.port}, "hardware": virtual_cpus(1)} | sections
        (self.folder / "config.yml").write_text(json.dumps(config, default=str))

    def start(self, notify_socket):
        (command,) = values_of("ExecStart")
        environment = self.environment | {"NOTIFY_SOCKET": notify_socket}
        return running_command(shlex.split(command), self.folder, port=self.port, environment=environment)

    def reload(self, daemon):
        """Returns the output of the command that failed, if one did."""
        for command in values_of("ExecReload"):
            words = shlex.split(command.replace("$MAINPID", str(daemon.process.pid)))
            done = subprocess.run(
                words, cwd=self.folder, env=self.environment, capture_output=True, text=True
            )
            assert done.stdout == ""
            if done.returncode:
                return done.stderr
        return None

    def receive(self, text):
        """Returns the next message that holds `text`. Only status lines may come before it."""
        while text not in (message := self.listener.recv(4096).decode()):
            assert message.startswith("STATUS=") and "\n" not in message
        return dict(line.split("=", 1) for line in message.split("\n"))


@contextmanager
def service_in(folder, address):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(address)
        listener.settimeout(120)
        yield Service(folder, listener)


@pytest.mark.slow
def test_the_daemon_reports_its_start_a_reload_and_its_stop(tmp_path, tiny_folder):
    model, limits = {"model_name": tiny_folder, "max_seq_len": 512}, {"shutdown_timeout_s": 500}
    address = str(tmp_path / "notify")
    with service_in(tmp_path, address) as service:
        service.configure(model=model, limits=limits)
        (tmp_path / "hold-loads").touch()
        with service.start(address) as daemon:
            service.receive("STATUS=tiny: loading")
            daemon.process.send_signal(signal.SIGHUP)  # A reload during the start is part of the start.
            (tmp_path / "hold-loads").unlink()
            assert service.receive("READY=1")["STATUS"] == "tiny: ready"
            assert daemon.request("/ready") == {"ready": True}
            assert f"Starting gpuloom {VERSION}." in daemon.log()

            service.configure(model=model | {"max_seq_length": 1}, limits=limits)
            assert "did you mean max_seq_len?" in service.reload(daemon)
            assert "max_seq_length" in service.receive("STATUS=The config was refused")["STATUS"]
            status = call_command(tmp_path, "status")
            assert "tiny: ready" in status.stdout and "max_seq_length" in status.stderr

            service.configure(model=model | {"max_seq_len": 1024}, limits=limits)
            before_us = time.monotonic_ns() // 1000
            assert service.reload(daemon) is None
            assert before_us < int(service.receive("RELOADING=1")["MONOTONIC_USEC"]) < time.monotonic() * 1e6
            assert service.receive("READY=1")["STATUS"] == "tiny: ready"
            assert model_status(daemon)["max_seq_len"] == 1024

            (worker,) = pids(daemon)["tiny"]
            first, release = next(chunks := stream(daemon, 200)), hold(daemon, worker)
            daemon.process.send_signal(signal.SIGTERM)
            assert int(service.receive("STOPPING=1")["EXTEND_TIMEOUT_USEC"]) > 500e6
            release()
            assert len(logprobs_of([first, *chunks])) == 200
            assert daemon.process.wait(60) == 0


@pytest.mark.slow
def test_a_model_that_fails_does_not_hold_up_the_start(tmp_path, tiny_folder):
    name = f"gpuloom-test-{os.getpid()}"
    with service_in(tmp_path, f"\0{name}") as service:
        (tmp_path / "no-memory").touch()
        service.configure(model={"model_name": tiny_folder, "max_seq_len": 64})
        with service.start(f"@{name}") as daemon:
            assert service.receive("READY=1")["STATUS"] == "tiny: failed"
            assert model_status(daemon)["state"] == "failed"
