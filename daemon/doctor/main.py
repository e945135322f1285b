"""Where a child that needs no torch begins."""

from collections.abc import Iterator
from pathlib import Path

from backends.diagnosis.messages import Done
from backends.workers.channel import ThreadChannel
from backends.workers.life import run_worker
from backends.workers.progress import Progress
from daemon.config.load import load_config
from daemon.doctor.findings import Finding
from daemon.doctor.messages import CheckCards, CheckModels, CheckPort, Found, Order, Reply


def _check(order: Order) -> Iterator[Finding | Reply]:
    loaded = load_config(Path(order.config_file) if order.config_file else None)
    match order:
        case CheckPort():
            from daemon.doctor.port import check_port

            return check_port(loaded)
        case CheckCards():
            from daemon.doctor.cards import check_cards

            return check_cards(loaded.config.hardware, order.own_workers)
        case CheckModels():
            from daemon.doctor.models import check_models

            return check_models(loaded, order.devices, order.may_download)


def _work(channel: ThreadChannel[Order], progress: Progress) -> None:
    for reply in _check(channel.inbox.get()):
        channel.send(Found(reply) if isinstance(reply, Finding) else reply)
    channel.send(Done())


if __name__ == "__main__":
    run_worker(Order, _work)
