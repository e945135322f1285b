"""Pixtral, the vision of Mistral Small 3.1 and its successors. A token ends each row of an image."""

import math
from typing import Any, Self

import msgspec

from loaders.models.rope import Count
from loaders.models.vision.base import BICUBIC, Resample, SideLimit, Size, TowerConfig, VisionSpec


class _Tower(TowerConfig, frozen=True, kw_only=True):
    image_size: Count = 1024


class _Config(msgspec.Struct):
    vision_config: _Tower
    image_token_index: int = 10
    spatial_merge_size: Count = 2


class _Preprocessor(msgspec.Struct):
    resample: Resample = BICUBIC
    size: SideLimit | None = None


class PixtralVision(VisionSpec, frozen=True, kw_only=True):
    placeholder = "[IMG]"
    image_processor = "pixtral.image_processing_pil_pixtral.PixtralImageProcessorPil"
    has_dense_mask = keeps_hidden_states = True

    longest_side: int

    @classmethod
    def read(cls, config: dict[str, Any], preprocessor: dict[str, Any], text_size: int) -> Self:
        model, images = msgspec.convert(config, _Config), msgspec.convert(preprocessor, _Preprocessor)
        tower, merged = model.vision_config, model.spatial_merge_size**2
        longest_side = images.size.longest_edge if images.size else tower.image_size
        side = tower.patch_size * model.spatial_merge_size
        rows = 3 * tower.patch_size**2 + merged * tower.hidden_size + text_size + 2
        return cls(
            image_token_id=model.image_token_index,
            resample=images.resample,
            token_side=side,
            max_tokens=math.ceil(longest_side / side) ** 2,
            longest_side=longest_side,
            tower=tower.shape,
            num_parameters=tower.layer_parameters(gated_mlp=True)
            + rows * tower.hidden_size
            + (text_size + 2) * text_size,
        )

    def expansion(self, size: Size) -> str:
        columns, rows = self.grid(size)
        return "[IMG_BREAK]".join([self.placeholder * columns] * rows) + "[IMG_END]"

    def _fit(self, size: Size, max_tokens: int) -> tuple[int, int]:
        excess = max(1, max(size) / min(self.longest_side, math.isqrt(max_tokens) * self.token_side))
        columns, rows = (math.ceil(math.floor(length / excess) / self.token_side) for length in size)
        return columns, rows
