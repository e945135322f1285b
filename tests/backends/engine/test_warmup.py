"""Triton compiles a kernel again for other constants or alignments, which would stall every stream."""

from concurrent.futures import ThreadPoolExecutor
from copy import copy
from threading import Barrier
from types import SimpleNamespace

import pytest
import torch
import triton
from msgspec.structs import replace

from backends.distributed.groups import ProcessGroups
from backends.engine.batch_builder import dummy_batch, with_dummy_images
from backends.engine.model_runner import ModelRunner
from backends.engine.warmup import compile_kernels, require_finite_logits
from backends.kernels.linear import ReferenceLinearOps
from backends.kernels.reference import ReferenceKernels
from backends.kernels.triton.launch import TritonKernels
from backends.kernels.triton.packed import WARM_UP_TOKEN_COUNTS
from backends.protocol.requests import Request
from backends.sampling import sampler
from loaders.checkpoint.config_file import read_model_spec
from loaders.checkpoint.lora_folder import read_lora
from loaders.models.vision import vision_from_config
from loaders.planner.plan import EngineLimits
from loaders.settings.model import LoraChoice
from tests.support.adapters import save_adapter
from tests.support.compiling import SHARED_MEMORY_BYTES, compile_only
from tests.support.engine import generate, load, new_engine
from tests.support.families import FAMILIES, save_model
from tests.support.mtp import MtpOracle
from tests.support.vision import VISION_FAMILIES


