"""Finds the tensors of a quantized matrix in each format, and checks their dtypes and shapes."""

from math import ceil, prod
from pathlib import Path

from msgspec.structs import replace

from loaders.checkpoint.exl3 import CODEBOOK_NAMES, find_exl3
from loaders.checkpoint.tensor_index import SCALES_NAMES, VALUES_NAMES, TensorIndex, check_tensor
from loaders.errors import ModelFolderError
from loaders.files.model_folder import read_json_object
from loaders.models.quantization_config import (
    QuantizationConfig,
    StoredMatrix,
    read_quantization_config,
    with_side_file,
)
from loaders.models.spec import LM_HEAD
from loaders.models.tensor_info import FLOAT_DTYPES, StoredTensor, TensorInfo
from loaders.models.tensors import name_variants
from loaders.models.weight_format import WeightFormat

_WORDS = ("I32",)


def read_folder_quantization(folder: Path) -> QuantizationConfig | None:
    try:
        return read_quantization_config(with_side_file(read_json_object(folder / "config.json"), folder))
    except ValueError as error:
        raise ModelFolderError(f"{folder / 'config.json'}: {error}.") from None


def stored_format(
    index: TensorIndex, config: QuantizationConfig, matrix: StoredMatrix
) -> WeightFormat | None:
    """Believes the tensors, because published lists of modules are often incomplete or spelled differently.

    If the tensors are missing or fit no scheme, the settings decide, and `find_checkpoint` reports the fault.
    """
    shape = matrix.part.stored_rows, matrix.linear.stored_columns
    examples = {}  # an expert for each combination of dtypes and shapes
    for expert in range(matrix.linear.num_matrices):
        module = index.stored_module(matrix.module(expert))
        values, scales = index.peek(module, VALUES_NAMES), index.peek(module, SCALES_NAMES)
        codebooks = tuple(name for name in CODEBOOK_NAMES if index.peek(module, [name]))
        examples[values and (values.dtype, values.shape), scales and scales.shape, codebooks] = module

    def format_of(module: str) -> WeightFormat | None:
        plain = index.peek(module, ["weight"])
        if plain and plain.dtype in FLOAT_DTYPES:
            # Floats beside scales may be codes that were cast, so the settings must call them floats. Some
            # quantizers calibrate the head and then save it unquantized.
            is_suspect = index.peek(module, SCALES_NAMES) and matrix.part.module != LM_HEAD
            return config.declared_format(index.spec, matrix) if is_suspect else None
        formats = config.possible_formats(name_variants(index.spec, module))
        try:
            return find_quantized_as_any(index, module, shape, formats).weight_format
        except ModelFolderError:
            return config.declared_format(index.spec, matrix)

    formats = set(map(format_of, examples.values()))
    return formats.pop() if len(formats) == 1 else None  # Experts that differ are held as floats.


def find_quantized_as_any(
    index: TensorIndex, module: str, shape: tuple[int, ...], formats: list[WeightFormat]
) -> StoredTensor:
    """Uses the first format that the tensors fit. If there is none, it reports why the first does not."""
    errors = []
    for weight_format in formats:
        try:
            return find_quantized(index, module, shape, weight_format)
        except ModelFolderError as error:
            errors.append(error)
    raise errors[0]


