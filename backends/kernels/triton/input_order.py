"""Puts the inputs of a product in the order of a packed matrix's columns."""

import math

import triton
import triton.language as tl
from torch import Tensor

from backends.kernels.triton.routing import local_expert, stack_index
from backends.quantization.packed import PackedMatrix, Section

_BLOCK = 1024


@triton.jit(
    do_not_specialize=["first_expert", "num_held", "fan_out", "columns"],
    do_not_specialize_on_alignment=["slots"],
)
def permute_columns(
    inputs, orders, topk_ids, output, orders_stride, first_expert, num_held, fan_out, columns, width,
    slots, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program per output row and tile of columns."""
    output_id = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if topk_ids is not None:
        expert = local_expert(tl.load(topk_ids + output_id), first_expert, num_held)
        if expert == num_held:
            return
        orders += stack_index(expert, slots).to(tl.int64) * orders_stride
    sources = tl.load(orders + offsets, offsets < width, -1)
    values = tl.load(inputs + output_id // fan_out * columns + sources, sources >= 0, 0.0)
    tl.store(output + output_id * width + offsets, values, offsets < width)


def is_permuted(section: Section) -> bool:
    return isinstance(section, PackedMatrix) and bool(section.packing.orders)


def permute_inputs(
    inputs: Tensor,
    section: Section,
    topk_ids: Tensor | None = None,
    held: tuple[int, int] = (0, 1),
    slots: Tensor | None = None,
) -> Tensor:
    """For a stack of experts, the result has a row for each pair of `topk_ids`, in its expert's order."""
    if not is_permuted(section):
        return inputs
    assert isinstance(section, PackedMatrix)
    orders, width = section.orders, section.packing.width
    output = inputs.new_empty(len(inputs if topk_ids is None else topk_ids), width)
    permute_columns[(len(output), math.ceil(width / _BLOCK))](
        inputs, orders, topk_ids, output, orders.stride(0), *held,
        len(output) // len(inputs), inputs.shape[1], width, slots, _BLOCK,
    )  # fmt: skip
    return output
