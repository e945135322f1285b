"""Finds the tensors of a quantized matrix in each format, and checks their dtypes and shapes."""

from math import ceil, prod

from msgspec.structs import replace

from loaders.checkpoint.tensor_index import TensorIndex, check_tensor
from loaders.models.tensor_info import FLOAT_DTYPES, StoredTensor, TensorInfo
from loaders.models.weight_format import WeightFormat

_WORDS = ("I32",)


def values_name(module: str, weight_format: WeightFormat) -> str:
    layout = weight_format.for_module(module).stored_as
    if layout in ("awq", "gptq", "gptq_v2"):
        return f"{module}.qweight"
    return f"{module}.weight_packed" if layout == "pack-quantized" else f"{module}.weight"


def find_quantized(
    index: TensorIndex, module: str, shape: tuple[int, ...], weight_format: WeightFormat
) -> StoredTensor:
    (rows, columns), weight_format = shape, weight_format.for_module(module)
    per_word = 32 // weight_format.bits
    row_words, column_words = ceil(rows / per_word), ceil(columns / per_word)
    groups = ceil(columns / (weight_format.group_size or columns))
    values = index.require(values_name(module, weight_format))

    def optional(part: str, needed: bool) -> TensorInfo | None:
        return (index.require if needed else index.get)(f"{module}.{part}")

    def g_idx(part: str) -> TensorInfo | None:
        info = optional(part, weight_format.act_order)
        return info and check_tensor(info, ("I32", "I64"), (columns,))

    if values.name.endswith(".qweight"):
        values_shape = (columns, row_words) if weight_format.stored_as == "awq" else (column_words, rows)
        zeros = optional("qzeros", weight_format.has_zeros)
        return StoredTensor(
            shape,
            check_tensor(values, _WORDS, values_shape).transposed(),
            check_tensor(index.require(f"{module}.scales"), FLOAT_DTYPES, (groups, rows)).transposed(),
            zeros and check_tensor(zeros, _WORDS, (groups, row_words)).transposed(),
            g_idx("g_idx"),
        )

    def per_row(info: TensorInfo, dtypes: tuple[str, ...], count: int) -> TensorInfo:
        """A per-tensor value is broadcast to every row."""
        if groups == 1 and (prod(info.shape) == 1 or info.shape == (count,)):
            stride = 0 if prod(info.shape) == 1 else info.strides[0]
            info = replace(info, shape=(count, 1), strides=(stride, 1))
        return check_tensor(info, dtypes, (count, groups))

    if weight_format.stored_as == "pack-quantized":
        check_tensor(values, _WORDS, (rows, column_words))
    else:
        check_tensor(values, ("F8_E4M3" if weight_format.kind == "fp8" else "I8",), shape)
    # Despite its name, weight_scale_inv multiplies the codes, unless the format has `inverse_scales`.
    scales = index.get(f"{module}.weight_scale_inv") or index.require(f"{module}.weight_scale")
    zeros = None if weight_format.kind == "fp8" else optional("weight_zero_point", weight_format.has_zeros)
    if zeros and zeros.dtype in _WORDS:
        check_tensor(zeros, _WORDS, (row_words, groups))
    elif zeros:
        zeros = per_row(zeros, ("I8",), rows)
    scales = per_row(scales, FLOAT_DTYPES, ceil(rows / weight_format.block_rows))
    return StoredTensor(shape, values, scales, zeros, g_idx("weight_g_idx"))
