"""The entry point of the doctor's child processes that need torch.

It imports torch only after `run_worker` has set up error reporting, because that import can fail or hang.
"""

from backends.protocol.diagnostics import DeviceCheck, Done
from backends.worker.process import HeartbeatSender, run_worker
from loaders.process.channel import ThreadChannel


def _work(channel: ThreadChannel[DeviceCheck], heartbeat: HeartbeatSender) -> None:
    check = channel.inbox.get()
    from backends.worker.diagnostics import run_check

    for reply in run_check(check):
        channel.send(reply)
    channel.send(Done())


if __name__ == "__main__":
    run_worker(DeviceCheck, _work)
