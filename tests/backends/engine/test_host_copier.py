"""Blocks and states that come back from host memory give what the resident ones give."""

import random

import pytest
import torch

from backends.engine import host_copier
from backends.kernels.host_memory import host_buffer
from backends.protocol.requests import Request
from backends.protocol.sampling_params import SamplingParams
from backends.protocol.transfers import PoolKind, Transfer
from backends.scheduler.sequence import Sequence
from loaders.planner.memory import Footprint
from loaders.planner.plan import BLOCK_TOKENS, EngineLimits, HostCache
from tests.support import engine as support
from tests.support.engine import load, new_engine
from tests.support.families import FAMILIES, save_model
from tests.support.mtp import MtpOracle

# The penalty shows whether the token ids came back with their blocks.
SAMPLING = SamplingParams(temperature=0, repetition_penalty=3.0)
CASES = {
    "MLA": ("glm4_moe_lite", FAMILIES["glm4_moe_lite"], {"with_mtp": True, "cache_mode": "Q8"}),
    "llama": ("llama", {}, {}),
    "quantized cache": ("llama", {}, {"cache_mode": "Q8"}),
    "window": ("gemma2", {"sliding_window": 20, "head_dim": 16}, {}),
    "indexer and n-grams": ("qwen4_exp_text", FAMILIES["qwen4_exp_text"], {}),
    "recurrent with MTP": ("qwen3_5_text", FAMILIES["qwen3_5_text"], {"with_mtp": True}),
}


@torch.inference_mode()
def converse(model, num_blocks, **options):
    """Five conversations take two turns each, two at a time."""
    draft = "mtp" if model.spec.mtp else None
    limits = EngineLimits(200, 2, 48, draft_tokens=2 * bool(draft))
    engine, results = new_engine(model, limits, num_blocks, [], draft, overlap=True, **options), {}
    prompts = [random.Random(seed).choices(range(200), k=100) for seed in range(5)]
    for turn in range(2):
        for number, prompt in enumerate(prompts):
            request = Request(prompt + [turn] * turn, 6, SAMPLING, top_logprobs=0)
            engine.scheduler.add(Sequence(5 * turn + number, request))
        while engine.busy:
            for output in engine.advance().outputs:
                results.setdefault(output.sequence_id, []).extend([output.token_id, output.logprobs.chosen])
    return [value for number in sorted(results) for value in results[number]], engine.scheduler.stats


@pytest.mark.parametrize(("case", "stages"), [*((case, 1) for case in CASES), ("llama", 2)])
def test_tokens_and_logprobs_equal_those_of_a_cache_that_evicts_nothing(tmp_path, monkeypatch, case, stages):
    model_type, changes, settings = CASES[case]
    folder = save_model(tmp_path, model_type, vocab_size=200, **changes)
    if settings.get("with_mtp"):
        MtpOracle(folder)
    model = load(folder, **settings)[0]
    monkeypatch.setattr(host_copier, "HOST_COPY_STAGING_BYTES", 32768)  # so that transfers go in pieces
    pinned = []
    monkeypatch.setattr(support, "host_buffer", lambda *args: pinned.append(args[0]) or host_buffer(*args))
    expected, resident = converse(model, 100, stages=stages, spare_slots=60)
    found, stats = converse(model, 16, stages=stages, spare_slots=5, host_cache=HostCache(60, 40, 30))
    assert found == pytest.approx(expected, abs=1e-3)
    assert stats.host_reused_tokens >= 5 * 64 and not resident.host_reused_tokens
    assert stats.used_blocks == 0
    cost = Footprint(model.spec, "float32").cache_cost(model.shard)
    token_bytes = 60 * (cost.full_token_bytes + cost.token_id_bytes) + 40 * cost.window_token_bytes
    assert pinned == [BLOCK_TOKENS * token_bytes + 30 * cost.slot_bytes]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_block_is_saved_before_a_load_of_the_same_transfer_overwrites_it(monkeypatch, device):
    pool, rng = torch.randint(2**31, (3, 40, 2**16), dtype=torch.int32, device=device), random.Random(0)
    monkeypatch.setattr(host_copier, "HOST_COPY_STAGING_BYTES", 2 * 4 * pool[:, 0].nbytes)
    copier = host_copier.HostCopier([(PoolKind.FULL, pool)], HostCache(60, 0, 0), pool.device, host_buffer)
    expected, on_host = pool.clone(), {}
    for _ in range(20):  # Nothing waits between them.
        host_blocks = rng.sample(range(60), 60)
        saves = dict(zip(host_blocks[:30], rng.sample(range(40), rng.randrange(30)), strict=False))
        loads = dict(zip(on_host.keys() & host_blocks[30:], rng.sample(range(40), 30), strict=False))
        copier.start(Transfer({PoolKind.FULL: saves}, {PoolKind.FULL: loads}))
        on_host |= {host_block: expected[:, block].clone() for host_block, block in saves.items()}
        for host_block, block in loads.items():
            expected[:, block] = on_host[host_block]
    copier.abandon()
    assert pool.equal(expected)
