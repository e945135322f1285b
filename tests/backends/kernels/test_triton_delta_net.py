"""Gated DeltaNet and Mamba2 against their float32 references, on the GPU or in Triton's interpreter."""

from functools import partial

import pytest
import torch

from backends.kernels.interface import RecurrentCache
from backends.kernels.reference import ReferenceKernels
from backends.protocol.packed_step import NO_SLOT
from loaders.models.mixers import GatedDeltaNet, Mamba2
from tests.support.delta_net_cases import (
    NEMOTRON_30B,
    PADDING,
    QWEN_27B,
    Seq,
    describe,
    make_batch,
    make_cache,
    make_params,
    make_projected,
    run_layer,
)
from tests.support.interpreter import INTERPRETED, run_interpreted

ON_GPU = torch.cuda.is_available()
TOLERANCES = {torch.bfloat16: 2.5e-2, torch.float16: 4e-3, torch.float32: 3e-5}
SMALL, ODD = GatedDeltaNet(2, 4, 16, 16, 4), GatedDeltaNet(1, 3, 20, 42, 6)
# The layer, the dtype, and the elements between two rows of the projection.
CASES = [(SMALL, torch.float32, 0), (ODD, torch.float16, 3)]
CASES += [(Mamba2(2, 4, 16, 16, 4), torch.float32, 0), (Mamba2(1, 2, 20, 42, 6, False), torch.float16, 3)]
if ON_GPU:
    CASES += [
        (QWEN_27B, torch.bfloat16, 0),
        (GatedDeltaNet(1, 2, 192, 256, 2), torch.float16, 4),
        (GatedDeltaNet(1, 2, 128, 32, 4), torch.float32, 0),
        (NEMOTRON_30B, torch.bfloat16, 0),
        (Mamba2(2, 4, 128, 80, 4), torch.float32, 0),
        (Mamba2(1, 2, 256, 64, 4), torch.bfloat16, 0),
    ]
NUM_SLOTS, WRITTEN = 20, range(6)
DECODES = [
    PADDING,
    Seq(1, 0, 0),  # It follows padding whose target is its source.
    *(Seq(1, 1, 1), Seq(1, 1, 6), Seq(1, 6, 7), Seq(1, 7, NO_SLOT)),  # a chain that begins in place
    Seq(1, NO_SLOT, 8),
    *(Seq(1, 2, 9), Seq(1, 9, 10)),  # a chain that begins at a snapshot
    Seq(1, 2, 11),
]
PREFILLS = [
    Seq(2, 3, 3, ((1, 12),)),  # It is shorter than the convolution's history.
    Seq(101, 4, 4, ((1, 13), (33, 14), (100, 15))),
    Seq(64, 2, 16),
    Seq(35, NO_SLOT, 17, ((2, 18),)),
    Seq(3, 2, NO_SLOT),
]
STEPS = {
    "one decode": [Seq(1, 5, 5)],
    "decodes": [*DECODES, Seq(1, 3, 3), PADDING, PADDING],
    "mixed": [*DECODES, Seq(1, 5, 5), *PREFILLS],
}


def test_in_the_interpreter():
    run_interpreted(f"{__file__}::TestKernels")


test_in_the_interpreter.__test__ = not ON_GPU


def assert_close(result, expected, tolerance):
    errors = (result.float() - expected).flatten(1).norm(dim=1)
    sizes = expected.flatten(1).norm(dim=1)
    assert (errors <= tolerance * sizes).all(), (errors / sizes).nan_to_num(0, 1e9).max()


def check(run, projected, params, cache, batch, slack=1):
    """The slots that the step does not write must keep their bits, which are NaN if none was written."""
    tolerance = slack * TOLERANCES[projected.dtype]
    before = RecurrentCache(*(pool.to(torch.float32, copy=True) for pool in cache))
    expected = RecurrentCache(*(pool.clone() for pool in before))
    expected_output = run_layer(ReferenceKernels(), projected.float(), params, expected, batch)
    assert_close(run(projected, params, cache, batch), expected_output, tolerance)
    torch.testing.assert_close(cache.conv.float(), expected.conv, rtol=0, atol=0, equal_nan=True)
    kept = torch.isclose(expected.state, before.state, 0, 0, equal_nan=True).flatten(1).all(1)
    torch.testing.assert_close(cache.state[kept], before.state[kept], rtol=0, atol=0, equal_nan=True)
    assert_close(cache.state[~kept], expected.state[~kept], tolerance)


