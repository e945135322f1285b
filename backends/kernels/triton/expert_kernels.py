"""Products with a stack of experts' matrices, in any format. `routing.py` says what a pair is.

A row of the output is a pair. STAGE says what the kernel computes, and so what it does with its products:

- "gate_up": the rows of the gate and as many of the up projection. It stores activation(gate) * up.
- "gate" and "up": the same in two launches, where the two differ in format or in their order of columns.
- "down": it stores the products times the pair's routing weight.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from backends.kernels.triton.elementwise import gated_activation
from backends.kernels.triton.hardware import pdl_wait
from backends.kernels.triton.products import prefetch_rows, row_dots, tile_dots
from backends.kernels.triton.routing import choose_experts, local_expert


@triton.jit
def _wait_for_routing():
    """Lets the next kernel start only after the wait, so that it can read the routing before its own."""
    if cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _matrix_of(expert, stack, strides):
    matrix = ()
    for index in tl.static_range(len(stack)):
        matrix += (stack[index] + expert.to(tl.int64) * strides[index],)
    return matrix


@triton.jit
def _tile_rows(WIDTH: tl.constexpr, STAGE: tl.constexpr, BLOCK_N: tl.constexpr, RUN: tl.constexpr):
    """Returns this program's columns of the output, and its BLOCK_N rows of the matrix.

    Runs of RUN gate rows and up rows take turns, so that one thread gets both products of a column.
    """
    lanes = tl.arange(0, BLOCK_N)
    if STAGE == "gate_up":
        first = tl.program_id(0) * (BLOCK_N // 2)
        columns = first + tl.arange(0, BLOCK_N // 2)
        row_ids = _clamp(first + lanes // (2 * RUN) * RUN + lanes % RUN, WIDTH, BLOCK_N // 2)
        row_ids += lanes // RUN % 2 * WIDTH
    else:
        columns = tl.program_id(0) * BLOCK_N + lanes
        row_ids = _clamp(columns, WIDTH, BLOCK_N)
    return columns, row_ids


@triton.jit
def _clamp(columns, WIDTH: tl.constexpr, TILE: tl.constexpr):
    return columns if WIDTH % TILE == 0 else tl.minimum(columns, WIDTH - 1)


@triton.jit
def _prefetch_tile(
    matrix, WIDTH: tl.constexpr, STAGE: tl.constexpr, LAYOUT: tl.constexpr, BLOCK_N: tl.constexpr
):
    TILE: tl.constexpr = BLOCK_N // 2 if STAGE == "gate_up" else BLOCK_N
    first = tl.program_id(0) * TILE
    prefetch_rows(matrix, first, tl.minimum(TILE, WIDTH - first), LAYOUT)
    if STAGE == "gate_up":
        prefetch_rows(matrix, WIDTH + first, tl.minimum(TILE, WIDTH - first), LAYOUT)


@triton.jit
def _finish(products, targets, mask, STAGE: tl.constexpr, ACTIVATION: tl.constexpr, RUN: tl.constexpr):
    """`products` is [rows, pairs]."""
    if STAGE == "gate_up":
        runs = tl.reshape(products, (products.shape[0] // (2 * RUN), 2, RUN, products.shape[1]))
        gate, up = tl.split(tl.permute(runs, (0, 2, 3, 1)))
        results = tl.reshape(gated_activation(gate, up, ACTIVATION), targets.shape)
    elif STAGE == "up":
        results = gated_activation(tl.load(targets, mask).to(tl.float32), products, ACTIVATION)
    else:
        results = products
    tl.store(targets, results, mask)


@triton.jit(do_not_specialize=["first_expert", "num_held"])
def expert_gemv(
    inputs, stack, strides, bias, bias_stride, output, logits, expert_scales, topk_ids, topk_weights,
    first_expert, num_held,
    WIDTH: tl.constexpr, STAGE: tl.constexpr, ACTIVATION: tl.constexpr, LAYOUT: tl.constexpr,
    FAN_OUT: tl.constexpr, ROUTER: tl.constexpr, BLOCK_N: tl.constexpr, WARPS: tl.constexpr,
    EARLY: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    """One program per tile of the matrix's rows and pair. FAN_OUT consecutive pairs have the same input.

    Each program finds its expert from the router's logits, which takes less time than another kernel would.
    """
    pair = tl.program_id(1)
    columns, row_ids = _tile_rows(WIDTH, STAGE, BLOCK_N, 1)
    if not EARLY:
        pdl_wait()
    elif STAGE != "down":
        _wait_for_routing()
    if topk_ids is None:
        ranks = tl.full((WARPS, 1), pair % ROUTER.top_k, tl.int32)
        experts, weights = choose_experts(logits + pair // ROUTER.top_k * ROUTER.num_experts, ranks, ROUTER)
        expert_id, weight = tl.max(experts), tl.max(weights)
        if expert_scales is not None:
            weight *= tl.load(expert_scales + expert_id)
    else:
        expert_id, weight = tl.load(topk_ids + pair), tl.load(topk_weights + pair)
    expert = local_expert(expert_id, first_expert, num_held)
    if expert == num_held:
        pdl_wait()
        tl.store(output + pair * WIDTH + columns, 0.0, columns < WIDTH)
        return
    matrix = _matrix_of(expert, stack, strides)
    if PREFETCH or (EARLY and STAGE == "down"):
        _prefetch_tile(matrix, WIDTH, STAGE, LAYOUT, BLOCK_N)
    if bias is not None:  # Loading it first hides its latency.
        biases = tl.load(bias + expert * bias_stride + row_ids)
    if EARLY and STAGE == "down":
        pdl_wait()
    products = row_dots(inputs + pair // FAN_OUT * LAYOUT.columns, matrix, row_ids, LAYOUT, 32 * WARPS)
    if bias is not None:
        products += biases.to(tl.float32)
    if STAGE == "down":
        products *= weight
    columns = columns[:, None]
    _finish(products[:, None], output + pair * WIDTH + columns, columns < WIDTH, STAGE, ACTIVATION, 1)


@triton.jit
def grouped_gemm(
    inputs, stack, strides, bias, bias_stride, output, sorted_pairs, tiles, topk_weights,
    WIDTH: tl.constexpr, STAGE: tl.constexpr, ACTIVATION: tl.constexpr, LAYOUT: tl.constexpr,
    FAN_OUT: tl.constexpr, BLOCK_MS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """One program per tile of the matrix's rows and tile of pairs, which all have one expert.

    A tile has room for the last of BLOCK_MS pairs, but is multiplied at the first size that holds its pairs.
    """
    tile = tl.program_id(1)
    if not EARLY:
        pdl_wait()
    elif STAGE != "down":
        _wait_for_routing()
    expert = tl.load(tiles + 2 * tile, cache_modifier=".cg")
    count = tl.load(tiles + 2 * tile + 1, cache_modifier=".cg")
    matrix = _matrix_of(expert, stack, strides)
    if EARLY and STAGE == "down":
        pdl_wait()
    if bias is not None:
        bias += expert * bias_stride
    sorted_pairs += tile * BLOCK_MS[len(BLOCK_MS) - 1]
    for index in tl.static_range(len(BLOCK_MS)):
        if (count > (BLOCK_MS[index - 1] if index else 0)) & (count <= BLOCK_MS[index]):
            _multiply_tile(
                inputs, matrix, bias, output, sorted_pairs, count, topk_weights,
                WIDTH, STAGE, ACTIVATION, LAYOUT, FAN_OUT, BLOCK_MS[index], BLOCK_N, BLOCK_K,
            )  # fmt: skip


@triton.jit
def _multiply_tile(
    inputs, matrix, bias, output, sorted_pairs, count, topk_weights,
    WIDTH: tl.constexpr, STAGE: tl.constexpr, ACTIVATION: tl.constexpr, LAYOUT: tl.constexpr,
    FAN_OUT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    RUN: tl.constexpr = 8  # A thread's accumulators are in rows that lie 8 apart.
    columns, row_ids = _tile_rows(WIDTH, STAGE, BLOCK_N, RUN)
    is_valid = tl.arange(0, BLOCK_M) < count
    pairs = tl.load(sorted_pairs + tl.arange(0, BLOCK_M), is_valid, 0)
    input_rows = inputs + (pairs // FAN_OUT).to(tl.int64) * LAYOUT.columns
    products = tile_dots(input_rows, is_valid, matrix, row_ids, LAYOUT, BLOCK_K)
    if bias is not None:
        products += tl.load(bias + row_ids).to(tl.float32)[:, None]
    if STAGE == "down":
        products *= tl.load(topk_weights + pairs)[None, :]
    targets = output + pairs.to(tl.int64)[None, :] * WIDTH + columns[:, None]
    _finish(products, targets, is_valid[None, :] & (columns[:, None] < WIDTH), STAGE, ACTIVATION, RUN)


@triton.jit(do_not_specialize=["first_expert", "num_held"])
def sum_pairs(
    results, topk_ids, inputs, shared_output, shared_gate, output, first_expert, num_held,
    WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Sums each token's pairs and its shared expert, in a fixed order, so that results are repeatable.

    One program per token and tile of columns. With `topk_ids`, it skips the pairs of other shards.
    """
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    pdl_wait()
    for rank in tl.static_range(TOP_K):
        pair, mask = token * TOP_K + rank, columns < WIDTH
        if topk_ids is not None:
            mask &= local_expert(tl.load(topk_ids + pair), first_expert, num_held) < num_held
        total += tl.load(results + pair * WIDTH + columns, mask, 0.0).to(tl.float32)
    if shared_output is not None:
        shared = tl.load(shared_output + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        row = tl.arange(0, PADDED_WIDTH)
        gate = tl.load(shared_gate + row, row < WIDTH, 0.0).to(tl.float32)
        total += shared * tl.sigmoid(tl.sum(gate * tl.load(inputs + token * WIDTH + row, row < WIDTH, 0.0)))
    tl.store(output + token * WIDTH + columns, total, columns < WIDTH)
