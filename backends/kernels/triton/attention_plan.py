"""Divides a step's decode attention into work items of about equal length.

An item is a range of keys and the decodes that read it, as many as fit in a tile. It covers part of a shared
prefix, or part of the rest of one sequence. A CUDA graph has a fixed grid for any lengths and groups, so the
items are made on the device, once for all the layers of a kind.

`items` and `members` are tables of int32, whose columns `load_item` and `load_members` name. They are
complete before any later kernel starts, so a kernel may read them before its `pdl_wait`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backends.kernels.batch import Batch
from backends.protocol.packed_step import GroupMember

ITEM_FIELDS = tl.constexpr(6)
MEMBER_FIELDS = tl.constexpr(4)
_GROUP_FIELDS = tl.constexpr(len(GroupMember._fields))
_TILE = tl.constexpr(256)


@triton.jit
def load_item(items, index):
    """An item without members is unused. `split` is its index among each member's partial results."""
    item = items + index * ITEM_FIELDS
    first_member, num_members, table_start = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    start, stop, split = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    return first_member, num_members, table_start, start, stop, split


@triton.jit
def load_members(members, rows, mask):
    """A member is a decode, and the members are in the order of the step's `decode_groups`."""
    member = members + rows * MEMBER_FIELDS
    seq, seq_len = tl.load(member, mask, 0), tl.load(member + 1, mask, 0)
    first_partial, num_partials = tl.load(member + 2, mask, 0), tl.load(member + 3, mask, 0)
    return seq, seq_len, first_partial, num_partials


@triton.jit
def _store_row(table, rows, fields, mask):
    for column in tl.static_range(len(fields)):
        tl.store(table + rows * len(fields) + column, fields[column], mask)


@triton.jit
def _tile_size(before, after, exists, tile_members):
    """Cuts a group into tiles. Returns the size of a tile for its first member, and 0 for the others."""
    return tl.where(exists & (before % tile_members == 0), tl.minimum(after + 1, tile_members), 0)


@triton.jit
def _ranges(groups, seq_lens, rows, num_decodes, tile_members, window, first_position):
    """Returns each row's decode, and (tile size, start, stop) for its prefix and for the rest of its keys."""
    exists, group = rows < num_decodes, groups + rows * _GROUP_FIELDS
    seq = rows + tl.load(group, exists, 0)
    # Sequences that share a prefix need not share blocks of the sliding-window pool.
    prefix_len = tl.load(group + 1, exists & (window == 0), 0)
    prefix_before, prefix_after = tl.load(group + 2, exists, 0), tl.load(group + 3, exists, 0)
    before, after = tl.load(group + 4, exists, 0), tl.load(group + 5, exists, 0)
    # A sequence's decodes have consecutive positions, and those of one tile all get the tile's range.
    shortest = tl.load(seq_lens + seq, exists, 0) - before % tile_members
    longest = shortest + tl.minimum(before % tile_members + after, tile_members - 1)
    start = tl.maximum(tl.where(window > 0, shortest - window, prefix_len), first_position)
    prefix_size = _tile_size(prefix_before, prefix_after, prefix_len > 0, tile_members)
    prefix = prefix_size, tl.minimum(first_position, prefix_len), prefix_len
    return seq, prefix, (_tile_size(before, after, exists, tile_members), start, tl.maximum(start, longest))


