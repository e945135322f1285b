"""Locates a tensor in its file, so that a worker can read any slice of it without parsing the file."""

import os
from collections.abc import Mapping
from typing import BinaryIO, NamedTuple

import msgspec
from msgspec.structs import replace

from loaders.models.weight_format import WeightFormat

FLOAT_DTYPES = ("BF16", "F16", "F32")
# Maps safetensors' name of a dtype to torch's name and the element size in bytes.
DTYPES: Mapping[str, tuple[str, int]] = {
    "BF16": ("bfloat16", 2),
    "F16": ("float16", 2),
    "F32": ("float32", 4),
    "F64": ("float64", 8),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "BOOL": ("bool", 1),
    "U8": ("uint8", 1),
    "I8": ("int8", 1),
    "I16": ("int16", 2),
    "I32": ("int32", 4),
    "I64": ("int64", 8),
}


class FileVersion(NamedTuple):
    """Tells a file from the one that was written over it, even if that has the same size."""

    size_bytes: int
    modified_ns: int

    @classmethod
    def of(cls, file: BinaryIO) -> "FileVersion":
        status = os.fstat(file.fileno())
        return cls(status.st_size, status.st_mtime_ns)


class TensorInfo(msgspec.Struct, frozen=True, array_like=True, gc=False):
    path: str
    file_version: FileVersion  # at the time when the header was read
    name: str  # as stored in the file
    dtype: str
    offset_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements

    @property
    def element_bytes(self) -> int:
        return DTYPES[self.dtype][1]

    @property
    def extent_bytes(self) -> int:
        """The distance from the first byte to the end of the last element, gaps included."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.element_bytes if all(self.shape) else 0

    def sliced(self, axis: int, start: int, stop: int) -> "TensorInfo":
        assert 0 <= start <= stop <= self.shape[axis]
        return replace(
            self,
            offset_bytes=self.offset_bytes + start * self.strides[axis] * self.element_bytes,
            shape=(*self.shape[:axis], stop - start, *self.shape[axis + 1 :]),
        )

    def select(self, index: int) -> "TensorInfo":
        return replace(self.sliced(0, index, index + 1), shape=self.shape[1:], strides=self.strides[1:])

    def every_other(self, first: int) -> "TensorInfo":
        """Returns the even or the odd entries along axis 0."""
        rest = self.sliced(0, min(first, self.shape[0]), self.shape[0])
        shape, strides = ((rest.shape[0] + 1) // 2, *self.shape[1:]), (2 * self.strides[0], *self.strides[1:])
        return replace(rest, shape=shape, strides=strides)

    def transposed(self) -> "TensorInfo":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])


class IndexView(NamedTuple):
    """A strided view of the indices along one axis of a stored tensor."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class StoredTensor(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A float tensor or a quantized matrix. In every format, axis 0 of each part is the output dimension.

    I32 parts are packed: zeros and AWQ's values along the rows, and other values along the columns.
    U8 values are packed along the columns. A GGUF file's blocks are U8 [rows, bytes of a row]. EXL3's
    trellis is the exception: it is [tiles of columns, tiles of rows, words of a tile].
    """

    shape: tuple[int, ...]
    values: TensorInfo
    weight_format: WeightFormat | None = None
    scales: TensorInfo | None = None  # [blocks of rows, groups]
    zeros: TensorInfo | None = None
    g_idx: TensorInfo | None = None
    global_scale: TensorInfo | None = None  # NVFP4's or an FP8 table's one scale for the whole matrix
    # If the file has another order, these views, flattened and joined, give the indices into `values`.
    row_order: tuple[IndexView, ...] = ()
    column_order: tuple[IndexView, ...] = ()
    negated_exp: bool = False  # The file holds -exp(x) for each value x.
    input_scales: TensorInfo | None = None  # EXL3's [columns]. Its `scales` are [rows].
    # A GGUF file splits MLA's kv_b_proj. `values` has the heads' value rows, and this their key rows, as
    # [heads * columns, rows of a head].
    transposed_keys: "StoredTensor | None" = None
    pieces: tuple[TensorInfo, ...] = ()  # An n-gram table's rows are in these. `values` is the first.


Checkpoint = dict[str, StoredTensor]  # keyed by the names from `model_tensors`
