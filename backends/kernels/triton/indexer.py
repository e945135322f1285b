"""The Triton kernels of the indexer, which caches keys, scores their groups, and keeps the best."""

import math
from itertools import groupby
from typing import NamedTuple

import numpy
import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.kernels.batch import Batch, upload
from backends.kernels.interface import IndexedCache, Norm, RopeTable, Selection
from backends.kernels.triton.hardware import next_power_of_two, padded, pdl_wait
from loaders.models.indexer import Indexer
from loaders.planner.indexer_memory import index_score_tokens
from loaders.planner.matrix_memory import round_up
from loaders.planner.plan import BLOCK_TOKENS

_TILE_BYTES = 16384  # of keys, and of a prefill's queries
_SELECT_TILE, _SELECT_WARPS = 4096, 16
_SCORE_PROGRAMS_PER_SM = 4
_MAX_SCORE = tl.constexpr(1e30)  # It also replaces NaN, with which the search for a threshold would not end.


class _Contexts(NamedTuple):
    """Each is int32 [tokens]."""

    lengths: Tensor  # with the token itself; 0 for padding
    table_starts: Tensor


@triton.jit
def _norm_and_rotate(values, partners, weight, dims, partner_dims, cos, sin, epsilon, HEAD_DIM: tl.constexpr):
    """A channel's partner is the one that it rotates with, and `sin` has the sign that the partner takes."""
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / HEAD_DIM + epsilon)
    values *= tl.load(weight + dims, dims < HEAD_DIM, 0.0)
    partners *= tl.load(weight + partner_dims, dims < HEAD_DIM, 0.0)
    return scale * (values * cos + partners * sin)


