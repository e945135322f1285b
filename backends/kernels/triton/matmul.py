"""Matrix products for quantized weights and for stacked experts. `Packing` describes the layout.

Codes become floats without a conversion instruction. The lowest 24 bits of a float32 count in units of
2**-149, so a code that is masked in place is already a number, a tiny one, and arithmetic on subnormals runs
at full speed. Likewise, e4m3 bits shifted to float32's bit positions read as their value times 2**-120.
`fp4.py` decodes MXFP4 and NVFP4.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from backends.kernels.triton import fp4
from backends.kernels.triton.hardware import pdl_wait, prefetch
from backends.kernels.triton.routing import local_expert
from backends.quantization import packed
from loaders.planner.matrix_memory import TILE_COLUMNS

_TILE = tl.constexpr(TILE_COLUMNS)
_ZERO_MASK = tl.constexpr(packed.ZERO_MASK)
_SCALE_MASK = tl.constexpr(~packed.ZERO_MASK)


@triton.jit
def _extract_plane(words, PLANE: tl.constexpr, KIND: tl.constexpr, EXPONENT: tl.constexpr):
    """Returns a plane's codes as subnormal floats, and the factor that makes them code * 2**EXPONENT."""
    if KIND == "fp8":
        subnormal = fp4.extract_float(words, PLANE, 4, 3)
        factor = 2.0 ** (120 + EXPONENT)
    else:
        BITS: tl.constexpr = 4 if KIND == "int4" else 8
        BIT_OFFSET: tl.constexpr = BITS * PLANE
        SHIFT: tl.constexpr = 0 if BIT_OFFSET < 24 else 8
        bits = words >> SHIFT & ((1 << BITS) - 1) << (BIT_OFFSET - SHIFT)
        subnormal = bits.to(tl.float32, bitcast=True)
        factor = 2.0 ** (149 + EXPONENT - (BIT_OFFSET - SHIFT))
    return subnormal, factor


@triton.jit
def _scale_and_zero(
    row_scales, plane_groups, columns, groups, KIND: tl.constexpr, GROUP_SIZE: tl.constexpr,
    UNEVEN: tl.constexpr, HAS_ZEROS: tl.constexpr, SCALE_WORDS: tl.constexpr,
):  # fmt: skip
    """Loads the scale and zero point of the groups that hold these packed columns."""
    if UNEVEN:
        group = tl.load(plane_groups + columns // (16 if KIND == "int4" else 32))
    elif GROUP_SIZE:
        group = tl.minimum(columns // GROUP_SIZE, groups - 1)
    else:
        group = 0
    address = row_scales + group * SCALE_WORDS
    word = tl.load(address)
    if HAS_ZEROS:
        if SCALE_WORDS == 2:
            zero = tl.load(address + 1).to(tl.float32)
        else:
            zero = (word & _ZERO_MASK).to(tl.float32)
            word &= _SCALE_MASK
    else:
        zero = 8.0 if KIND == "int4" else 128.0
    return word.to(tl.float32, bitcast=True), zero


@triton.jit
def _dequantize_planes(
    block, row_scales, plane_groups, start, groups, FIRST: tl.constexpr, PLANES: tl.constexpr,
    DTYPE: tl.constexpr, KIND: tl.constexpr, GROUP_SIZE: tl.constexpr, PLANES_PER_SCALE: tl.constexpr,
    UNEVEN: tl.constexpr, HAS_ZEROS: tl.constexpr, SCALE_WORDS: tl.constexpr,
):  # fmt: skip
    """Returns the weights of some planes of a tile, side by side. Joining them moves no register."""
    if PLANES == 1:
        scale, zero = _scale_and_zero(
            row_scales, plane_groups, start + FIRST // PLANES_PER_SCALE * PLANES_PER_SCALE * block.shape[1],
            groups, KIND, GROUP_SIZE, UNEVEN, HAS_ZEROS, SCALE_WORDS,
        )  # fmt: skip
        # The powers of two keep every factor within float32's range, and round nothing.
        subnormal, factor = _extract_plane(block, FIRST, KIND, -22)
        steps = subnormal * factor
        if KIND != "fp8":
            steps -= zero * 2.0**-22
        values = (steps * (scale * 2.0**22)).to(DTYPE)
    else:
        left = _dequantize_planes(
            block, row_scales, plane_groups, start, groups, FIRST, PLANES // 2,
            DTYPE, KIND, GROUP_SIZE, PLANES_PER_SCALE, UNEVEN, HAS_ZEROS, SCALE_WORDS,
        )  # fmt: skip
        right = _dequantize_planes(
            block, row_scales, plane_groups, start, groups, FIRST + PLANES // 2, PLANES // 2,
            DTYPE, KIND, GROUP_SIZE, PLANES_PER_SCALE, UNEVEN, HAS_ZEROS, SCALE_WORDS,
        )  # fmt: skip
        values = tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))
    return values


