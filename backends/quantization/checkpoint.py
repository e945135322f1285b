"""Reads slices of a checkpoint's tensors, and unpacks every quantization format to one common form."""

import mmap
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from backends.quantization.exl3 import pack_trellis, reconstruct, unpack_scales
from backends.quantization.ggml_blocks import Fields, dequantize_fields, load_grid, unpack_blocks
from backends.quantization.packed import E2M1_VALUES
from loaders.checkpoint import Checkpoint
from loaders.errors import ModelFolderError
from loaders.files.model_folder import unreadable_error
from loaders.models.ggml_types import GGML_TYPES
from loaders.models.shard import Span
from loaders.models.tensor_info import DTYPES, FileVersion, IndexView, StoredTensor, TensorInfo
from loaders.models.weight_format import EXL3_BLOCK, EXL3_TILE, WeightFormat


@dataclass(frozen=True)
class QuantizedWeight:
    """Element (r, c) is `(codes[r, c] - zeros[r, g]) * scales[r, g]`, where `g = g_idx[c]`.

    For fp8, a code is the bits of an e4m3 number, and for FP4 those of an e2m1 number. Neither has zero
    points. An FP4 scale is the stored byte: e8m0 for MXFP4, and e4m3 times `global_scale` for NVFP4.
    """

    codes: Tensor  # uint8 [rows, columns]
    scales: Tensor  # float32 [rows, groups], with all groups of the matrix, even in a slice of its columns
    zeros: Tensor | None  # int16 [rows, groups]; None stands for 8 with int4, and 128 with int8
    g_idx: Tensor  # int32 [columns]; ascending unless the format has act_order
    global_scale: Tensor | None = None  # float32 [rows]: that of the tensor which each row comes from


@dataclass(frozen=True)
class CheckpointReader:
    """Reads tensors to the device by their names in `model_tensors`. Nothing stays resident on the host."""

    checkpoint: Checkpoint
    device: torch.device

    def read(self, name: str) -> Tensor:
        """Reads a whole, small tensor in its stored dtype, or as float32 if it is stored quantized."""
        tensor = self.checkpoint[name]
        if tensor.transposed_keys:
            return self._join_heads(tensor, tensor.transposed_keys)
        if tensor.weight_format is None:
            values = _reorder(read_tensor(tensor.values, self.device), 0, tensor.row_order)
            values = _reorder(values, 1, tensor.column_order)
            return values.float().neg().log() if tensor.negated_exp else values
        return self.read_slice(name, Span(0, tensor.shape[0]), Span(0, tensor.shape[1]))

    def read_slice(self, name: str, rows: Span, columns: Span) -> Tensor:
        """Reads any range of a matrix, in its stored dtype, or as float32 if it is stored quantized."""
        tensor = self.checkpoint[name]
        if tensor.transposed_keys:
            return self.read(name)[rows.start : rows.stop, columns.start : columns.stop]
        if tensor.weight_format is None:
            return read_values(tensor, rows, columns, self.device)
        if tensor.weight_format.stored_as == "ggml":
            kind, size = tensor.weight_format.kind, tensor.weight_format.group_size
            blocks, within = columns.in_blocks(size)
            fields = self.read_fields([name], rows, blocks.times(size))
            values = dequantize_fields(GGML_TYPES[kind], fields, load_grid(kind, self.device))
            return values[:, within.start : within.stop]
        if tensor.weight_format.stored_as == "exl3":
            row_blocks, own_rows = rows.in_blocks(EXL3_BLOCK)
            blocks, within = columns.in_blocks(EXL3_BLOCK)
            values = reconstruct(*self.read_trellis(name, row_blocks, blocks), tensor.weight_format.codebook)
            return values[own_rows.start : own_rows.stop, within.start : within.stop]
        return dequantize(self.read_codes([name], rows, columns), tensor.weight_format)

    def stored_form(self, name: str) -> Hashable:
        """Matrices that agree in this may be read together, which is much faster for small ones."""
        tensor = self.checkpoint[name]
        if tensor.weight_format and tensor.weight_format.act_order:
            return name  # Its order of columns is its own.
        parts = tensor.values, tensor.scales, tensor.zeros, tensor.global_scale
        return tensor.weight_format, *(part and (part.dtype, part.shape) for part in parts)

    def read_codes(self, names: Sequence[str], rows: Span, columns: Span) -> QuantizedWeight:
        """Reads the same range of quantized matrices of one `stored_form`, and joins their rows."""
        tensors = [self.checkpoint[name] for name in names]
        weight_format = tensors[0].weight_format
        assert weight_format
        read = _read_fp4 if weight_format.stored_as == "nibbles" else _read_quantized
        return read(tensors, weight_format, rows, columns, self.device)

    def read_trellis(self, name: str, rows: Span, columns: Span) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the words, input scales and output scales of an EXL3 matrix. The ranges count blocks."""
        tensor, tiles = self.checkpoint[name], EXL3_BLOCK // EXL3_TILE
        assert tensor.scales and tensor.input_scales
        trellis = _slice(_slice(tensor.values, 0, columns.times(tiles)), 1, rows.times(tiles))
        input_scales, output_scales = (
            unpack_scales(read_tensor(info, self.device))[EXL3_BLOCK * span.start : EXL3_BLOCK * span.stop]
            for info, span in ((tensor.input_scales, columns), (tensor.scales, rows))
        )
        return pack_trellis(read_tensor(trellis, self.device)), input_scales, output_scales

    def read_fields(self, names: Sequence[str], rows: Span, columns: Span) -> Fields:
        """Like `read_codes`, for a GGUF file's matrices. `columns` may cut a block, but not a group."""
        tensors = [self.checkpoint[name] for name in names]
        assert tensors[0].weight_format
        kind = tensors[0].weight_format.kind
        blocks, within = columns.in_blocks(GGML_TYPES[kind].block_columns)
        byte_span = blocks.times(GGML_TYPES[kind].block_bytes)
        stored = torch.cat([read_values(tensor, rows, byte_span, self.device) for tensor in tensors])
        return unpack_blocks(kind, stored, within)

    def _join_heads(self, tensor: StoredTensor, keys: StoredTensor) -> Tensor:
        heads, columns = keys.shape[0] // tensor.shape[1], tensor.shape[1]
        values = replace(tensor, shape=(tensor.values.shape[0], columns), transposed_keys=None)
        read = CheckpointReader({"keys": keys, "values": values}, self.device).read
        halves = read("keys").view(heads, columns, -1).mT, read("values").view(heads, -1, columns)
        return torch.cat(halves, 1).flatten(0, 1)


