"""Triton compiles a kernel again for other constants or alignments, which would stall every stream."""

from collections import defaultdict

import pytest
import torch

from backends.distributed.groups import ProcessGroups
from backends.engine.batch_builder import dummy_batch
from backends.engine.model_runner import ModelRunner
from backends.engine.warmup import compile_kernels, require_finite_logits
from backends.kernels.reference import ReferenceKernels
from backends.kernels.triton import attention
from backends.kernels.triton.hardware import LARGEST_SHARED_MEMORY_BYTES
from backends.kernels.triton.launch import TritonKernels
from backends.protocol.requests import Request
from backends.sampling import sampler
from loaders.planner.plan import EngineLimits
from tests.support.engine import generate, load
from tests.support.families import save_model


@torch.inference_mode()
def test_every_variant_of_hoppers_prefill_is_met_even_with_one_short_context(tmp_path, monkeypatch):
    variants = set()

    def record(*arguments, **options):
        variants.add((*arguments[-6:], *options.values()))

    class Kernels(ReferenceKernels):
        def paged_attention(self, *arguments):
            kernels = TritonKernels(132, LARGEST_SHARED_MEMORY_BYTES, hopper=True)
            return kernels.paged_attention(*arguments).zero_()

    for name in ("gather", "decode", "merge_splits"):
        monkeypatch.setattr(attention, name, defaultdict(lambda: lambda *_, **__: None))
    monkeypatch.setattr(attention, "prefill", defaultdict(lambda: record))
    shape = {"head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    model = load(save_model(tmp_path, vocab_size=64, **shape), dtype="bfloat16")[0]
    model.kernels = Kernels()
    limits = EngineLimits(max_seq_len=3400, max_batch_size=1, chunk_size=2048)
    runner = ModelRunner(model, ProcessGroups(), limits, 1, [])
    compile_kernels(runner, limits)
    require_finite_logits(runner, limits)
    warmed = variants.copy()

    variants.clear()
    for num_tokens in (2, 255, 256, 767, 768, 2048):
        for context_length in (num_tokens, limits.max_seq_len):
            runner.run(dummy_batch(0, num_tokens, context_length))
    assert len(variants) == 3 and variants <= warmed


@pytest.mark.parametrize("vocab_size", [201, 202])
def test_each_slice_of_logits_is_aligned_like_the_first(tmp_path, monkeypatch, vocab_size):
    offsets = []

    class Kernels(ReferenceKernels):
        def sample(self, logits, *arguments):
            offsets.append(logits.data_ptr() % 16)
            return super().sample(logits, *arguments)

    monkeypatch.setattr(sampler, "SAMPLER_CHUNK_ELEMENTS", 11 * vocab_size)
    model = load(save_model(tmp_path, vocab_size=vocab_size, num_hidden_layers=1), dtype="bfloat16")[0]
    model.kernels = Kernels()
    generate(model, [Request([3], 1, top_logprobs=0)] * 16, max_batch_size=16)
    assert offsets == [0, 0]
