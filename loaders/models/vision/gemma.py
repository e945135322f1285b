"""The vision of Gemma 3, which makes every image a square, and of Gemma 4, which keeps its proportions."""

import math
from typing import Any, Literal, Self

import msgspec

from loaders.models.rope import Count
from loaders.models.vision.base import BICUBIC, BILINEAR, Resample, Size, TowerConfig, VisionSpec


class _SiglipTower(TowerConfig, frozen=True, kw_only=True):
    patch_size: Count = 16
    image_size: Count = 224


class _Gemma3Config(msgspec.Struct):
    vision_config: _SiglipTower
    image_token_index: int = 262144
    mm_tokens_per_image: Count = 256


class _Gemma3Preprocessor(msgspec.Struct):
    resample: Resample = BILINEAR


class Gemma3Vision(VisionSpec, frozen=True, kw_only=True):
    """Like transformers' processor by default, this makes no crops ("pan and scan")."""

    placeholder = "<start_of_image>"
    image_processor = "gemma3.image_processing_pil_gemma3.Gemma3ImageProcessorPil"

    @classmethod
    def read(cls, config: dict[str, Any], preprocessor: dict[str, Any], text_size: int) -> Self:
        model = msgspec.convert(config, _Gemma3Config)
        tower = model.vision_config
        rows = 3 * tower.patch_size**2 + (tower.image_size // tower.patch_size) ** 2 + 4
        return cls(
            image_token_id=model.image_token_index,
            resample=msgspec.convert(preprocessor, _Gemma3Preprocessor).resample,
            token_side=tower.image_size // math.isqrt(model.mm_tokens_per_image),
            max_tokens=model.mm_tokens_per_image,
            bidirectional="all",
            tower=tower.shape,
            num_parameters=tower.layer_parameters() + (rows + text_size) * tower.hidden_size,
        )

    def resized(self, size: Size, low_detail: bool = False) -> Size:
        return self.largest_size

    def expansion(self, size: Size) -> str:
        return f"\n\n{self.placeholder}{'<image_soft_token>' * self.max_tokens}<end_of_image>\n\n"

    @property
    def min_tokens(self) -> int:
        return self.max_tokens


class _Gemma4Tower(TowerConfig, frozen=True, kw_only=True):
    patch_size: Count = 16
    pooling_kernel_size: Count = 3
    position_embedding_size: Count = 10240


class _Gemma4Text(msgspec.Struct):
    use_bidirectional_attention: str | bool | None = None
    pad_token_id: int | None = 0


class _Gemma4Config(msgspec.Struct):
    text_config: _Gemma4Text
    vision_config: _Gemma4Tower
    image_token_id: int = 258880


class _Gemma4Preprocessor(msgspec.Struct):
    resample: Resample = BICUBIC
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280


class Gemma4Vision(VisionSpec, frozen=True, kw_only=True):
    placeholder = "<|image|>"
    image_processor = "gemma4.image_processing_pil_gemma4.Gemma4ImageProcessorPil"
    has_dense_mask = True

    padded_tokens: int  # The processor pads every image to this many.

    @classmethod
    def read(cls, config: dict[str, Any], preprocessor: dict[str, Any], text_size: int) -> Self:
        model = msgspec.convert(config, _Gemma4Config)
        images = msgspec.convert(preprocessor, _Gemma4Preprocessor)
        tower = model.vision_config
        rows = 3 * tower.patch_size**2 + 2 * tower.position_embedding_size + 2
        return cls(
            image_token_id=model.image_token_id,
            resample=images.resample,
            token_side=tower.patch_size * tower.pooling_kernel_size,
            max_tokens=images.max_soft_tokens,
            padded_tokens=images.max_soft_tokens,
            bidirectional="sliding" if model.text_config.use_bidirectional_attention else None,
            per_layer_token_id=model.text_config.pad_token_id or 0,
            tower=tower.shape,
            num_parameters=tower.layer_parameters(gated_mlp=True) + (rows + text_size) * tower.hidden_size,
        )

    def expansion(self, size: Size) -> str:
        return f"<|image>{super().expansion(size)}<image|>"

    @property
    def max_patches(self) -> int:
        return self.padded_tokens * (self.token_side // self.tower.patch_size) ** 2

    def _fit(self, size: Size, max_tokens: int) -> tuple[int, int]:
        (width, height), side = size, self.token_side
        scale = math.sqrt(max_tokens * side**2 / (height * width))
        return math.floor(scale * width / side), math.floor(scale * height / side)
