"""The entry point of the worker of an embedding model or a reranker."""

from backends.protocol.messages import (
    Encode,
    EncoderCommand,
    EncodeResult,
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
    while isinstance(command := channel.inbox.get(), Encode):
        channel.send(EncodeResult(encoder.encode(command.inputs)))


if __name__ == "__main__":
    run_worker(EncoderCommand, _serve)
