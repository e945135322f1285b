"""The Triton matrix products against the float32 reference, on the GPU or else in Triton's interpreter."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from backends.kernels.interface import ExpertWeights
from backends.kernels.linear import ReferenceLinearOps
from backends.quantization.packed import MixedMatrix
from loaders.models.shard import Span
from tests.support.interpreter import INTERPRETED, run_interpreted
from tests.support.matrix_cases import FLOAT_FORMATS, STORED_FORMATS, MatrixCase, gated, random_routing

ON_GPU = torch.cuda.is_available()
HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter has no bfloat16
TOLERANCES = {torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float32: 1e-5}
FORMATS = {**STORED_FORMATS, "int4 from floats": FLOAT_FORMATS["int4"], "dense": None}
FORMATS |= {"mixed": [FORMATS["fp8 by 128"], None], "fp4 and dense": [FORMATS["nvfp4"], None]}
REFERENCE = ReferenceLinearOps()

# Rows of each part, stored columns, and the shard's columns.
SHAPES = {
    "whole": ([4096, 1024, 1024], 4096, Span(0, 4096)) if ON_GPU else ([16, 8, 8], 1024, Span(0, 1024)),
    "shard": ([4096], 14336, Span(4800, 9600)) if ON_GPU else ([40], 576, Span(200, 392)),
    "odd": ([37, 5], 331, Span(0, 331)),
    "gpt-oss": ([2880, 2880] if ON_GPU else [9, 4], 2880, Span(0, 2880)),
    "group edges": ([37, 5], 704, Span(96, 416)),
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
    ("mxfp4", "gpt-oss", HALF),
    ("mxfp4", "group edges", torch.float32),
    ("mxfp4", "odd", torch.float16),
    ("nvfp4", "whole" if ON_GPU else "odd", HALF),
    ("nvfp4", "group edges", torch.float16),
    ("nvfp4", "shard", torch.float32),
    ("mixed", "odd", HALF),
]
# Experts, top-k, hidden size, intermediate size, the shard's range of it, and token counts.
MOE_SHAPES = {
    "few": (8, 2, 4096, 3584, Span(0, 3584), [1, 5, 100, 2304]),
    "many": (128, 8, 2048, 768, Span(0, 768), [1, 7, 300, 2304]),
    "shard": (3, 3, 136, 300, Span(110, 241), [1, 20]),
    "gpt-oss": (32, 4, 2880, 2880, Span(0, 2880), [1, 4, 30, 1100]),
    "narrow": (512, 10, 256, 704, Span(0, 704), [1, 6, 25, 300, 2304]),
}
if not ON_GPU:
    MOE_SHAPES = {
        "few": (4, 2, 128, 64, Span(0, 64), [1, 5, 130]),
        "many": (12, 2, 32, 16, Span(0, 16), [3, 9]),
        "shard": (3, 3, 40, 300, Span(110, 141), [1, 7]),
        "gpt-oss": (4, 2, 64, 32, Span(0, 32), [1, 5]),
        "narrow": (32, 2, 32, 16, Span(0, 16), [2, 9]),
    }
EXPERT_CASES = [
    ("dense", "few", HALF),
    ("dense", "many", HALF),
    ("dense", "shard", torch.float32),
    ("int4", "few", HALF),
    ("int4 by 64, act-order", "shard", torch.float16),
    ("int8", "shard", torch.float32),
    ("fp8 by 128", "many", HALF),
    ("nvfp4", "many", HALF),
]
# These have biases, and the shard holds neither the first expert nor the last.
DIVIDED_CASES = [
    ("mxfp4", "gpt-oss", HALF),
    ("dense", "narrow", HALF),
    ("int4 by 64, act-order", "shard", torch.float32),
    ("fp4 and dense", "shard", HALF),
]


@pytest.mark.parametrize(
    "selected", ["shard and int8", pytest.param("not (shard and int8)", marks=pytest.mark.slow)]
)
def test_in_the_interpreter(selected):
    run_interpreted("-k", selected, f"{__file__}::TestLinearOps")


test_in_the_interpreter.__test__ = not ON_GPU


def assert_close(result, expected, roundings=1):
    assert result.shape == expected.shape and result.is_contiguous()
    errors = (result.float() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    assert (errors <= roundings * TOLERANCES[result.dtype]).all(), (len(result), errors.max())


def expert_weights(name, shape, dtype, device, divided=False):
    experts, _, hidden, stored_intermediate, intermediate, _ = MOE_SHAPES[shape]
    held = Span(1, experts - 1) if divided else Span(0, experts)
    gate_up = MatrixCase(FORMATS[name], [intermediate.size] * 2, hidden, experts, device)
    down = MatrixCase(FORMATS[name], [hidden // 2] * 2, stored_intermediate, experts, device)
    stacks = gate_up.read(dtype, held=held), down.read(dtype, intermediate, held)
    biases = [torch.randn(stack.shape[:2]).to(device, dtype) for stack in stacks if divided]
    return ExpertWeights(*stacks, experts, held.start, *biases)


def poisoned(like, *shape, **options):
    """Stands in for `new_empty`, so that a read of memory that no kernel wrote shows in the result."""
    tensor = like.new_zeros(*shape, **options)
    return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor


def in_float32(item):
    if isinstance(item, MixedMatrix):
        return MixedMatrix(tuple(map(in_float32, item.segments)))
    return item.float() if torch.is_tensor(item) else item


def reference_experts(inputs, topk_ids, topk_weights, weights):
    weights = ExpertWeights(*map(in_float32, weights))
    return REFERENCE.experts(inputs.float(), topk_ids, topk_weights, weights, gated)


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
            assert_close(result, REFERENCE.linear(*map(in_float32, (inputs, matrix, bias))))
            if ON_GPU:
                assert ops.linear(inputs, matrix, bias).equal(result)

    @pytest.mark.parametrize(("name", "lowest", "highest"), [("mxfp4", 107, 127), ("nvfp4", 0, 255)])
    def test_every_fp4_code_and_scale_is_decoded_exactly(self, ops, device, name, lowest, highest):
        """Each input row has a single 1, so each result is one weight, which the dtype holds exactly."""
        case = MatrixCase(FORMATS[name], [64], 64, device=device)
        stored = case.reader.tensors["0.0.weight"]
        scale_bytes = lowest + torch.arange(stored.scales[3:].numel()) % (highest + 1 - lowest)
        stored.scales[3:] = scale_bytes.where(scale_bytes & 127 != 127, 0 if lowest == 0 else 127).view(
            64, -1
        )
        if stored.global_scale is not None:
            stored.global_scale.fill_(0.5)
        matrix, values = case.read(HALF)[0], case.values()[0]
        for columns in ([0], [37], [63], list(range(64)), list(range(64)) * 5):
            inputs = torch.eye(64)[columns].to(device, HALF)
            assert ops.linear(inputs, matrix).float().equal(values.T[columns])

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

    @pytest.mark.parametrize(
        ("experts", "top_k", "renormalize", "scaled"),
        [(3, 3, False, True), (32, 4, True, False), (60, 4, False, False), (512, 10, True, True)],
    )
    def test_route(self, ops, device, experts, top_k, renormalize, scaled):
        """The logits are distinct, since torch does not say which of equal ones it takes."""
        logits = ((torch.rand(5, experts).argsort(1) - 256) / 64).to(device, HALF)
        scales = 1 + torch.rand(experts, device=device) if scaled else None
        topk_weights, topk_ids = ops.route(logits, top_k, renormalize, scales)
        expected_weights, expected_ids = REFERENCE.route(logits, top_k, renormalize, scales)
        assert topk_ids.dtype == torch.int64 and topk_ids.equal(expected_ids)
        torch.testing.assert_close(topk_weights, expected_weights)

    @pytest.mark.filterwarnings("ignore:invalid value", "ignore:All-NaN")
    def test_ties_and_broken_logits_give_distinct_experts(self, ops, device):
        logits = torch.tensor([0, 0, torch.nan, torch.inf, -torch.inf])[:, None].repeat(1, 5).to(device, HALF)
        logits[1, 3] = 1000  # The other probabilities underflow.
        topk_weights, topk_ids = ops.route(logits, 3, True)
        assert topk_ids[:2].tolist() == [[0, 1, 2], [3, 0, 1]]
        assert all(len(set(ids) & set(range(5))) == 3 for ids in topk_ids.tolist())
        torch.testing.assert_close(topk_weights[:2].cpu(), torch.tensor([[1 / 3] * 3, [1, 0, 0]]))
        assert topk_weights[2:].isnan().all()

    @pytest.mark.parametrize(
        ("name", "shape", "dtype", "divided"),
        [(*case, False) for case in EXPERT_CASES] + [(*case, True) for case in DIVIDED_CASES],
        ids=str,
    )
    def test_experts(self, monkeypatch, ops, device, name, shape, dtype, divided):
        experts, top_k, hidden, *_, counts = MOE_SHAPES[shape]
        weights = expert_weights(name, shape, dtype, device, divided)
        monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
        for count in counts:
            inputs = torch.randn(count, hidden).to(device, dtype)
            topk_ids, topk_weights = random_routing(count, experts, top_k, device)
            result = ops.experts(inputs, topk_ids, topk_weights, weights, gated)
            assert_close(result, reference_experts(inputs, topk_ids, topk_weights, weights), roundings=2)

    @pytest.mark.filterwarnings("ignore:invalid value")
    @pytest.mark.parametrize("count", [3, 40])
    def test_padding_tokens_do_not_affect_other_tokens(self, ops, device, count):
        experts, top_k, hidden, *_ = MOE_SHAPES["many"]
        weights = expert_weights("fp8 by 128", "many", HALF, device)
        inputs = torch.randn(count, hidden).to(device, HALF)
        topk_ids, topk_weights = (
            tensor.repeat(count, 1) for tensor in random_routing(1, experts, top_k, device)
        )
        inputs[-2:], topk_weights[-2:], topk_ids[-2], topk_ids[-1] = torch.nan, torch.nan, -(2**40), 2**40
        result = ops.experts(inputs, topk_ids, topk_weights, weights, gated)
        assert_close(
            result[:-2],
            reference_experts(inputs[:-2], topk_ids[:-2], topk_weights[:-2], weights),
            roundings=2,
        )

    @pytest.mark.parametrize(
        ("count", "experts", "held", "tile_size"),
        [
            (1, 3, Span(0, 3), 16),
            (64, 4, Span(0, 4), 16),
            (2500, 7, Span(0, 7), 128),
            (1500, 7, Span(2, 5), 16),
        ],
        ids=str,
    )
    def test_each_pair_is_listed_once_in_a_tile_of_its_expert(self, device, count, experts, held, tile_size):
        from backends.kernels.triton.routing import sort_by_expert

        topk_ids = (experts * torch.rand(count, device=device) ** 4).long()
        tile_experts = torch.full((count // tile_size + held.size,), 10**6, dtype=torch.int32, device=device)
        pairs = tile_experts.repeat(tile_size)
        sort_by_expert[(held.size,)](topk_ids, pairs, tile_experts, count, held.start, tile_size, 1024)
        listed, (sorted_ids, order) = pairs != -1, topk_ids.sort(stable=True)
        is_held = (sorted_ids >= held.start) & (sorted_ids < held.stop)
        assert pairs[listed].tolist() == order[is_held].tolist()
        listed_ids = held.start + tile_experts.repeat_interleave(tile_size)[listed]
        assert listed_ids.tolist() == sorted_ids[is_held].tolist()
        assert listed.view(-1, tile_size)[:, 0].equal(listed.view(-1, tile_size).any(1))

    @pytest.mark.gpu
    @pytest.mark.parametrize("name", ["dense", "int4", "mxfp4"])
    def test_a_cuda_graph_replays_with_other_routing(self, ops, device, name):
        """For one token on Hopper, each of these kernels starts before the one before it has ended."""
        from backends.kernels.triton.launch import TritonKernels

        experts, top_k, hidden, *_ = MOE_SHAPES["few"]
        weights = expert_weights(name, "few", HALF, device, divided=True)
        router = (torch.randn(experts, hidden) / hidden**0.5).to(device, HALF)
        kernels = TritonKernels(ops.num_sms, ops.shared_memory_bytes, ops.hopper)

        def forward(inputs):
            topk_weights, topk_ids = ops.route(ops.linear(inputs, router), top_k, True)
            activate = partial(kernels.act_and_mul, activation="silu")
            return topk_ids, topk_weights, ops.experts(inputs, topk_ids, topk_weights, weights, activate)

        for count in (1, 5, 100):
            forward(inputs := torch.randn(count, hidden).to(device, HALF))
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                topk_ids, topk_weights, result = forward(inputs)
            for _ in range(3):
                inputs.normal_()
                graph.replay()
                assert_close(result, reference_experts(inputs, topk_ids, topk_weights, weights), roundings=2)

    @pytest.mark.gpu
    def test_an_expert_beyond_two_billion_elements(self, ops, device):
        if torch.cuda.mem_get_info()[0] < 8 * 2**30:
            pytest.skip("needs 8 GiB")
        gate_up = torch.empty(130, 4096, 4096, dtype=HALF, device=device)
        down = gate_up.view(-1, 4096, 2048)[::2]
        gate_up[-1].normal_(std=1 / 64)
        last = ExpertWeights(gate_up[-1:], down[-1:], 130, 129)
        for count in (3, 40):  # the GEMV, and the grouped GEMM
            inputs = torch.randn(count, 4096).to(device, HALF)
            routes = torch.full((count, 1), 129, device=device), torch.ones(count, 1, device=device)
            result = ops.experts(inputs, *routes, ExpertWeights(gate_up, down, 130), gated)
            assert_close(result, reference_experts(inputs, *routes, last), roundings=2)
