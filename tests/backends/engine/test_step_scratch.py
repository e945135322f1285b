"""The planner's scratch memory for a GPU, against the tensors that a whole forward pass holds at once."""

import pytest
import torch
import triton

from backends.engine.batch_builder import dummy_batch
from backends.kernels.triton.launch import TritonKernels
from backends.kernels.triton.linear import TritonLinearOps
from loaders.devices.device import Device
from loaders.planner.memory import ALLOCATOR_SLACK_BYTES, Footprint, outside_torch_bytes
from loaders.planner.plan import EngineLimits
from tests.backends.kernels.test_scratch import peak_bytes
from tests.support.engine import load, new_engine
from tests.support.families import FAMILIES, save_model
from tests.support.mtp import MtpOracle

DEVICE = Device(index=0, kind="cuda", name="Ampere", total_bytes=0, free_bytes=0, compute_capability=(8, 6))
LIMITS = EngineLimits(max_seq_len=256, max_batch_size=1, chunk_size=256)
WIDE = 768
NO_EXPERTS, NO_PER_LAYER = {"enable_moe_block": False}, {"hidden_size_per_layer_input": 0}
# In each case, what it is named for takes most of the memory.
CASES = {
    "MTP": ("qwen3_5_text", {"hidden_size": WIDE}),
    "MLA": ("glm4_moe_lite", {"qk_nope_head_dim": 184, "v_head_dim": 256}),
    "shared expert": ("qwen3_5_moe_text", {"shared_expert_intermediate_size": WIDE}),
    "experts and a shared one": ("qwen3_5_moe_text", {"hidden_size": WIDE}),
    "lanes and n-grams": ("qwen4_exp_text", {"hidden_size": WIDE}),
    "MTP with lanes": ("qwen4_exp_text", {"hidden_size": WIDE, "ple_layer_ids": []}),
    "indexer": ("qwen4_exp_text", {"indexer_n_heads": 16, "indexer_head_dim": 256}),
    "Mamba2": ("nemotron_h", {"mamba_head_dim": 128}),
    "latent experts": ("nemotron_h", {"hidden_size": WIDE, "moe_latent_size": WIDE}),
    "parallel experts": ("gemma4_text", {"hidden_size": WIDE, **NO_PER_LAYER}),
    "MLP beside experts": ("gemma4_text", {"intermediate_size": WIDE, **NO_PER_LAYER}),
    "per-layer embeddings": ("gemma4_text", {"hidden_size_per_layer_input": WIDE, **NO_EXPERTS}),
    "wide model with per-layer embeddings": ("gemma4_text", {"hidden_size": WIDE, **NO_EXPERTS}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_bound_holds_and_is_tight(tmp_path, monkeypatch, case):
    (model_type, changes), with_mtp = CASES[case], case.startswith("MTP")
    small_vocab = {"vocab_size": 4, "vocab_size_per_layer_input": 4}
    folder = save_model(tmp_path, model_type, **FAMILIES[model_type] | small_vocab | changes)
    if with_mtp:
        MtpOracle(folder)
    model = load(folder, with_mtp=with_mtp)[0]
    monkeypatch.setattr(triton.JITFunction, "run", lambda *_, **__: None)  # a kernel allocates nothing
    model.kernels, model.ops = TritonKernels(82, 99 * 1024), TritonLinearOps(82, 99 * 1024)
    with torch.inference_mode():
        runner = new_engine(model, LIMITS, 1, [], "mtp" if with_mtp else None)._runner
        batch = runner.prepare_inputs(dummy_batch(0, LIMITS.max_step_tokens))
        peak = peak_bytes(lambda: runner.forward(batch))
    overhead = Footprint(model.spec, "float32").overhead_bytes(model.shard, LIMITS, DEVICE, 1)
    scratch = (
        overhead - ALLOCATOR_SLACK_BYTES - outside_torch_bytes(model.spec, model.shard, DEVICE, 1, "auto")
    )
    assert peak <= scratch <= 2 * peak
