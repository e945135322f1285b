"""Carries a chat's images through its template, to the tokens that stand for them.

While messages are joined, reordered and escaped, an image is a random mark in the text. The template then
gets it as a part, and writes the model's placeholder, which grows to the image's tokens. A client cannot
guess a mark, and a placeholder that it types is escaped like any control token.
"""

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from endpoints.generation.images.content import Content, ImageSource
from endpoints.generation.images.decoding import ImageFile
from endpoints.generation.tool_messages import ChatMessage
from endpoints.http.errors import ApiError
from loaders.models.vision.base import Size, VisionSpec
from loaders.tokenization.chat_template import ChatTemplate


@dataclass(frozen=True)
class PromptImage:
    file: ImageFile
    size: Size  # What the model resizes it to.


class ChatImages:
    """Serves one request, whose messages go through `mark`, `to_parts` and `expand` in that order."""

    def __init__(self, vision: VisionSpec, images: Sequence[tuple[ImageSource, PromptImage]]) -> None:
        self.vision = vision
        self.in_order: list[PromptImage] = []  # As the prompt has them.
        self.num_tokens = sum(vision.num_tokens(image.size) for _, image in images)
        self._images = [image for _, image in images]
        secret = secrets.token_hex()
        self._marks = {source: f"{secret}{index};" for index, (source, _) in enumerate(images)}
        self._mark = re.compile(rf"{secret}(\d+);")

    def mark(self, content: Content) -> str:
        if isinstance(content, str):
            return content
        return "".join(part if isinstance(part, str) else self._marks[part] for part in content)

    def to_parts(
        self, messages: Sequence[ChatMessage], template: ChatTemplate, param: str
    ) -> list[ChatMessage]:
        """Most templates take parts only from the user. Other roles get the text that a part becomes."""
        if self.vision.placeholder not in template.image_text:
            raise ApiError(
                f"The chat template {template.name} does not write {self.vision.placeholder} for an image. "
                "Use the model's own template, by leaving out prompt_template.",
                param=param,
                code="unsupported_feature",
            )
        placed = []
        for message in messages:
            pieces = self._mark.split(message["content"])
            self.in_order += [self._images[int(index)] for index in pieces[1::2]]
            texts = pieces[::2]
            takes_parts = message["role"] == "user" and len(texts) > 1
            placed.append(
                message | {"content": _parts(texts) if takes_parts else template.image_text.join(texts)}
            )
        return placed

    def expand(self, text: str, param: str) -> str:
        """This works on the text, since a tokenizer merges the line breaks around an image with others."""
        first, *rest = text.split(self.vision.placeholder)
        if len(rest) != len(self.in_order):
            raise ApiError(
                f"{param} has {len(self.in_order)} images, but its prompt has {self.vision.placeholder} "
                f"{len(rest)} times. The chat template drops one, or parse_control_tokens lets text add one.",
                param=param,
            )
        expansions = (self.vision.expansion(image.size) for image in self.in_order)
        return first + "".join(expansion + after for expansion, after in zip(expansions, rest, strict=True))


def _parts(texts: list[str]) -> list[dict[str, str]]:
    """Returns the parts of a message that has an image between each two of these texts."""
    parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})]
    return [part for part in parts[1:] if part.get("text") != ""]
