"""Where an embedding worker begins."""

from backends.embeddings.messages import Embed, Embedded, EmbeddingOrder, Load, Loaded
from backends.workers.life import run_worker
from backends.workers.messages import Stage
from backends.workers.progress import Progress
from loaders.process.channel import ThreadChannel


def _serve(channel: ThreadChannel[EmbeddingOrder], progress: Progress) -> None:
    from backends.embeddings.encoder import Encoder

    load = channel.inbox.get()
    assert isinstance(load, Load)
    encoder = Encoder(load, progress)
    dimensions = encoder.warm_up()
    progress.enter(Stage.SERVING)
    channel.send(Loaded(dimensions))
    while isinstance(order := channel.inbox.get(), Embed):
        channel.send(Embedded(encoder.embed(order.texts)))


if __name__ == "__main__":
    run_worker(EmbeddingOrder, _serve)
