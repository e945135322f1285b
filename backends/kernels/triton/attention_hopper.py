"""Prefill attention for compute capability 9.0, in Gluon, with the schedule of FlashAttention-3.

A program has three partitions. One warp loads keys and values from their blocks with TMA. Two warpgroups
take 64 rows of queries each, and take turns on the tensor cores, so that one's softmax hides behind the
other's products. The grid, the rows and the splits are those of `attention.prefill`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from backends.kernels.triton.attention import LOG2_E, prefill_keys
from backends.kernels.triton.hardware import pdl_wait

BOX_DIMS = gl.constexpr(64)  # the 128 bytes of a swizzled row
_WARPGROUP_ROWS = gl.constexpr(64)


@gluon.constexpr_function
def _mma_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def _ring(dtype: gl.constexpr, STAGES: gl.constexpr, TILE_TOKENS: gl.constexpr, HEAD_DIM: gl.constexpr):
    """Returns a ring of tiles, with the barriers that say when each is loaded and when it is free."""
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    tiles = gl.allocate_shared_memory(dtype, [STAGES, TILE_TOKENS, HEAD_DIM], layout)
    return tiles, _barriers(STAGES, 1), _barriers(STAGES, 2)


@gluon.jit
def _tile(ring, step):
    tiles, _, _ = ring
    return tiles.index(step % tiles.shape[0])


@gluon.jit
def _acquire(ring, step):
    tiles, loaded, _ = ring
    mbarrier.wait(loaded.index(step % tiles.shape[0]), step // tiles.shape[0] & 1)
    return _tile(ring, step)


@gluon.jit
def _release(ring, step):
    tiles, _, free = ring
    mbarrier.arrive(free.index(step % tiles.shape[0]))


@gluon.jit
def _load_tile(cache, ring, step, heads, tokens_left, first_dim):
    """Copies one head of each block in boxes. A swizzled tile is laid out as columns of such boxes.

    Slots past the sequence's end may hold NaN. A block that has some is read from a negative offset, so that
    its tokens come last, after rows that TMA fills with zeros.
    """
    tiles, loaded, free = ring
    STAGES: gl.constexpr = tiles.shape[0]
    BLOCK_TOKENS: gl.constexpr = cache.block_shape[1]
    BLOCKS: gl.constexpr = tiles.shape[1] // BLOCK_TOKENS
    COLUMNS: gl.constexpr = tiles.shape[2] // BOX_DIMS
    shape: gl.constexpr = [STAGES * COLUMNS * BLOCKS, 1, BLOCK_TOKENS, BOX_DIMS]
    boxes = tiles._reinterpret(cache.dtype, shape, cache.layout)
    stage = step % STAGES
    mbarrier.wait(free.index(stage), (step // STAGES & 1) ^ 1)  # The first pass does not wait.
    mbarrier.expect(loaded.index(stage), 2 * tiles.shape[1] * tiles.shape[2])
    for block in gl.static_range(BLOCKS):
        offset = gl.minimum(tokens_left - (block + 1) * BLOCK_TOKENS, 0)
        for column in gl.static_range(COLUMNS):
            box = boxes.index((stage * COLUMNS + column) * BLOCKS + block)
            source = [heads[block], offset, first_dim + column * BOX_DIMS]
            tma.async_copy_global_to_shared(cache, source, loaded.index(stage), box)


@gluon.jit
def _load(keys, values, rings, block_table, kv_head, first_dim, span, NUM_KV_HEADS: gl.constexpr):
    start, num_tiles, seq_len = span
    BLOCK_TOKENS: gl.constexpr = keys.block_shape[1]
    TILE_TOKENS: gl.constexpr = rings[0][0].shape[1]
    last_block = (seq_len - 1) // BLOCK_TOKENS
    for step in range(num_tiles):
        tile_start = start + step * TILE_TOKENS
        heads = ()  # type: tuple[gl.tensor, ...]
        for block in gl.static_range(TILE_TOKENS // BLOCK_TOKENS):
            entry = gl.minimum(tile_start // BLOCK_TOKENS + block, last_block)
            heads += (gl.load(block_table + entry) * NUM_KV_HEADS + kv_head,)
        _load_tile(keys, rings[0], step, heads, seq_len - tile_start, 0)
        _load_tile(values, rings[1], step, heads, seq_len - tile_start, first_dim)


@gluon.jit
def _mask(scores, positions, tile_start, seq_len, BLOCK_TOKENS: gl.constexpr, WINDOW: gl.constexpr):
    """Hides the keys that a row may not see, and the zeros that `_load_tile` puts before the last tokens."""
    zeros_start = seq_len // BLOCK_TOKENS * BLOCK_TOKENS
    num_zeros = zeros_start + BLOCK_TOKENS - seq_len
    # Bits 1 and 2 of a column depend on the thread. Without them, it is a constant that needs no register.
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    origin, columns = tile_start + (columns & 6), columns & ~6
    is_visible = (columns < zeros_start - origin) | (columns >= zeros_start + num_zeros - origin)
    is_visible &= columns <= positions + gl.where(positions < zeros_start, 0, num_zeros) - origin
    if WINDOW:
        hidden = positions - WINDOW
        is_visible &= columns > hidden + gl.where(hidden < zeros_start, 0, num_zeros) - origin
    return gl.where(is_visible, scores, float("-inf"))


@gluon.jit
def _softmax(
    scores, row_max, row_sum, tile_start, visible, scale,
    BLOCK_TOKENS: gl.constexpr, SOFT_CAP: gl.constexpr, WINDOW: gl.constexpr,
):  # fmt: skip
    """One step of the online softmax. Also returns the factor by which earlier results shrink."""
    positions, first_position, last_position, seq_len = visible
    TILE_TOKENS: gl.constexpr = scores.shape[1]
    qk_scale = (SOFT_CAP if SOFT_CAP > 0 else scale) * LOG2_E
    if SOFT_CAP > 0:  # tanh(x) is 1 - 2 / (1 + exp(2x))
        scores = 1 - 2 / (1 + gl.exp2(scores * (2 * LOG2_E * scale / SOFT_CAP)))
    is_masked = tile_start + TILE_TOKENS > first_position
    if WINDOW:
        is_masked |= tile_start <= last_position - WINDOW
    if is_masked:
        scores = _mask(scores, positions[:, None], tile_start, seq_len, BLOCK_TOKENS, WINDOW)
    new_max = gl.maximum(row_max, gl.max(scores, 1) * qk_scale)
    probs = gl.exp2(scores * qk_scale - new_max[:, None])
    alpha = gl.exp2(row_max - new_max)
    return probs, new_max, row_sum * alpha + gl.sum(probs, 1), alpha


@gluon.jit
def _attend(
    inputs, outputs, rings, turns, span, tile, WARPGROUP: gl.constexpr,
    NUM_HEADS: gl.constexpr, NUM_KV_HEADS: gl.constexpr, BLOCK_TOKENS: gl.constexpr, SOFT_CAP: gl.constexpr,
    WINDOW: gl.constexpr, HAS_SINKS: gl.constexpr,
):  # fmt: skip
    """A tile's scores are computed together with the previous tile's product with the values."""
    queries, query_stride, scale, sinks = inputs
    output, partials, lse, first_partial, split, num_splits = outputs
    keys, values = rings
    start, num_tiles, seq_len = span
    kv_head, first_dim, first_row, query_start, query_len = tile
    QUERIES_PER_KV: gl.constexpr = NUM_HEADS // NUM_KV_HEADS
    TILE_TOKENS: gl.constexpr = keys[0].shape[1]
    HEAD_DIM: gl.constexpr = keys[0].shape[2]
    TILE_DIMS: gl.constexpr = values[0].shape[2]
    dtype: gl.constexpr = keys[0].dtype
    score_layout: gl.constexpr = _mma_layout(TILE_TOKENS)
    acc_layout: gl.constexpr = _mma_layout(TILE_DIMS)
    probs_layout: gl.constexpr = gl.DotOperandLayout(0, acc_layout, 2)
    acc_rows: gl.constexpr = gl.SliceLayout(1, acc_layout)
    memory_layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])

    first_row += WARPGROUP * _WARPGROUP_ROWS
    rows = first_row + gl.arange(0, _WARPGROUP_ROWS, gl.SliceLayout(1, memory_layout))[:, None]
    dims = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, memory_layout))[None, :]
    sources = (query_start + rows // QUERIES_PER_KV).to(gl.int64) * query_stride
    sources += (kv_head * QUERIES_PER_KV + rows % QUERIES_PER_KV) * HEAD_DIM
    query = gl.load(queries + sources + dims, rows < query_len * QUERIES_PER_KV, 0.0)
    query = gl.allocate_shared_memory(dtype, query.shape, keys[0].layout, query)
    fence_async_shared()

    lanes = first_row + gl.arange(0, _WARPGROUP_ROWS, gl.SliceLayout(1, score_layout))
    cached = seq_len - query_len
    last_row = first_row + _WARPGROUP_ROWS - 1
    visible = (
        cached + lanes // QUERIES_PER_KV, cached + first_row // QUERIES_PER_KV,
        cached + last_row // QUERIES_PER_KV, seq_len,
    )  # fmt: skip
    row_max = gl.full([_WARPGROUP_ROWS], -1e30, gl.float32, lanes.type.layout)
    row_sum = gl.full([_WARPGROUP_ROWS], 1.0, gl.float32, lanes.type.layout)  # see `initial_state`
    if HAS_SINKS:
        sink = gl.load(sinks + kv_head * QUERIES_PER_KV + lanes % QUERIES_PER_KV)
        row_max = gl.where(split == 0, gl.maximum(row_max, sink * LOG2_E), row_max)
    acc = gl.zeros([_WARPGROUP_ROWS, TILE_DIMS], gl.float32, acc_layout)
    unused = gl.zeros([_WARPGROUP_ROWS, TILE_TOKENS], gl.float32, score_layout)

    scores = warpgroup_mma(query, _acquire(keys, 0).permute((1, 0)), unused, use_acc=False, is_async=True)
    scores = warpgroup_mma_wait(0, (scores,))
    _release(keys, 0)
    probs, row_max, row_sum, alpha = _softmax(
        scores, row_max, row_sum, start, visible, scale, BLOCK_TOKENS, SOFT_CAP, WINDOW
    )
    _acquire(keys, gl.minimum(1, num_tiles - 1))
    for step in range(1, num_tiles):
        weights = gl.convert_layout(probs.to(dtype), probs_layout)
        acc *= gl.convert_layout(alpha, acc_rows)[:, None]
        mbarrier.wait(turns.index(WARPGROUP), (step + WARPGROUP) & 1)  # The first warpgroup begins.
        scores = warpgroup_mma(query, _tile(keys, step).permute((1, 0)), unused, use_acc=False, is_async=True)
        acc = warpgroup_mma(weights, _acquire(values, step - 1), acc, is_async=True)
        mbarrier.arrive(turns.index(1 - WARPGROUP))
        scores = warpgroup_mma_wait(1, (scores,))
        _release(keys, step)
        tile_start = start + step * TILE_TOKENS
        probs, row_max, row_sum, alpha = _softmax(
            scores, row_max, row_sum, tile_start, visible, scale, BLOCK_TOKENS, SOFT_CAP, WINDOW
        )
        # This wait is a loop, which also keeps ptxas from moving the next one ahead of the softmax.
        _acquire(keys, gl.minimum(step + 1, num_tiles - 1))
        acc, weights, probs = warpgroup_mma_wait(0, (acc, weights, probs))
        _release(values, step - 1)
    weights = gl.convert_layout(probs.to(dtype), probs_layout)
    acc *= gl.convert_layout(alpha, acc_rows)[:, None]
    acc = warpgroup_mma(weights, _acquire(values, num_tiles - 1), acc, is_async=True)
    acc, weights = warpgroup_mma_wait(0, (acc, weights))

    acc *= gl.convert_layout(1 / row_sum, acc_rows)[:, None]
    if num_splits == 1:
        targets = (query_start + rows // QUERIES_PER_KV).to(gl.int64) * NUM_HEADS
        targets += kv_head * QUERIES_PER_KV + rows % QUERIES_PER_KV
        result = gl.convert_layout(acc.to(dtype), memory_layout)
        output_dims = first_dim + gl.arange(0, TILE_DIMS, gl.SliceLayout(0, memory_layout))[None, :]
        gl.store(output + targets * HEAD_DIM + output_dims, result, rows < query_len * QUERIES_PER_KV)
    else:
        slots = (first_partial + lanes // QUERIES_PER_KV * num_splits + split) * NUM_HEADS
        slots += kv_head * QUERIES_PER_KV + lanes % QUERIES_PER_KV
        is_query = lanes < query_len * QUERIES_PER_KV
        gl.store(lse + slots, row_max + gl.log2(row_sum), is_query)
        acc_dims = first_dim + gl.arange(0, TILE_DIMS, gl.SliceLayout(0, acc_layout))[None, :]
        offsets = gl.convert_layout(slots, acc_rows)[:, None] * HEAD_DIM + acc_dims
        gl.store(partials + offsets, acc, gl.convert_layout(is_query, acc_rows)[:, None])


@gluon.jit(do_not_specialize=["first_seq", "num_splits"])
def prefill_with_tma(
    queries, query_stride, keys, values, query_start_loc, seq_lens, block_table_starts, block_tables,
    output, partials, lse, first_seq, num_splits, scale, sinks,
    NUM_HEADS: gl.constexpr, NUM_KV_HEADS: gl.constexpr, HEAD_DIM: gl.constexpr, TILE_TOKENS: gl.constexpr,
    DIM_SPLITS: gl.constexpr, STAGES: gl.constexpr, SOFT_CAP: gl.constexpr, WINDOW: gl.constexpr,
):  # fmt: skip
    """`keys` and `values` are tensor descriptors of [blocks * KV heads, tokens, head_dim]."""
    QUERIES_PER_KV: gl.constexpr = NUM_HEADS // NUM_KV_HEADS
    BLOCK_TOKENS: gl.constexpr = keys.block_shape[1]
    TILE_DIMS: gl.constexpr = HEAD_DIM // DIM_SPLITS
    key_ring = _ring(keys.dtype, STAGES, TILE_TOKENS, HEAD_DIM)
    rings = key_ring, _ring(values.dtype, STAGES, TILE_TOKENS, TILE_DIMS)
    turns = _barriers(2, 1)
    fence_async_shared()
    pdl_wait()
    program, first_dim = gl.program_id(0) // DIM_SPLITS, gl.program_id(0) % DIM_SPLITS * TILE_DIMS
    kv_head, split = program % NUM_KV_HEADS, program // NUM_KV_HEADS
    seq = first_seq + gl.program_id(2)
    query_start, seq_len = gl.load(query_start_loc + seq), gl.load(seq_lens + seq)
    query_len = gl.load(query_start_loc + seq + 1) - query_start
    block_table = block_tables + gl.load(block_table_starts + seq)
    first_row = (gl.num_programs(1) - 1 - gl.program_id(1)) * (2 * _WARPGROUP_ROWS)
    if first_row < query_len * QUERIES_PER_KV:
        start, stop = prefill_keys(
            first_row, query_len, seq_len, split, num_splits,
            QUERIES_PER_KV, 2 * _WARPGROUP_ROWS, BLOCK_TOKENS, TILE_TOKENS, WINDOW,
        )  # fmt: skip
        # An empty split gets one tile past its queries, which they all mask.
        span = start, gl.maximum(gl.cdiv(stop - start, TILE_TOKENS), 1), seq_len
        # A partition's argument cannot be None, so `lse` stands in for missing sinks.
        inputs = queries, query_stride, scale, lse if sinks is None else sinks
        outputs = output, partials, lse, (query_start - first_seq) * num_splits, split, num_splits
        tile = kv_head, first_dim, first_row, query_start, query_len
        gl.warp_specialize(
            [
                (_attend, (inputs, outputs, rings, turns, span, tile, 0, NUM_HEADS, NUM_KV_HEADS,
                           BLOCK_TOKENS, SOFT_CAP, WINDOW, sinks is not None)),
                (_attend, (inputs, outputs, rings, turns, span, tile, 1, NUM_HEADS, NUM_KV_HEADS,
                           BLOCK_TOKENS, SOFT_CAP, WINDOW, sinks is not None)),
                (_load, (keys, values, rings, block_table, kv_head, first_dim, span, NUM_KV_HEADS)),
            ],
            worker_num_warps=[4, 1], worker_num_regs=[240, 24],
        )  # fmt: skip
