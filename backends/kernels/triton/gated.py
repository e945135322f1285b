"""An MLP's gate and up products with their activation, for Hopper.

The two products never reach memory. A card that is held back by its power limit, as under any prefill,
gains that traffic's energy as well as its time.
"""

import triton
import triton.language as tl

from backends.kernels.triton.elementwise import gate_value
from backends.kernels.triton.overlap import await_inputs


@triton.jit(do_not_specialize=["count"])
def multiply_gated(
    inputs, gate_up, output, count, CHANNELS: tl.constexpr, COLUMNS: tl.constexpr, GELU: tl.constexpr
):
    """One program per multiprocessor. The tensors are descriptors, `gate_up` of [2, channels, columns]."""
    BLOCK_INPUTS: tl.constexpr = output.block_shape[0]
    BLOCK_CHANNELS: tl.constexpr = output.block_shape[1]
    BLOCK_COLUMNS: tl.constexpr = inputs.block_shape[1]
    await_inputs()
    input_tiles = tl.cdiv(count, BLOCK_INPUTS)
    tiles = input_tiles * tl.cdiv(CHANNELS, BLOCK_CHANNELS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, channel = tile % input_tiles * BLOCK_INPUTS, tile // input_tiles * BLOCK_CHANNELS
        totals = tl.zeros([BLOCK_INPUTS, 2 * BLOCK_CHANNELS], tl.float32)
        for column in range(0, COLUMNS, BLOCK_COLUMNS):
            weights = gate_up.load([0, channel, column]).reshape(2 * BLOCK_CHANNELS, BLOCK_COLUMNS)
            totals = tl.dot(inputs.load([row, column]), weights.T, totals)
        gate, up = tl.split(tl.permute(tl.reshape(totals, (BLOCK_INPUTS, 2, BLOCK_CHANNELS)), (0, 2, 1)))
        output.store([row, channel], gate_value(gate, up, GELU).to(output.dtype))
