"""Finds the tensors of ExLlamaV3's matrices, whose dimensions it pads to whole blocks."""

from msgspec.structs import replace

from loaders.checkpoint.tensor_index import TensorIndex, check_tensor
from loaders.errors import ModelFolderError
from loaders.models.tensor_info import StoredTensor, TensorInfo
from loaders.models.weight_format import EXL3_BLOCK, EXL3_TILE, Codebook, WeightFormat

# A tensor with one of these names selects the codebook. Its value means nothing.
CODEBOOK_NAMES: tuple[Codebook, ...] = ("mcg", "mul1")


def find_exl3(
    index: TensorIndex, module: str, shape: tuple[int, ...], weight_format: WeightFormat
) -> StoredTensor:
    """config.json has only the mean number of bits, so the tensors give the format."""
    (rows, columns), trellis = _padded(shape), index.require(f"{module}.trellis")
    bits = trellis.shape[-1] // EXL3_TILE if trellis.shape else 0
    if not 1 <= bits <= 8:
        raise ModelFolderError(
            f"{trellis.path}: {trellis.name} has the shape {list(trellis.shape)}, which is not that of an "
            "EXL3 matrix of 1 to 8 bits. Download the model again."
        )
    check_tensor(trellis, ("I16",), (columns // EXL3_TILE, rows // EXL3_TILE, bits * EXL3_TILE))
    codebooks = [name for name in CODEBOOK_NAMES if index.get(f"{module}.{name}")]
    return StoredTensor(
        shape,
        trellis,
        replace(weight_format, trellis_bits=bits, codebook=codebooks[0] if codebooks else "3inst"),
        scales=_find_scales(index, f"{module}.sv", rows),
        input_scales=_find_scales(index, f"{module}.su", columns),
    )


def without_padding(tensor: TensorInfo, shape: tuple[int, ...]) -> TensorInfo:
    """ExLlamaV3 also pads biases, and a head that it leaves unquantized."""
    return replace(tensor, shape=shape) if tensor.shape == _padded(shape) else tensor


def _padded(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size + -size % EXL3_BLOCK for size in shape)


def _find_scales(index: TensorIndex, name: str, size: int) -> TensorInfo:
    """The first versions stored only signs, as bits."""
    signs = index.get(name)
    if signs and not index.get(f"{name}h"):
        return check_tensor(signs, ("I16",), (size // 16,))
    return check_tensor(index.require(f"{name}h"), ("F16",), (size,))