@triton.jit
def _wait_for_wgmma():
    """Triton lets Hopper's asynchronous dots run on while the next iteration overwrites their registers.

    See https://github.com/triton-lang/triton/issues/9433.
    """
    if cuda_capability_geq(9) and not cuda_capability_geq(10):
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def _plane_dots(
    inputs, words, scales, plane_groups, first_row, rows,
    COLUMNS: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, KIND: tl.constexpr,
    GROUP_SIZE: tl.constexpr, PLANES_PER_SCALE: tl.constexpr, UNEVEN: tl.constexpr, HAS_ZEROS: tl.constexpr,
    SCALE_WORDS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_WORDS: tl.constexpr,
):  # fmt: skip
    """Multiplies one input row by integers or FP8, at one mask and one multiply-add per weight.

    A thread takes 4 words from each row. It sums codes times inputs over the planes that share a scale, and
    only then applies the zero point and scale.
    """
    PLANES: tl.constexpr = 8 if KIND == "int4" else 4
    TILE_WORDS: tl.constexpr = _TILE // PLANES
    ROW_WORDS: tl.constexpr = WIDTH // PLANES
    THREADS: tl.constexpr = BLOCK_WORDS // 4
    row_words = words + tl.minimum(first_row + tl.arange(0, BLOCK_N), rows - 1)[:, None] * ROW_WORDS
    # Scales are loaded as a flat list, which hands each to the thread that has its words.
    flat = tl.arange(0, BLOCK_N * THREADS)
    row_scales = scales + tl.minimum(first_row + flat // THREADS, rows - 1) * (GROUPS * SCALE_WORDS)

    acc = tl.zeros((BLOCK_N, THREADS), tl.float32)
    for start in range(0, ROW_WORDS, BLOCK_WORDS):
        offsets = start + tl.arange(0, BLOCK_WORDS)[None, :]
        block = tl.load(row_words + offsets, (offsets < ROW_WORDS) | (ROW_WORDS % BLOCK_WORDS == 0), 0)
        columns = offsets // TILE_WORDS * _TILE + offsets % TILE_WORDS
        tiles = tl.minimum((start + flat % THREADS * 4) // TILE_WORDS, WIDTH // _TILE - 1)
        for first in tl.static_range(0, PLANES, PLANES_PER_SCALE):
            scale, zero = _scale_and_zero(
                row_scales, plane_groups, tiles * _TILE + first * TILE_WORDS, GROUPS,
                KIND, GROUP_SIZE, UNEVEN, HAS_ZEROS, SCALE_WORDS,
            )  # fmt: skip
            sums = tl.zeros((BLOCK_N, BLOCK_WORDS), tl.float32)
            input_sums = tl.zeros((1, BLOCK_WORDS), tl.float32)
            for plane in tl.static_range(first, first + PLANES_PER_SCALE):
                column_ids = columns + plane * TILE_WORDS
                mask = (column_ids < COLUMNS) | (COLUMNS % (BLOCK_WORDS * PLANES) == 0)
                row = tl.load(inputs + column_ids, mask, 0.0).to(tl.float32)
                subnormal, factor = _extract_plane(block, plane, KIND, -64)
                sums += subnormal * (row * factor)
                input_sums += row
            dots = tl.sum(tl.reshape(sums, (BLOCK_N, THREADS, 4)), 2) * 2.0**64
            if KIND != "fp8":
                if HAS_ZEROS:
                    zero = tl.reshape(zero, (BLOCK_N, THREADS))
                dots -= zero * tl.sum(tl.reshape(input_sums, (1, THREADS, 4)), 2)
            acc += dots * tl.reshape(scale, (BLOCK_N, THREADS))
    return tl.sum(acc, 1)


@triton.jit
def _dense_dots(inputs, matrix, row_ids, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr):
    acc = tl.zeros((row_ids.shape[0], BLOCK_K), tl.float32)
    for start in range(0, COLUMNS, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)[None, :]
        mask = (columns < COLUMNS) | (COLUMNS % BLOCK_K == 0)
        weights = tl.load(
            matrix + row_ids[:, None] * COLUMNS + columns, mask, 0.0, eviction_policy="evict_first"
        )
        acc += weights.to(tl.float32) * tl.load(inputs + columns, mask, 0.0).to(tl.float32)
    return tl.sum(acc, 1)


@triton.jit(do_not_specialize=["first_expert", "num_held"])
def gemv(
    inputs, words, scales, plane_groups, topk_ids, bias, output,
    words_stride, scales_stride, plane_groups_stride, bias_stride, output_stride, first_expert, num_held,
    rows, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, KIND: tl.constexpr,
    GROUP_SIZE: tl.constexpr, PLANES_PER_SCALE: tl.constexpr, UNEVEN: tl.constexpr, HAS_ZEROS: tl.constexpr,
    SCALE_WORDS: tl.constexpr, FAN_OUT: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_WORDS: tl.constexpr,
):  # fmt: skip
    """One program per tile of the matrix's rows and row of the output.

    With `topk_ids`, each output row is a pair and uses its expert's matrix, which may be unquantized. FAN_OUT
    consecutive output rows have the same input.
    """
    IS_FP4: tl.constexpr = KIND == "mxfp4" or KIND == "nvfp4"
    ROW_WORDS: tl.constexpr = WIDTH // (8 if KIND == "int4" else 4)
    output_id, first_row = tl.program_id(1), tl.program_id(0) * BLOCK_N
    row_ids, num_rows = first_row + tl.arange(0, BLOCK_N), tl.minimum(BLOCK_N, rows - first_row)
    inputs += output_id // FAN_OUT * COLUMNS
    if topk_ids is None:
        if IS_FP4:
            fp4.prefetch_rows(words, scales, first_row, num_rows, WIDTH, GROUP_SIZE)
        else:
            prefetch(words + first_row * ROW_WORDS, 4 * num_rows * ROW_WORDS)
    pdl_wait()
    if topk_ids is not None:
        expert = local_expert(tl.load(topk_ids + output_id), first_expert, num_held)
        if expert == num_held:
            return
        words += expert * words_stride
        if KIND != "dense":
            scales += expert * scales_stride
        if UNEVEN:
            plane_groups += expert * plane_groups_stride
        if bias is not None:
            bias += expert * bias_stride
        if IS_FP4:
            fp4.prefetch_rows(words, scales, first_row, num_rows, WIDTH, GROUP_SIZE)
    if bias is not None:  # Loading it first hides its latency.
        biases = tl.load(bias + row_ids, row_ids < rows, 0.0)

    if KIND == "dense":
        total = _dense_dots(inputs, words, tl.minimum(row_ids, rows - 1), COLUMNS, BLOCK_WORDS)
    elif IS_FP4:
        total = fp4.row_dots(
            inputs, words, scales, first_row, rows, COLUMNS, WIDTH, GROUP_SIZE, BLOCK_N, BLOCK_WORDS // 4
        )
    else:
        total = _plane_dots(
            inputs, words, scales, plane_groups, first_row, rows, COLUMNS, WIDTH, GROUPS,
            KIND, GROUP_SIZE, PLANES_PER_SCALE, UNEVEN, HAS_ZEROS, SCALE_WORDS, BLOCK_N, BLOCK_WORDS,
        )  # fmt: skip
    if bias is not None:
        total += biases.to(tl.float32)
    tl.store(output + output_id * output_stride + row_ids, total, row_ids < rows)


@triton.jit(do_not_specialize=["num_inputs", "groups", "fan_out", "split_k_size"])
def gemm(
    inputs, words, scales, plane_groups, sorted_pairs, tile_experts, bias, output,
    words_stride, scales_stride, plane_groups_stride, bias_stride, output_stride,
    num_inputs, rows, columns, width, groups, fan_out, split_k_size,
    KIND: tl.constexpr, GROUP_SIZE: tl.constexpr, PLANES_PER_SCALE: tl.constexpr, UNEVEN: tl.constexpr,
    HAS_ZEROS: tl.constexpr, SCALE_WORDS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One program per tile of inputs, tile of the matrix's rows and split of K.

    The weights are the left operand, because tensor cores take that one from registers, where it is
    dequantized. With `sorted_pairs` this is a grouped GEMM: a tile computes the pairs that it lists, with the
    matrix of its expert.
    """
    PLANES: tl.constexpr = 8 if KIND == "int4" else 4
    IS_FP4: tl.constexpr = KIND == "mxfp4" or KIND == "nvfp4"
    input_tiles = tl.cdiv(num_inputs, BLOCK_M)
    # Grouped launch order: concurrent programs share weights, and few enough inputs that those stay in L2.
    band_programs = 8 * tl.cdiv(rows, BLOCK_N)
    band_start = tl.program_id(0) // band_programs * 8
    in_band, band_tiles = tl.program_id(0) % band_programs, tl.minimum(input_tiles - band_start, 8)
    tile = band_start + in_band % band_tiles
    row_ids = in_band // band_tiles * BLOCK_N + tl.arange(0, BLOCK_N)

    output_ids = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    if sorted_pairs is not None:
        if tl.load(sorted_pairs + tile * BLOCK_M) < 0:
            return
        output_ids = tl.load(sorted_pairs + output_ids)
        is_valid = output_ids >= 0
        input_ids = output_ids // fan_out
        expert = tl.load(tile_experts + tile).to(tl.int64)
        words += expert * words_stride
        if KIND != "dense":
            scales += expert * scales_stride
        if UNEVEN:
            plane_groups += expert * plane_groups_stride
        if bias is not None:
            bias += expert * bias_stride
    else:
        is_valid = output_ids < num_inputs
        input_ids = output_ids
    input_rows = inputs + input_ids.to(tl.int64)[None, :] * columns
    clamped_rows = tl.minimum(row_ids, rows - 1)[:, None]

    first = tl.program_id(1) * split_k_size
    steps = tl.cdiv(tl.minimum(split_k_size, width - first), BLOCK_K)
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(steps):
        start = (first // BLOCK_K + step) * BLOCK_K
        column_ids = start + tl.arange(0, BLOCK_K)
        if KIND == "dense":
            weights = tl.load(
                words + clamped_rows * width + column_ids[None, :], column_ids[None, :] < columns, 0.0
            )
        elif IS_FP4:
            weights = fp4.load_tile(
                words, scales, clamped_rows, start, width, GROUP_SIZE, inputs.dtype.element_ty
            )
        else:
            tile_words = words + (clamped_rows * (width // _TILE) + start // _TILE) * (_TILE // PLANES)
            weights = _dequantize_planes(
                tl.load(tile_words + tl.arange(0, _TILE // PLANES)[None, :]),
                scales + clamped_rows * groups * SCALE_WORDS, plane_groups, start, groups, 0, PLANES,
                inputs.dtype.element_ty, KIND, GROUP_SIZE, PLANES_PER_SCALE, UNEVEN, HAS_ZEROS, SCALE_WORDS,
            )  # fmt: skip
        input_tile = tl.load(
            input_rows + column_ids[:, None], is_valid[None, :] & (column_ids[:, None] < columns), 0.0
        )
        acc = tl.dot(weights, input_tile, acc, input_precision="ieee")
        if KIND != "dense":
            _wait_for_wgmma()

    if IS_FP4:
        acc *= fp4.load_row_scales(scales, clamped_rows, width, GROUP_SIZE)
    if bias is not None:
        acc += tl.load(bias + clamped_rows).to(tl.float32)
    offsets = (output_ids.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * output_stride
    tl.store(output + offsets[None, :] + row_ids[:, None], acc, is_valid[None, :] & (row_ids[:, None] < rows))


@triton.jit(do_not_specialize=["rows", "groups", "tiles"], do_not_specialize_on_alignment=["scales"])
def dequantize(
    words, scales, plane_groups, output, rows, groups, tiles,
    KIND: tl.constexpr, GROUP_SIZE: tl.constexpr, PLANES_PER_SCALE: tl.constexpr, UNEVEN: tl.constexpr,
    HAS_ZEROS: tl.constexpr, SCALE_WORDS: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """One program per tile of columns and tile of rows."""
    PLANES: tl.constexpr = 8 if KIND == "int4" else 4
    TILE_WORDS: tl.constexpr = _TILE // PLANES
    tile, offsets = tl.program_id(0), tl.arange(0, TILE_WORDS)[None, :]
    row_ids = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    clamped_rows = tl.minimum(row_ids, rows - 1)
    block = tl.load(words + (clamped_rows * tiles + tile) * TILE_WORDS + offsets)
    for plane in tl.static_range(PLANES):
        values = _dequantize_planes(
            block, scales + clamped_rows * groups * SCALE_WORDS, plane_groups, tile * _TILE, groups, plane,
            1, output.dtype.element_ty, KIND, GROUP_SIZE, PLANES_PER_SCALE, UNEVEN, HAS_ZEROS, SCALE_WORDS,
        )  # fmt: skip
        target = output + (row_ids * tiles + tile) * _TILE + plane * TILE_WORDS + offsets
        tl.store(target, values, row_ids < rows)
