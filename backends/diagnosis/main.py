"""Where a process that tries torch begins."""

from backends.diagnosis.messages import Done, Trial
from backends.workers.channel import ThreadChannel
from backends.workers.life import run_worker
from backends.workers.progress import Progress


def _work(channel: ThreadChannel[Trial], progress: Progress) -> None:
    trial = channel.inbox.get()
    from backends.diagnosis.trials import run_trial

    for reply in run_trial(trial):
        channel.send(reply)
    channel.send(Done())


if __name__ == "__main__":
    run_worker(Trial, _work)