@torch.inference_mode()
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("with_images", [False, True])
def test_every_variant_of_attention_is_met(tmp_path, monkeypatch, capability, with_images):
    variants = set()

    def record(kernel, *arguments, grid, warmup, **options):
        arguments += tuple(options.pop(parameter.name) for parameter in kernel.params[len(arguments) :])
        constants = [
            value if parameter.is_constexpr else value is None
            for parameter, value in zip(kernel.params, arguments, strict=True)
        ]
        variants.add((kernel.__name__, *constants, *options.values()))

    class Kernels(ReferenceKernels):
        def paged_attention(self, *arguments):
            kernels = TritonKernels(132, SHARED_MEMORY_BYTES[capability], hopper=capability == 90)
            return kernels.paged_attention(*arguments).zero_()

    compile_only(monkeypatch, capability)
    monkeypatch.setattr(triton.JITFunction, "run", record)
    shape = {"head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    model = load(save_model(tmp_path, vocab_size=64, **shape), dtype="bfloat16")[0]
    model.kernels = Kernels()
    if with_images:
        vision = vision_from_config(VISION_FAMILIES["gemma3"] | {"model_type": "gemma3"}, {}, 96)
        model.spec = replace(model.spec, vision=vision)
    limits = EngineLimits(max_seq_len=6800, max_batch_size=300, chunk_size=2048)
    runner = ModelRunner(model, ProcessGroups(), limits, 1, [])
    compile_kernels(runner, limits)
    require_finite_logits(runner, limits)
    warmed = variants.copy()

    variants.clear()
    for num_tokens in (2, 767, 768, 2048):
        for context_length in (num_tokens, limits.max_seq_len):
            step = dummy_batch(0, num_tokens, context_length)
            runner.run(with_dummy_images(step, 2 * 96) if with_images else step)
    assert len(variants) == (2 if capability == 90 and not with_images else 3) and variants <= warmed
    for num_decodes in (1, 3, 31, 32, 105, 106, 132, 133, 264, 265):  # on both sides of each threshold
        runner.run(dummy_batch(num_decodes))
    assert "decode_shared" in {name for name, *_ in variants} and variants <= warmed


@torch.inference_mode()
def test_an_mtp_head_without_graphs_meets_its_own_attention_kernel(tmp_path):
    batch_sizes = set()

    class Kernels(ReferenceKernels):
        def paged_attention(self, queries, cache, batch, params):
            if params.first_position:
                batch_sizes.add(len(queries))
            return super().paged_attention(queries, cache, batch, params)

    MtpOracle(folder := save_model(tmp_path, "qwen3_5_text", **FAMILIES["qwen3_5_text"]))
    model, limits = load(folder, with_mtp=True)[0], EngineLimits(64, 6, 16, draft_tokens=1)
    model.kernels = Kernels()
    compile_kernels(new_engine(model, limits, 1, [], "mtp")._runner, limits)
    assert {1, limits.max_verify_tokens} <= batch_sizes


@torch.inference_mode()
def test_sparse_attention_meets_the_dense_kernels_of_short_contexts(tmp_path):
    dense = set()

    class Kernels(ReferenceKernels):
        def paged_attention(self, queries, cache, batch, params):
            dense.add((batch.step.num_decodes, batch.host.seq_lens.max()))
            return super().paged_attention(queries, cache, batch, params)

    model = load(save_model(tmp_path, "qwen4_exp_text", **FAMILIES["qwen4_exp_text"]))[0]
    model.kernels, limits = Kernels(), EngineLimits(64, 6, 16, state_slots=1)
    compile_kernels(ModelRunner(model, ProcessGroups(), limits, 1, []), limits)
    assert {(1, 43), (6, 43)} <= dense


@torch.inference_mode()
def test_the_unfused_products_of_a_lora_step_are_met_at_every_tile_size(tmp_path):
    unfused = set()

    class FusingOps(ReferenceLinearOps):
        def fuses_activation(self, num_tokens, gate_up):
            return True

        def gated(self, *arguments):
            return ReferenceLinearOps().gated(*arguments)

        def linear(self, inputs, matrix, bias=None):
            if matrix is model.weights.layers[0].ffn.gate_up_proj:
                unfused.add(len(inputs))
            return super().linear(inputs, matrix, bias)

    folder = save_model(tmp_path / "model", num_hidden_layers=1)
    saved = save_adapter(folder, tmp_path / "adapter", 0)
    adapter = read_lora(saved, LoraChoice(name="adapter"), read_model_spec(folder))
    model, limits = load(folder, adapters=(adapter,), quantization="int8")[0], EngineLimits(400, 1, 300)
    model.ops = FusingOps()
    compile_kernels(ModelRunner(model, ProcessGroups(), limits, 1, []), limits)
    assert unfused >= set(WARM_UP_TOKEN_COUNTS)


class ThreadPair:
    """The collectives of a group of two threads."""

    def __init__(self):
        self._barrier, self._tensors = Barrier(2, timeout=30), []

    def _exchange(self, tensor):
        self._tensors.append(own := tensor.clone())
        self._barrier.wait()
        (other,) = (each for each in self._tensors[-2:] if each is not own)
        self._barrier.wait()
        return other

    def member(self, rank):
        def broadcast(tensor, sender=0):
            other = self._exchange(tensor)
            tensor.copy_(tensor if rank == sender else other)

        def all_reduce(tensor):
            return tensor.add_(self._exchange(tensor))

        return SimpleNamespace(broadcast=broadcast, all_reduce=all_reduce, through_host=False)


def test_shards_that_fuse_at_unlike_sizes_run_the_same_steps(tmp_path):
    model, limits = load(save_model(tmp_path, num_hidden_layers=1))[0], EngineLimits(64, 2, 32)
    stages, links = [ThreadPair() for _ in range(3)], [[ThreadPair(), ThreadPair()] for _ in range(2)]

    def warm_up(number):
        (stage, rank), shard, sizes = divmod(number, 2), copy(model), []
        shard.fuses_activation = lambda size: (size <= 10 + number,)
        prev_stage = links[stage - 1][rank].member(1) if stage > 0 else None
        next_stage = links[stage][rank].member(0) if stage < 2 else None
        runner = ModelRunner(
            shard, ProcessGroups(stages[stage].member(rank), prev_stage, next_stage), limits, 1, []
        )
        runner.run = lambda step: sizes.append(step.num_tokens)
        compile_kernels(runner, limits)
        return tuple(sizes)

    with ThreadPoolExecutor(6) as pool:
        (sizes,) = set(pool.map(warm_up, range(6)))
    assert set(range(10, 16)) <= set(sizes)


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
