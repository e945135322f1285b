"""Lists the tensors of a file written by `torch.save`, with no torch and without running anything.

The pickle in such a file only says where tensors lie; their bytes follow as they are. Every name that it
may call is answered by a stand-in that builds a description, and any other name is refused.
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

_LARGEST_PICKLE_BYTES = 2**25  # a tensor takes about 150
_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_ENTRY_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the two fields that follow it
_TYPES_BY_NAME = {
    "BFloat16Storage": "BF16",
    "HalfStorage": "F16",
    "FloatStorage": "F32",
    "DoubleStorage": "F64",
    "BoolStorage": "BOOL",
    "ByteStorage": "U8",
    "UntypedStorage": "U8",
    "CharStorage": "I8",
    "ShortStorage": "I16",
    "IntStorage": "I32",
    "LongStorage": "I64",
} | {torch_name: name for name, (torch_name, _) in DTYPES.items()}

_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_Extents = dict[str, tuple[int, int]]  # by storage key: its offset in the file and its length, in bytes


class _Tensor(msgspec.Struct, frozen=True, array_like=True):
    storage_key: str
    element_type: str
    first_element: _Size
    shape: tuple[_Size, ...]
    strides: tuple[_Size, ...]


class _Describer(pickle.Unpickler):
    def __init__(self, path: Path, file: BinaryIO) -> None:
        """Takes the next pickle of `file`."""
        start = file.tell()
        data = file.read(_LARGEST_PICKLE_BYTES)
        # The unpickler would allocate by these numbers, and by lengths, before it finds them to be false.
        for operation, argument, _ in pickletools.genops(scanned := io.BytesIO(data)):
            if operation.name.endswith("PUT") and int(argument or 0) > len(data):
                raise ValueError("a reference is out of range")
        file.seek(start + scanned.tell())
        super().__init__(io.BytesIO(data))
        self._path = path
        self.storage_types: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes of what it is given, so each function is a new one.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, *view: _describe(*storage, *view[:3])
            case "torch._utils", "_rebuild_tensor_v3":
                return lambda storage, *view: _describe(storage[0], view[5], *view[:3])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.storage", _ if name in _TYPES_BY_NAME:
                return _TYPES_BY_NAME[name]
        raise ModelFolderError(
            f"{self._path} holds more than weights: it names {f'{module}.{name}'[:100]!r}, and gpuloom "
            "never runs a folder's code. Download the model in safetensors format."
        )

    def persistent_load(self, reference: Any) -> tuple[str, str]:
        _, element_type, key, *_ = reference
        self.storage_types[key] = element_type
        return key, element_type


def _describe(*fields: object) -> _Tensor:
    return msgspec.convert(fields, _Tensor)


def list_pickled_tensors(path: Path, file: BinaryIO, version: FileVersion) -> dict[str, TensorInfo]:
    """Raises ValueError for a damaged file."""
    try:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        content, extents = _read_zip(path, file) if is_zip else _read_old_format(path, file)
        if any(offset + length > version.size_bytes for offset, length in extents.values()):
            raise ValueError("it ends too early")
        places = {}
        for name, tensor in content.items():
            if isinstance(name, str) and isinstance(tensor, _Tensor):
                offset, length = extents[tensor.storage_key]
                skipped = tensor.first_element * DTYPES[tensor.element_type][1]
                view = (tensor.element_type, offset + skipped, tensor.shape, tensor.strides)
                places[name] = TensorInfo(str(path), version, name, *view)
                if skipped + places[name].extent_bytes > length:
                    raise ValueError(f"{name} is longer than its data")
        return places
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
    return _Describer(path, file).load(), extents


def _read_old_format(path: Path, file: BinaryIO) -> tuple[Any, _Extents]:
    """As before torch 1.6: five pickles, and then each storage behind its number of elements."""
    if _Describer(path, file).load() != _OLD_FORMAT_MAGIC:
        raise ValueError("it was not written by torch.save")
    _version, _machine = _Describer(path, file), _Describer(path, file)
    describer = _Describer(path, file)
    content, extents = describer.load(), {}
    for key in _Describer(path, file).load():
        (elements,) = struct.unpack("<Q", file.read(8))
        extents[key] = (file.tell(), elements * DTYPES[describer.storage_types[key]][1])
        file.seek(sum(extents[key]))
    return content, extents
