"""The Triton matrix products against the float32 reference, on the GPU or else in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from backends.kernels.linear import ReferenceLinearOps
from loaders.models.shard import Span
from tests.support.interpreter import INTERPRETED, run_interpreted
from tests.support.matrix_cases import FLOAT_FORMATS, STORED_FORMATS, MatrixCase, gated, random_routing

ON_GPU = torch.cuda.is_available()
HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter has no bfloat16
TOLERANCES = {torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float32: 1e-5}
FORMATS = {**STORED_FORMATS, "int4 from floats": FLOAT_FORMATS["int4"], "dense": None}
REFERENCE = ReferenceLinearOps()

# Rows of each part, stored columns, and the shard's columns.
SHAPES = {
    "whole": ([4096, 1024, 1024], 4096, Span(0, 4096)) if ON_GPU else ([16, 8, 8], 1024, Span(0, 1024)),
    "shard": ([4096], 14336, Span(4800, 9600)) if ON_GPU else ([40], 576, Span(200, 392)),
    "odd": ([37, 5], 331, Span(0, 331)),
}
LINEAR_CASES = [
    ("dense", "shard", HALF),
    ("dense", "odd", torch.float32),
    ("int4", "whole", HALF),
    ("int4", "shard", torch.float16),
    ("int4 from floats", "odd", torch.float32),
    ("int4 by 32, no zeros", "odd", HALF),
    ("int4 by 64, act-order", "odd", HALF),
    ("int4 by 64, act-order", "shard", HALF),
    ("int8", "whole", HALF),
    ("int8 by 128, act-order", "shard", torch.float32),
    ("fp8", "shard", HALF),
    ("fp8 by 128", "odd", torch.float16),
]
# Experts, top-k, hidden size, intermediate size, the shard's range of it, and token counts.
MOE_SHAPES = {
    "few": (8, 2, 4096, 3584, Span(0, 3584), [1, 5, 100, 2304]),
    "many": (128, 8, 2048, 768, Span(0, 768), [1, 7, 300, 2304]),
    "shard": (3, 3, 136, 300, Span(110, 241), [1, 20]),
}
if not ON_GPU:
    MOE_SHAPES = {
        "few": (4, 2, 128, 64, Span(0, 64), [1, 5, 130]),
        "many": (12, 2, 32, 16, Span(0, 16), [3, 9]),
        "shard": (3, 3, 40, 300, Span(110, 141), [1, 7]),
    }
EXPERT_CASES = [
    ("dense", "few", HALF),
    ("dense", "many", HALF),
    ("dense", "shard", torch.float32),
    ("int4", "few", HALF),
    ("int4 by 64, act-order", "shard", torch.float16),
    ("int8", "shard", torch.float32),
    ("fp8 by 128", "many", HALF),
]


@pytest.mark.parametrize(
    "selected", ["shard and int8", pytest.param("not (shard and int8)", marks=pytest.mark.slow)]
)
def test_in_the_interpreter(selected):
    run_interpreted("-k", selected, f"{__file__}::TestLinearOps")


test_in_the_interpreter.__test__ = not ON_GPU


def assert_close(result, expected, roundings=1):
    assert result.shape == expected.shape and result.is_contiguous()
    errors = (result.float() - expected).norm(dim=1) / expected.norm(dim=1)
    assert (errors <= roundings * TOLERANCES[result.dtype]).all(), (len(result), errors.max())


def expert_matrices(name, shape, dtype, device):
    experts, _, hidden, stored_intermediate, intermediate, _ = MOE_SHAPES[shape]
    gate_up = MatrixCase(FORMATS[name], [intermediate.size] * 2, hidden, experts, device).read(dtype)
    return gate_up, MatrixCase(FORMATS[name], [hidden], stored_intermediate, experts, device).read(
        dtype, intermediate
    )


def reference_experts(inputs, topk_ids, topk_weights, matrices):
    float_matrices = [item.float() if isinstance(item, torch.Tensor) else item for item in matrices]
    return REFERENCE.experts(inputs.float(), topk_ids, topk_weights, *float_matrices, gated)


class TestLinearOps:
    __test__ = ON_GPU or INTERPRETED

    @pytest.fixture
    def ops(self):
        from backends.kernels.triton.linear import TritonLinearOps

        torch.manual_seed(0)
        if not ON_GPU:
            return TritonLinearOps(3, 99 * 1024)
        gpu = torch.cuda.get_device_properties(0)
        return TritonLinearOps(gpu.multi_processor_count, gpu.shared_memory_per_block_optin, gpu.major >= 9)

    @pytest.mark.parametrize(("name", "shape", "dtype"), LINEAR_CASES, ids=str)
    def test_linear(self, ops, device, name, shape, dtype):
        part_rows, stored_columns, columns = SHAPES[shape]
        matrix = MatrixCase(FORMATS[name], part_rows, stored_columns, device=device).read(dtype, columns)[0]
        bias = torch.randn(sum(part_rows)).to(device, dtype) if "int4" in name or shape == "odd" else None
        every_class = shape == "whole" and (ON_GPU or name == "int8")
        for count in [1, 3, 17, 40, 130, 300] if every_class else [1, 16, 257]:
            inputs = torch.randn(count, columns.size).to(device, dtype)
            result = ops.linear(inputs, matrix, bias)
            float_args = [part.float() if torch.is_tensor(part) else part for part in (inputs, matrix, bias)]
            assert_close(result, REFERENCE.linear(*float_args))
            if ON_GPU:
                assert ops.linear(inputs, matrix, bias).equal(result)

    @pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
    def test_gated(self, ops, device, activation):
        """No size is a whole number of tiles."""
        if ON_GPU and not ops.hopper:
            pytest.skip("needs Hopper's TMA")
        count, intermediate, columns = (1000, 5000, 1032) if ON_GPU else (260, 136, 72)
        inputs = torch.randn(count, columns).to(device, HALF)
        gate_up = (torch.randn(2 * intermediate, columns) / columns**0.5).to(device, HALF)
        expected = REFERENCE.gated(inputs.float(), gate_up.float(), activation)
        assert_close(ops.gated(inputs, gate_up, activation), expected)

    @pytest.mark.parametrize("count", [1, 30, 256] if ON_GPU else [1, 30])
    def test_dense(self, ops, device, count):
        """With 256 tokens on an H100, and with 30 in the interpreter, K is split in two."""
        rows, columns = 4096 if ON_GPU else 8 if count == 1 else 768, 8208
        inputs, matrix = (torch.randn(size, columns).to(device, HALF) for size in (count, rows))
        result = replace(ops, hopper=ops.hopper or not ON_GPU).linear(inputs, matrix)
        assert_close(result, inputs.float() @ matrix.float().T, roundings=2)

    @pytest.mark.parametrize(("name", "shape", "dtype"), EXPERT_CASES, ids=str)
    def test_experts(self, ops, device, name, shape, dtype):
        experts, top_k, hidden, *_, counts = MOE_SHAPES[shape]
        matrices = expert_matrices(name, shape, dtype, device)
        for count in counts:
            inputs = torch.randn(count, hidden).to(device, dtype)
            topk_ids, topk_weights = random_routing(count, experts, top_k, device)
            result = ops.experts(inputs, topk_ids, topk_weights, *matrices, gated)
            assert_close(result, reference_experts(inputs, topk_ids, topk_weights, matrices), roundings=2)

    @pytest.mark.filterwarnings("ignore:invalid value")
    @pytest.mark.parametrize("count", [3, 40])
    def test_padding_tokens_do_not_affect_other_tokens(self, ops, device, count):
        experts, top_k, hidden, *_ = MOE_SHAPES["many"]
        matrices = expert_matrices("fp8 by 128", "many", HALF, device)
        inputs = torch.randn(count, hidden).to(device, HALF)
        topk_ids, topk_weights = (
            tensor.repeat(count, 1) for tensor in random_routing(1, experts, top_k, device)
        )
        inputs[-2:], topk_weights[-2:], topk_ids[-2], topk_ids[-1] = torch.nan, torch.nan, -(2**40), 2**40
        result = ops.experts(inputs, topk_ids, topk_weights, *matrices, gated)
        assert_close(
            result[:-2],
            reference_experts(inputs[:-2], topk_ids[:-2], topk_weights[:-2], matrices),
            roundings=2,
        )

    @pytest.mark.parametrize(("count", "experts", "tile_size"), [(1, 3, 16), (64, 4, 16), (2500, 7, 128)])
    def test_each_pair_is_listed_once_in_a_tile_of_its_expert(self, device, count, experts, tile_size):
        from backends.kernels.triton.routing import sort_by_expert

        topk_ids = (experts * torch.rand(count, device=device) ** 4).long()
        tile_experts = torch.full((count // tile_size + experts,), 10**6, dtype=torch.int32, device=device)
        pairs = tile_experts.repeat(tile_size)
        sort_by_expert[(experts,)](topk_ids, pairs, tile_experts, count, experts, tile_size, 1024)
        listed = pairs != -1
        assert pairs[listed].tolist() == topk_ids.argsort(stable=True).tolist()
        assert tile_experts.repeat_interleave(tile_size)[listed].tolist() == topk_ids.sort().values.tolist()
        assert listed.view(-1, tile_size)[:, 0].equal(listed.view(-1, tile_size).any(1))

    @pytest.mark.gpu
    @pytest.mark.parametrize("name", ["dense", "int4"])
    def test_a_cuda_graph_replays_with_other_routing(self, ops, device, name):
        experts, top_k, hidden, *_ = MOE_SHAPES["few"]
        matrices = expert_matrices(name, "few", HALF, device)
        for count in (1, 5, 100):
            inputs = torch.randn(count, hidden).to(device, HALF)
            topk_ids, topk_weights = random_routing(count, experts, top_k, device)
            ops.experts(inputs, topk_ids, topk_weights, *matrices, gated)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                result = ops.experts(inputs, topk_ids, topk_weights, *matrices, gated)
            inputs.normal_()
            topk_ids[:], topk_weights[:] = random_routing(count, experts, top_k, device)
            graph.replay()
            assert_close(result, reference_experts(inputs, topk_ids, topk_weights, matrices), roundings=2)

    @pytest.mark.gpu
    def test_an_expert_beyond_two_billion_elements(self, ops, device):
        if torch.cuda.mem_get_info()[0] < 8 * 2**30:
            pytest.skip("needs 8 GiB")
        gate_up = torch.empty(130, 4096, 4096, dtype=HALF, device=device)
        down = gate_up.view(-1, 4096, 2048)[::2]
        gate_up[-1].normal_(std=1 / 64)
        inputs, topk_ids = torch.randn(3, 4096).to(device, HALF), torch.full((3, 1), 129, device=device)
        topk_weights = torch.ones(3, 1, device=device)
        expected = reference_experts(inputs, topk_ids * 0, topk_weights, (gate_up[-1:], down[-1:]))
        assert_close(ops.experts(inputs, topk_ids, topk_weights, gate_up, down, gated), expected, roundings=2)
