"""`VisionSpec`: how a model resizes an image, which tokens stand for it, and how large its encoder is."""

from abc import abstractmethod
from typing import Any, ClassVar, Literal, NamedTuple, Self

import msgspec

from loaders.models.rope import Count

Resample = Literal[0, 1, 2, 3, 4, 5]  # Pillow's filters, as preprocessor_config.json numbers them
LANCZOS: Resample = 1
BILINEAR: Resample = 2
BICUBIC: Resample = 3

_LOW_DETAIL_TOKENS = 256


class Size(NamedTuple):
    width: int
    height: int


class SideLimit(msgspec.Struct):
    """A size in an image processor's config."""

    longest_edge: Count


class TowerShape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_layers: int
    patch_size: int


class TowerConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The keys that most families have under `vision_config`."""

    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    patch_size: Count

    @property
    def shape(self) -> TowerShape:
        return TowerShape(self.hidden_size, self.intermediate_size, self.num_hidden_layers, self.patch_size)

    def layer_parameters(self, gated_mlp: bool = False) -> int:
        """Counts the parameters of all layers, with room for any family's biases and norms."""
        hidden, intermediate = self.hidden_size, self.intermediate_size
        matrices = 4 * hidden * hidden + (3 if gated_mlp else 2) * hidden * intermediate
        return self.num_hidden_layers * (matrices + 10 * hidden + 2 * intermediate)


class VisionSpec(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    """An image token is a position of the prompt whose embedding comes from the encoder.

    The API process resizes an image to `resized`, so every other method takes a size that it returned.
    """

    placeholder: ClassVar[str]  # what the chat template writes for an image
    image_processor: ClassVar[str]  # the class, under transformers.models
    has_frames_first: ClassVar[bool] = False  # Unlike the processor, the tower orders a patch by frame first.
    has_dense_mask: ClassVar[bool] = False  # The tower builds a mask for every pair of patches.
    keeps_hidden_states: ClassVar[bool] = False  # It keeps the output of every layer.

    image_token_id: int
    resample: Resample
    token_side: int  # an image token stands for a square of this many pixels a side
    max_tokens: int  # of one image
    # Whether the tokens of one image also attend to those after them, and in which layers.
    bidirectional: Literal["all", "sliding"] | None = None
    deepstack_layers: int = 0  # The encoder has a further output to add after each of the first layers.
    # With M-RoPE, which of a token's coordinates each frequency encodes: 0 for time, 1 its row, 2 its column.
    mrope_axes: tuple[int, ...] = ()
    per_layer_token_id: int = 0  # stands for an image token in a table of per-layer embeddings

    tower: TowerShape
    num_parameters: int  # of the tower and its projector

    @classmethod
    @abstractmethod
    def read(cls, config: dict[str, Any], preprocessor: dict[str, Any], text_size: int) -> Self:
        """Takes config.json, the image processor's config, and the language model's hidden size."""
        raise NotImplementedError

    def resized(self, size: Size, low_detail: bool = False) -> Size:
        """Returns the size that transformers' processor would resize to, if that is within `max_tokens`."""
        max_tokens = self._token_limit(low_detail)
        columns, rows = (max(1, count) for count in self._fit(size, max_tokens))
        # In a very thin image, the short side was raised to one token, so the long side must give way.
        columns = min(columns, max(1, max_tokens // min(rows, columns)))
        return Size(columns * self.token_side, min(rows, max_tokens // columns) * self.token_side)

    def grid(self, size: Size) -> Size:
        """Returns how many image tokens lie along each side."""
        return Size(size.width // self.token_side, size.height // self.token_side)

    def num_tokens(self, size: Size) -> int:
        columns, rows = self.grid(size)
        return columns * rows

    def expansion(self, size: Size) -> str:
        """Returns the text that replaces the placeholder. It is tokenized with the rest of the prompt."""
        return self.placeholder * self.num_tokens(size)

    def processor_config(self, stored: dict[str, Any]) -> dict[str, Any]:
        """A family whose image processor needs torchvision adapts that of another family here."""
        return stored

    def with_max_tokens(self, max_tokens: int) -> Self:
        return msgspec.structs.replace(
            self, max_tokens=min(self.max_tokens, max(max_tokens, self.min_tokens))
        )

    @property
    def min_tokens(self) -> int:
        """No image can be given fewer."""
        return 1

    @property
    def largest_size(self) -> Size:
        """The resized image that takes the most memory."""
        rows = int(self.max_tokens**0.5)
        return Size(self.max_tokens // rows * self.token_side, rows * self.token_side)

    @property
    def max_patches(self) -> int:
        """The most positions that the tower computes at once."""
        return self.max_tokens * (self.token_side // self.tower.patch_size) ** 2

    def _token_limit(self, low_detail: bool) -> int:
        return min(self.max_tokens, _LOW_DETAIL_TOKENS) if low_detail else self.max_tokens

    @abstractmethod
    def _fit(self, size: Size, max_tokens: int) -> tuple[int, int]:
        """Returns the columns and rows of image tokens."""
        raise NotImplementedError
