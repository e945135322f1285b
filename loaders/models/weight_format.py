"""How a model's attention and MLP matrices are quantized. All other tensors are held as floats."""

from typing import Literal

import msgspec

# The matrices that a layer multiplies by. Each may be fused from several tensors of the checkpoint.
Role = Literal["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
WeightKind = Literal["fp8", "int8", "int4"]
# `unpacked` has a byte for each code. `gptq` stores zero points minus 1, and `gptq_v2` unchanged.
Layout = Literal["floats", "awq", "gptq", "gptq_v2", "pack-quantized", "unpacked"]

DOWNLOAD_ADVICE = (
    "Download the original model and set `quantization` to fp8, int8 or int4, or download its AWQ (GEMM), "
    "GPTQ (4 or 8 bits), FP8 or compressed-tensors (W4A16, W8A16, W8A8, FP8) version"
)


class WeightFormat(msgspec.Struct, frozen=True):
    kind: WeightKind
    group_size: int  # columns of a row that share a scale; 0 for all of them
    stored_as: Layout = "floats"  # floats are quantized while loading
    has_zeros: bool = False  # if not, an integer's zero point is the middle of its range
    act_order: bool = False  # a group's columns are scattered
    dense: frozenset[tuple[int, Role]] = frozenset()  # the (layer, matrix) pairs left unquantized
    block_rows: int = 1  # rows that share a scale in the checkpoint
    inverse_scales: bool = False  # the checkpoint's scales divide the codes
    # Modules that are dequantized while loading, such as a router, may be stored in a format of their own.
    overrides: tuple[tuple[str, "WeightFormat"], ...] = ()

    def for_module(self, module: str) -> "WeightFormat":
        return next((override for name, override in self.overrides if name == module), self)

    @property
    def bits(self) -> int:
        return 4 if self.kind == "int4" else 8
