"""The entry point of the doctor's child processes that need torch.

It imports torch only after the process has begun to report, because that import can fail or hang.
"""

from backends.diagnosis.messages import DeviceCheck, Done
from backends.workers.life import run_worker
from backends.workers.progress import Progress
from loaders.process.channel import ThreadChannel


def _work(channel: ThreadChannel[DeviceCheck], progress: Progress) -> None:
    check = channel.inbox.get()
    from backends.diagnosis.trials import run_check

    for reply in run_check(check):
        channel.send(reply)
    channel.send(Done())


if __name__ == "__main__":
    run_worker(DeviceCheck, _work)
