"""Divides a step's decode attention into work items of about equal length.

An item is a range of keys and the decodes that read it, as many as fit in a tile. It covers part of a shared
prefix, or part of the rest of one sequence. A CUDA graph has a fixed grid for any lengths and groups, so the
items are made on the device, once for all the layers of a kind.

`items` and `members` are tables of int32, whose columns `load_item` and `load_members` name.
"""

import triton
import triton.language as tl

from backends.kernels.triton.hardware import pdl_wait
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
def _store_items(items, first_item, rows, table_start, keys, first_split, splits, tile_tokens):
    size, start, stop = keys
    split_tokens = tl.cdiv(stop - start, tl.maximum(splits, 1) * tile_tokens) * tile_tokens
    for split in range(tl.max(splits)):
        begin = start + split * split_tokens
        fields = rows, size, table_start, begin, tl.minimum(stop, begin + split_tokens), first_split + split
        _store_row(items, first_item + split, fields, (size > 0) & (split < splits))


@triton.jit(
    do_not_specialize=[
        "num_decodes", "max_items", "target_items", "max_splits", "tile_members", "tile_tokens", "window",
        "first_position",
    ]
)  # fmt: skip
def plan_decodes(
    groups, seq_lens, block_table_starts, items, members,
    num_decodes, max_items, target_items, max_splits, tile_members, tile_tokens, window, first_position,
):  # fmt: skip
    """One program, which makes at most `target_items` more items than there are tiles."""
    pdl_wait()
    lanes, total_tokens = tl.arange(0, _TILE), tl.zeros([], tl.int64)
    for first_row in range(0, num_decodes, _TILE):
        rows = first_row + lanes
        _, prefix, rest = _ranges(groups, seq_lens, rows, num_decodes, tile_members, window, first_position)
        tokens = tl.where(prefix[0] > 0, prefix[2] - prefix[1], 0) + tl.where(
            rest[0] > 0, rest[2] - rest[1], 0
        )
        total_tokens += tl.sum(tokens.to(tl.int64))
    item_tokens = (total_tokens // target_items + 1).to(tl.int32)

    num_items, num_partials = 0, 0
    for first_row in range(0, num_decodes, _TILE):
        rows = first_row + lanes
        exists = rows < num_decodes
        seq, prefix, rest = _ranges(groups, seq_lens, rows, num_decodes, tile_members, window, first_position)
        table_start, seq_len = (
            tl.load(block_table_starts + seq, exists, 0),
            tl.load(seq_lens + seq, exists, 0),
        )
        prefix_splits = tl.where(prefix[2] > 0, _num_splits(prefix, item_tokens, tile_tokens, max_splits), 0)
        rest_splits = _num_splits(rest, item_tokens, tile_tokens, max_splits)
        # A decode with a single item needs no partial result.
        splits = prefix_splits + rest_splits
        partials = tl.where(exists & (splits > 1), splits, 0)
        _store_row(
            members, rows, (seq, seq_len, num_partials + tl.cumsum(partials) - partials, splits), exists
        )
        prefix_items = tl.where(prefix[0] > 0, prefix_splits, 0)
        counts = prefix_items + tl.where(rest[0] > 0, rest_splits, 0)
        first_item = num_items + tl.cumsum(counts) - counts
        _store_items(items, first_item, rows, table_start, prefix, 0, prefix_splits, tile_tokens)
        _store_items(
            items, first_item + prefix_items, rows, table_start, rest, prefix_splits, rest_splits, tile_tokens
        )
        num_items += tl.sum(counts)
        num_partials += tl.sum(partials)
    for first_unused in range(num_items, max_items, _TILE):
        unused = first_unused + lanes
        tl.store(items + unused * ITEM_FIELDS + 1, 0, unused < max_items)
