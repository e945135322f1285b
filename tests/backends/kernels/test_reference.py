"""The reference attention against its definition, one query at a time."""

import pytest
import torch
from torch.testing import assert_close

from backends.kernels import cpu, reference
from backends.kernels.interface import AttentionParams
from loaders.planner.plan import BLOCK_TOKENS
from tests.support.kernel_cases import attention_case

HEADS, KV_HEADS, HEAD_DIM = 6, 2, 8
DECODES = [(1, 300), (1, 1), (1, 17), (1, 0)]
PREFILLS = [(40, 40), (37, 230)]


def attend(query, positions, table_start, cache, batch, params):
    blocks = batch.device.block_tables[table_start + positions // BLOCK_TOKENS]
    keys, values = (
        half[blocks, :, positions % BLOCK_TOKENS].repeat_interleave(HEADS // KV_HEADS, dim=1)
        for half in (cache.keys, cache.values)
    )
    scores = (keys * query).sum(2) * params.scale
    if params.soft_cap:
        scores = params.soft_cap * (scores / params.soft_cap).tanh()
    if params.sinks is not None:
        scores = torch.cat([scores, params.sinks[None]])
    return (scores.softmax(0)[: len(positions), :, None] * values).sum(0)


@pytest.mark.parametrize("sinks", [None, torch.linspace(-2, 6, HEADS)], ids=["no sinks", "sinks"])
@pytest.mark.parametrize(
    ("window", "cap", "first_position"), [(0, 0, 0), (20, 0, 0), (1, 2, 0), (0, 0, 1), (20, 2, 16)]
)
def test_paged_attention(monkeypatch, sinks, window, cap, first_position):
    monkeypatch.setattr(cpu, "MAX_TOKENS", 0)
    monkeypatch.setattr(reference, "REFERENCE_SCORE_ELEMENTS", 5000)  # A prefill takes several chunks.
    torch.manual_seed(0)
    sequences = DECODES if first_position else DECODES + PREFILLS
    queries, cache, batch = attention_case(
        sequences, HEADS, KV_HEADS, HEAD_DIM, torch.float32, "cpu", "FP16", window, first_position
    )
    params, expected = AttentionParams(0.3, window, cap, sinks, first_position), []
    for (query_len, seq_len), table_start in zip(sequences, batch.device.block_table_starts, strict=True):
        for stop in range(seq_len - query_len + 1, seq_len + 1):
            positions = torch.arange(stop)[first_position:][-window:]
            expected.append(attend(queries[len(expected)], positions, table_start, cache, batch, params))
    assert (batch.device.block_table_starts[0] < 0) == bool(window)
    result = reference.ReferenceKernels().paged_attention(queries, cache, batch, params)
    assert_close(result, torch.stack(expected))
