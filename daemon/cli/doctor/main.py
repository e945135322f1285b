"""The entry point of the doctor's child processes that need no torch. Each loads the config again."""

from collections.abc import Iterator
from pathlib import Path

from backends.protocol.diagnostics import Done
from backends.worker.process import HeartbeatSender, run_worker
from daemon.cli.doctor.messages import CheckDevices, CheckModels, CheckPort, Finding, Found, HostCheck, Reply
from daemon.config.load import load_config
from loaders.process.channel import ThreadChannel


def _check(request: HostCheck) -> Iterator[Finding | Reply]:
    loaded = load_config(Path(request.config_file) if request.config_file else None)
    match request:
        case CheckPort():
            from daemon.cli.doctor.port import check_port

            return check_port(loaded)
        case CheckDevices():
            from daemon.cli.doctor.devices import check_devices

            return check_devices(loaded.config.hardware, request.daemon_workers)
        case CheckModels():
            from daemon.cli.doctor.models import check_models

            return check_models(loaded, request.devices, request.may_download)


def _work(channel: ThreadChannel[HostCheck], heartbeat: HeartbeatSender) -> None:
    for reply in _check(channel.inbox.get()):
        channel.send(Found(reply) if isinstance(reply, Finding) else reply)
    channel.send(Done())


if __name__ == "__main__":
    run_worker(HostCheck, _work)
