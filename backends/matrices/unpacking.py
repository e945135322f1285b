"""Turns a range of a quantized matrix into `Codes`, whichever format it is stored in."""

from math import ceil

import torch
from torch import Tensor

from backends.matrices.codes import Codes
from backends.matrices.mapped import map_tensor, read_tensor
from loaders.errors import ModelFolderError
from loaders.model.place import Place, StoredTensor
from loaders.model.weight_format import WeightFormat
from loaders.planning.plan import Span


def read_codes(
    tensor: StoredTensor, weight_format: WeightFormat, rows: Span, columns: Span, device: torch.device
) -> Codes:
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
    return Codes(
        codes,
        scales,
        _read_zeros(tensor.zeros, weight_format, rows, device) if tensor.zeros else None,
        _read_column_groups(tensor, weight_format)[columns.start : columns.stop].to(device),
    )


def expand(block: Codes, weight_format: WeightFormat) -> Tensor:
    """As float32."""
    groups = block.column_groups.long()
    if weight_format.kind == "fp8":
        values = block.codes.view(torch.float8_e4m3fn).float()
    else:
        values = block.codes.float().sub_(
            _middle(weight_format) if block.zeros is None else block.zeros[:, groups]
        )
    return values.mul_(block.scales[:, groups])


def _read_zeros(place: Place, weight_format: WeightFormat, rows: Span, device: torch.device) -> Tensor | None:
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
    columns, place = tensor.shape[1], tensor.column_groups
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
    place: Place,
    axis: int,
    wanted: Span,
    weight_format: WeightFormat,
    device: torch.device,
    word_offset: int = 0,
) -> Tensor:
    """Unsigned codes, as uint8. `wanted` counts codes along `axis`, and may begin and end inside a word."""
    if place.element_type == "I8":  # the sum wraps around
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


def _cut(place: Place, axis: int, span: Span) -> Place:
    return place.cut(axis, span.start, span.stop)


def _middle(weight_format: WeightFormat) -> int:
    return 1 << (weight_format.bits - 1)
