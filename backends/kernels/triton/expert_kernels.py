"""Products with a stack of experts' matrices, in any format. `routing.py` says what a pair is.

The output has a row of WIDTH columns for each pair, and FAN_OUT consecutive pairs have the same input. STAGE
says which projection a kernel computes:

- "gate_up": the gate and the up projection, in one matrix. It stores activation(gate) * up.
- "gate" and "up": the same in two launches, where the two differ in format or in their order of columns.
  Experts without a gate have only "up".
- "down": the down projection.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from backends.kernels.triton.elementwise import gated_activation, relu2
from backends.kernels.triton.hardware import pdl_wait
from backends.kernels.triton.products import prefetch_rows, row_dots, tile_dots
from backends.kernels.triton.routing import choose_experts, local_expert, stack_index
from backends.kernels.triton.tile_order import MMA_RUN, activate, banded_tile, tile_rows


@triton.jit
def _wait_for_logits():
    """Unlike `pdl_wait`, this waits first, so the next kernel may read the logits before its own wait."""
    if cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _matrix_of(expert, stack, strides):
    matrix = ()
    for index in tl.static_range(len(stack)):
        matrix += (stack[index] + expert * strides[index],)  # type: ignore[assignment]
    return matrix


@triton.jit
def _store_results(products, targets, mask, STAGE: tl.constexpr, ACTIVATION: tl.constexpr, RUN: tl.constexpr):
    """`products` is [rows of the matrix, pairs]."""
    if STAGE == "gate_up":
        results = activate(products, RUN, ACTIVATION)
    elif ACTIVATION == "relu2":
        results = relu2(products)
    elif STAGE == "up":
        results = gated_activation(tl.load(targets, mask, 0.0).to(tl.float32), products, ACTIVATION)
    else:
        results = products
    tl.store(targets, results, mask)


@triton.jit(do_not_specialize=["first_expert", "num_held"], do_not_specialize_on_alignment=["slots"])
def expert_gemv(
    inputs, stack, strides, bias, bias_stride, output, logits, correction_bias, expert_scales, topk_ids,
    slots, first_expert, num_held,
    WIDTH: tl.constexpr, STAGE: tl.constexpr, ACTIVATION: tl.constexpr, LAYOUT: tl.constexpr,
    FAN_OUT: tl.constexpr, ROUTER: tl.constexpr, BLOCK_N: tl.constexpr, WARPS: tl.constexpr,
):  # fmt: skip
    """One program per BLOCK_N columns of the output and pair.

    Each program finds its own expert among the router's logits, which saves a launch. On Hopper, the down
    stage thus knows its expert, and fetches its weights, while the stage before it still runs. That stage
    also applies the routing weight, and writes zeros for the pairs of other shards. Given `topk_ids`, the
    programs read those instead, and leave the weights to `sum_pairs`.
    """
    pair, first = tl.program_id(1), tl.program_id(0) * BLOCK_N
    row_ids = tile_rows(first, WIDTH, BLOCK_N, 1, ACTIVATION if STAGE == "gate_up" else None)
    columns = first + tl.arange(0, BLOCK_N)[:, None]
    targets = output + pair * WIDTH + columns
    if STAGE != "down":
        _wait_for_logits()
    if topk_ids is None:
        ranks = tl.full((WARPS, 1), pair % ROUTER.top_k, tl.int32)
        logits += pair // ROUTER.top_k * ROUTER.num_experts
        expert_ids, weights = choose_experts(logits, correction_bias, ranks, ROUTER)
        expert_id, weight = tl.max(expert_ids), tl.max(weights)  # Every warp has found the same.
    else:
        expert_id, weight = tl.load(topk_ids + pair, cache_modifier=".cg"), 1.0
    expert = local_expert(expert_id, first_expert, num_held)
    if expert == num_held:
        pdl_wait()
        tl.store(targets, 0.0, columns < WIDTH)
        return

    expert = stack_index(expert, slots).to(tl.int64)
    matrix, num_rows = _matrix_of(expert, stack, strides), tl.minimum(BLOCK_N, WIDTH - first)
    if STAGE == "down" or LAYOUT.format is not None:  # Decoding would delay the loads that follow it.
        prefetch_rows(matrix, first, num_rows, LAYOUT)
        if STAGE == "gate_up":
            prefetch_rows(matrix, WIDTH + first, num_rows, LAYOUT)
    if bias is not None:  # Loading it first hides its latency.
        biases = tl.load(bias + expert * bias_stride + row_ids)
    if STAGE == "down":
        if expert_scales is not None and topk_ids is None:
            weight *= tl.load(expert_scales + expert_id)
        pdl_wait()
    products = row_dots(inputs + pair // FAN_OUT * LAYOUT.columns, matrix, row_ids, LAYOUT, 32 * WARPS)
    if bias is not None:
        products += biases.to(tl.float32)
    if STAGE == "down":
        products *= weight
    _store_results(products[:, None], targets, columns < WIDTH, STAGE, ACTIVATION, 1)


@triton.jit(do_not_specialize=["num_tiles"])
def grouped_gemm(
    inputs, stack, strides, bias, bias_stride, output, sorted_pairs, tiles, num_tiles,
    WIDTH: tl.constexpr, STAGE: tl.constexpr, ACTIVATION: tl.constexpr, LAYOUT: tl.constexpr,
    FAN_OUT: tl.constexpr, BLOCK_MS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    BAND: tl.constexpr,
):  # fmt: skip
    """One program per BLOCK_N columns of the output and tile of pairs, which all have one expert.

    A tile has room for the last of BLOCK_MS pairs, but is multiplied at the first size that holds its pairs,
    since an expert's last tile is often nearly empty.
    """
    tile, row_tile = banded_tile(num_tiles, tl.cdiv(WIDTH, BLOCK_N), BAND)
    first = row_tile * BLOCK_N
    pdl_wait()
    expert, count = tl.load(tiles + 2 * tile).to(tl.int64), tl.load(tiles + 2 * tile + 1)
    matrix = _matrix_of(expert, stack, strides)
    if bias is not None:
        bias += expert * bias_stride
    sorted_pairs += tile * BLOCK_MS[len(BLOCK_MS) - 1]
    for index in tl.static_range(len(BLOCK_MS)):
        if (count > (BLOCK_MS[index - 1] if index else 0)) & (count <= BLOCK_MS[index]):
            _multiply_tile(
                inputs, matrix, bias, output, sorted_pairs, count, first,
                WIDTH, STAGE, ACTIVATION, LAYOUT, FAN_OUT, BLOCK_MS[index], BLOCK_N, BLOCK_K,
            )  # fmt: skip


@triton.jit
def _multiply_tile(
    inputs, matrix, bias, output, sorted_pairs, count, first,
    WIDTH: tl.constexpr, STAGE: tl.constexpr, ACTIVATION: tl.constexpr, LAYOUT: tl.constexpr,
    FAN_OUT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    row_ids = tile_rows(first, WIDTH, BLOCK_N, MMA_RUN, ACTIVATION if STAGE == "gate_up" else None)
    columns = first + tl.arange(0, BLOCK_N)[:, None]
    is_valid = tl.arange(0, BLOCK_M) < count
    pairs = tl.load(sorted_pairs + tl.arange(0, BLOCK_M), is_valid, 0)
    input_rows = inputs + (pairs // FAN_OUT).to(tl.int64) * LAYOUT.columns
    products = tile_dots(input_rows, is_valid, matrix, row_ids, LAYOUT, BLOCK_K)
    if bias is not None:
        products += tl.load(bias + row_ids).to(tl.float32)[:, None]
    targets = output + pairs.to(tl.int64)[None, :] * WIDTH + columns
    _store_results(products, targets, is_valid[None, :] & (columns < WIDTH), STAGE, ACTIVATION, MMA_RUN)


@triton.jit(do_not_specialize=["first_expert", "num_held"])
def sum_pairs(
    results, topk_ids, topk_weights, inputs, shared_output, shared_gate, output, first_expert, num_held,
    WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Sums each token's pairs and its shared expert, in a fixed order, so that results are repeatable.

    One program per token and tile of columns. If it is given `topk_weights`, it applies them and skips the
    pairs of other shards.
    """
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    pdl_wait()
    for rank in tl.static_range(TOP_K):
        pair, mask, weight = token * TOP_K + rank, columns < WIDTH, 1.0
        if topk_weights is not None:
            mask &= local_expert(tl.load(topk_ids + pair), first_expert, num_held) < num_held
            weight = tl.load(topk_weights + pair)
        total += weight * tl.load(results + pair * WIDTH + columns, mask, 0.0).to(tl.float32)
    if shared_output is not None:
        shared = tl.load(shared_output + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        if shared_gate is not None:
            row = tl.arange(0, PADDED_WIDTH)
            gate = tl.load(shared_gate + row, row < WIDTH, 0.0).to(tl.float32)
            shared *= tl.sigmoid(tl.sum(gate * tl.load(inputs + token * WIDTH + row, row < WIDTH, 0.0)))
        total += shared
    tl.store(output + token * WIDTH + columns, total, columns < WIDTH)
