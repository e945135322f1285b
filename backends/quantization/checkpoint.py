"""Quantized values in the one plain form that every checkpoint format is unpacked to."""

import mmap
from dataclasses import dataclass
from math import ceil
from pathlib import Path

import torch
from torch import Tensor

from loaders.checkpoint import Checkpoint
from loaders.errors import ModelFolderError
from loaders.files.model_folder import unreadable_error
from loaders.models.shard import Span
from loaders.models.tensor_info import DTYPES, FileVersion, StoredTensor, TensorInfo
from loaders.models.weight_format import WeightFormat


@dataclass(frozen=True)
class QuantizedWeight:
    """Element (r, c) is `(codes[r, c] - zeros[r, g]) * scales[r, g]`, with `g = column_groups[c]`.

    For fp8, a code is the bits of an e4m3 number, and there is no zero.
    """

    codes: Tensor  # uint8 [rows, columns]
    scales: Tensor  # float32 [rows, groups], for all groups of the stored matrix, whichever columns these are
    zeros: Tensor | None  # int16 [rows, groups]; None stands for 8 with int4, and 128 with int8
    column_groups: Tensor  # int32 [columns]; ascending unless the format has act_order


def map_tensor(place: TensorInfo) -> Tensor:
    """On the host. Only pages that are touched are read, and they are given up with the tensor."""
    dtype: torch.dtype = getattr(torch, DTYPES[place.dtype][0])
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


def read_tensor(place: TensorInfo, device: torch.device) -> Tensor:
    """A contiguous copy. It travels in the file's order, so any transposing falls to the device."""
    if len(place.shape) == 2 and place.strides[0] < place.strides[1]:
        # torch would first gather a block with gaps on the host, and transpose it there.
        return map_tensor(place.transposed()).to(device, copy=True).T.contiguous()
    return map_tensor(place).to(device, copy=True).contiguous()