@triton.jit
def index_tokens(
    projected, weight, cos_sin, slot_mapping, groups, queries, epsilon,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, GROUP_TOKENS: tl.constexpr, PAIRS: tl.constexpr,
    ROPE_WIDTH: tl.constexpr, PADDED_HEADS: tl.constexpr, PADDED_DIM: tl.constexpr,
):  # fmt: skip
    """One program per token. A group's keys come from the step's rows, or else from the cache."""
    STRIDE: tl.constexpr = (HEADS + 1) * HEAD_DIM
    token, heads = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_HEADS)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    is_dim, is_rotated, pairs = dims < HEAD_DIM, dims < 2 * PAIRS, dims % PAIRS
    partner_dims, signs = (
        tl.where(is_rotated, (dims + PAIRS) % (2 * PAIRS), dims),
        tl.where(dims < PAIRS, -1, 1),
    )
    pdl_wait()
    slot = tl.load(slot_mapping + token)
    cos = tl.load(cos_sin + token * ROPE_WIDTH + pairs, is_rotated, 1.0)
    sin = tl.load(cos_sin + token * ROPE_WIDTH + ROPE_WIDTH // 2 + pairs, is_rotated, 0.0)
    source, mask = projected + token * STRIDE + heads * HEAD_DIM, (heads < HEADS) & is_dim
    query, partners = tl.load(source + dims, mask, 0.0), tl.load(source + partner_dims, mask, 0.0)
    query = _norm_and_rotate(
        query.to(tl.float32), partners.to(tl.float32), weight, dims, partner_dims, cos, sin * signs, epsilon,
        HEAD_DIM,
    )  # fmt: skip
    tl.store(queries + (token * HEADS + heads) * HEAD_DIM + dims, query, mask)
    if slot < 0:
        return

    group, member = (
        groups + (slot // GROUP_TOKENS).to(tl.int64) * ((GROUP_TOKENS + 1) * HEAD_DIM),
        slot % GROUP_TOKENS,
    )
    keys, angles = projected + HEADS * HEAD_DIM, group + GROUP_TOKENS * HEAD_DIM
    if member == 0:
        tl.store(angles + dims, tl.where(dims < PAIRS, cos, sin), is_rotated)
    if member < GROUP_TOKENS - 1:
        tl.store(group + member * HEAD_DIM + dims, tl.load(keys + token * STRIDE + dims, is_dim), is_dim)
    else:
        members = tl.arange(0, GROUP_TOKENS)[:, None]
        rows = token - member + members
        in_step = tl.load(slot_mapping + rows, rows >= 0, -1) == slot - member + members
        sources = tl.where(in_step, keys + rows * STRIDE, group + members * HEAD_DIM)
        key = tl.sum(tl.load(sources + dims, is_dim, 0.0).to(tl.float32), 0, keep_dims=True)
        partner = tl.sum(tl.load(sources + partner_dims, is_dim, 0.0).to(tl.float32), 0, keep_dims=True)
        first = token - member
        if tl.load(slot_mapping + first, first >= 0, -1) == slot - member:
            cos = tl.load(cos_sin + first * ROPE_WIDTH + pairs, is_rotated, 1.0)
            sin = tl.load(cos_sin + first * ROPE_WIDTH + ROPE_WIDTH // 2 + pairs, is_rotated, 0.0)
        else:
            cos = tl.load(angles + pairs, is_rotated, 1.0).to(tl.float32)
            sin = tl.load(angles + PAIRS + pairs, is_rotated, 0.0).to(tl.float32)
        pooled = _norm_and_rotate(
            key / GROUP_TOKENS, partner / GROUP_TOKENS, weight + HEAD_DIM, dims, partner_dims,
            cos, sin * signs, epsilon, HEAD_DIM,
        )  # fmt: skip
        tl.store(group + member * HEAD_DIM + dims, pooled, is_dim)


@triton.jit(do_not_specialize=["first_token", "num_tokens"])
def score_groups(
    queries, groups, lengths, table_starts, block_tables, scores, first_token, num_tokens, scores_stride,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, GROUP_TOKENS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr, PADDED_HEADS: tl.constexpr, PADDED_DIM: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_GROUPS: tl.constexpr,
):  # fmt: skip
    """One program per tile of one sequence's tokens, and split. The splits take turns over the groups."""
    first_row, dims = tl.program_id(0) * TILE_TOKENS, tl.arange(0, PADDED_DIM)
    last_token = first_token + tl.minimum(first_row + TILE_TOKENS, num_tokens) - 1
    pdl_wait()
    num_groups = tl.load(lengths + last_token) // GROUP_TOKENS
    if num_groups <= TOP_GROUPS:
        return
    block_table = block_tables + tl.load(table_starts + last_token)
    columns = tl.arange(0, TILE_TOKENS * PADDED_HEADS)[None, :]
    tokens, heads = first_token + first_row + columns // PADDED_HEADS, columns % PADDED_HEADS
    mask = (tokens <= last_token) & (heads < HEADS) & (dims[:, None] < HEAD_DIM)
    query = tl.load(queries + (tokens.to(tl.int64) * HEADS + heads) * HEAD_DIM + dims[:, None], mask, 0.0)
    rows = first_row + tl.arange(0, TILE_TOKENS)[None, :]
    for start in range(tl.program_id(1) * TILE_GROUPS, num_groups, tl.num_programs(1) * TILE_GROUPS):
        indices = start + tl.arange(0, TILE_GROUPS)[:, None]
        exists = indices < num_groups
        blocks = tl.load(block_table + indices // BLOCK_GROUPS, exists, 0).to(tl.int64)
        pooled = (blocks * BLOCK_GROUPS + indices % BLOCK_GROUPS) * (GROUP_TOKENS + 1) + GROUP_TOKENS - 1
        keys = tl.load(groups + pooled * HEAD_DIM + dims[None, :], exists & (dims[None, :] < HEAD_DIM), 0.0)
        products = tl.maximum(tl.dot(keys, query, input_precision="ieee"), 0.0)
        totals = tl.minimum(tl.sum(products.reshape(TILE_GROUPS, TILE_TOKENS, PADDED_HEADS), 2), _MAX_SCORE)
        tl.store(scores + rows * scores_stride + indices, totals, exists & (rows < num_tokens))


@triton.jit
def _load_bits(scores, indices, mask):
    """Scores are not negative, so their bits are ordered like them. Masked ones are below all others."""
    return tl.load(scores + indices, mask, -1.0).to(tl.int32, bitcast=True)


@triton.jit
def _find_threshold(scores, num_groups, TOP_GROUPS: tl.constexpr, TILE: tl.constexpr):
    """Returns the bits of a threshold that TOP_GROUPS scores reach, and how many more are tied with it.

    It bisects the scores' range, and mostly ends after a dozen passes, when it falls between two scores.
    """
    largest, positive = tl.zeros([TILE], tl.int32), tl.zeros([TILE], tl.int32)
    for start in range(0, num_groups, TILE):
        indices = start + tl.arange(0, TILE)
        bits = _load_bits(scores, indices, indices < num_groups)
        largest, positive = tl.maximum(largest, bits), positive + (bits > 0).to(tl.int32)
    low, high, count = tl.full([], 1, tl.int32), tl.max(largest) + 1, tl.sum(positive)
    if count < TOP_GROUPS:
        low, high, count = low - 1, low, num_groups
    while (count > TOP_GROUPS) & (high - low > 1):
        mean = (low.to(tl.float32, bitcast=True) + high.to(tl.float32, bitcast=True)) * 0.5
        middle = tl.minimum(tl.maximum(mean.to(tl.int32, bitcast=True), low + 1), high - 1)
        reaching = tl.zeros([TILE], tl.int32)
        for start in range(0, num_groups, TILE):
            indices = start + tl.arange(0, TILE)
            reaching += (_load_bits(scores, indices, indices < num_groups) >= middle).to(tl.int32)
        total = tl.sum(reaching)
        if total >= TOP_GROUPS:
            low, count = middle, total
        else:
            high = middle
    return low, count - TOP_GROUPS


@triton.jit
def _table_entries(block_table, indices, mask, BLOCK_GROUPS: tl.constexpr, NUM_KV_HEADS: tl.constexpr):
    blocks = tl.load(block_table + indices // BLOCK_GROUPS, mask, 0)
    return blocks * (NUM_KV_HEADS * BLOCK_GROUPS) + indices % BLOCK_GROUPS


@triton.jit(do_not_specialize=["first_token", "first_position"])
def select_groups(
    scores, lengths, table_starts, block_tables, tables, ranges, first_token, first_position, scores_stride,
    GROUP_TOKENS: tl.constexpr, TOP_GROUPS: tl.constexpr, BLOCK_GROUPS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """One program per token. It lists the chosen groups in order, and later groups win a tie."""
    token = first_token + tl.program_id(0)
    scores += tl.program_id(0) * scores_stride
    tables += token.to(tl.int64) * (TOP_GROUPS + 1)
    pdl_wait()
    length, block_table = tl.load(lengths + token), block_tables + tl.load(table_starts + token)
    num_groups, tail = length // GROUP_TOKENS, length % GROUP_TOKENS
    if num_groups <= TOP_GROUPS:
        for start in range(0, num_groups, TILE):
            indices = start + tl.arange(0, TILE)
            entries = _table_entries(block_table, indices, indices < num_groups, BLOCK_GROUPS, NUM_KV_HEADS)
            tl.store(tables + indices, entries, indices < num_groups)
    else:
        threshold, excess = _find_threshold(scores, num_groups, TOP_GROUPS, TILE)
        first_bits = _load_bits(scores, 0, True)
        if (first_bits < threshold) | ((first_bits == threshold) & (excess > 0)):
            first_position = 0
        num_reached, num_tied = 0, 0
        for start in range(0, num_groups, TILE):
            indices = start + tl.arange(0, TILE)
            bits = _load_bits(scores, indices, indices < num_groups)
            flags = (bits >= threshold).to(tl.int32) + ((bits == threshold).to(tl.int32) << 16)
            counts, totals = tl.cumsum(flags, 0), tl.sum(flags)
            reached, tied = num_reached + (counts & 0xFFFF), num_tied + (counts >> 16)
            is_chosen = (bits > threshold) | ((bits == threshold) & (tied > excess))
            entries = _table_entries(block_table, indices, is_chosen, BLOCK_GROUPS, NUM_KV_HEADS)
            tl.store(tables + reached - tl.minimum(tied, excess) - 1, entries, is_chosen)
            num_reached, num_tied = num_reached + (totals & 0xFFFF), num_tied + (totals >> 16)
    count = tl.minimum(num_groups, TOP_GROUPS)
    tl.store(tables + count, _table_entries(block_table, num_groups, tail > 0, BLOCK_GROUPS, NUM_KV_HEADS))
    tl.store(ranges + 2 * token, first_position)
    tl.store(ranges + 2 * token + 1, count * GROUP_TOKENS + tail)


class TritonIndexer:
    num_sms: int
    hopper: bool

    def index_tokens(
        self, projected: Tensor, norm: Norm, rope: RopeTable, slot_mapping: Tensor, groups: Tensor
    ) -> Tensor:
        num_tokens, num_heads, head_dim = (queries := torch.empty_like(projected[:, :-1])).shape
        index_tokens[(num_tokens,)](
            projected, norm.weight, rope.cos_sin, slot_mapping, groups, queries, norm.epsilon,
            num_heads, head_dim, groups.shape[1] - 1, rope.rotary_dim // 2, rope.cos_sin.shape[1],
            next_power_of_two(num_heads), next_power_of_two(head_dim), launch_pdl=self.hopper,
        )  # fmt: skip
        return queries

    def select_keys(
        self, queries: Tensor, cache: IndexedCache, indexer: Indexer, first_position: int, batch: Batch
    ) -> Selection:
        contexts, block_tables = batch.derive(_find_contexts), batch.device.block_tables
        size, top, per_block = indexer.group_tokens, indexer.top_groups, BLOCK_TOKENS // indexer.group_tokens
        tables, ranges = (
            block_tables.new_empty(len(queries), top + 1),
            block_tables.new_empty(len(queries), 2),
        )
        for tokens, length, is_one_sequence in _runs(batch, indexer, cache.max_seq_len):
            width = round_up(length // size + 1, 16)
            scores = queries.new_empty((index_score_tokens(len(tokens), width), width), dtype=torch.float32)
            for first in tokens[:: len(scores)]:
                own = scores[: tokens.stop - first]
                if length > indexer.max_keys:
                    self._score(queries, cache, indexer, batch, first, own, is_one_sequence)
                select_groups[(len(own),)](
                    own, *contexts, block_tables, tables, ranges, first, first_position, width,
                    size, top, per_block, cache.kv.keys.shape[1], _SELECT_TILE,
                    num_warps=_SELECT_WARPS, num_stages=1, launch_pdl=self.hopper,
                )  # fmt: skip
            del scores, own
        return Selection(tables, ranges, size)

    def _score(
        self,
        queries: Tensor,
        cache: IndexedCache,
        indexer: Indexer,
        batch: Batch,
        first_token: int,
        scores: Tensor,
        is_one_sequence: bool,
    ) -> None:
        (num_tokens, width), padded_dim = scores.shape, padded(indexer.head_dim)
        tile_groups = min(64, _TILE_BYTES // (padded_dim * queries.element_size()))
        heads = next_power_of_two(indexer.num_heads) if is_one_sequence else padded(indexer.num_heads)
        tile_tokens = max(1, tile_groups // heads) if is_one_sequence else 1
        num_tiles = math.ceil(num_tokens / tile_tokens)
        splits = min(
            math.ceil(width / tile_groups), math.ceil(_SCORE_PROGRAMS_PER_SM * self.num_sms / num_tiles)
        )
        score_groups[(num_tiles, splits)](
            queries, cache.groups, *batch.derive(_find_contexts), batch.device.block_tables, scores,
            first_token, num_tokens, width, indexer.num_heads, indexer.head_dim, indexer.group_tokens,
            indexer.top_groups, BLOCK_TOKENS // indexer.group_tokens, heads, padded_dim, tile_tokens,
            tile_groups, launch_pdl=self.hopper,
        )  # fmt: skip


def _runs(batch: Batch, indexer: Indexer, max_seq_len: int) -> list[tuple[range, int, bool]]:
    """Returns ranges of tokens, a bound on their contexts, and whether they are all of one sequence.

    A CUDA graph must serve decodes of any length. Adjacent prefills that need no scores are taken together.
    """
    first, host = batch.step.num_decodes, batch.host
    runs = [(range(first), max_seq_len, False)] if first else []
    starts, lengths = host.query_start_loc.tolist(), host.seq_lens.tolist()
    prefills = range(first, batch.step.num_seqs)
    for scored, group in groupby(prefills, lambda seq: seq if lengths[seq] > indexer.max_keys else None):
        seqs = list(group)
        runs.append((range(starts[seqs[0]], starts[seqs[-1] + 1]), lengths[seqs[0]], scored is not None))
    return runs


def _find_contexts(batch: Batch) -> _Contexts:
    """A step of decodes has them among its inputs, where a CUDA graph finds them."""
    inputs, host = batch.device, batch.host
    if not batch.step.max_prefill_len:
        return _Contexts(inputs.seq_lens, inputs.block_table_starts)
    counts, tokens = numpy.diff(host.query_start_loc), numpy.arange(batch.step.num_tokens, dtype=numpy.int32)
    lengths = (host.seq_lens - host.query_start_loc[1:]).repeat(counts) + tokens + 1
    columns = lengths, host.block_table_starts.repeat(counts)
    return _Contexts(*(upload(column, inputs.seq_lens.device) for column in columns))
