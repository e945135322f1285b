"""Which tile a program of a matrix product takes, and which rows of the matrix are in it.

With an ACTIVATION, a matrix has `width` gate rows and then as many up rows. Runs of RUN rows of each take
turns in a tile, so that one thread gets both products of an output.
"""

import triton
import triton.language as tl

from backends.kernels.triton.elementwise import gated_activation

MMA_RUN = tl.constexpr(8)  # A thread's accumulators on tensor cores are in rows that lie 8 apart.
BAND_TILES = tl.constexpr(8)


@triton.jit
def banded_tile(token_tiles, row_tiles, BAND: tl.constexpr = BAND_TILES):
    """Returns this program's tile of tokens and tile of rows.

    Tiles go band by band, so that concurrent programs share weights, and few enough tokens to stay in L2.
    """
    band_programs = BAND * row_tiles
    band_start, in_band = tl.program_id(0) // band_programs * BAND, tl.program_id(0) % band_programs
    band_tiles = tl.minimum(token_tiles - band_start, BAND)
    return band_start + in_band % band_tiles, in_band // band_tiles


@triton.jit
def tile_rows(first, width, OUTPUTS: tl.constexpr, RUN: tl.constexpr, ACTIVATION: tl.constexpr):
    """Returns the matrix's rows for OUTPUTS outputs from `first`. Outputs past the last one repeat it."""
    if ACTIVATION is None:
        outputs, offsets = first + tl.arange(0, OUTPUTS), 0
    else:
        lanes = tl.arange(0, 2 * OUTPUTS)
        outputs, offsets = first + lanes // (2 * RUN) * RUN + lanes % RUN, lanes // RUN % 2 * width
    # Without the clamp, the compiler knows that the rows are adjacent.
    if isinstance(width, tl.tensor) or width % OUTPUTS:
        outputs = tl.minimum(outputs, width - 1)
    return outputs + offsets


@triton.jit
def activate(products, RUN: tl.constexpr, ACTIVATION: tl.constexpr):
    """Turns the products of `tile_rows`, which are [rows, tokens], into [outputs, tokens]."""
    if ACTIVATION is not None:
        OUTPUTS: tl.constexpr = products.shape[0] // 2
        runs = tl.reshape(products, (OUTPUTS // RUN, 2, RUN, products.shape[1]))
        gate, up = tl.split(tl.permute(runs, (0, 2, 3, 1)))
        products = tl.reshape(gated_activation(gate, up, ACTIVATION), (OUTPUTS, products.shape[1]))
    return products
