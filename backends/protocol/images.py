"""The images of a prompt."""

import struct
from collections.abc import Sequence
from hashlib import sha256

import msgspec

from loaders.models.vision.base import Size, VisionSpec


class Image(msgspec.Struct, frozen=True):
    """An upright image that has been resized to `VisionSpec.resized`."""

    size: Size
    pixels: bytes  # RGB, row by row
    content_hash: bytes

    @classmethod
    def of(cls, size: Size, pixels: bytes) -> "Image":
        """Images are untrusted, and a collision would give one the cache of another, so this is SHA-256."""
        digest = sha256(struct.pack("<ii", *size))
        digest.update(pixels)
        return cls(size, pixels, digest.digest())

    def __repr__(self) -> str:
        return f"Image({self.size.width}x{self.size.height}, {self.content_hash[:8].hex()})"


class ImageSpan(msgspec.Struct, frozen=True):
    """A prompt's positions from an image's first token to its last. Other tokens may lie between them."""

    start: int
    stop: int
    image: Image


def locate_images(
    prompt: Sequence[int], images: Sequence[Image], vision: VisionSpec
) -> tuple[ImageSpan, ...]:
    """The prompt has the `expansion` of each image, in order. Raises ValueError if it does not."""
    positions = [position for position, token_id in enumerate(prompt) if token_id == vision.image_token_id]
    counts = [vision.num_tokens(image.size) for image in images]
    if len(positions) != sum(counts):
        raise ValueError(f"the prompt has {len(positions)} image tokens, but its images need {sum(counts)}")
    if positions and positions[-1] == len(prompt) - 1:
        raise ValueError("the prompt ends with an image token, and text must follow an image")
    spans, first = [], 0
    for image, count in zip(images, counts, strict=True):
        spans.append(ImageSpan(positions[first], positions[first + count - 1] + 1, image))
        first += count
    return tuple(spans)
