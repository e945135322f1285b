"""Puts the image encoder's outputs into a step of the language model."""

from dataclasses import dataclass
from functools import cached_property

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from backends.kernels.batch import Batch, upload
from backends.protocol.packed_step import ImageToken, StepImages
from loaders.models.vision.base import VisionSpec


@dataclass(frozen=True)
class ImageInputs:
    """The image tokens of a step. Each tensor is uploaded only if this shard reads it."""

    vision: VisionSpec
    images: StepImages
    num_tokens: int  # of the whole step
    dtype: torch.dtype
    device: torch.device

    def embed(self, token_embeddings: Tensor) -> Tensor:
        return token_embeddings.index_copy_(0, self._indices, self._embeddings[:, 0])

    def add_deepstack(self, hidden: Tensor, layer_index: int) -> None:
        hidden.index_add_(0, self._indices, self._embeddings[:, 1 + layer_index])

    def per_layer_token_ids(self, token_ids: Tensor) -> Tensor:
        return token_ids.index_fill(0, self._indices, self.vision.per_layer_token_id)

    @cached_property
    def rope_offsets(self) -> Tensor | None:
        """Returns [tokens, frequencies]. For some frequencies, M-RoPE adds a token's row or column."""
        if not (axes := self.vision.mrope_axes):
            return None
        tokens, offsets = self._tokens, numpy.zeros((self.num_tokens, 3), numpy.int32)
        offsets[tokens.token_index, 1], offsets[tokens.token_index, 2] = tokens.row, tokens.column
        return upload(offsets[:, axes], self.device)

    def lookahead(self, is_sliding: bool) -> Tensor | None:
        """Returns how many positions after its own each token attends to, if a layer of this kind has any."""
        applies = self.vision.bidirectional == "all" or (self.vision.bidirectional and is_sliding)
        return self._lookahead if applies else None

    @cached_property
    def _lookahead(self) -> Tensor:
        lookahead = numpy.zeros(self.num_tokens, numpy.int32)
        lookahead[self._tokens.token_index] = self._tokens.following
        return upload(lookahead, self.device)

    @cached_property
    def _tokens(self) -> "ImageToken[NDArray[numpy.int32]]":
        table = numpy.frombuffer(self.images.tokens, numpy.int32).reshape(-1, len(ImageToken._fields))
        return ImageToken(*table.T)

    @cached_property
    def _indices(self) -> Tensor:
        return upload(self._tokens.token_index.astype(numpy.int64), self.device)

    @cached_property
    def _embeddings(self) -> Tensor:
        """Returns [image tokens, 1 + deepstack layers, hidden_size]."""
        values = upload(numpy.frombuffer(self.images.embeddings, numpy.uint8), self.device).view(self.dtype)
        return values.view(len(self._indices), 1 + self.vision.deepstack_layers, -1)


@dataclass(frozen=True)
class ImageUploader:
    """The key for `Batch.derive`, so that a model and its MTP head share a step's `ImageInputs`."""

    vision: VisionSpec
    dtype: torch.dtype

    def __call__(self, batch: Batch) -> ImageInputs:
        step, device = batch.step, batch.device.token_ids.device
        assert step.images
        return ImageInputs(self.vision, step.images, step.num_tokens, self.dtype, device)
