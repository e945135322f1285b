"""Where an embedding worker begins."""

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


def _serve(channel: ThreadChannel[EncoderCommand], progress: HeartbeatSender) -> None:
    from backends.worker.encoder import Encoder

    load = channel.inbox.get()
    assert isinstance(load, LoadEncoder)
    encoder = Encoder(load, progress)
    dimensions = encoder.warm_up()
    progress.enter(WorkerPhase.SERVING)
    channel.send(EncoderReady(dimensions))
    while isinstance(order := channel.inbox.get(), Embed):
        channel.send(EmbedResult(encoder.embed(order.texts)))


if __name__ == "__main__":
    run_worker(EncoderCommand, _serve)
