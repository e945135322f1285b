"""Has a sequence's images encoded ahead of its prefill, and caches the encoder's outputs in host memory."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future
from itertools import islice, takewhile
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from backends.protocol.images import Image, ImageSpan
from backends.protocol.requests import Request
from loaders.models.vision.base import VisionSpec
from loaders.planner.vision_memory import ENCODER_CACHE_BYTES, PREFETCHED_IMAGES

Embeddings = memoryview  # of bytes: [tokens, bytes of a token's embedding and its deepstack outputs]
_Key = tuple[bytes, bytes]


class EncoderCache:
    """Keeps what sequences hold, and the most recently used of the rest. Callers do not share entries.

    `encode` starts the encoder for a caller's image in another thread, which calls `on_ready` at the end.
    """

    def __init__(
        self,
        vision: VisionSpec,
        encode: Callable[[str, Image], Future[Embeddings]],
        on_ready: Callable[[Future[Embeddings]], None],
        capacity_bytes: int = ENCODER_CACHE_BYTES,
    ) -> None:
        self.vision = vision
        self._encode = encode
        self._on_ready = on_ready
        self._capacity_bytes = capacity_bytes
        self._held: dict[_Key, Future[Embeddings]] = {}
        self._ref_counts: Counter[_Key] = Counter()
        self._evictable: OrderedDict[_Key, Future[Embeddings]] = OrderedDict()
        self._evictable_bytes = 0

    def acquire(self, request: Request, image: Image) -> Future[Embeddings]:
        key = request.cache_namespace, image.content_hash
        self._ref_counts[key] += 1
        if key in self._evictable:
            self._held[key] = self._evictable.pop(key)
            self._evictable_bytes -= self._held[key].result().nbytes
        elif key not in self._held:
            self._held[key] = self._encode(request.caller, image)
            self._held[key].add_done_callback(self._on_ready)
        return self._held[key]

    def release(self, request: Request, image: Image) -> None:
        key = request.cache_namespace, image.content_hash
        self._ref_counts[key] -= 1
        if self._ref_counts[key]:
            return
        del self._ref_counts[key]
        if not _has_result(job := self._held.pop(key)):
            job.cancel()
            return
        self._evictable[key] = job
        self._evictable_bytes += job.result().nbytes
        while self._evictable_bytes > self._capacity_bytes:
            self._evictable_bytes -= self._evictable.popitem(last=False)[1].result().nbytes


class ImageSlice(NamedTuple):
    """The tokens of one image that lie in a chunk."""

    tokens: NDArray[numpy.int32]  # for each, the fields of an `ImageToken`, with its position as the index
    embeddings: Embeddings


class PromptImages:
    """A running sequence holds the encoder's outputs for its next few images, which bounds their memory.

    Images that lie inside a prefix cache hit are never encoded.
    """

    def __init__(self, request: Request, cache: EncoderCache) -> None:
        self._request = request
        self._cache = cache
        self._vision = cache.vision
        self._left: deque[ImageSpan] = deque()  # that its prefill has not finished
        self._jobs: deque[Future[Embeddings]] = deque()  # for the first of those
        self._rope_positions = _mrope_positions(request, cache.vision) if cache.vision.mrope_axes else None

    @property
    def error(self) -> BaseException | None:
        return next(filter(None, (job.exception() for job in self._jobs if job.done())), None)

    def start(self, position: int) -> None:
        """Call this when the sequence is admitted, with the end of its prefix cache hit."""
        self._left.extend(span for span in self._request.images if span.stop > position)
        self._prefetch()

    def free(self) -> None:
        while self._jobs:
            self._release_first()
        self._left.clear()

    def is_waiting_at(self, position: int) -> bool:
        return self.ready_until(position + 1) <= position

    def ready_until(self, stop: int) -> int:
        """Lowers `stop` to the start of the first image that is not encoded yet."""
        for index, span in enumerate(takewhile(lambda span: span.start < stop, self._left)):
            if not (index < len(self._jobs) and _has_result(self._jobs[index])):
                return span.start
        return stop

    def indivisible_at(self, position: int) -> range:
        """Returns the positions around this edge that must be in one chunk, since they attend both ways."""
        spans = self._left if self._vision.bidirectional else ()
        around = (range(span.start, span.stop) for span in spans if span.start < position < span.stop)
        return next(around, range(position, position))

    def precedes(self, waiting: Request) -> bool:
        """Whether a waiting request has this one's next image too, so that it may soon get a longer hit."""
        is_peer = self._left and waiting.cache_namespace == self._request.cache_namespace
        return bool(is_peer) and any(
            span.image.content_hash == self._left[0].image.content_hash for span in waiting.images
        )

    def take(self, start: int, stop: int) -> tuple[ImageSlice, ...]:
        """Returns the image tokens of the next chunk, and lets go of the images that end in it."""
        slices = []
        while self._left and (span := self._left[0]).start < stop:
            tokens = self._tokens_of(span)
            first, last = tokens[:, 0].searchsorted((start, stop))
            if first < last:
                slices.append(ImageSlice(tokens[first:last], self._jobs[0].result()[first:last]))
            if span.stop > stop:
                break
            self._release_first()
        self._prefetch()
        return tuple(slices)

    def rope_positions(self, start: int, stop: int) -> list[int]:
        """With M-RoPE, an image takes fewer positions than it has tokens."""
        if (known := self._rope_positions) is None:
            return list(range(start, stop))
        shift = known[-1] + 1 - len(known)
        return [*known[start:stop], *range(max(start, len(known)) + shift, stop + shift)]

    def _prefetch(self) -> None:
        for span in islice(self._left, len(self._jobs), PREFETCHED_IMAGES):
            self._jobs.append(self._cache.acquire(self._request, span.image))

    def _release_first(self) -> None:
        self._jobs.popleft()
        self._cache.release(self._request, self._left.popleft().image)

    def _tokens_of(self, span: ImageSpan) -> NDArray[numpy.int32]:
        vision, token_ids = self._vision, numpy.array(self._request.prompt[span.start : span.stop])
        positions = span.start + numpy.flatnonzero(token_ids == vision.image_token_id)
        rows, columns = numpy.divmod(numpy.arange(len(positions)), max(1, vision.grid(span.image.size).width))
        return numpy.stack([positions, rows, columns, span.stop - 1 - positions], axis=1, dtype=numpy.int32)


def _mrope_positions(request: Request, vision: VisionSpec) -> list[int]:
    """All tokens of an image have its first position, and the text goes on after its longer side."""
    positions: list[int] = []
    following = 0
    for span in request.images:
        first = following + span.start - len(positions)
        positions += [*range(following, first), *[first] * (span.stop - span.start)]
        following = first + max(vision.grid(span.image.size))
    return [*positions, following]


def _has_result(job: Future[Embeddings]) -> bool:
    return job.done() and not job.exception()
