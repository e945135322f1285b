"""The kernels of residual lanes, n-grams and sparse attention against their references.

They run on the GPU, or else in Triton's interpreter. The same launches are compiled for each generation.
"""

import pytest
import torch

from backends.kernels.interface import IndexedCache, LaneUpdate, NgramHash, NgramParams, Norm, RopeTable
from backends.kernels.reference import ReferenceKernels
from backends.kernels.triton import indexer, ngrams, residual_lanes, sparse_attention
from backends.kernels.triton.launch import TritonKernels
from backends.protocol.packed_step import NO_SLOT
from loaders.models.indexer import Indexer
from loaders.models.ngram_embedding import hash_multipliers
from loaders.planner import indexer_memory
from loaders.planner.plan import BLOCK_TOKENS
from tests.support.compiling import SHARED_MEMORY_BYTES, assert_all_fit, compile_only, kernel_names
from tests.support.delta_net_cases import Seq, make_batch
from tests.support.interpreter import INTERPRETED, run_interpreted
from tests.support.kernel_cases import attention_case

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
TOLERANCES = {torch.bfloat16: 4e-2, torch.float16: 5e-3, torch.float32: 1e-4}
REFERENCE = ReferenceKernels()
FLASH_NEXT = Indexer(4, 128, 4, 512)
# The dtype, lanes, hidden size and rank.
LANES = [(torch.float32, 3, 40, 24), (torch.float16, 4, 32, 72), *[(torch.bfloat16, 4, 2560, 320)] * ON_GPU]
# The dtype, indexer, attention's heads, KV heads and head size, and the cache's format.
SPARSE = [
    (torch.float32, Indexer(3, 24, 4, 6), (4, 2, 16), "FP16"),
    (torch.float16, Indexer(2, 16, 2, 9), (3, 1, 32), "Q8"),
    *[(torch.bfloat16, FLASH_NEXT, (24, 2, 256), "FP16")] * ON_GPU,
]
STATE_STEPS = {
    "decodes": [
        *(Seq(1, 1, 1), Seq(1, 1, 6), Seq(1, 6, 7), Seq(1, 7, NO_SLOT)),  # a chain that begins in place
        *(Seq(1, NO_SLOT, 8), Seq(1, 2, 9), Seq(1, NO_SLOT, NO_SLOT)),
    ],
    "mixed": [Seq(1, 2, 9), Seq(1, 9, 10), Seq(2, 3, 3, ((1, 5),)), Seq(35, NO_SLOT, 6, ((2, 7), (20, 8)))],
}


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def random_norm(size):
    return Norm(1 + randn(size) / 4, 1e-6)


def run_lanes(kernels, num_tokens, dtype, count, hidden, rank):
    lanes, projected = (
        randn(num_tokens, count, hidden, dtype=dtype),
        4 * randn(num_tokens, rank + 8, dtype=dtype),
    )
    update = LaneUpdate(randn(num_tokens, hidden, dtype=dtype), projected[:, rank : rank + count])
    first = kernels.add_and_norm_lanes(lanes, None, random_norm(count * hidden))
    normed = kernels.add_and_norm_lanes(lanes, update, random_norm(count * hidden))
    up = randn(count * hidden, rank, dtype=dtype) * rank**-0.5
    return lanes, first, normed, kernels.mix_lanes(normed, projected[:, :rank], up)


def run_ngrams(kernels, sequences, dtype, count, hidden):
    """Slots from 5 on were never written. A third of the tokens are the end token."""
    batch, rows = make_batch(sequences, DEVICE), torch.tensor([101, 103, 107, 109, 20_000_003, 127])
    num_tokens, width = batch.step.num_tokens, count * hidden
    batch.device.token_ids.copy_(torch.randint(3, (num_tokens,)) * 124_000 + 7)
    multipliers = torch.tensor(hash_multipliers(3, 248_320, 1234, 0))
    constants = NgramHash(*(each.to(DEVICE) for each in (multipliers, rows, rows.cumsum(0) - rows)), 7)
    history, states = torch.randint(6, 9, (11, 2)).to(DEVICE, torch.int32), randn(11, 9, width, dtype=dtype)
    states[5:] = torch.nan
    lanes, projected = (
        randn(num_tokens, count, hidden, dtype=dtype),
        randn(num_tokens, width + hidden, dtype=dtype),
    )
    params = NgramParams(*(random_norm(width) for _ in range(3)), randn(width, 4) / 2)
    kernels.add_ngram_values(lanes, projected, params, states, batch)
    return kernels.hash_ngrams(constants, history, batch), history, lanes, states


