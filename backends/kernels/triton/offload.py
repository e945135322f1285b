"""The kernels behind `OffloadOps`. They decide and copy on the GPU, so a CUDA graph can hold a miss."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from backends.kernels.offload import SCORE_DECAY, CachedLayer, CacheState
from backends.kernels.triton.hardware import next_power_of_two, pdl_wait

_DECAY = tl.constexpr(SCORE_DECAY)
_PAIRS_BLOCK = tl.constexpr(1024)
# Together the programs have 512 KB in flight, several times what fills a PCIe link. They are few enough to
# leave most SMs to the products that a copy overlaps with.
_COPY_PROGRAMS, _COPY_BLOCK_BYTES, _COPY_WARPS = 32, 16384, 8


@triton.jit
def _count_uses(topk_ids, num_pairs, first_expert, num_held, BINS: tl.constexpr):
    """The last bin takes the pairs of other shards."""
    uses = tl.zeros((BINS,), tl.int32)
    for start in range(0, num_pairs, _PAIRS_BLOCK):
        pairs = start + tl.arange(0, _PAIRS_BLOCK)
        experts = tl.load(topk_ids + pairs, pairs < num_pairs, -1) - first_expert
        uses += tl.histogram(tl.where((experts >= 0) & (experts < num_held), experts, BINS - 1), BINS)
    return uses


@triton.jit(
    do_not_specialize=[
        "num_tokens", "num_pairs", "num_slots", "first_key", "first_expert", "num_held", "expert_bytes",
        "first_kept", "is_counted",
    ]
)  # fmt: skip
def assign_slots(
    scores, slots, owners, missed_experts, missed_slots, num_misses, totals, topk_ids, num_tokens, num_pairs,
    num_slots, first_key, first_expert, num_held, expert_bytes, first_kept, is_counted,
    BINS: tl.constexpr, PADDED_SLOTS: tl.constexpr,
):  # fmt: skip
    """One program. The barriers order its threads' loads and stores of the same tables."""
    experts = tl.arange(0, BINS)
    keys, is_held, kinds = first_key + experts, experts < num_held, tl.arange(0, 4)
    pdl_wait()
    old_totals = tl.load(totals + kinds, kinds < 3, 0)  # They come over the link while the rest is computed.
    new_scores, is_needed = tl.load(scores + keys, is_held, 0.0), is_held
    if topk_ids is not None:
        uses = _count_uses(topk_ids, num_pairs, first_expert, num_held, BINS)
        new_scores, is_needed = new_scores * _DECAY + uses / num_tokens, is_held & (uses > 0)
    is_missing = is_needed & (tl.load(slots + keys, is_held, 0) < 0)
    count = tl.sum(is_missing.to(tl.int32))
    tl.debug_barrier()
    if count > 0:
        tl.store(scores + keys, tl.where(is_needed, float("inf"), new_scores), is_held)
        tl.debug_barrier()
        lanes = tl.arange(0, PADDED_SLOTS)
        owner_keys = tl.load(owners + lanes, lanes < num_slots, -1)
        is_kept = (lanes >= num_slots) | ((owner_keys >= first_kept) & (owner_keys < first_key))
        priorities = tl.where(is_kept, float("inf"), tl.load(scores + owner_keys, owner_keys >= 0, -1.0))
        places, victims = tl.cumsum(is_missing.to(tl.int32), 0) - 1, tl.zeros_like(experts)
        for place in range(count):
            victim = tl.argmin(priorities, 0)
            priorities = tl.where(lanes == victim, float("inf"), priorities)
            victims = tl.where(places == place, victim, victims)
        evicted = tl.load(owners + victims, is_missing, -1)
        tl.debug_barrier()
        tl.store(slots + evicted, -1, evicted >= 0)
        tl.store(slots + keys, victims, is_missing)
        tl.store(owners + victims, keys, is_missing)
        tl.store(missed_experts + places, experts, is_missing)
        tl.store(missed_slots + places, victims, is_missing)
    tl.store(scores + keys, new_scores, is_held)
    tl.store(num_misses, count)
    if is_counted:
        hits = tl.sum(is_needed.to(tl.int32)) - count
        growth = tl.where(kinds == 0, hits, tl.where(kinds == 1, count, count.to(tl.int64) * expert_bytes))
        tl.store(totals + kinds, old_totals + growth, kinds < 3)


@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["source_ids", "target_ids"])
def copy_rows(
    source, source_ids, target, target_ids, count, source_stride, target_stride, num_rows, width,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """The programs take turns over all blocks of all rows. A GPU reads pinned memory like its own."""
    pdl_wait()
    if count is not None:
        num_rows = tl.load(count)
    row_blocks = tl.cdiv(width, BLOCK)
    for block in range(tl.program_id(0), num_rows * row_blocks, tl.num_programs(0)):
        row, columns = block // row_blocks, block % row_blocks * BLOCK + tl.arange(0, BLOCK)
        source_row = tl.load(source_ids + row).to(tl.int64)
        target_row = tl.cast(row if target_ids is None else tl.load(target_ids + row), tl.int64)
        values = tl.load(source + source_row * source_stride + columns, columns < width)
        tl.store(target + target_row * target_stride + columns, values, columns < width)


@dataclass(frozen=True)
class TritonOffloadOps:
    hopper: bool = False

    def assign_slots(
        self,
        state: CacheState,
        layer: CachedLayer,
        topk_ids: Tensor | None,
        first_kept: int,
        is_counted: bool,
    ) -> None:
        sizes = (0, 0) if topk_ids is None else (len(topk_ids), topk_ids.numel())
        padded_slots = next_power_of_two(len(state.owners))
        assign_slots[(1,)](
            state.scores, state.slots, state.owners, *state.misses, state.num_misses, state.totals, topk_ids,
            *sizes, len(state.owners), *layer, first_kept, int(is_counted),
            next_power_of_two(max(32, layer.num_held + 1)), padded_slots,
            num_warps=min(16, max(4, padded_slots // 512)), launch_pdl=self.hopper,
        )  # fmt: skip

    def copy_rows(
        self,
        source: Tensor,
        source_ids: Tensor,
        target: Tensor,
        target_ids: Tensor | None = None,
        count: Tensor | None = None,
    ) -> None:
        # Short rows take more and smaller programs, which have as many bytes in flight.
        block_bytes = min(_COPY_BLOCK_BYTES, next_power_of_two(source[0].nbytes))
        programs = min(
            _COPY_PROGRAMS * _COPY_BLOCK_BYTES // block_bytes, max(_COPY_PROGRAMS, len(source_ids))
        )
        copy_rows[(programs,)](
            source, source_ids, target, target_ids, count, source.stride(0), target.stride(0),
            len(source_ids), source.shape[1], block_bytes // source.element_size(),
            num_warps=max(1, _COPY_WARPS * block_bytes // _COPY_BLOCK_BYTES), num_stages=1,
            launch_pdl=self.hopper,
        )  # fmt: skip
