"""Parses the header of one GGUF file: its metadata, and where each tensor lies.

The `gguf` package's reader makes a numpy array of every token, which takes many seconds for a large
vocabulary. This one steps over the vocabulary, and checks each count before it acts on it.
"""

import struct
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from loaders.errors import ModelFolderError
from loaders.models.ggml_types import GGML_TYPES
from loaders.models.tensor_info import DTYPES, FLOAT_DTYPES

ReadRange = Callable[[int, int], bytes]  # Takes an offset and a size.

_TYPE_NAMES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K",
    11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS",
    18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16",
    26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 30: "BF16", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4",
    40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3",
}  # fmt: skip
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")

_MAX_ENTRIES = 2**16  # keys, or tensors
_MAX_ARRAY_ITEMS = 2**22  # of all arrays together
_MAX_HEADER_BYTES = 2**28
_MAX_EAGER_ITEMS = 4096  # An array with a value for each layer is shorter.
_READ_AHEAD_BYTES = 2**17
_TAIL_BYTES = 64


class StoredArray(NamedTuple):
    """An array that is read only on demand."""

    item_type: int
    length: int
    offset_bytes: int
    size_bytes: int


class TensorEntry(NamedTuple):
    type_name: str
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    offset_bytes: int  # from the start of the file


class Header(NamedTuple):
    metadata: dict[str, Any]
    arrays: dict[str, StoredArray]  # the vocabulary, and any other long array
    tensors: dict[str, TensorEntry]


# The size and last bytes of an array of strings, by key and length. The quantizations of a model have the
# same vocabulary, so a reader on a slow link need fetch it only once.
KnownArrays = dict[tuple[str, int], tuple[int, bytes]]


def block_size(type_name: str) -> tuple[int, int] | None:
    """Returns the columns and the bytes of a block, or None for a type that gpuloom does not read."""
    if type_name in FLOAT_DTYPES:
        return 1, DTYPES[type_name][1]
    ggml_type = GGML_TYPES.get(type_name)
    return ggml_type and (ggml_type.block_columns, ggml_type.block_bytes)


def parse_header(name: str, read: ReadRange, file_bytes: int, known: KnownArrays | None = None) -> Header:
    """`name` stands for the file in errors."""
    cursor = _Cursor(name, read, file_bytes)
    if not b"GGUF".startswith(cursor.take(min(4, file_bytes))):
        raise ModelFolderError(
            f"{name} is a file, but not a GGUF file. Name a GGUF file, or the folder that holds config.json."
        )
    if (version := cursor.number("I")) not in (2, 3):
        kind = "big-endian" if version and not version & 0xFFFF else f"of GGUF version {version}"
        raise ModelFolderError(f"{name} is {kind}. gpuloom reads little-endian files of versions 2 and 3.")
    num_tensors, num_keys = cursor.count("tensors", _MAX_ENTRIES), cursor.count("keys", _MAX_ENTRIES)
    metadata, arrays = _parse_metadata(cursor, num_keys, {} if known is None else known)
    return Header(
        metadata, arrays, _parse_tensors(cursor, num_tensors, metadata.get("general.alignment", 32))
    )


def decode_array(array: StoredArray, content: bytes) -> list[Any]:
    if array.item_type != _STRING:
        return list(struct.unpack(f"<{array.length}{_NUMBER_CODES[array.item_type]}", content))
    items, end = [], 0
    for _ in range(array.length):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(content, end)[0]
        items.append(content[start:end].decode(errors="replace"))
    return items


class _Cursor:
    def __init__(self, name: str, read: ReadRange, file_bytes: int) -> None:
        self.name, self.read, self.file_bytes = name, read, file_bytes
        self.position = 0
        self._buffer, self._buffer_start = b"", 0

    def damaged(self, problem: str) -> ModelFolderError:
        return ModelFolderError(f"{self.name} is damaged: {problem}. Download it again.")

    def require(self, end: int, what: str = "its header") -> None:
        if end > self.file_bytes:
            raise ModelFolderError(
                f"{self.name} is cut short: it has {self.file_bytes:,} bytes, and {what} needs {end:,}. "
                "Download it again."
            )

    def skip(self, size: int) -> None:
        self.position += size
        if self.position > _MAX_HEADER_BYTES:
            raise self.damaged(f"its header claims more than {_MAX_HEADER_BYTES >> 20} MiB")
        self.require(self.position)

    def take(self, size: int) -> bytes:
        start = self.position
        self.skip(size)
        offset = self._fill(start, size, _READ_AHEAD_BYTES)
        return self._buffer[offset : offset + size]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, limit: int) -> int:
        if (count := int(self.number("Q"))) > limit:
            raise self.damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def skip_strings(self, count: int) -> None:
        unpack, width = _LENGTH.unpack_from, _LENGTH.size
        while count:
            self.require(self.position + width)
            start = offset = self._fill(self.position, width, max(_READ_AHEAD_BYTES, 16 * count))
            buffer, last = self._buffer, len(self._buffer) - width
            while count and offset <= last:
                offset += width + unpack(buffer, offset)[0]
                count -= 1
            self.skip(offset - start)

    def _fill(self, start: int, size: int, read_ahead: int) -> int:
        """Makes the buffer hold this range, and returns where it starts there."""
        if not self._buffer_start <= start <= self._buffer_start + len(self._buffer) - size:
            wanted = min(max(size, read_ahead), self.file_bytes - start)
            self._buffer, self._buffer_start = self.read(start, wanted), start
            if len(self._buffer) < wanted:
                raise ModelFolderError(f"{self.name} is being written. Load it again once it is complete.")
        return start - self._buffer_start


