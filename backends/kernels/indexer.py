"""The indexer in plain torch. It tests the Triton kernels, and serves on CPUs and older GPUs."""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from backends.kernels.batch import Batch
from backends.kernels.interface import IndexedCache, Norm, RopeTable, Selection
from loaders.models.indexer import Indexer
from loaders.planner.memory import REFERENCE_SCORE_ELEMENTS
from loaders.planner.plan import BLOCK_TOKENS


class ReferenceIndexer:
    def index_tokens(
        self, projected: Tensor, norm: Norm, rope: RopeTable, slot_mapping: Tensor, groups: Tensor
    ) -> Tensor:
        group_tokens, pairs = groups.shape[1] - 1, rope.rotary_dim // 2
        query_weight, key_weight = norm.weight.chunk(2)
        cos_sin = torch.cat([half[:, :pairs] for half in rope.cos_sin.chunk(2, 1)], 1).to(projected.dtype)
        keys, is_real = projected[:, -1], slot_mapping >= 0
        group, member = slot_mapping // group_tokens, slot_mapping % group_tokens
        is_first, is_last = is_real & (member == 0), is_real & (member == group_tokens - 1)
        groups[group[is_real], member[is_real]] = keys[is_real]
        groups[group[is_first], -1, : 2 * pairs] = cos_sin[is_first]
        complete = groups[group[is_last]]
        pooled = complete[:, :-1].float().mean(1)
        groups[group[is_last], -2] = _norm_and_rotate(pooled, key_weight, norm, complete[:, -1, : 2 * pairs])
        return _norm_and_rotate(projected[:, :-1], query_weight, norm, cos_sin[:, None])

    def select_keys(
        self, queries: Tensor, cache: IndexedCache, indexer: Indexer, first_position: int, batch: Batch
    ) -> Selection:
        host, size, top = batch.host, indexer.group_tokens, indexer.top_groups
        per_block, block_tables = BLOCK_TOKENS // size, batch.device.block_tables
        tables, ranges = (
            block_tables.new_zeros(len(queries), top + 1),
            block_tables.new_zeros(len(queries), 2),
        )
        starts, table_starts = host.query_start_loc.tolist(), host.block_table_starts.tolist()
        for seq, seq_len in enumerate(host.seq_lens.tolist()):
            if not seq_len:
                continue
            # The last one stands for the incomplete group, even if that has no token.
            groups = torch.arange(seq_len // size + 1, device=queries.device).clamp_(
                max=(seq_len - 1) // size
            )
            blocks, within = block_tables[table_starts[seq] + groups // per_block], groups % per_block
            keys = cache.groups[blocks * per_block + within, -2].float()
            entries = blocks * (cache.kv.keys.shape[1] * per_block) + within
            chunk_size = max(1, REFERENCE_SCORE_ELEMENTS // (len(groups) * (indexer.num_heads + 4)))
            for start in range(starts[seq], starts[seq + 1], chunk_size):
                tokens = slice(start, min(start + chunk_size, starts[seq + 1]))
                lengths = torch.arange(tokens.start, tokens.stop, device=groups.device)[:, None]
                lengths += seq_len + 1 - starts[seq + 1]
                chosen = _choose_groups(
                    (queries[tokens].float() @ keys.T).relu_().sum(1), lengths // size, top
                )
                tables[tokens, : chosen.shape[1]] = entries[chosen]
                ranges[tokens, 0] = first_position * (chosen[:, 0] == 0)
                ranges[tokens, 1:] = (lengths // size).clamp(max=top) * size + lengths % size
        return Selection(tables, ranges, size)


def _choose_groups(scores: Tensor, num_complete: Tensor, count: int) -> Tensor:
    """Returns the best complete groups in their order, and then those that follow. Later ones win a tie."""
    groups = torch.arange(scores.shape[1], device=scores.device)
    scores.masked_fill_(groups > num_complete, -1).masked_fill_(groups == num_complete, torch.inf)
    return scores.argsort(stable=True)[:, -count - 1 :].sort().values


def _norm_and_rotate(values: Tensor, weight: Tensor, norm: Norm, cos_sin: Tensor) -> Tensor:
    normed, (cos, sin) = rms_norm(values.float(), weight.shape, weight, norm.epsilon), cos_sin.chunk(2, -1)
    first, second, rest = normed.tensor_split([cos.shape[-1], cos_sin.shape[-1]], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(cos_sin.dtype)
