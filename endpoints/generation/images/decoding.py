"""Reads image files with Pillow. The header comes first, so that limits apply before pixels are decoded."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from PIL import ExifTags, Image, UnidentifiedImageError

from endpoints.http.errors import ApiError, over_limit
from loaders.settings.limits import LimitSettings

# Pillow knows dozens more, with decoders that are less tested or that start other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
# A progressive JPEG has about ten scans. Each is a pass over all pixels, and may take only a few bytes.
_START_OF_SCAN = b"\xff\xda"
_MAX_SCANS = 1000


@dataclass(frozen=True)
class ImageFile:
    """A file whose header is within the limits. `param` is the field of the request that gave it."""

    content: bytes = field(repr=False)
    param: str
    size: tuple[int, int]  # The width and height, once it is upright.
    orientation: int  # As in EXIF.
    digest: bytes

    def decode(self) -> Image.Image:
        """Returns the first frame, upright and in RGB."""
        with _reading(self.param):
            image = _to_rgb(_open(self.content))
            return image.transpose(_TRANSPOSITIONS[self.orientation]) if self.orientation > 1 else image


def read_header(content: bytes, param: str, limits: LimitSettings) -> ImageFile:
    try:
        with _reading(param):
            image = _open(content)
    except Image.DecompressionBombError:
        raise over_limit(
            f"{param} has too many pixels", limits, "max_image_megapixels", param=param
        ) from None
    width, height = image.size
    if width * height > limits.max_image_megapixels * 10**6:
        raise over_limit(
            f"{param} has {width} x {height} pixels", limits, "max_image_megapixels", param=param
        )
    if image.info.get("progressive") and content.count(_START_OF_SCAN) > _MAX_SCANS:
        raise invalid_image(param, f"is a JPEG of more than {_MAX_SCANS} scans")
    orientation = _read_orientation(image)
    size = (height, width) if orientation in _SIDEWAYS else (width, height)
    return ImageFile(content, param, size, orientation, hashlib.sha256(content).digest())


def invalid_image(param: str, problem: str) -> ApiError:
    return ApiError(f"{param} {problem}.", param=param, code="invalid_image")


def _open(content: bytes) -> Image.Image:
    return Image.open(io.BytesIO(content), formats=_FORMATS)


@contextmanager
def _reading(param: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise
    except UnidentifiedImageError:
        raise invalid_image(param, "is not a PNG, JPEG, WebP, GIF or BMP image") from None
    except MemoryError:
        raise invalid_image(param, "is too large for the server's free memory") from None
    except Exception as error:  # Pillow reports damage with many types, from OSError to SyntaxError.
        raise invalid_image(param, f"is a damaged or incomplete image: {error}") from None


def _read_orientation(image: Image.Image) -> int:
    """Viewers show an image whose EXIF data is damaged as it is stored."""
    try:
        # PNG's own `getexif` would decode the pixels, to look for a chunk that follows them.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:
        return 1
    return int(orientation) if orientation in _TRANSPOSITIONS else 1


def _to_rgb(image: Image.Image) -> Image.Image:
    """Transparent pixels become white. Their own colour is arbitrary, and usually black."""
    image.load()
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode == "I;16":  # `convert` would clip the values to 8 bits instead of scaling them.
        image = image.point(lambda value: value / 257 + 0.5)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is None:
        return image
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=alpha)
    return background
