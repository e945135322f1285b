"""Lists the tensors of a file written by `torch.save`, with no torch and without running anything.

The pickle in such a file holds only metadata, and the raw tensor bytes follow it. The few globals that it
needs resolve to stubs that record shapes and offsets. Any other global is refused.
"""

import io
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec

from loaders.errors import ModelFolderError
from loaders.models.tensor_info import DTYPES, FileVersion, TensorInfo

_MAX_PICKLE_BYTES = 2**25  # One tensor takes about 150 bytes.
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_ENTRY_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the two fields that follow it
_DTYPES_BY_NAME = (
    {"BFloat16Storage": "BF16", "HalfStorage": "F16", "FloatStorage": "F32", "DoubleStorage": "F64"}
    | {"BoolStorage": "BOOL", "ByteStorage": "U8", "UntypedStorage": "U8", "CharStorage": "I8"}
    | {"ShortStorage": "I16", "IntStorage": "I32", "LongStorage": "I64"}
    | {torch_name: name for name, (torch_name, _) in DTYPES.items()}
)

_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_Extents = dict[str, tuple[int, int]]  # maps a storage key to its file offset and length, in bytes


class _Tensor(msgspec.Struct, frozen=True, array_like=True):
    storage_key: str
    dtype: str
    storage_offset: _Size
    shape: tuple[_Size, ...]
    strides: tuple[_Size, ...]


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, path: Path, file: BinaryIO) -> None:
        """Consumes the next pickle in `file`."""
        start = file.tell()
        data = file.read(_MAX_PICKLE_BYTES)
        # Scan first, because the unpickler allocates by memo indices and lengths without validating them.
        for operation, argument, _ in pickletools.genops(scanned := io.BytesIO(data)):
            if operation.name.endswith("PUT") and int(argument or 0) > len(data):
                raise ValueError("a reference is out of range")
        file.seek(start + scanned.tell())
        super().__init__(io.BytesIO(data))
        self._path = path
        self.storage_dtypes: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is given, so each stub is a new lambda.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, *view: _rebuild_tensor_stub(*storage, *view[:3])
            case "torch._utils", "_rebuild_tensor_v3":
                return lambda storage, *view: _rebuild_tensor_stub(storage[0], view[5], *view[:3])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.storage", _ if name in _DTYPES_BY_NAME:
                return _DTYPES_BY_NAME[name]
        raise ModelFolderError(
            f"{self._path} holds more than weights: it names {f'{module}.{name}'[:100]!r}, and gpuloom "
            "never runs a folder's code. Download the model in safetensors format."
        )

    def persistent_load(self, reference: Any) -> tuple[str, str]:
        _, dtype, key, *_ = reference
        self.storage_dtypes[key] = dtype
        return key, dtype


def _rebuild_tensor_stub(*fields: object) -> _Tensor:
    return msgspec.convert(fields, _Tensor)


def list_pickled_tensors(path: Path, file: BinaryIO, version: FileVersion) -> dict[str, TensorInfo]:
    """Raises ValueError for a damaged file."""
    try:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        content, extents = _read_zip(path, file) if is_zip else _read_legacy(path, file)
        if any(offset + length > version.size_bytes for offset, length in extents.values()):
            raise ValueError("it ends too early")
        tensors = {}
        for name, tensor in content.items():
            if isinstance(name, str) and isinstance(tensor, _Tensor):
                offset, length = extents[tensor.storage_key]
                skipped = tensor.storage_offset * DTYPES[tensor.dtype][1]
                view = (tensor.dtype, offset + skipped, tensor.shape, tensor.strides)
                tensors[name] = TensorInfo(str(path), version, name, *view)
                if skipped + tensors[name].extent_bytes > length:
                    raise ValueError(f"{name} is longer than its data")
        return tensors
    except (ModelFolderError, OSError):
        raise
    except Exception as error:  # a pickle is a program, and may fail in any way
        raise ValueError(str(error)[:200] or type(error).__name__) from error


def _read_zip(path: Path, file: BinaryIO) -> tuple[Any, _Extents]:
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    extents = {}
    for name, entry in entries.items():
        if entry.compress_type != zipfile.ZIP_STORED and name.startswith("data"):
            raise ValueError("it has been compressed, which torch.save does not do")
        file.seek(entry.header_offset)
        field_bytes = sum(_ZIP_ENTRY_HEADER.unpack(file.read(_ZIP_ENTRY_HEADER.size)))
        extents[name.removeprefix("data/")] = (file.tell() + field_bytes, entry.file_size)
    if "byteorder" in extents:
        file.seek(extents["byteorder"][0])
        if file.read(3) == b"big":
            raise ValueError("it is big-endian")
    file.seek(extents["data.pkl"][0])
    return _RestrictedUnpickler(path, file).load(), extents


def _read_legacy(path: Path, file: BinaryIO) -> tuple[Any, _Extents]:
    """Reads the format from before torch 1.6: five pickles, then each storage after its element count."""
    if _RestrictedUnpickler(path, file).load() != _LEGACY_MAGIC:
        raise ValueError("it was not written by torch.save")
    _version, _machine = _RestrictedUnpickler(path, file), _RestrictedUnpickler(path, file)
    unpickler = _RestrictedUnpickler(path, file)
    content, extents = unpickler.load(), {}
    for key in _RestrictedUnpickler(path, file).load():
        (elements,) = struct.unpack("<Q", file.read(8))
        extents[key] = (file.tell(), elements * DTYPES[unpickler.storage_dtypes[key]][1])
        file.seek(sum(extents[key]))
    return content, extents
