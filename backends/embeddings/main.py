"""Where an embedding worker begins. It reports before it imports its library, which takes long."""

import ctypes
import os
import signal
import sys
import threading
import traceback

from backends.embeddings.messages import Embed, Embedded, EmbeddingOrder, Load, Loaded
from backends.workers.channel import ThreadChannel
from backends.workers.messages import Failed, Stage
from backends.workers.progress import Progress
from loaders.errors import GpuloomError

_PR_SET_PDEATHSIG = 1


def main(descriptor: int) -> None:
    # The signal reaches a worker that is frozen; the closed socket, one whose parent died before this line.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the daemon ends its workers itself, after draining
    channel: ThreadChannel[EmbeddingOrder] = ThreadChannel(descriptor, EmbeddingOrder, lambda: os._exit(0))
    progress = Progress(channel.send)
    try:
        _serve(channel, progress)
    except GpuloomError as error:
        channel.send(Failed(progress.stage, str(error)))
    except Exception as error:
        traceback.print_exception(error)
        channel.send(Failed(progress.stage, f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"))
    # Leaving now would be reported in place of the cause.
    threading.Event().wait()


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
    main(int(sys.argv[1]))
