"""The entry point of a language model's worker. Its first command says what it is for."""

from backends.protocol.messages import Command, LoadShard, ProbeLinks
from backends.worker.process import HeartbeatSender, run_worker
from loaders.process.channel import ThreadChannel


def _run(channel: ThreadChannel[Command], heartbeat: HeartbeatSender) -> None:
    # These modules import torch, so they are imported only once heartbeats flow.
    match channel.inbox.get():
        case LoadShard() as command:
            from backends.worker.loop import load_and_serve

            load_and_serve(command, channel, heartbeat)
        case ProbeLinks() as command:
            from backends.worker.link_probe import probe_links

            channel.send(probe_links(command, heartbeat))


if __name__ == "__main__":
    run_worker(Command, _run)