def run_indexing(kernels, dtype, stated):
    """Steps cut the groups at each offset, and the third computes rejected tokens again."""
    size, head_dim, queries = stated.group_tokens, stated.head_dim, []
    groups = torch.zeros(64 // size, *stated.group_shape, dtype=dtype, device=DEVICE)
    norm = random_norm(2 * head_dim)
    for slots in ([*range(16, 22), 48], [49, 50, 51, 52, NO_SLOT, 22], [51, 23, *range(24, 32), 0, 1]):
        rope = RopeTable(randn(len(slots), 2 * head_dim).clamp(-1, 1), head_dim // 2)
        projected = randn(len(slots), stated.num_heads + 1, head_dim, dtype=dtype)
        slot_mapping = torch.tensor(slots, dtype=torch.int32, device=DEVICE)
        queries.append(kernels.index_tokens(projected, norm, rope, slot_mapping, groups))
    return *queries, groups


def run_sparse(kernels, with_prefills, dtype, stated, heads, cache_format, first_position=0):
    """The indexer's inputs are small integers, so that its scores are exact and often tied."""
    budget = stated.max_keys
    sequences = [(1, 1), (1, budget - 1, 3), (1, 0), (1, 9 * budget + 1)]
    if with_prefills:
        sequences += [(2, 2), (3, 9), (21, budget + 10), (5, 3 * budget)]
    queries, kv, batch = attention_case(
        sequences, *heads, dtype, DEVICE, cache_format, first_position=first_position
    )
    shape = len(kv.keys) * BLOCK_TOKENS // stated.group_tokens, *stated.group_shape
    cache = IndexedCache(kv, randn(*shape, dtype=dtype).round(), 10 * budget)
    index_queries = randn(len(queries), stated.num_heads, stated.head_dim, dtype=dtype).round()
    selection = kernels.select_keys(index_queries, cache, stated, first_position, batch)
    starts, stops = selection.ranges.T
    is_used = torch.arange(stated.top_groups + 1, device=DEVICE) * stated.group_tokens < stops[:, None]
    output = kernels.sparse_attention(queries, kv, selection, heads[2] ** -0.5)
    return selection.tables * is_used, starts * (stops > 0), stops, output


def test_in_the_interpreter():
    run_interpreted(f"{__file__}::TestKernels")


class TestKernels:
    __test__ = INTERPRETED or ON_GPU

    def compare(self, run, tolerance, *arguments):
        results = []
        hopper = ON_GPU and torch.cuda.get_device_capability() >= (9, 0)
        for kernels in (TritonKernels(132 if ON_GPU else 12, 99 * 1024, hopper), REFERENCE):
            torch.manual_seed(0)
            results.append(run(kernels, *arguments))
        for ours, expected in zip(*results, strict=True):
            own = tolerance if ours.is_floating_point() else 0
            torch.testing.assert_close(ours, expected, atol=own, rtol=own, equal_nan=True)

    @pytest.mark.parametrize("num_tokens", [1, 70])
    @pytest.mark.parametrize("case", LANES, ids=str)
    def test_lanes(self, case, num_tokens):
        self.compare(run_lanes, TOLERANCES[case[0]], num_tokens, *case)

    @pytest.mark.parametrize("step", STATE_STEPS)
    @pytest.mark.parametrize("case", LANES[::2], ids=str)
    def test_ngrams(self, case, step):
        self.compare(run_ngrams, TOLERANCES[case[0]], STATE_STEPS[step], *case[:3])

    @pytest.mark.parametrize("case", SPARSE, ids=str)
    def test_indexing(self, case):
        self.compare(run_indexing, TOLERANCES[case[0]], *case[:2])

    @pytest.mark.parametrize("with_prefills", [False, True])
    @pytest.mark.parametrize("case", SPARSE, ids=str)
    def test_sparse_attention(self, monkeypatch, case, with_prefills):
        if not ON_GPU:  # Small contexts then take several tiles and several chunks of tokens.
            monkeypatch.setattr(indexer, "_SELECT_TILE", 32)
            monkeypatch.setattr(indexer_memory, "_SCORE_ELEMENTS", 300)
        self.compare(run_sparse, TOLERANCES[case[0]], with_prefills, *case, int(not with_prefills))


@pytest.mark.skipif(ON_GPU, reason="It would launch nothing, and leave its inputs undefined.")
@pytest.mark.parametrize(
    ("capability", "dtype", "stated"),
    [
        (86, torch.bfloat16, FLASH_NEXT),
        *(
            pytest.param(each, torch.bfloat16, FLASH_NEXT, marks=pytest.mark.slow)
            for each in (80, 89, 90, 120)
        ),
        pytest.param(86, torch.float32, Indexer(32, 256, 4, 8), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_kernel_compiles_and_fits(monkeypatch, capability, dtype, stated):
    compiled = compile_only(monkeypatch, capability)
    kernels = TritonKernels(132, SHARED_MEMORY_BYTES[capability], capability >= 90)
    for num_tokens in (1, 70):
        run_lanes(kernels, num_tokens, dtype, 4, 2560, 768 // dtype.itemsize)
    run_ngrams(kernels, STATE_STEPS["mixed"], dtype, 4, 2560)
    run_indexing(kernels, dtype, stated)
    run_sparse(kernels, True, dtype, stated, (24, 2, 256), "FP16")
    names = {kernel.__name__ for kernel, _ in compiled} - {"merge_partials"}
    assert names == kernel_names(indexer, ngrams, residual_lanes, sparse_attention)
    assert_all_fit(compiled, capability)
