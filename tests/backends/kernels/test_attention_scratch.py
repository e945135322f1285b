"""The planner's bound on attention's partial results, against what a step allocates."""

import pytest
import torch
import triton

from backends.kernels.interface import AttentionParams
from backends.kernels.triton.launch import TritonKernels
from loaders.planner.attention_memory import AttentionLoad
from loaders.planner.plan import EngineLimits
from tests.backends.kernels.test_compile import Layer, batch_of, empty_cache
from tests.backends.kernels.test_scratch import peak_bytes

PLAN_BYTES = 2**15  # The allocator's slack covers the work items.


@pytest.mark.parametrize("layer", [Layer(32, 8, 128), Layer(3, 1, 256), Layer(32, 4, 512)], ids=str)
@pytest.mark.parametrize(("max_seq_len", "max_batch_size"), [(512, 1), (512, 256), (100_000, 4)])
def test_the_bound_holds_and_is_tight(monkeypatch, layer, max_seq_len, max_batch_size):
    monkeypatch.setattr(triton.JITFunction, "run", lambda *_, **__: None)  # a kernel allocates nothing
    limits, kernels = EngineLimits(max_seq_len, max_batch_size, 512), TritonKernels(170, 99 * 1024)

    def scratch_bytes(batch):
        queries = torch.empty(batch.step.num_tokens, layer.heads, layer.head_dim, dtype=layer.dtype)
        cache, params = empty_cache(layer), AttentionParams(0.1)
        return peak_bytes(lambda: kernels.paged_attention(queries, cache, batch, params)) - queries.nbytes

    batches = [batch_of(max_batch_size), *(batch_of(0, size, max_seq_len) for size in (2, 70, 130, 512))]
    bound = AttentionLoad.of(limits, limits.max_step_tokens).scratch_bytes(layer.heads, layer.head_dim)
    peak = max(map(scratch_bytes, batches))
    assert peak - PLAN_BYTES <= bound <= 4 * peak
