"""The vision of Qwen2.5-VL, and of Qwen3-VL and its successors. An image keeps its size, within bounds."""

import math
from typing import Annotated, Any, ClassVar, Self

import msgspec

from loaders.models.rope import Count
from loaders.models.vision.base import BICUBIC, Resample, Size, TowerConfig, VisionSpec

_Section = Annotated[int, msgspec.Meta(ge=0, le=256)]


class _Tower(TowerConfig, frozen=True, kw_only=True):
    num_hidden_layers: Count = msgspec.field(name="depth")
    patch_size: Count = 14
    spatial_merge_size: Count = 2
    temporal_patch_size: Count = 2
    num_position_embeddings: int = 0
    deepstack_visual_indexes: tuple[int, ...] = ()


class _Rope(msgspec.Struct):
    mrope_section: tuple[_Section, _Section, _Section] | None = None


class _TextConfig(msgspec.Struct, kw_only=True):
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None


class _Config(_TextConfig, kw_only=True):
    """Qwen2.5-VL was published without a text_config, and has those keys at the top."""

    vision_config: _Tower
    text_config: _TextConfig | None = None
    image_token_id: int = 151655

    @property
    def mrope_section(self) -> tuple[int, int, int] | None:
        text = self.text_config or self
        return (text.rope_scaling or text.rope_parameters or _Rope()).mrope_section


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
    """The class attributes are those of Qwen3.5 and later."""

    placeholder = "<|image_pad|>"
    image_processor = "qwen2_vl.image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil"
    default_mrope_section: ClassVar[tuple[int, int, int]] = (11, 11, 10)
    has_gated_mlp: ClassVar[bool] = False

    min_pixels: int
    max_pixels: int

    @classmethod
    def read(cls, config: dict[str, Any], preprocessor: dict[str, Any], text_size: int) -> Self:
        model, images = msgspec.convert(config, _Config), msgspec.convert(preprocessor, _Preprocessor)
        tower, bounds = model.vision_config, images.size or _Bounds()
        side = tower.patch_size * tower.spatial_merge_size
        num_mergers = len(tower.deepstack_visual_indexes) + 1
        max_pixels = images.max_pixels or bounds.longest_edge
        merged_size = tower.hidden_size * tower.spatial_merge_size**2
        embedding_rows = 3 * tower.temporal_patch_size * tower.patch_size**2 + tower.num_position_embeddings
        return cls(
            image_token_id=model.image_token_id,
            resample=images.resample,
            token_side=side,
            max_tokens=max(1, max_pixels // side**2),
            max_pixels=max_pixels,
            min_pixels=images.min_pixels or bounds.shortest_edge,
            mrope_axes=cls._mrope_axes(model.mrope_section or cls.default_mrope_section),
            deepstack_layers=num_mergers - 1,
            tower=tower.shape,
            num_parameters=tower.layer_parameters(gated_mlp=cls.has_gated_mlp)
            + embedding_rows * tower.hidden_size
            + num_mergers * (merged_size + 4) * (merged_size + text_size),
        )

    @staticmethod
    def _mrope_axes(section: tuple[int, int, int]) -> tuple[int, ...]:
        """The coordinates take turns, and time takes the frequencies that the others leave."""
        return tuple(axis if turn < section[axis] else 0 for turn in range(max(section)) for axis in range(3))

    def _fit(self, size: Size, max_tokens: int) -> tuple[int, int]:
        (width, height), side = size, self.token_side
        columns, rows = round(width / side), round(height / side)
        if columns * rows * side**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (height * width))
            columns, rows = math.ceil(width * growth / side), math.ceil(height * growth / side)
        if columns * rows <= max_tokens:
            return columns, rows
        is_lowered = max_tokens < self.max_pixels // side**2
        excess = math.sqrt(height * width / (max_tokens * side**2 if is_lowered else self.max_pixels))
        return math.floor(width / excess / side), math.floor(height / excess / side)


class Qwen3VlVision(QwenVision, frozen=True, kw_only=True):
    default_mrope_section = (24, 20, 20)


class Qwen25VlVision(QwenVision, frozen=True, kw_only=True):
    default_mrope_section = (16, 24, 24)
    has_gated_mlp = True

    @staticmethod
    def _mrope_axes(section: tuple[int, int, int]) -> tuple[int, ...]:
        """Each coordinate has one run of frequencies."""
        return tuple(axis for axis, count in enumerate(section) for _ in range(count))
