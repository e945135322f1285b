"""Where a language model's worker begins."""

from backends.workers.life import run_worker
from backends.workers.messages import Assignment, Order, ProbeLinks
from backends.workers.progress import Progress
from loaders.process.channel import ThreadChannel


def _work(channel: ThreadChannel[Order], progress: Progress) -> None:
    match channel.inbox.get():
        case Assignment() as assignment:
            from backends.workers.serving import load_and_serve

            load_and_serve(assignment, channel, progress)
        case ProbeLinks() as order:
            from backends.workers.probing import probe_links

            channel.send(probe_links(order, progress))


if __name__ == "__main__":
    run_worker(Order, _work)