def _parse_metadata(
    cursor: _Cursor, num_keys: int, known: KnownArrays
) -> tuple[dict[str, Any], dict[str, StoredArray]]:
    metadata: dict[str, Any] = {}
    arrays, items_left = {}, _MAX_ARRAY_ITEMS
    for _ in range(num_keys):
        key, value_type = cursor.string(), cursor.number("I")
        item_type = cursor.number("I") if value_type == _ARRAY else value_type
        if item_type != _STRING and item_type not in _NUMBER_CODES:
            raise cursor.damaged(f"the key {key!r:.100} has a value of the unknown type {item_type}")
        if value_type == _STRING:
            metadata[key] = cursor.string()
        elif value_type == _FLOAT32:  # The shortest decimal makes 0.6 of 0.60000002.
            metadata[key] = float(str(np.float32(cursor.number("f"))))
        elif value_type != _ARRAY:
            metadata[key] = cursor.number(_NUMBER_CODES[value_type])
        else:
            length = cursor.count(f"items in {key!r:.100}", items_left)
            items_left -= length
            array = _skip_array(cursor, key, item_type, length, known)
            if length > _MAX_EAGER_ITEMS or key.startswith("tokenizer."):
                arrays[key] = array
            else:
                cursor.position = array.offset_bytes
                metadata[key] = decode_array(array, cursor.take(array.size_bytes))
    return metadata, arrays


def _skip_array(cursor: _Cursor, key: str, item_type: int, length: int, known: KnownArrays) -> StoredArray:
    start = cursor.position
    if item_type != _STRING:
        cursor.skip(length * struct.calcsize(f"<{_NUMBER_CODES[item_type]}"))
    elif not _skip_known(cursor, known.get((key, length))):
        cursor.skip_strings(length)
        if length > _MAX_EAGER_ITEMS:
            cursor.position -= _TAIL_BYTES
            known[key, length] = cursor.position + _TAIL_BYTES - start, cursor.take(_TAIL_BYTES)
    return StoredArray(item_type, length, start, cursor.position - start)


def _skip_known(cursor: _Cursor, size_and_tail: tuple[int, bytes] | None) -> bool:
    start = cursor.position
    if size_and_tail and start + size_and_tail[0] <= cursor.file_bytes:
        cursor.skip(size_and_tail[0] - _TAIL_BYTES)
        if cursor.take(_TAIL_BYTES) == size_and_tail[1]:
            return True
    cursor.position = start
    return False


def _parse_tensors(cursor: _Cursor, num_tensors: int, alignment: object) -> dict[str, TensorEntry]:
    if type(alignment) is not int or alignment <= 0 or alignment & (alignment - 1):
        raise cursor.damaged(f"general.alignment is {alignment!r:.100}, which is not a power of two")
    entries = {}
    for _ in range(num_tensors):
        name, num_axes = cursor.string(), cursor.number("I")
        if not 1 <= num_axes <= 4:
            raise cursor.damaged(f"the tensor {name!r:.100} claims {num_axes:,} dimensions")
        shape = tuple(reversed([cursor.number("Q") for _ in range(num_axes)]))
        type_id, offset = cursor.number("I"), cursor.number("Q")
        if name in entries:
            raise cursor.damaged(f"it lists the tensor {name!r:.100} twice")
        entries[name] = TensorEntry(_TYPE_NAMES.get(type_id, f"number {type_id}"), shape, offset)

    data_start = end = -(-cursor.position // alignment) * alignment
    for name, (type_name, shape, offset) in sorted(entries.items(), key=lambda item: item[1].offset_bytes):
        if (block := block_size(type_name)) is None:
            raise ModelFolderError(
                f"{cursor.name}: the tensor {name!r:.100} has the type {type_name}, which gpuloom does not "
                f"read. Download a quantization that has only {', '.join((*FLOAT_DTYPES, *GGML_TYPES))}."
            )
        if shape[-1] % block[0] or not all(shape):
            raise cursor.damaged(f"a {type_name} tensor such as {name!r:.100} cannot be {list(shape)}")
        if data_start + offset < end:
            raise cursor.damaged(f"the tensor {name!r:.100} overlaps the one before it")
        end = data_start + offset + prod(shape) // block[0] * block[1]
        cursor.require(end, f"the tensor {name!r:.100}")
    return {
        name: entry._replace(offset_bytes=data_start + entry.offset_bytes) for name, entry in entries.items()
    }