def read_codes(
    tensor: StoredTensor, weight_format: WeightFormat, rows: Span, columns: Span, device: torch.device
) -> QuantizedWeight:
    assert tensor.scales
    if weight_format.stored_as == "awq":
        codes = _read_integers(_cut(tensor.values, 1, columns), 0, rows, weight_format, device)
    elif weight_format.kind == "fp8":
        codes = read_tensor(_cut(_cut(tensor.values, 0, rows), 1, columns), device).view(torch.uint8)
    else:
        codes = _read_integers(_cut(tensor.values, 0, rows), 1, columns, weight_format, device)

    blocks, within = _covering(rows, weight_format.block_rows)
    scales = read_tensor(_cut(tensor.scales, 0, blocks), device).float()
    if weight_format.inverse_scales:
        scales = 1 / scales
    if weight_format.block_rows > 1:
        scales = scales[torch.arange(within.start, within.stop, device=device) // weight_format.block_rows]
    return QuantizedWeight(
        codes,
        scales,
        _read_zeros(tensor.zeros, weight_format, rows, device) if tensor.zeros else None,
        _read_column_groups(tensor, weight_format)[columns.start : columns.stop].to(device),
    )


def dequantize(block: QuantizedWeight, weight_format: WeightFormat) -> Tensor:
    """As float32."""
    groups = block.column_groups.long()
    if weight_format.kind == "fp8":
        values = block.codes.view(torch.float8_e4m3fn).float()
    else:
        values = block.codes.float().sub_(
            _middle(weight_format) if block.zeros is None else block.zeros[:, groups]
        )
    return values.mul_(block.scales[:, groups])


def _read_zeros(
    place: TensorInfo, weight_format: WeightFormat, rows: Span, device: torch.device
) -> Tensor | None:
    # GPTQ v1 subtracts 1 from all fields of a word at once, so a zero point of 0 borrows from its neighbour.
    word_offset = 0xFFFFFFFF // (2**weight_format.bits - 1) if weight_format.stored_as == "gptq" else 0
    zeros = _read_integers(place, 0, rows, weight_format, device, word_offset).to(torch.int16)
    if weight_format.has_zeros:
        return zeros
    if (zeros != _middle(weight_format)).any():
        raise ModelFolderError(
            f"{place.path}: the quantization settings say that the weights are symmetric, but {place.name} "
            'is not. Correct "sym" (or "symmetric") or "checkpoint_format" in those settings.'
        )
    return None


def _read_column_groups(tensor: StoredTensor, weight_format: WeightFormat) -> Tensor:
    """Of the whole matrix, on the host. Kernels index by these, so they are checked."""
    columns, place = tensor.shape[1], tensor.g_idx
    in_order = torch.arange(columns, dtype=torch.int32) // (weight_format.group_size or columns)
    if place is None:
        return in_order
    stored = map_tensor(place).to(torch.int32, copy=True)
    if torch.equal(stored, in_order) or (stored == -1).all():  # compressed-tensors' way to say "in order"
        return in_order
    if not torch.equal(stored.sort().values, in_order):
        problem = f"does not make groups of {weight_format.group_size or columns}. Download the model again"
    elif not weight_format.act_order:
        problem = 'is in act-order, which the quantization settings deny. Set "desc_act" to true in them'
    else:
        return stored
    raise ModelFolderError(f"{place.path}: {place.name} {problem}.")


def _read_integers(
    place: TensorInfo,
    axis: int,
    wanted: Span,
    weight_format: WeightFormat,
    device: torch.device,
    word_offset: int = 0,
) -> Tensor:
    """Unsigned codes, as uint8. `wanted` counts codes along `axis`, and may begin and end inside a word."""
    if place.dtype == "I8":  # the sum wraps around
        return read_tensor(_cut(place, axis, wanted), device).view(torch.uint8) + _middle(weight_format)
    per_word = 32 // weight_format.bits
    span, within = _covering(wanted, per_word)
    words = read_tensor(_cut(place, axis, span), device)
    if word_offset:
        words += word_offset
    codes = words.unsqueeze(2).view(torch.uint8)  # the lowest bits come first
    if weight_format.bits == 4:
        codes = torch.stack((codes & 15, codes >> 4), dim=-1).flatten(2)
    if weight_format.stored_as == "awq":  # a word holds codes 0, 2, 4, 6, 1, 3, 5, 7
        codes = codes.view(*words.shape, 2, 4).permute(0, 3, 2, 1).flatten(0, 2)
    else:
        codes = codes.movedim(2, axis + 1).flatten(axis, axis + 1)
    return codes.narrow(axis, within.start, within.size).contiguous()


def _covering(wanted: Span, unit: int) -> tuple[Span, Span]:
    """The whole units that hold a range, and where it lies from the start of the first."""
    first, skipped = divmod(wanted.start, unit)
    return Span(first, ceil(wanted.stop / unit)), Span(skipped, skipped + wanted.size)


def _cut(place: TensorInfo, axis: int, span: Span) -> TensorInfo:
    return place.sliced(axis, span.start, span.stop)


def _middle(weight_format: WeightFormat) -> int:
    return 1 << (weight_format.bits - 1)


@dataclass(frozen=True)
class CheckpointReader:
    """Names are those of `model_tensors`. What has been read does not stay resident on the host."""

    checkpoint: Checkpoint
    weight_format: WeightFormat | None
    device: torch.device

    def read(self, name: str) -> Tensor:
        """A small tensor of floats, on the device, in its stored dtype (float32 if it was quantized)."""
        tensor = self.checkpoint[name]
        if tensor.scales is None:
            return read_tensor(tensor.values, self.device)
        values = self.read_slice(name, Span(0, tensor.shape[0]), Span(0, tensor.shape[1]))
        assert isinstance(values, Tensor)
        return values

    def read_slice(self, name: str, rows: Span, columns: Span) -> Tensor | QuantizedWeight:
        """Any range of a matrix, on the device: codes if it stays quantized, and else floats."""
        tensor = self.checkpoint[name]
        if tensor.scales is None:
            place = tensor.values.sliced(0, rows.start, rows.stop).sliced(1, columns.start, columns.stop)
            return read_tensor(place, self.device)
        assert self.weight_format
        weight_format = self.weight_format.for_module(tensor.values.name.rpartition(".")[0])
        codes = read_codes(tensor, weight_format, rows, columns, self.device)
        return dequantize(codes, weight_format) if tensor.dequantized else codes