@pytest.fixture
def run():
    from backends.kernels.triton.launch import TritonKernels

    torch.manual_seed(0)
    if not ON_GPU:
        return partial(run_layer, TritonKernels(1, 227 * 1024))
    gpu = torch.cuda.get_device_properties(0)
    return partial(run_layer, TritonKernels(1, gpu.shared_memory_per_block_optin, gpu.major >= 9))


@pytest.mark.parametrize(("mixer", "dtype", "row_padding"), CASES, ids=describe)
class TestKernels:
    __test__ = ON_GPU or INTERPRETED

    @pytest.mark.parametrize("step", STEPS)
    def test_a_step(self, run, device, mixer, dtype, row_padding, step):
        batch = make_batch(STEPS[step], device)
        projected = make_projected(mixer, batch.step.num_tokens, dtype, device, row_padding)
        projected[[row for row, seq in enumerate(STEPS[step]) if seq.is_padding]] = torch.nan
        cache = make_cache(mixer, NUM_SLOTS, WRITTEN, dtype, device)
        check(run, projected, make_params(mixer, device), cache, batch)

    def test_repeated_keys_and_strong_decay(self, run, device, mixer, dtype, row_padding):
        heads, projected = mixer.num_value_heads, make_projected(mixer, 70, dtype, device, row_padding)
        keys = slice(0, 2 * mixer.num_key_heads * mixer.key_dim)
        projected[:, keys] = projected[0, keys].clone()
        if is_delta_net := isinstance(mixer, GatedDeltaNet):
            projected[:, -2 * heads : -heads] = 20  # Each token overwrites what its key held.
        projected[:, -heads:] = -10
        projected[[40, 45], -heads:] = 6e4 if is_delta_net else 200  # Mamba2's updates grow with this.
        batch = make_batch([Seq(70, 0, 0, ((39, 1),))], device)
        cache = make_cache(mixer, 2, [0], dtype, device)
        # A tile's updates cancel here, but their rounding errors add up.
        check(run, projected, make_params(mixer, device), cache, batch, slack=2)


@pytest.mark.gpu
@pytest.mark.parametrize("mixer", [QWEN_27B, NEMOTRON_30B], ids=describe)
class TestAtFullSize:
    __test__ = ON_GPU

    def test_a_long_prompt_beside_many_decodes(self, run, device, mixer):
        sequences = [*(Seq(1, slot, slot) for slot in range(128)), Seq(3000, 128, 128, ((1777, 129),))]
        cache = make_cache(mixer, 130, range(129), torch.bfloat16, device)
        projected = make_projected(mixer, 3128, torch.bfloat16, device)
        check(run, projected, make_params(mixer, device), cache, make_batch(sequences, device))

    def test_slots_past_two_to_the_31_elements(self, run, device, mixer):
        far = 2**31 // (mixer.num_value_heads * mixer.key_dim * mixer.value_dim) + 1
        if torch.cuda.mem_get_info()[0] < 10 * 2**30:
            pytest.skip("needs 10 GiB of free GPU memory")
        params, projected = (
            make_params(mixer, device),
            make_projected(mixer, 41, torch.bfloat16, device),
        )
        cache = make_cache(mixer, far + 2, [0, 1], torch.bfloat16, device)
        for pool in cache:
            pool[far:] = pool[:2]
        outputs = [
            run(
                projected,
                params,
                cache,
                make_batch([Seq(1, slot, slot), Seq(40, slot + 1, slot + 1)], device),
            )
            for slot in (0, far)
        ]
        assert torch.equal(*outputs) and all(torch.equal(pool[far:], pool[:2]) for pool in cache)

    def test_a_cuda_graph_follows_the_slots_of_each_replay(self, run, device, mixer):
        params, projected = (
            make_params(mixer, device),
            make_projected(mixer, 13, torch.bfloat16, device),
        )
        cache = make_cache(mixer, NUM_SLOTS, WRITTEN, torch.bfloat16, device)
        captured, graph = make_batch([PADDING] * 13, device), torch.cuda.CUDAGraph()
        run(projected, params, cache, captured)
        with torch.cuda.graph(graph):
            output = run(projected, params, cache, captured)

        def replay(projected, params, cache, batch):
            for static, values in zip(captured.device, batch.device, strict=True):
                static.copy_(values)
            graph.replay()
            return output

        for sequences in (STEPS["decodes"], [Seq(1, 5, 5), *[PADDING] * 12]):
            check(replay, projected, params, cache, make_batch(sequences, device))