def _map_tensor(info: TensorInfo) -> Tensor:
    """Memory-maps a tensor. Only the pages that are touched are read, and they are freed with the tensor."""
    dtype: torch.dtype = getattr(torch, DTYPES[info.dtype][0])
    if not (extent_bytes := info.extent_bytes):
        return torch.empty(info.shape, dtype=dtype)
    path, lead_bytes = Path(info.path), info.offset_bytes % mmap.ALLOCATIONGRANULARITY
    try:
        with path.open("rb", buffering=0) as file:
            if FileVersion.of(file) != info.file_version:
                raise ModelFolderError(f"{path} has changed since it was checked. Load the model again.")
            start = info.offset_bytes - lead_bytes
            # torch needs a writable buffer. Writes to a private mapping never reach the file.
            pages = mmap.mmap(file.fileno(), lead_bytes + extent_bytes, access=mmap.ACCESS_COPY, offset=start)
    except OSError as error:
        raise unreadable_error(path, error, "Load the model again.") from None
    data = torch.frombuffer(pages, dtype=torch.uint8, offset=lead_bytes)
    if lead_bytes % info.element_bytes:  # old files do not align their tensors
        data = data.clone()
    return data.view(dtype).as_strided(info.shape, info.strides)


def read_tensor(info: TensorInfo, device: torch.device) -> Tensor:
    """Returns a contiguous copy."""
    return _read_stack([info], device)[0]


def _read_stack(infos: Sequence[TensorInfo], device: torch.device) -> Tensor:
    """Stacks tensors of one shape and dtype. They travel in the file's order, and the device transposes them.

    Torch gathers them with all its threads, in pinned memory that it reuses. A copy straight from the file
    would take one thread, and a new temporary for each strided slice.
    """
    first = infos[0]
    is_transposed = len(first.shape) == 2 and first.strides[0] < first.strides[1]
    infos = [info.transposed() for info in infos] if is_transposed else infos
    dtype = getattr(torch, DTYPES[first.dtype][0])
    staged = torch.empty((len(infos), *infos[0].shape), dtype=dtype, pin_memory=device.type == "cuda")
    for target, info in zip(staged, infos, strict=True):
        target.copy_(_map_tensor(info))
    stack = staged.to(device)
    return stack.mT.contiguous() if is_transposed else stack


