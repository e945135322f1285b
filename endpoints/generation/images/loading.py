"""Takes a request's images from their URLs to the pixels that a worker encodes, off the event loop.

Headers are read first. They give the number of tokens, so a prompt that cannot fit decodes nothing.
"""

import asyncio
import base64
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Self
from urllib.parse import unquote_to_bytes

from msgspec.structs import replace

from backends.protocol.images import Image, locate_images
from backends.serving.language_model import ServedModel
from endpoints.generation.context import AppContext
from endpoints.generation.images.content import images_in
from endpoints.generation.images.decoding import ImageFile, invalid_image, read_header
from endpoints.generation.images.fetching import ImageFetcher
from endpoints.generation.images.placement import ChatImages, PromptImage
from endpoints.generation.outputs import ChoiceGroup
from endpoints.generation.parameters import Message
from endpoints.http.errors import ApiError, over_limit, quoted
from loaders.models.vision.base import Size
from loaders.process.fair_executor import FairExecutor

_CACHE_BYTES = 2**28
_BYTES_PER_PIXEL = 3

_CacheKey = tuple[str, bytes, Size, int]  # The caller, the file's digest, the size and the filter.


class _SharedState:
    """Only the event loop uses it."""

    def __init__(self) -> None:
        # Pillow releases the GIL. The pool is small because a decoder holds an image at its full size.
        self.threads = FairExecutor("image", num_threads=4, max_per_caller=3)
        self.held_bytes = 0
        # Each turn of a chat sends all its images again. The least recently used is first.
        self._cache: OrderedDict[_CacheKey, Image] = OrderedDict()
        self._cached_bytes = 0

    async def decode(self, image: PromptImage, resample: int, caller: str) -> Image:
        """The cache is apart for each caller, who could otherwise time it to learn what another has sent."""
        key = (caller, image.file.digest, image.size, resample)
        if key not in self._cache:
            decoded = await asyncio.wrap_future(self.threads.submit(caller, _decode, image, resample))
            if self._cache.setdefault(key, decoded) is decoded:
                self._cached_bytes += len(decoded.pixels)
        self._cache.move_to_end(key)
        decoded = self._cache[key]
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= len(self._cache.popitem(last=False)[1].pixels)
        return decoded


class ImageLoader:
    """Serves one request. Its images count against a limit on memory until the `with` block ends."""

    def __init__(self, context: AppContext, caller: str) -> None:
        self._threads = context.threads
        self._options = context.options
        self._shared = context.state(_SharedState)
        self._caller = caller
        self._held_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._shared.held_bytes -= self._held_bytes

    async def open(
        self, messages: Sequence[Message], model: ServedModel, param: str = "messages"
    ) -> ChatImages | None:
        """Returns None if the prompt has no images."""
        found = [
            (source, f"{param}[{index}].content[{position}]")
            for index, message in enumerate(messages)
            for position, source in images_in(message.content)
        ]
        if not found:
            return None
        if (vision := model.vision) is None:
            if refused := next((path for source, path in found if source.note is None), None):
                raise _no_vision_error(model, refused)
            return None
        if len(found) > self._options.limits.max_images:
            raise over_limit(
                f"{param} has {len(found)} images", self._options.limits, "max_images", param=param
            )
        paths: dict[str, str] = {}
        for source, path in found:
            paths.setdefault(source.url, path)
        files = await self._read_files(paths)
        images = []
        for source, _ in found:
            file = files[source.url]
            images.append((source, PromptImage(file, vision.resized(Size(*file.size), source.low_detail))))
        return ChatImages(vision, images)

    async def attach(self, images: ChatImages, group: ChoiceGroup) -> None:
        """Decodes the images, and gives them to the request of each choice."""
        pixels = sum(image.size.width * image.size.height for image in images.in_order)
        self._hold(_BYTES_PER_PIXEL * pixels * len(group.choices))
        try:
            async with asyncio.TaskGroup() as running:
                tasks = {
                    image: running.create_task(
                        self._shared.decode(image, images.vision.resample, self._caller)
                    )
                    for image in dict.fromkeys(images.in_order)
                }
        except* ApiError as errors:
            raise errors.exceptions[0] from None
        decoded, ids = [tasks[image].result() for image in images.in_order], group.choices[0].prompt.ids
        try:
            spans = await self._threads.run(
                len(ids), locate_images, ids, decoded, images.vision, caller=self._caller
            )
        except ValueError as error:
            raise ApiError(f"messages cannot be used: {error}.", param="messages") from None
        for choice in group.choices:
            choice.request = replace(choice.request, images=spans)

    async def _read_files(self, paths: Mapping[str, str]) -> dict[str, ImageFile]:
        """Takes each URL with the first field that gave it."""
        downloads = await self._download({url: path for url, path in paths.items() if not _is_data_url(url)})

        def read(url: str, path: str) -> ImageFile:
            content = downloads[url] if url in downloads else _read_data_url(url, path)
            return read_header(content, path, self._options.limits)

        # Even a small file can be slow to open, so none is read on the event loop.
        reading = self._shared.threads.submit(
            self._caller, lambda: {url: read(url, paths[url]) for url in paths}
        )
        return await asyncio.wrap_future(reading)

    async def _download(self, paths: Mapping[str, str]) -> dict[str, bytes]:
        if not paths:
            return {}
        for url, path in paths.items():
            if not url[:8].lower().startswith(("http://", "https://")):
                raise invalid_image(
                    path, f"has the URL {quoted(url)}. Send data:image/png;base64,... instead"
                )
            if not self._options.fetches_image_urls:
                problem = (
                    f"{path} is a URL to download, but network.fetch_image_urls is off. Send a data: URL."
                )
                raise ApiError(problem, param=path, code="unsupported_feature")
        self._hold(reserved_bytes := int(self._options.limits.max_body_mib * 2**20))
        downloads = await ImageFetcher(self._options.allowed_image_networks, self._options.limits).fetch(
            paths
        )
        self._hold(sum(map(len, downloads.values())) - reserved_bytes)
        return downloads

    def _hold(self, size_bytes: int) -> None:
        """A body of a few bytes can stand for many MiB of pixels, so the limits on bodies are not enough."""
        limits = self._options.limits
        free_bytes = limits.max_image_memory_mib * 2**20 - size_bytes
        if self._held_bytes > free_bytes:
            raise over_limit("The request's images need too much memory", limits, "max_image_memory_mib")
        if self._shared.held_bytes > free_bytes:
            problem = "The images of unanswered requests fill limits.max_image_memory_mib."
            raise ApiError(problem, status=429, code="queue_full", headers={"Retry-After": "1"})
        self._held_bytes += size_bytes
        self._shared.held_bytes += size_bytes


def _no_vision_error(model: ServedModel, path: str) -> ApiError:
    remedy = "If it has an image encoder, set `vision: true` in its config."
    if model.settings.vision:
        remedy = "The server's log says why its `vision: true` could not be applied."
    message = f"{path} is an image, but {model.id} reads only text. {remedy}"
    return ApiError(message, param=path, code="unsupported_feature")


def _is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def _read_data_url(url: str, path: str) -> bytes:
    """Clients often give the wrong media type, so it is not used. They also wrap lines and drop padding."""
    header, _, payload = url.partition(",")
    try:
        content = unquote_to_bytes(payload) if "%" in payload else payload.encode()
        return base64.urlsafe_b64decode(content + b"==") if header.lower().endswith(";base64") else content
    except ValueError:
        raise invalid_image(path, "is not valid base64") from None


def _decode(image: PromptImage, resample: int) -> Image:
    return Image.of(image.size, image.file.decode().resize(image.size, resample).tobytes())
