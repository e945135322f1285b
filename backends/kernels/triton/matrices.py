"""Products by packed matrices and by stacks of experts. `Packing` describes the layout.

Codes become floats with no conversion instruction. The lowest 24 bits of a float32 count in units of
2**-149, so a code that is masked where it lies is a number already, if a tiny one, and arithmetic on such
numbers runs at full speed. Likewise e4m3, moved to float32's places, is its value times 2**-120.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from backends.kernels.triton.overlap import await_inputs, prefetch
from backends.matrices import packed
from loaders.planning.matrix_memory import TILE_COLUMNS

_TILE = tl.constexpr(TILE_COLUMNS)
_ZERO_MASK = tl.constexpr(packed.ZERO_MASK)
_SCALE_MASK = tl.constexpr(~packed.ZERO_MASK)
_FP8_MASK = tl.constexpr(0x87F00000 - 2**32)


@triton.jit
def _plane(words, PLANE: tl.constexpr, KIND: tl.constexpr, EXPONENT: tl.constexpr):
    """A plane's codes as tiny floats, and the factor that makes them code * 2**EXPONENT."""
    if KIND == "fp8":
        bits = (words << (24 - 8 * PLANE)) >> 4 & _FP8_MASK  # the shift repeats the sign
        factor = 2.0 ** (120 + EXPONENT)
    else:
        BITS: tl.constexpr = 4 if KIND == "int4" else 8
        PLACE: tl.constexpr = BITS * PLANE
        SHIFT: tl.constexpr = 0 if PLACE < 24 else 8
        bits = words >> SHIFT & ((1 << BITS) - 1) << (PLACE - SHIFT)
        factor = 2.0 ** (149 + EXPONENT - (PLACE - SHIFT))
    return bits.to(tl.float32, bitcast=True), factor


@triton.jit
def _scale_and_zero(
    row_scales, plane_groups, columns, groups, KIND: tl.constexpr, GROUP_SIZE: tl.constexpr,
    UNEVEN: tl.constexpr, HAS_ZEROS: tl.constexpr, SCALE_WORDS: tl.constexpr,
):  # fmt: skip
    """Of the groups that those packed columns lie in."""
    if UNEVEN:
        group = tl.load(plane_groups + columns // (16 if KIND == "int4" else 32))
    elif GROUP_SIZE:
        group = tl.minimum(columns // GROUP_SIZE, groups - 1)
    else:
        group = 0
    place = row_scales + group * SCALE_WORDS
    word = tl.load(place)
    if HAS_ZEROS:
        if SCALE_WORDS == 2:
            zero = tl.load(place + 1).to(tl.float32)
        else:
            zero = (word & _ZERO_MASK).to(tl.float32)
            word &= _SCALE_MASK
    else:
        zero = 8.0 if KIND == "int4" else 128.0
    return word.to(tl.float32, bitcast=True), zero


@triton.jit
def _values(
    block, row_scales, plane_groups, start, groups, FIRST: tl.constexpr, PLANES: tl.constexpr,
    DTYPE: tl.constexpr, KIND: tl.constexpr, GROUP_SIZE: tl.constexpr, SHARING: tl.constexpr,
    UNEVEN: tl.constexpr, HAS_ZEROS: tl.constexpr, SCALE_WORDS: tl.constexpr,
):  # fmt: skip
    """The weights of some planes of a tile, side by side. Joining them moves no register."""
    if PLANES == 1:
        scale, zero = _scale_and_zero(
            row_scales, plane_groups, start + FIRST // SHARING * SHARING * block.shape[1], groups,
            KIND, GROUP_SIZE, UNEVEN, HAS_ZEROS, SCALE_WORDS,
        )  # fmt: skip
        # The powers of two keep every factor within float32's range, and round nothing.
        tiny, factor = _plane(block, FIRST, KIND, -22)
        steps = tiny * factor
        if KIND != "fp8":
            steps -= zero * 2.0**-22
        values = (steps * (scale * 2.0**22)).to(DTYPE)
    else:
        left = _values(
            block, row_scales, plane_groups, start, groups, FIRST, PLANES // 2,
            DTYPE, KIND, GROUP_SIZE, SHARING, UNEVEN, HAS_ZEROS, SCALE_WORDS,
        )  # fmt: skip
        right = _values(
            block, row_scales, plane_groups, start, groups, FIRST + PLANES // 2, PLANES // 2,
            DTYPE, KIND, GROUP_SIZE, SHARING, UNEVEN, HAS_ZEROS, SCALE_WORDS,
        )  # fmt: skip
        values = tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))
    return values


