"""Where a language model's worker begins."""

from backends.protocol.messages import Command, LoadShard, ProbeLinks
from backends.worker.process import HeartbeatSender, run_worker
from loaders.process.channel import ThreadChannel


def _work(channel: ThreadChannel[Command], progress: HeartbeatSender) -> None:
    match channel.inbox.get():
        case LoadShard() as assignment:
            from backends.worker.loop import load_and_serve

            load_and_serve(assignment, channel, progress)
        case ProbeLinks() as order:
            from backends.worker.link_probe import probe_links

            channel.send(probe_links(order, progress))


if __name__ == "__main__":
    run_worker(Command, _work)