def find_quantized(
    index: TensorIndex, module: str, shape: tuple[int, ...], weight_format: WeightFormat
) -> StoredTensor:
    if weight_format.stored_as == "nibbles":
        return _find_fp4(index, module, shape, weight_format)
    if weight_format.stored_as == "exl3":
        return find_exl3(index, module, shape, weight_format)
    rows, columns = shape
    per_word = 32 // weight_format.bits
    row_words, column_words = ceil(rows / per_word), ceil(columns / per_word)
    groups = ceil(columns / (weight_format.group_size or columns))

    def optional(part: str, needed: bool) -> TensorInfo | None:
        return (index.require if needed else index.get)(f"{module}.{part}")

    def g_idx(part: str) -> TensorInfo | None:
        info = optional(part, weight_format.act_order)
        return info and check_tensor(info, ("I32", "I64"), (columns,))

    if weight_format.stored_as in ("awq", "gptq", "gptq_v2"):
        values = index.require(f"{module}.qweight")
        values_shape = (columns, row_words) if weight_format.stored_as == "awq" else (column_words, rows)
        zeros = optional("qzeros", weight_format.has_zeros)
        return StoredTensor(
            shape,
            check_tensor(values, _WORDS, values_shape).transposed(),
            weight_format,
            check_tensor(index.require(f"{module}.scales"), FLOAT_DTYPES, (groups, rows)).transposed(),
            zeros and check_tensor(zeros, _WORDS, (groups, row_words)).transposed(),
            g_idx("g_idx"),
        )

    def per_row(info: TensorInfo, dtypes: tuple[str, ...], count: int) -> TensorInfo:
        """A per-tensor value is broadcast to every row."""
        if groups == 1 and (prod(info.shape) == 1 or info.shape == (count,)):
            stride = 0 if prod(info.shape) == 1 else info.strides[0]
            info = replace(info, shape=(count, 1), strides=(stride, 1))
        elif info.shape == (count, 1, groups, 1):  # ModelOpt's blocks
            info = replace(info, shape=info.shape[::2], strides=info.strides[::2])
        return check_tensor(info, dtypes, (count, groups))

    if weight_format.stored_as == "pack-quantized":
        values = check_tensor(index.require(f"{module}.weight_packed"), _WORDS, (rows, column_words))
    else:
        dtype = "F8_E4M3" if weight_format.kind == "fp8" else "I8"
        values = check_tensor(index.require(f"{module}.weight"), (dtype,), shape)
    # Despite its name, weight_scale_inv multiplies the codes, unless the format has `inverse_scales`.
    scales = index.get(f"{module}.weight_scale_inv") or index.require(f"{module}.weight_scale")
    zeros = None if weight_format.kind == "fp8" else optional("weight_zero_point", weight_format.has_zeros)
    if zeros and zeros.dtype in _WORDS:
        check_tensor(zeros, _WORDS, (row_words, groups))
    elif zeros:
        zeros = per_row(zeros, ("I8",), rows)
    if (
        ".experts.gate_up_proj" in scales.name
        and rows % weight_format.block_rows
        and 2 * rows > weight_format.block_rows
    ):
        raise ModelFolderError(
            f"{scales.path}: a block of {scales.name} covers rows of both the gate and the up projection. "
            "Download a version that stores each expert separately."
        )
    scales = per_row(scales, FLOAT_DTYPES, ceil(rows / weight_format.block_rows))
    return StoredTensor(shape, values, weight_format, scales, zeros, g_idx("weight_g_idx"))


def _find_fp4(
    index: TensorIndex, module: str, shape: tuple[int, ...], weight_format: WeightFormat
) -> StoredTensor:
    (rows, columns), is_nvfp4 = shape, weight_format.kind == "nvfp4"
    values = index.get(f"{module}.weight_packed") or index.require(f"{module}.weight")
    check_tensor(values, ("U8",), (rows, ceil(columns / 2)))
    scales, groups = index.require(f"{module}.weight_scale"), ceil(columns / weight_format.group_size)
    check_tensor(scales, ("F8_E4M3",) if is_nvfp4 else ("U8",), (rows, groups))
    if not is_nvfp4:
        return StoredTensor(shape, values, weight_format, scales)
    # compressed-tensors divides by its global scale, and ModelOpt multiplies by its own.
    part = "weight_global_scale" if weight_format.inverse_scales else "weight_scale_2"
    global_scale = index.require(f"{module}.{part}")
    check_tensor(global_scale, FLOAT_DTYPES, (1,) * len(global_scale.shape))
    return StoredTensor(shape, values, weight_format, scales, global_scale=global_scale)
