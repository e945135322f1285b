"""The vision of Muse Glimmer. An image keeps its size, within a number of tokens."""

import math
from itertools import product
from typing import Any, Self

import msgspec

from loaders.models.rope import Count
from loaders.models.vision.base import LANCZOS, Resample, Size, TowerConfig, VisionSpec
from loaders.models.vision.qwen import QwenVision


class _Tower(TowerConfig, frozen=True, kw_only=True):
    patch_size: Count = 14
    patch_temporal: Count = 2
    merge_size: Count = 2
    pos_emb_height: Count = 32
    pos_emb_width: Count = 32


class _Config(msgspec.Struct):
    vision_config: _Tower
    image_token_id: int = 200092
    out_hidden_size: Count = 6144
    projector_hidden_size: Count = 4096


class _Preprocessor(msgspec.Struct):
    resample: Resample = LANCZOS
    max_image_tokens: Count = 4096


class MuseGlimmerVision(VisionSpec, frozen=True, kw_only=True):
    placeholder = "<|patch|>"
    image_processor = QwenVision.image_processor
    has_frames_first = True

    @classmethod
    def read(cls, config: dict[str, Any], preprocessor: dict[str, Any], text_size: int) -> Self:
        model, images = msgspec.convert(config, _Config), msgspec.convert(preprocessor, _Preprocessor)
        tower, projected = model.vision_config, model.projector_hidden_size
        rows = 3 * tower.patch_temporal * tower.patch_size**2 + tower.pos_emb_height * tower.pos_emb_width + 4
        return cls(
            image_token_id=model.image_token_id,
            resample=images.resample,
            token_side=tower.patch_size * tower.merge_size,
            max_tokens=images.max_image_tokens,
            tower=tower.shape,
            num_parameters=tower.layer_parameters()
            + rows * tower.hidden_size
            + (model.out_hidden_size + projected + text_size) * projected,
        )

    def processor_config(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Its tower takes the patches row by row, and merges them last."""
        return {"image_mean": [0.5] * 3, "image_std": [0.5] * 3} | stored | {"merge_size": 1}

    def expansion(self, size: Size) -> str:
        return f"<|image_start|>{super().expansion(size)}<|image_end|>"

    def _fit(self, size: Size, max_tokens: int) -> tuple[int, int]:
        """Rounds each side up or down, whichever keeps the proportions best."""
        columns, rows = size.width / self.token_side, size.height / self.token_side
        if rows * columns > max_tokens:
            ratio = columns / rows
            rows = (max_tokens / ratio) ** 0.5
            columns = rows * ratio
        # The order of this set breaks ties, as it does in transformers.
        grids = set(product(*([math.floor(count), math.ceil(count)] for count in (rows, columns))))
        best = min(
            (grid for grid in grids if 0 < math.prod(grid) <= max_tokens),
            key=lambda grid: abs(grid[0] / grid[1] - size.height / size.width),
            default=(round(rows), round(columns)),
        )
        return best[1], best[0]
