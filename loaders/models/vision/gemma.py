"""The vision of Gemma 3, which makes every image a square, and of Gemma 4, which keeps its proportions."""

import math
from typing import Any, ClassVar, Literal, Self

import msgspec

from loaders.models.rope import Count
from loaders.models.vision.base import BICUBIC, BILINEAR, Resample, Size, TowerConfig, TowerShape, VisionSpec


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

    @property
    def token_side(self) -> int:
        return self.patch_size * self.pooling_kernel_size

    def num_parameters(self, text_size: int) -> int:
        rows = 3 * self.patch_size**2 + 2 * self.position_embedding_size + 2
        return self.layer_parameters(gated_mlp=True) + (rows + text_size) * self.hidden_size


class _UnifiedEmbedder(_Gemma4Tower, frozen=True, kw_only=True):
    hidden_size: Count = msgspec.field(default=3840, name="mm_embed_dim")
    position_embedding_size: Count = msgspec.field(default=1120, name="mm_posemb_size")
    intermediate_size: int = 0
    num_hidden_layers: int = 0

    @property
    def shape(self) -> TowerShape:
        return TowerShape(self.hidden_size, 0, 0, self.token_side)

    def num_parameters(self, text_size: int) -> int:
        rows = 3 * self.token_side**2 + 2 * self.position_embedding_size + 5 + text_size
        return rows * self.hidden_size + 6 * self.token_side**2


class _Gemma4Text(msgspec.Struct):
    use_bidirectional_attention: str | bool | msgspec.UnsetType | None = msgspec.UNSET
    pad_token_id: int | None = 0


class _Gemma4Config(msgspec.Struct):
    text_config: _Gemma4Text
    vision_config: dict[str, Any]
    image_token_id: int = 258880


class _Gemma4Preprocessor(msgspec.Struct):
    resample: Resample = BICUBIC
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280


class Gemma4Vision(VisionSpec, frozen=True, kw_only=True):
    placeholder = "<|image|>"
    image_processor = "gemma4.image_processing_pil_gemma4.Gemma4ImageProcessorPil"
    has_dense_mask = True
    tower_config: ClassVar[type[_Gemma4Tower]] = _Gemma4Tower
    is_bidirectional_by_default: ClassVar[bool] = False

    padded_tokens: int  # The processor pads every image to this many.

    @classmethod
    def read(cls, config: dict[str, Any], preprocessor: dict[str, Any], text_size: int) -> Self:
        model = msgspec.convert(config, _Gemma4Config)
        images = msgspec.convert(preprocessor, _Gemma4Preprocessor)
        tower = msgspec.convert(model.vision_config, cls.tower_config)
        stated = model.text_config.use_bidirectional_attention
        is_bidirectional = cls.is_bidirectional_by_default if stated is msgspec.UNSET else stated
        return cls(
            image_token_id=model.image_token_id,
            resample=images.resample,
            token_side=tower.token_side,
            max_tokens=images.max_soft_tokens,
            padded_tokens=images.max_soft_tokens,
            bidirectional="sliding" if is_bidirectional else None,
            per_layer_token_id=model.text_config.pad_token_id or 0,
            tower=tower.shape,
            num_parameters=tower.num_parameters(text_size),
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


class Gemma4UnifiedVision(Gemma4Vision, frozen=True, kw_only=True):
    """Gemma 4 12B has no tower. It projects the pixels of each image token straight to an embedding."""

    tower_config = _UnifiedEmbedder
    is_bidirectional_by_default = True

    def processor_config(self, stored: dict[str, Any]) -> dict[str, Any]:
        return stored | {"patch_size": self.token_side, "pooling_kernel_size": 1}
