"""The entry point of an embedding model's worker."""

from backends.protocol.messages import (
    Embed,
    EmbedResult,
    EncoderCommand,
    EncoderReady,
    LoadEncoder,
    WorkerPhase,
)
from backends.worker.process import HeartbeatSender, run_worker
from loaders.process.channel import ThreadChannel


def _serve(channel: ThreadChannel[EncoderCommand], heartbeat: HeartbeatSender) -> None:
    from backends.worker.encoder import Encoder  # imports torch, so the heartbeat must be running

    config = channel.inbox.get()
    assert isinstance(config, LoadEncoder)
    encoder = Encoder(config, heartbeat)
    dimensions = encoder.warm_up()
    heartbeat.enter(WorkerPhase.SERVING)
    channel.send(EncoderReady(dimensions))
    while isinstance(command := channel.inbox.get(), Embed):
        channel.send(EmbedResult(encoder.embed(command.texts)))


if __name__ == "__main__":
    run_worker(EncoderCommand, _serve)
