"""Maps a tensor's bytes in from its file."""

import mmap
from pathlib import Path

import torch
from torch import Tensor

from loaders.errors import ModelFolderError
from loaders.json_file import unreadable_error
from loaders.model.place import ELEMENT_TYPES, FileVersion, Place


def map_tensor(place: Place) -> Tensor:
    """On the host. Only pages that are touched are read, and they are given up with the tensor."""
    dtype: torch.dtype = getattr(torch, ELEMENT_TYPES[place.element_type][0])
    if not (extent_bytes := place.extent_bytes):
        return torch.empty(place.shape, dtype=dtype)
    path, lead_bytes = Path(place.path), place.offset_bytes % mmap.ALLOCATIONGRANULARITY
    try:
        with path.open("rb", buffering=0) as file:
            if FileVersion.of(file) != place.file_version:
                raise ModelFolderError(f"{path} has changed since it was checked. Load the model again.")
            start = place.offset_bytes - lead_bytes
            # torch wants a buffer that it may write to; a private mapping never reaches the file.
            pages = mmap.mmap(file.fileno(), lead_bytes + extent_bytes, access=mmap.ACCESS_COPY, offset=start)
    except OSError as error:
        raise unreadable_error(path, error, "Load the model again.") from None
    data = torch.frombuffer(pages, dtype=torch.uint8, offset=lead_bytes)
    if lead_bytes % place.element_bytes:  # old files do not align their tensors
        data = data.clone()
    return data.view(dtype).as_strided(place.shape, place.strides)


def read_tensor(place: Place, device: torch.device) -> Tensor:
    """A contiguous copy. It travels in the file's order, so any transposing falls to the device."""
    if len(place.shape) == 2 and place.strides[0] < place.strides[1]:
        # torch would first gather a block with gaps on the host, and transpose it there.
        return map_tensor(place.transposed()).to(device, copy=True).T.contiguous()
    return map_tensor(place).to(device, copy=True).contiguous()
