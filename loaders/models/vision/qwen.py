"""The vision of Qwen2.5-VL, and of Qwen3-VL and its successors. An image keeps its size, within bounds."""

import math
from typing import Any, Self

import msgspec

from loaders.models.rope import Count
from loaders.models.vision.base import BICUBIC, Resample, Size, TowerConfig, VisionSpec


class _Tower(TowerConfig, frozen=True, kw_only=True):
    num_hidden_layers: Count = msgspec.field(name="depth")
    patch_size: Count = 14
    spatial_merge_size: Count = 2
    temporal_patch_size: Count = 2
    num_position_embeddings: int = 0
    deepstack_visual_indexes: tuple[int, ...] = ()


class _Config(msgspec.Struct):
    model_type: str
    vision_config: _Tower
    image_token_id: int = 151655


class _Bounds(msgspec.Struct):
    """Despite their names, these are numbers of pixels."""

    shortest_edge: Count = 56 * 56
    longest_edge: Count = 4096 * 4096


class _Preprocessor(msgspec.Struct):
    resample: Resample = BICUBIC
    size: _Bounds | None = None
    min_pixels: Count | None = None
    max_pixels: Count | None = None


class QwenVision(VisionSpec, frozen=True, kw_only=True):
    placeholder = "<|image_pad|>"
    image_processor = "Qwen2VLImageProcessorPil"

    min_pixels: int

    @classmethod
    def read(cls, config: dict[str, Any], preprocessor: dict[str, Any], text_size: int) -> Self:
        model, images = msgspec.convert(config, _Config), msgspec.convert(preprocessor, _Preprocessor)
        tower, bounds = model.vision_config, images.size or _Bounds()
        side, num_mergers = (
            tower.patch_size * tower.spatial_merge_size,
            len(tower.deepstack_visual_indexes) + 1,
        )
        merged_size = tower.hidden_size * tower.spatial_merge_size**2
        embedding_rows = 3 * tower.temporal_patch_size * tower.patch_size**2 + tower.num_position_embeddings
        return cls(
            image_token_id=model.image_token_id,
            resample=images.resample,
            token_side=side,
            max_tokens=max(1, (images.max_pixels or bounds.longest_edge) // side**2),
            min_pixels=images.min_pixels or bounds.shortest_edge,
            deepstack_layers=num_mergers - 1,
            tower=tower.shape,
            num_parameters=tower.layer_parameters(gated_mlp=model.model_type == "qwen2_5_vl")
            + embedding_rows * tower.hidden_size
            + num_mergers * (merged_size + 4) * (merged_size + text_size),
        )

    def _fit(self, size: Size, max_tokens: int) -> tuple[int, int]:
        (width, height), side = size, self.token_side
        columns, rows = round(width / side), round(height / side)
        if columns * rows * side**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (height * width))
            columns, rows = math.ceil(width * growth / side), math.ceil(height * growth / side)
        if columns * rows <= max_tokens:
            return columns, rows
        excess = math.sqrt(height * width / (max_tokens * side**2))
        return math.floor(width / excess / side), math.floor(height / excess / side)