@triton.jit
def _num_splits(keys, item_tokens, tile_tokens, max_splits):
    _, start, stop = keys
    splits = tl.minimum((stop - start + item_tokens // 2) // item_tokens, max_splits)
    return tl.maximum(tl.minimum(splits, tl.cdiv(stop - start, tile_tokens)), 1)


@triton.jit
def _append_items(items, count, is_taken, rows, table_start, keys, first_split, splits, tile_tokens):
    """Adds the splits of the tiles that are taken to a table of `count` items, and returns its new count."""
    size, start, stop = keys
    splits = tl.where(is_taken & (size > 0), splits, 0)
    first_item = count + tl.cumsum(splits) - splits
    split_tokens = tl.cdiv(stop - start, tl.maximum(splits, 1) * tile_tokens) * tile_tokens
    for split in range(tl.max(splits)):
        begin = start + split * split_tokens
        fields = rows, size, table_start, begin, tl.minimum(stop, begin + split_tokens), first_split + split
        _store_row(items, first_item + split, fields, split < splits)
    return count + tl.sum(splits)


@triton.jit
def _total_tokens(keys):
    size, start, stop = keys
    return tl.sum(tl.where(size > 0, stop - start, 0).to(tl.int64))


@triton.jit(
    do_not_specialize=[
        "num_decodes", "max_items", "target_items", "max_splits", "tile_members", "tile_tokens", "window",
        "first_position",
    ]
)  # fmt: skip
def plan_decodes(
    groups, seq_lens, block_table_starts, items, members, shared_items, num_shared_items,
    num_decodes, max_items, target_items, max_splits, tile_members, tile_tokens, window, first_position,
):  # fmt: skip
    """One program, which makes at most `target_items` more items than there are tiles.

    With `shared_items`, that table gets the items with several members. It has a launch of its own, so the
    prefixes and the rest must each fill the GPU, and each has `target_items`.
    """
    lanes, prefix_tokens, rest_tokens = tl.arange(0, _TILE), tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for first_row in range(0, num_decodes, _TILE):
        rows = first_row + lanes
        _, prefix, rest = _ranges(groups, seq_lens, rows, num_decodes, tile_members, window, first_position)
        prefix_tokens += _total_tokens(prefix)
        rest_tokens += _total_tokens(rest)
    if shared_items is None:
        prefix_tokens += rest_tokens
        rest_tokens = prefix_tokens
    prefix_item_tokens = (prefix_tokens // target_items + 1).to(tl.int32)
    rest_item_tokens = (rest_tokens // target_items + 1).to(tl.int32)

    num_items, num_shared, num_partials = 0, 0, 0
    for first_row in range(0, num_decodes, _TILE):
        rows = first_row + lanes
        exists = rows < num_decodes
        seq, prefix, rest = _ranges(groups, seq_lens, rows, num_decodes, tile_members, window, first_position)
        table_start = tl.load(block_table_starts + seq, exists, 0)
        seq_len = tl.load(seq_lens + seq, exists, 0)
        prefix_splits = _num_splits(prefix, prefix_item_tokens, tile_tokens, max_splits)
        prefix_splits = tl.where(prefix[2] > 0, prefix_splits, 0)
        rest_splits = _num_splits(rest, rest_item_tokens, tile_tokens, max_splits)
        # A decode with a single item needs no partial result.
        splits = prefix_splits + rest_splits
        partials = tl.where(exists & (splits > 1), splits, 0)
        _store_row(
            members, rows, (seq, seq_len, num_partials + tl.cumsum(partials) - partials, splits), exists
        )
        num_partials += tl.sum(partials)
        for part in tl.static_range(2):
            keys, first_split, own_splits = ((prefix, 0, prefix_splits), (rest, prefix_splits, rest_splits))[
                part
            ]
            is_shared = keys[0] > (tile_members if shared_items is None else 1)
            num_items = _append_items(
                items, num_items, ~is_shared, rows, table_start, keys, first_split, own_splits, tile_tokens
            )
            if shared_items is not None:
                num_shared = _append_items(
                    shared_items, num_shared, is_shared, rows, table_start, keys, first_split, own_splits,
                    tile_tokens,
                )  # fmt: skip
    if shared_items is not None:
        tl.store(num_shared_items, num_shared)
    for first_unused in range(num_items, max_items, _TILE):
        unused = first_unused + lanes
        tl.store(items + unused * ITEM_FIELDS + 1, 0, unused < max_items)


class DecodePlan(NamedTuple):
    items: Tensor
    members: Tensor
    shared_items: Tensor | None
    num_shared_items: Tensor


@dataclass(frozen=True)
class DecodePlanner:
    """Layers whose planners are equal share one plan."""

    target_items: int
    max_splits: int
    tile_members: int
    tile_tokens: int
    window: int
    first_position: int
    separates_shared: bool

    @property
    def max_extra_items(self) -> int:
        """The most items that splitting adds to the tiles."""
        return self.target_items * (2 if self.separates_shared else 1)

    def __call__(self, batch: Batch) -> DecodePlan:
        inputs, num_decodes, new_table = batch.device, batch.step.num_decodes, batch.device.seq_lens.new_empty
        # A decode begins at most two tiles, one for its prefix and one for the rest.
        max_items, shared_items = 2 * num_decodes + self.max_extra_items, None
        if self.separates_shared:  # A prefix has a tile of one member only after a full one.
            shared_items = new_table(num_decodes + self.max_extra_items, ITEM_FIELDS.value)
            max_items = num_decodes + num_decodes // (self.tile_members + 1) + self.max_extra_items
        items, members = new_table(max_items, ITEM_FIELDS.value), new_table(num_decodes, MEMBER_FIELDS.value)
        plan = DecodePlan(items, members, shared_items, new_table(1))
        plan_decodes[(1,)](
            inputs.decode_groups, inputs.seq_lens, inputs.block_table_starts, *plan, num_decodes, max_items,
            self.target_items, self.max_splits, self.tile_members, self.tile_tokens, self.window,
            self.first_position,
        )  # fmt: skip
        # A dependent launch may overlap only the kernel before it, and this plain one waits for the plan.
        members.new_zeros(1)
        return plan