@triton.jit
def _finish_dots():
    """Triton lets Hopper's dots run on while the next step overwrites the registers that they read.

    See https://github.com/triton-lang/triton/issues/9433.
    """
    if cuda_capability_geq(9) and not cuda_capability_geq(10):
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def multiply_row(
    inputs, words, scales, plane_groups, chosen, bias, output,
    words_stride, scales_stride, plane_groups_stride, output_stride, experts, rows,
    COLUMNS: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, KIND: tl.constexpr,
    GROUP_SIZE: tl.constexpr, SHARING: tl.constexpr, UNEVEN: tl.constexpr, HAS_ZEROS: tl.constexpr,
    SCALE_WORDS: tl.constexpr, FAN_OUT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_WORDS: tl.constexpr,
):  # fmt: skip
    """One row of inputs for each result, at a mask and a multiply-add for each weight.

    A thread takes 4 words of each of the block's rows. It sums codes times inputs over the SHARING planes
    that have one scale, and only then applies zero and scale. FAN_OUT results have the same inputs.
    """
    PLANES: tl.constexpr = 8 if KIND == "int4" else 4
    TILE_WORDS: tl.constexpr = _TILE // PLANES
    ROW_WORDS: tl.constexpr = WIDTH // PLANES
    THREADS: tl.constexpr = BLOCK_WORDS // 4
    result = tl.program_id(1)
    inputs += result // FAN_OUT * COLUMNS
    if chosen is None:
        first_row = tl.program_id(0) * BLOCK_ROWS
        row_count = tl.minimum(BLOCK_ROWS, rows - first_row)
        prefetch(words + first_row * ROW_WORDS, 4 * row_count * ROW_WORDS)
    await_inputs()
    if chosen is not None:
        expert = tl.minimum(tl.maximum(tl.load(chosen + result), 0), experts - 1).to(tl.int64)
        words += expert * words_stride
        scales += expert * scales_stride
        if UNEVEN:
            plane_groups += expert * plane_groups_stride
    own_rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    row_words = words + tl.minimum(own_rows, rows - 1)[:, None] * ROW_WORDS
    # Scales are loaded as a flat list, which hands each to the thread that has its words.
    flat = tl.arange(0, BLOCK_ROWS * THREADS)
    flat_rows = tl.minimum(tl.program_id(0) * BLOCK_ROWS + flat // THREADS, rows - 1)
    row_scales = scales + flat_rows * (GROUPS * SCALE_WORDS)

    totals = tl.zeros((BLOCK_ROWS, THREADS), tl.float32)
    for start in range(0, ROW_WORDS, BLOCK_WORDS):
        places = start + tl.arange(0, BLOCK_WORDS)[None, :]
        block = tl.load(row_words + places, (places < ROW_WORDS) | (ROW_WORDS % BLOCK_WORDS == 0), 0)
        columns = places // TILE_WORDS * _TILE + places % TILE_WORDS
        tiles = tl.minimum((start + flat % THREADS * 4) // TILE_WORDS, WIDTH // _TILE - 1)
        for first in tl.static_range(0, PLANES, SHARING):
            scale, zero = _scale_and_zero(
                row_scales, plane_groups, tiles * _TILE + first * TILE_WORDS, GROUPS,
                KIND, GROUP_SIZE, UNEVEN, HAS_ZEROS, SCALE_WORDS,
            )  # fmt: skip
            sums = tl.zeros((BLOCK_ROWS, BLOCK_WORDS), tl.float32)
            input_sums = tl.zeros((1, BLOCK_WORDS), tl.float32)
            for plane in tl.static_range(first, first + SHARING):
                own = columns + plane * TILE_WORDS
                inside = (own < COLUMNS) | (COLUMNS % (BLOCK_WORDS * PLANES) == 0)
                row = tl.load(inputs + own, inside, 0.0).to(tl.float32)
                tiny, factor = _plane(block, plane, KIND, -64)
                sums += tiny * (row * factor)
                input_sums += row
            dots = tl.sum(tl.reshape(sums, (BLOCK_ROWS, THREADS, 4)), 2) * 2.0**64
            if KIND != "fp8":
                if HAS_ZEROS:
                    zero = tl.reshape(zero, (BLOCK_ROWS, THREADS))
                dots -= zero * tl.sum(tl.reshape(input_sums, (1, THREADS, 4)), 2)
            totals += dots * tl.reshape(scale, (BLOCK_ROWS, THREADS))

    total = tl.sum(totals, 1)
    if bias is not None:
        total += tl.load(bias + own_rows, own_rows < rows, 0.0).to(tl.float32)
    tl.store(output + result * output_stride + own_rows, total, own_rows < rows)


@triton.jit(do_not_specialize=["count", "groups", "fan_out", "split_columns"])
def multiply_tiles(
    inputs, words, scales, plane_groups, pairs, owners, bias, output,
    words_stride, scales_stride, plane_groups_stride, output_stride,
    count, rows, columns, width, groups, fan_out, split_columns,
    KIND: tl.constexpr, GROUP_SIZE: tl.constexpr, SHARING: tl.constexpr, UNEVEN: tl.constexpr,
    HAS_ZEROS: tl.constexpr, SCALE_WORDS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program per tile of inputs, block of the matrix's rows and split of its columns.

    The weights are the left operand, which the matrix units take from registers, where they are unpacked.
    With `pairs`, a tile's results are those that it lists, and its matrix is that of its owner.
    """
    PLANES: tl.constexpr = 8 if KIND == "int4" else 4
    input_tiles = tl.cdiv(count, BLOCK_INPUTS)
    # Programs that run together share weights, and few enough tiles of inputs that those stay in the cache.
    band_programs = 8 * tl.cdiv(rows, BLOCK_ROWS)
    band_start = tl.program_id(0) // band_programs * 8
    in_band, band_tiles = tl.program_id(0) % band_programs, tl.minimum(input_tiles - band_start, 8)
    tile = band_start + in_band % band_tiles
    own_rows = in_band // band_tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)

    results = tile * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)
    if pairs is not None:
        if tl.load(pairs + tile * BLOCK_INPUTS) < 0:
            return
        results = tl.load(pairs + results)
        wanted = results >= 0
        sources = results // fan_out
        expert = tl.load(owners + tile).to(tl.int64)
        words += expert * words_stride
        if KIND != "dense":
            scales += expert * scales_stride
        if UNEVEN:
            plane_groups += expert * plane_groups_stride
    else:
        wanted = results < count
        sources = results
    input_rows = inputs + sources.to(tl.int64)[None, :] * columns
    read_rows = tl.minimum(own_rows, rows - 1)[:, None]

    first = tl.program_id(1) * split_columns
    steps = tl.cdiv(tl.minimum(split_columns, width - first), BLOCK_COLUMNS)
    totals = tl.zeros((BLOCK_ROWS, BLOCK_INPUTS), tl.float32)
    for step in range(steps):
        start = (first // BLOCK_COLUMNS + step) * BLOCK_COLUMNS
        own = start + tl.arange(0, BLOCK_COLUMNS)
        if KIND == "dense":
            weights = tl.load(words + read_rows * width + own[None, :], own[None, :] < columns, 0.0)
        else:
            tile_words = words + (read_rows * (width // _TILE) + start // _TILE) * (_TILE // PLANES)
            weights = _values(
                tl.load(tile_words + tl.arange(0, _TILE // PLANES)[None, :]),
                scales + read_rows * groups * SCALE_WORDS, plane_groups, start, groups, 0, PLANES,
                inputs.dtype.element_ty, KIND, GROUP_SIZE, SHARING, UNEVEN, HAS_ZEROS, SCALE_WORDS,
            )  # fmt: skip
        part = tl.load(input_rows + own[:, None], wanted[None, :] & (own[:, None] < columns), 0.0)
        totals = tl.dot(weights, part, totals, input_precision="ieee")
        if KIND != "dense":
            _finish_dots()

    if bias is not None:
        totals += tl.load(bias + read_rows).to(tl.float32)
    places = (results.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * output_stride
    tl.store(
        output + places[None, :] + own_rows[:, None], totals, wanted[None, :] & (own_rows[:, None] < rows)
    )


@triton.jit(do_not_specialize=["rows", "groups", "tiles"], do_not_specialize_on_alignment=["scales"])
def expand(
    words, scales, plane_groups, output, rows, groups, tiles,
    KIND: tl.constexpr, GROUP_SIZE: tl.constexpr, SHARING: tl.constexpr, UNEVEN: tl.constexpr,
    HAS_ZEROS: tl.constexpr, SCALE_WORDS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    """One program per tile of columns and block of rows."""
    PLANES: tl.constexpr = 8 if KIND == "int4" else 4
    TILE_WORDS: tl.constexpr = _TILE // PLANES
    tile, places = tl.program_id(0), tl.arange(0, TILE_WORDS)[None, :]
    own_rows = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    read_rows = tl.minimum(own_rows, rows - 1)
    block = tl.load(words + (read_rows * tiles + tile) * TILE_WORDS + places)
    for plane in tl.static_range(PLANES):
        values = _values(
            block, scales + read_rows * groups * SCALE_WORDS, plane_groups, tile * _TILE, groups, plane, 1,
            output.dtype.element_ty, KIND, GROUP_SIZE, SHARING, UNEVEN, HAS_ZEROS, SCALE_WORDS,
        )  # fmt: skip
        target = output + (own_rows * tiles + tile) * _TILE + plane * TILE_WORDS + places
        tl.store(target, values, own_rows < rows)