def _row_pieces(tensor: StoredTensor, rows: Span) -> Iterator[TensorInfo]:
    for piece in tensor.pieces:
        if (start := max(rows.start, 0)) < (stop := min(rows.stop, piece.shape[0])):
            yield piece.sliced(0, start, stop)
        rows = rows.shifted(-piece.shape[0])


def read_values(tensor: StoredTensor, rows: Span, columns: Span, device: torch.device) -> Tensor:
    """Reads a range of `tensor.values` in the model's order. `columns` counts its stored elements."""
    if tensor.pieces:
        return torch.cat([read_tensor(_slice(own, 1, columns), device) for own in _row_pieces(tensor, rows)])
    info = tensor.values if tensor.column_order else _slice(tensor.values, 1, columns)
    if tensor.row_order:
        values = _reorder(_map_tensor(info), 0, tensor.row_order, rows).to(device)
    else:
        values = read_tensor(_slice(info, 0, rows), device)
    return _reorder(values, 1, tensor.column_order, columns)


def _reorder(values: Tensor, axis: int, order: tuple[IndexView, ...], span: Span | None = None) -> Tensor:
    if not order:
        return values
    stored = torch.arange(values.shape[axis], device=values.device)
    indices = torch.cat(
        [stored.as_strided(view.shape, view.strides, view.offset).flatten() for view in order]
    )
    return values.index_select(axis, indices[span.start : span.stop] if span else indices)


