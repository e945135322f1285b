"""The vision of Idefics3 and SmolVLM. An image is cut into square tiles, and a small copy of it follows."""

import math
from typing import Any, Self

import msgspec

from loaders.models.rope import Count
from loaders.models.vision.base import LANCZOS, Resample, SideLimit, Size, TowerConfig, VisionSpec

_MARK = "<fake_token_around_image>"
_MAX_SIDE = 4096


class _Tower(TowerConfig, frozen=True, kw_only=True):
    hidden_size: Count = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    patch_size: Count = 32
    image_size: Count = 224


class _Config(msgspec.Struct):
    vision_config: _Tower
    image_token_id: int = 128257
    scale_factor: Count = 2


class _Preprocessor(msgspec.Struct):
    resample: Resample = LANCZOS
    size: SideLimit | None = None
    max_image_size: SideLimit | None = None
    do_image_splitting: bool = True


class Idefics3Vision(VisionSpec, frozen=True, kw_only=True):
    placeholder = "<image>"
    image_processor = "idefics3.image_processing_pil_idefics3.Idefics3ImageProcessorPil"

    tile_side: int
    longest_side: int
    is_tiled: bool

    @classmethod
    def read(cls, config: dict[str, Any], preprocessor: dict[str, Any], text_size: int) -> Self:
        model, images = msgspec.convert(config, _Config), msgspec.convert(preprocessor, _Preprocessor)
        tower = model.vision_config
        tile_side = images.max_image_size.longest_edge if images.max_image_size else tower.image_size
        longest_side = min(images.size.longest_edge if images.size else 4 * tile_side, _MAX_SIDE)
        token_side = tower.patch_size * model.scale_factor
        if tile_side % token_side:
            raise ValueError(f"max_image_size must be a multiple of {token_side}")
        tiles = math.ceil(longest_side / tile_side) ** 2 + 1 if images.do_image_splitting else 1
        rows = 3 * tower.patch_size**2 + (tower.image_size // tower.patch_size) ** 2 + 3
        return cls(
            image_token_id=model.image_token_id,
            resample=images.resample,
            token_side=token_side,
            max_tokens=tiles * (tile_side // token_side) ** 2,
            tile_side=tile_side,
            longest_side=longest_side,
            is_tiled=images.do_image_splitting,
            tower=tower.shape,
            num_parameters=tower.layer_parameters()
            + (rows + model.scale_factor**2 * text_size) * tower.hidden_size,
        )

    def resized(self, size: Size, low_detail: bool = False) -> Size:
        """The processor stretches this once more, to whole tiles."""
        long, ratio = self.longest_side, size.width / size.height
        if self.is_tiled:
            max_tiles = max(1, self._token_limit(low_detail) // self._tile_tokens - 1)
            long = min(long, math.isqrt(max_tiles) * self.tile_side)
        short = int(long / ratio) if ratio >= 1 else int(long * ratio)
        short = max(1, short + short % 2)
        return Size(long, short) if ratio >= 1 else Size(short, long)

    def num_tokens(self, size: Size) -> int:
        columns, rows = self._tiles(size)
        return (columns * rows + 1) * self._tile_tokens

    def expansion(self, size: Size) -> str:
        (columns, rows), tile = self._tiles(size), self.placeholder * self._tile_tokens
        lines = (
            "".join(f"{_MARK}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        )
        return "".join(lines) + "\n" * bool(rows) + f"{_MARK}<global-img>{tile}{_MARK}"

    @property
    def min_tokens(self) -> int:
        return self._tile_tokens

    @property
    def largest_size(self) -> Size:
        return self.resized(Size(1, 1))

    @property
    def _tile_tokens(self) -> int:
        return (self.tile_side // self.token_side) ** 2

    def _tiles(self, size: Size) -> Size:
        """Returns the columns and rows of tiles. An image that fits in one has only the small copy."""
        ratio, long = size.width / size.height, math.ceil(max(size) / self.tile_side)
        if long == 1 or not self.is_tiled:
            return Size(0, 0)
        stretched = long * self.tile_side
        short = math.ceil(int(stretched / ratio if ratio >= 1 else stretched * ratio) / self.tile_side)
        return Size(long, short) if ratio >= 1 else Size(short, long)
