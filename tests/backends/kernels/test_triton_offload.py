"""The offloading kernels against their references, on the GPU or else in Triton's interpreter."""

import pytest
import torch

from backends.kernels.host_memory import host_buffer
from backends.kernels.offload import CachedLayer, CacheState, ReferenceOffloadOps
from backends.kernels.triton.linear import TritonLinearOps
from backends.kernels.triton.offload import TritonOffloadOps
from backends.layers.offload import ExpertCache, HostExperts
from tests.backends.kernels.test_triton_experts import HALF, ON_GPU, SHAPES, distinct_logits, random_experts
from tests.support.compiling import SHARED_MEMORY_BYTES, assert_all_fit, compile_only
from tests.support.interpreter import INTERPRETED, run_interpreted


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the GPU runs them")
def test_in_the_interpreter():
    run_interpreted(f"{__file__}::TestOffloadOps")


def new_state(num_keys, num_held, num_slots, device):
    tables = [
        torch.full(shape, -1, dtype=torch.int32) for shape in ([num_keys], [num_slots], [2, num_held], [1])
    ]
    totals = host_buffer(24, torch.device(device)).view(torch.int64)
    return CacheState(*(table.to(device) for table in (torch.zeros(num_keys), *tables)), totals)


def offloaded_layers(name, shape, device, count, layers_of_slots):
    """Returns resident experts for some layers, the same behind one cache, and that cache."""
    device = torch.device(device)
    layers = [random_experts(name, shape, HALF, device, divided=True) for _ in range(count)]
    hosted = [HostExperts.copy_of(layer.weights, device) for layer in layers]
    ops = TritonOffloadOps(hopper=device.type == "cuda" and torch.cuda.get_device_capability() >= (9, 0))
    cache = ExpertCache(hosted, layers_of_slots * layers[0].weights.num_held, device, ops)
    return layers, [layer._replace(weights=cache.weights(index)) for index, layer in enumerate(layers)], cache


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES)
def test_the_kernels_compile(monkeypatch, capability):
    compiled, ops = compile_only(monkeypatch, capability), TritonOffloadOps()
    state, ids = new_state(512, 512, 20000, "cpu"), torch.zeros(4, 8, dtype=torch.int32)
    for topk_ids in (ids, None):
        ops.assign_slots(state, CachedLayer(0, 0, 512, 1024), topk_ids, 0, True)
    ops.copy_rows(ids, ids[0], ids, ids[1], state.num_misses)
    ops.copy_rows(ids.bfloat16(), ids[0].long(), ids.bfloat16())
    assert len(compiled) == 4
    assert_all_fit(compiled, capability)


class TestOffloadOps:
    __test__ = ON_GPU or INTERPRETED

    @pytest.fixture
    def ops(self):
        torch.manual_seed(0)
        return TritonLinearOps(3, 99 * 1024, hopper=ON_GPU and torch.cuda.get_device_capability()[0] >= 9)

    @pytest.mark.parametrize(("num_held", "num_slots"), [(5, 11), (32, 70)] if ON_GPU else [(5, 11)])
    def test_slots_are_assigned_as_by_the_reference(self, device, num_held, num_slots):
        """Token counts are powers of two and steps are few, so that the scores are exact or far apart."""
        torch.manual_seed(0)
        layers = [CachedLayer(index * num_held, 2, num_held, 2**31 - 128) for index in range(4)]
        state, expected = (new_state(4 * num_held, num_held, num_slots, each) for each in (device, "cpu"))
        for tokens in (1, 4, 512, 2):
            for index, layer in enumerate(layers):
                topk_ids = torch.rand(tokens, num_held + 4).topk(3).indices.int()
                calls = [(layer, topk_ids)] + [
                    (ahead, None) for ahead in layers[index + 1 :][: tokens // 512]
                ]
                for target, ids in calls:
                    options = layer.first_key, tokens != 4
                    TritonOffloadOps().assign_slots(
                        state, target, ids if ids is None else ids.to(device), *options
                    )
                    ReferenceOffloadOps().assign_slots(expected, target, ids, *options)
                    torch.testing.assert_close(state, expected, check_device=False)

    @pytest.mark.parametrize("width", [7, 5000])
    def test_copy_rows(self, device, width):
        source = host_buffer(6 * width * 4, torch.device(device)).view(torch.int32).view(6, -1).random_()
        target = torch.zeros(5, width + 3, dtype=torch.int32, device=device)
        source_ids, target_ids, count = (
            torch.tensor(each).int().to(device) for each in ([5, 0, 2], [1, 4, 0], [2])
        )
        TritonOffloadOps().copy_rows(source, source_ids, target[:, :width], target_ids, count)
        expected = torch.zeros(5, width + 3, dtype=torch.int32)
        expected[[1, 4], :width] = source[[5, 0]]
        assert target.cpu().equal(expected)
        TritonOffloadOps().copy_rows(source, source_ids, target[:, :width])
        assert target[:3, :width].cpu().equal(source[[5, 0, 2]])

    @pytest.mark.parametrize(("name", "shape"), [("mxfp4", "gpt-oss"), ("int4 by 64, act-order", "shard")])
    def test_cached_experts_give_the_same_results(self, ops, device, name, shape):
        """On a GPU, the large step fetches the next layer on another stream."""
        count, top_k, hidden, *_ = SHAPES[shape]
        residents, offloaded, cache = offloaded_layers(name, shape, device, *((4, 2) if ON_GPU else (2, 1)))
        for tokens in (1, 16 * count // top_k + 1, 1) if ON_GPU else (1, 3):
            inputs = torch.randn(tokens, hidden).to(device, HALF)
            for resident, cached in zip(residents, offloaded, strict=True):
                logits = distinct_logits(tokens, count, HALF, device)
                result = ops.moe(inputs, logits, cached)
                cached.weights.cache.release()
                assert result.equal(ops.moe(inputs, logits, resident))
        assert cache.totals[1] > 0

    @pytest.mark.gpu
    @pytest.mark.parametrize("tokens", [1, 8])
    def test_a_cuda_graph_fetches_its_own_misses(self, ops, device, tokens):
        count, _, hidden, *_ = SHAPES["gpt-oss"]
        residents, offloaded, cache = offloaded_layers("mxfp4", "gpt-oss", device, 2, 1)
        inputs, logits = (
            torch.randn(tokens, hidden).to(device, HALF),
            distinct_logits(tokens, count, HALF, device),
        )
        ops.moe(inputs, logits, offloaded[0])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = [ops.moe(inputs, logits, layer) for layer in offloaded]
        for _ in range(10):
            logits.copy_(distinct_logits(tokens, count, HALF, device))
            graph.replay()
            for result, resident in zip(results, residents, strict=True):
                assert result.equal(ops.moe(inputs, logits, resident))
        assert cache.totals[1] > count