def _read_quantized(
    tensors: list[StoredTensor], weight_format: WeightFormat, rows: Span, columns: Span, device: torch.device
) -> QuantizedWeight:
    values = [tensor.values for tensor in tensors]
    if weight_format.stored_as == "awq":
        codes = _read_integers(_slices(values, 1, columns), 0, rows, weight_format, device)
    elif weight_format.kind == "fp8":
        codes = _read_stack(_slices(_slices(values, 0, rows), 1, columns), device).view(torch.uint8)
    else:
        codes = _read_integers(_slices(values, 0, rows), 1, columns, weight_format, device)

    blocks, within = rows.in_blocks(weight_format.block_rows)
    scales = _read_stack([_slice(each.scales, 0, blocks) for each in tensors if each.scales], device).float()
    if weight_format.inverse_scales:
        scales = 1 / scales
    if weight_format.block_rows > 1:
        scales = scales[:, torch.arange(within.start, within.stop, device=device) // weight_format.block_rows]
    zeros = _read_zeros([each.zeros for each in tensors if each.zeros], weight_format, rows, device)
    g_idx, *_ = (_read_g_idx(tensor, weight_format) for tensor in tensors)  # Each one is validated.
    g_idx = g_idx[columns.start : columns.stop].to(device)
    return QuantizedWeight(codes.flatten(0, 1), scales.flatten(0, 1), zeros, g_idx)


def _read_fp4(
    tensors: list[StoredTensor], weight_format: WeightFormat, rows: Span, columns: Span, device: torch.device
) -> QuantizedWeight:
    byte_span, within = columns.in_blocks(2)
    values = [_slice(_slice(tensor.values, 0, rows), 1, byte_span) for tensor in tensors]
    pairs = _read_stack(values, device).flatten(0, 1)
    codes = torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(1).narrow(1, within.start, within.size)
    scales = _read_stack([_slice(each.scales, 0, rows) for each in tensors if each.scales], device)
    g_idx = torch.arange(columns.start, columns.stop, dtype=torch.int32, device=device)
    global_scale = None
    if infos := [tensor.global_scale for tensor in tensors if tensor.global_scale]:
        stored = _read_stack(infos, device).float().repeat_interleave(rows.size)
        global_scale = 1 / stored if weight_format.inverse_scales else stored
    scales = scales.view(torch.uint8).flatten(0, 1)
    return QuantizedWeight(codes, scales, None, g_idx // weight_format.group_size, global_scale)


def dequantize(weight: QuantizedWeight, weight_format: WeightFormat) -> Tensor:
    kind, groups, scales = weight_format.kind, weight.g_idx.long(), weight.scales
    if kind == "mxfp4":
        scales = (scales.float() - 127).exp2_()
    elif kind == "nvfp4":
        assert weight.global_scale is not None
        scales = scales.view(torch.float8_e4m3fn).float().mul_(weight.global_scale[:, None])
    if kind in ("mxfp4", "nvfp4"):
        values = scales.new_tensor(E2M1_VALUES)[weight.codes.int()]
    elif kind == "fp8":
        values = weight.codes.view(torch.float8_e4m3fn).float()
    else:
        zeros = _midpoint(weight_format) if weight.zeros is None else weight.zeros[:, groups]
        values = weight.codes.float().sub_(zeros)
    return values.mul_(scales[:, groups])


def _read_zeros(
    infos: list[TensorInfo], weight_format: WeightFormat, rows: Span, device: torch.device
) -> Tensor | None:
    if not infos:
        return None
    # GPTQ v1 subtracts 1 from all fields of a word at once, so a zero point of 0 borrows from its neighbour.
    word_offset = 0xFFFFFFFF // (2**weight_format.bits - 1) if weight_format.stored_as == "gptq" else 0
    zeros = _read_integers(infos, 0, rows, weight_format, device, word_offset).to(torch.int16)
    if weight_format.has_zeros:
        return zeros.flatten(0, 1)
    are_asymmetric = (zeros != _midpoint(weight_format)).flatten(1).any(1).tolist()
    if info := next(compress(infos, are_asymmetric), None):
        raise ModelFolderError(
            f"{info.path}: the quantization settings say that the weights are symmetric, but {info.name} "
            'is not. Correct "sym" (or "symmetric") or "checkpoint_format" in those settings.'
        )
    return None


def _read_g_idx(tensor: StoredTensor, weight_format: WeightFormat) -> Tensor:
    """Returns the group of every column, on the host. Kernels index by it, so it is validated here."""
    columns, info = tensor.shape[1], tensor.g_idx
    in_order = torch.arange(columns, dtype=torch.int32) // (weight_format.group_size or columns)
    if info is None:
        return in_order
    stored = _map_tensor(info).to(torch.int32, copy=True)
    if torch.equal(stored, in_order) or (stored == -1).all():  # compressed-tensors writes -1 for "in order"
        return in_order
    if not torch.equal(stored.sort().values, in_order):
        problem = f"does not make groups of {weight_format.group_size or columns}. Download the model again"
    elif not weight_format.act_order:
        problem = 'is in act-order, which the quantization settings deny. Set "desc_act" to true in them'
    else:
        return stored
    raise ModelFolderError(f"{info.path}: {info.name} {problem}.")


def _read_integers(
    infos: list[TensorInfo],
    axis: int,
    span: Span,
    weight_format: WeightFormat,
    device: torch.device,
    word_offset: int = 0,
) -> Tensor:
    """Unpacks unsigned codes to a stack of uint8. `span` counts codes along `axis`, and may cut a word."""
    if infos[0].dtype == "I8":  # adding the midpoint wraps around, which makes the codes unsigned
        return _read_stack(_slices(infos, axis, span), device).view(torch.uint8) + _midpoint(weight_format)
    word_span, within = span.in_blocks(32 // weight_format.bits)
    words = _read_stack(_slices(infos, axis, word_span), device)
    if word_offset:
        words += word_offset
    codes = words.unsqueeze(3).view(torch.uint8)  # the lowest bits come first
    if weight_format.bits == 4:
        codes = torch.stack((codes & 15, codes >> 4), dim=-1).flatten(3)
    if weight_format.stored_as == "awq":  # a word holds codes 0, 2, 4, 6, 1, 3, 5, 7
        codes = codes.view(*words.shape, 2, 4).permute(0, 1, 4, 3, 2).flatten(1, 3)
    else:
        codes = codes.movedim(3, axis + 2).flatten(axis + 1, axis + 2)
    return codes.narrow(axis + 1, within.start, within.size).contiguous()


def _slice(info: TensorInfo, axis: int, span: Span) -> TensorInfo:
    return info.sliced(axis, span.start, span.stop)


def _slices(infos: list[TensorInfo], axis: int, span: Span) -> list[TensorInfo]:
    return [_slice(info, axis, span) for info in infos]


def _midpoint(weight_format: WeightFormat) -> int:
    return 1 << (weight_format.bits - 1)
