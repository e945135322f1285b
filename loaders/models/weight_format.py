"""How a matrix is quantized. Each matrix of a model has its own format, or none."""

from typing import Literal, cast

import msgspec

from loaders.models.ggml_types import GGML_TYPES, GgmlKind

# mxfp4 and nvfp4 have e2m1 codes. mxfp4 has an e8m0 scale for 32 of them. nvfp4 has an e4m3 scale for 16,
# and a float32 scale for the tensor.
WeightKind = Literal["fp8", "int8", "int4", "mxfp4", "nvfp4", "exl3"] | GgmlKind
# `unpacked` has a byte for each code, and `nibbles` one for two codes, of which the first is in the low bits.
# `gptq` stores zero points minus 1, and `gptq_v2` unchanged. `ggml` is the blocks of a GGUF file.
Layout = Literal["floats", "awq", "gptq", "gptq_v2", "pack-quantized", "unpacked", "nibbles", "ggml", "exl3"]
Codebook = Literal["3inst", "mcg", "mul1"]

EXL3_TILE = 16  # rows and columns of a tile of its trellis
EXL3_BLOCK = 128  # inputs or outputs that one Hadamard transform mixes

DOWNLOAD_ADVICE = (
    "Download the original model and set `quantization` to fp8, int8 or int4, or download its AWQ (GEMM), "
    "GPTQ or AutoRound (4 or 8 bits), FP8, NVFP4, MXFP4, GGUF, EXL3 or compressed-tensors version"
)


class WeightFormat(msgspec.Struct, frozen=True, array_like=True):
    kind: WeightKind
    group_size: int  # columns of a row that share a scale; 0 for all of them
    stored_as: Layout = "floats"  # floats are quantized while loading
    has_zeros: bool = False  # if not, an integer's zero point is the middle of its range
    act_order: bool = False  # a group's columns are scattered
    block_rows: int = 1  # rows that share a scale in the checkpoint
    inverse_scales: bool = False  # the stored scales, or NVFP4's global scale, divide the codes
    trellis_bits: int = 0  # for each weight of EXL3
    codebook: Codebook = "3inst"

    @property
    def bits(self) -> int:
        return 8 if self.kind in ("fp8", "int8") else 4


def ggml_format(type_name: str) -> WeightFormat | None:
    """Returns None for floats, and for the block types that gpuloom does not read."""
    if (ggml_type := GGML_TYPES.get(type_name)) is None:
        return None
    return WeightFormat(cast(GgmlKind, type_name), ggml_type.block_columns, "ggml")


# The format of each matrix that stays packed, by its `Part.module`. A layer's experts share their formats.
Formats = tuple[tuple[str, WeightFormat], ...]
