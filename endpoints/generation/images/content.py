"""The content of a chat message: text, with any images among it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, Literal, get_args

import msgspec

from endpoints.http.body import Body
from endpoints.http.errors import quoted

Detail = Literal["auto", "low", "high", "original"]

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_IMAGE_PARTS = ("image_url", "input_image")


class ImageSource(msgspec.Struct, frozen=True):
    """An image as a request gives it. Protocols put these straight into a message's content."""

    url: str
    low_detail: bool = False
    # An agent cannot take an image out of its history, so refusing one would end its whole session.
    note: str | None = None  # What a model without vision reads instead. None refuses the request.


Part = str | ImageSource
Content = str | Sequence[Part]


class TextPart(Body):
    type: Literal["text"]
    text: str


class ImageUrl(Body):
    url: str
    detail: Detail = "auto"


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl


def read_content(content: object) -> Content | None:
    """Returns a string, unless there are images."""
    if content is None or isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise ValueError("Input should be a string, or a list of parts")
    return join_parts(part if isinstance(part, Part) else _read_part(part) for part in content)


def _read_part(part: Any) -> Part:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in _IMAGE_PARTS:
        return _read_image(part)
    if kind not in _TEXT_PARTS:
        raise ValueError(f"Parts may have type 'text' or 'image_url', and one has type {quoted(kind)}")
    key = "refusal" if kind == "refusal" else "text"
    if not isinstance(text := part.get(key), str):
        raise ValueError(f"A part of type {kind!r} needs a string as its `{key}`")
    return text


def _read_image(part: dict[str, Any]) -> ImageSource:
    """Clients of Mistral's API and of the Responses API send the URL without an object around it."""
    given = part.get("image_url")
    fields = given if isinstance(given, dict) else part | {"url": given}
    if not isinstance(url := fields.get("url"), str):
        raise ValueError("An image needs a string as its `image_url.url`")
    if (detail := fields.get("detail") or "auto") not in get_args(Detail):
        raise ValueError(f"An image's `detail` is one of {', '.join(get_args(Detail))}, not {quoted(detail)}")
    return ImageSource(url, low_detail=detail == "low")


def join_parts(parts: Iterable[Part], separator: str = "") -> Content:
    """Puts `separator` between texts. With images, each part keeps its index, so that errors can name it."""
    joined: list[Part] = []
    for part in parts:
        follows_text = bool(joined) and isinstance(joined[-1], str)
        joined.append(separator + part if follows_text and isinstance(part, str) else part)
    texts = [part for part in joined if isinstance(part, str)]
    return "".join(texts) if len(texts) == len(joined) else tuple(joined)


def images_in(content: Content | None) -> Iterator[tuple[int, ImageSource]]:
    """Yields each image with its index among the parts."""
    if content and not isinstance(content, str):
        yield from ((index, part) for index, part in enumerate(content) if isinstance(part, ImageSource))


def as_text(content: Content) -> str:
    """Returns what a model without vision reads."""
    if isinstance(content, str):
        return content
    paragraphs = []
    for is_text, run in groupby(content, lambda part: isinstance(part, str)):
        texts = [part if isinstance(part, str) else part.note or "" for part in run]
        paragraphs += ["".join(texts)] if is_text else texts
    return "\n\n".join(filter(None, paragraphs))
