"""The Triton mixture of experts against the float32 reference, on the GPU or else in Triton's interpreter."""

import pytest
import torch

from backends.kernels.experts import route
from backends.kernels.interface import Experts, ExpertWeights, SharedExpert
from backends.kernels.triton import routing
from backends.kernels.triton.experts import ExpertOps
from backends.kernels.triton.hardware import LARGEST_SHARED_MEMORY_BYTES
from backends.kernels.triton.linear import TritonLinearOps
from loaders.models.ffn import Scoring, is_gated
from loaders.models.shard import Span
from tests.backends.kernels.test_triton_linear import (
    FORMATS,
    HALF,
    ON_GPU,
    REFERENCE,
    assert_close,
    in_float32,
)
from tests.support.interpreter import INTERPRETED, run_interpreted
from tests.support.matrix_cases import MatrixCase

# Experts, top-k, hidden size, intermediate size, the shard's range of it, and token counts.
SHAPES = {
    "few": (8, 2, 4096, 3584, Span(0, 3584), [1, 5, 100, 2304]),
    "many": (128, 8, 2048, 768, Span(0, 768), [1, 7, 300, 2304]),
    "shard": (3, 3, 136, 300, Span(110, 241), [1, 20]),
    "gpt-oss": (32, 4, 2880, 2880, Span(0, 2880), [1, 4, 30, 1100]),
    "narrow": (512, 10, 256, 704, Span(0, 704), [1, 6, 25, 300, 2304]),
    "no gate": (16, 6, 2688, 1856, Span(0, 1856), [1, 4, 300]),
}
if not ON_GPU:
    SHAPES = {
        "few": (4, 2, 128, 64, Span(0, 64), [1, 5, 270]),
        "many": (12, 2, 32, 16, Span(0, 16), [3, 9]),
        "shard": (3, 3, 40, 300, Span(110, 141), [1, 7]),
        "gpt-oss": (4, 2, 64, 32, Span(0, 32), [1, 5]),
        "narrow": (32, 2, 32, 16, Span(0, 16), [2, 9]),
        "no gate": (4, 2, 64, 48, Span(0, 48), [1, 5]),
    }
SHAPES["odd blocks"] = (4, 1, 448, 320, Span(0, 320), [])
WHOLE_CASES = [
    ("dense", "few", HALF),
    ("dense", "many", HALF),
    ("dense", "shard", torch.float32),
    ("int4", "few", HALF),
    ("int4 by 64, act-order", "shard", torch.float16),
    ("int8", "shard", torch.float32),
    ("fp8 by 128", "many", HALF),
    ("nvfp4", "many", HALF),
    ("nvfp4", "no gate", HALF),
]
# These have biases and a shared expert, and the shard holds neither the first expert nor the last.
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
    run_interpreted("-k", selected, f"{__file__}::TestExperts")


test_in_the_interpreter.__test__ = not ON_GPU


def random_experts(name, shape, dtype, device, divided=False):
    count, top_k, hidden, stored_intermediate, intermediate, _ = SHAPES[shape]
    held, weight_format = Span(1, count - 1) if divided else Span(0, count), FORMATS[name]
    activation = {"gpt-oss": "clamped_swiglu", "no gate": "relu2"}.get(shape, "silu")
    gate_up = MatrixCase(
        weight_format, [intermediate.size] * (1 + is_gated(activation)), hidden, count, device
    )
    down_format = weight_format[:1] if isinstance(weight_format, list) else weight_format
    down = MatrixCase(down_format, [hidden], stored_intermediate, count, device)
    stacks = gate_up.read(dtype, held=held), down.read(dtype, intermediate, held)
    biases = [torch.randn(stack.shape[:2]).to(device, dtype) for stack in stacks if divided]
    scales = 1 + torch.rand(count, device=device) if divided else None
    return Experts(ExpertWeights(*stacks, count, held.start, *biases), activation, top_k, divided, scales)


def distinct_logits(tokens, experts, dtype, device):
    """They are distinct in 16 bits too, since torch does not say which of equal ones it takes."""
    return ((torch.rand(tokens, experts).argsort(1) - 256) / 64).to(device, dtype)


def reference_moe(inputs, logits, experts, shared=None):
    experts = experts._replace(weights=ExpertWeights(*map(in_float32, experts.weights)))
    return REFERENCE.moe(inputs.float(), logits, experts, shared and SharedExpert(*map(in_float32, shared)))


def poisoned(like, *shape, **options):
    """Stands in for `new_empty`, so that a read of memory that no kernel wrote shows in the result."""
    tensor = like.new_zeros(*shape, **options)
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 10**6)


def triton_route(logits, experts):
    topk_ids = torch.empty(len(logits), experts.top_k, dtype=torch.int32, device=logits.device)
    topk_weights, router = topk_ids.float(), routing.router_constants(logits.shape[1], experts)
    tensors = logits, experts.correction_bias, experts.expert_scales, topk_ids, topk_weights
    routing.route[(len(logits),)](*tensors, router, num_warps=1)
    return topk_weights, topk_ids


class TestExperts:
    __test__ = ON_GPU or INTERPRETED

    @pytest.fixture
    def ops(self, monkeypatch):
        torch.manual_seed(0)
        if not ON_GPU:  # "narrow" routes before its GEMVs, as its full size does.
            monkeypatch.setattr("backends.kernels.triton.experts._MIN_ROUTING_STEPS", 64)
            return TritonLinearOps(3, 99 * 1024)
        gpu = torch.cuda.get_device_properties(0)
        return TritonLinearOps(gpu.multi_processor_count, gpu.shared_memory_per_block_optin, gpu.major >= 9)

    @pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
    @pytest.mark.parametrize(
        ("count", "top_k", "renormalize", "scaled", "scoring"),
        [
            (3, 3, False, True, Scoring()),
            (32, 4, True, False, Scoring()),
            (60, 4, False, False, Scoring()),
            (512, 10, True, True, Scoring()),
            (128, 4, True, False, Scoring("softmax", 4, 1, 1.5)),
            (160, 8, False, False, Scoring("sigmoid", soft_cap=3.0)),
            (256, 8, True, False, Scoring("sigmoid", 8, 4, 2.5)),
            (60, 6, True, True, Scoring("sigmoid", 6, 2)),
        ],
    )
    def test_route(self, device, dtype, count, top_k, renormalize, scaled, scoring):
        logits = distinct_logits(5, count, dtype, device)
        scales = torch.rand(count, device=device) if scaled else None
        bias = -torch.rand(count, device=device) / 4 if scoring.function == "sigmoid" else None
        experts = Experts(None, "silu", top_k, renormalize, scales, scoring, bias)
        topk_weights, topk_ids = triton_route(logits, experts)
        expected_weights, expected_ids = route(logits, experts)
        assert topk_ids.tolist() == expected_ids.tolist()
        torch.testing.assert_close(topk_weights, expected_weights)

    @pytest.mark.filterwarnings("ignore::RuntimeWarning")
    @pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
    def test_ties_and_broken_logits_give_distinct_experts(self, device, dtype):
        logits = torch.tensor([0, 0, torch.nan, -torch.nan, torch.inf, -torch.inf])[:, None].repeat(1, 9)
        logits[1, 3] = 1000  # The other probabilities underflow.
        logits, experts = logits.to(device, dtype), Experts(None, "silu", 3, True)
        topk_weights, topk_ids = triton_route(logits, experts)
        assert topk_ids[:2].tolist() == [[0, 1, 2], [3, 0, 1]]
        torch.testing.assert_close(topk_weights[:2].cpu(), torch.tensor([[1 / 3] * 3, [1, 0, 0]]))
        assert topk_weights[2:].isnan().all()
        grouped_weights, grouped_ids = triton_route(
            logits, experts._replace(scoring=Scoring("sigmoid", 3, 2))
        )
        assert grouped_ids[:2].tolist() == [[0, 1, 2], [3, 0, 1]] and not grouped_weights[-1].any()
        assert all(len(set(ids) & set(range(9))) == 3 for ids in topk_ids.tolist() + grouped_ids.tolist())

    @pytest.mark.parametrize(
        ("tokens", "count", "held", "tile_size"),
        [
            (1, 3, Span(0, 3), 16),
            (32, 4, Span(0, 4), 16),
            (900, 7, Span(0, 7), 128),
            (500, 7, Span(2, 5), 16),
        ],
        ids=str,
    )
    def test_each_pair_is_listed_once_in_a_tile_of_its_expert(self, device, tokens, count, held, tile_size):
        topk_ids = (
            (torch.rand(tokens, count) * torch.arange(count)).topk(3).indices.flatten().int().to(device)
        )
        tiles = poisoned(topk_ids, len(topk_ids) // tile_size + held.size, 2)
        pairs = poisoned(topk_ids, len(tiles), tile_size)
        router = routing.router_constants(count, Experts(None, "silu", 3, True))
        routing.sort_pairs[(held.size,)](topk_ids, pairs, tiles, tokens, held.start, tile_size, router, 128)
        listed = torch.arange(tile_size, device=device) < tiles[:, 1:]
        sorted_ids, order = topk_ids.sort(stable=True)
        is_held = (sorted_ids >= held.start) & (sorted_ids < held.stop)
        assert pairs[listed].tolist() == order[is_held].tolist()
        assert (held.start + tiles[:, :1].expand_as(pairs)[listed]).tolist() == sorted_ids[is_held].tolist()

    @pytest.mark.parametrize(
        ("name", "shape", "dtype", "divided"),
        [(*case, False) for case in WHOLE_CASES] + [(*case, True) for case in DIVIDED_CASES],
        ids=str,
    )
    def test_moe(self, monkeypatch, ops, device, name, shape, dtype, divided):
        count, _, hidden, *_, token_counts = SHAPES[shape]
        experts = random_experts(name, shape, dtype, device, divided)
        gate = (torch.randn(1, hidden) / hidden**0.5).to(device, dtype)
        monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
        for tokens in token_counts:
            inputs = torch.randn(tokens, hidden).to(device, dtype)
            shared = SharedExpert(torch.randn_like(inputs), gate) if divided else None
            operands = inputs, distinct_logits(tokens, count, dtype, device), experts, shared
            assert_close(ops.moe(*operands), reference_moe(*operands), roundings=2)

    @pytest.mark.parametrize("shape", ["gpt-oss", "odd blocks"])
    def test_tiles_of_mxfp4(self, monkeypatch, ops, device, shape):
        """The experts get from a few pairs to several tiles, and their rows end inside a tile."""
        if ON_GPU and ops.shared_memory_bytes < LARGEST_SHARED_MEMORY_BYTES:
            pytest.skip("needs the shared memory of an H100")
        monkeypatch.setattr(ExpertOps, "_tuning", lambda *_: "mxfp4")
        monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
        count, top_k, hidden, *_ = SHAPES[shape]
        experts = random_experts("mxfp4", shape, HALF, device, divided=True)
        for pairs_per_expert in (3, 10, 200):
            tokens = pairs_per_expert * count // top_k
            inputs = torch.randn(tokens, hidden).to(device, HALF)
            logits = distinct_logits(tokens, count, HALF, device)
            logits[: tokens // 2, 1] = 0
            operands = inputs, logits, experts
            assert_close(ops.moe(*operands), reference_moe(*operands), roundings=2)

    @pytest.mark.parametrize("num_groups", [1, 2])
    def test_sigmoid_routing_with_an_ungated_shared_expert(self, ops, device, num_groups):
        count, _, hidden, *_, token_counts = SHAPES["many"]
        experts = random_experts("dense", "many", HALF, device, divided=True)._replace(
            scoring=Scoring("sigmoid", num_groups, 1, 2.5),
            correction_bias=torch.rand(count, device=device) / 8,
        )
        for tokens in (1, token_counts[-1]):
            inputs = torch.randn(tokens, hidden).to(device, HALF)
            logits = distinct_logits(tokens, count, HALF, device)
            operands = inputs, logits, experts, SharedExpert(torch.randn_like(inputs), None)
            assert_close(ops.moe(*operands), reference_moe(*operands), roundings=2)

    @pytest.mark.parametrize("tokens", [0, 2])
    def test_a_shard_without_experts_adds_only_its_shared_expert(self, ops, device, tokens):
        inputs, empty = torch.randn(tokens, 8, device=device), torch.empty(0, 8, 8, device=device)
        experts = Experts(ExpertWeights(empty, empty[..., :4], 3), "silu", 2, True)
        operands = inputs, inputs[:, :3], experts, SharedExpert(2 * inputs, torch.randn(1, 8, device=device))
        assert_close(ops.moe(*operands), reference_moe(*operands))

    @pytest.mark.filterwarnings("ignore::RuntimeWarning")
    @pytest.mark.parametrize("tokens", [3, 40])
    def test_padding_tokens_do_not_affect_other_tokens(self, ops, device, tokens):
        count, _, hidden, *_ = SHAPES["many"]
        experts = random_experts("fp8 by 128", "many", HALF, device)
        inputs = torch.randn(tokens, hidden).to(device, HALF)
        logits = distinct_logits(1, count, HALF, device).repeat(tokens, 1)
        inputs[-2:], logits[-1] = torch.nan, torch.nan
        expected = reference_moe(inputs[:-2], logits[:-2], experts)
        assert_close(ops.moe(inputs, logits, experts)[:-2], expected, roundings=2)

    @pytest.mark.gpu
    @pytest.mark.parametrize("name", ["dense", "int4", "mxfp4"])
    def test_a_cuda_graph_replays_with_other_routing(self, ops, device, name):
        """On Hopper, each of these kernels starts before the one before it has ended."""
        count, _, hidden, *_ = SHAPES["few"]
        experts = random_experts(name, "few", HALF, device, divided=True)
        router = (torch.randn(count, hidden) / hidden**0.5).to(device, HALF)

        def forward(inputs):
            logits = ops.linear(inputs, router)
            return logits, ops.moe(inputs, logits, experts)

        for tokens in (1, 5, 100):
            forward(inputs := torch.randn(tokens, hidden).to(device, HALF))
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                logits, result = forward(inputs)
            for _ in range(3):
                inputs.normal_()
                graph.replay()
                untied = logits.sort().values.diff().ne(0).all(1)
                assert_close(result[untied], reference_moe(inputs, logits, experts)[untied], roundings=2)

    @pytest.mark.gpu
    def test_an_expert_beyond_two_billion_elements(self, ops, device):
        if torch.cuda.mem_get_info()[0] < 8 * 2**30:
            pytest.skip("needs 8 GiB")
        gate_up = torch.empty(130, 4096, 4096, dtype=HALF, device=device)
        down = gate_up.view(-1, 4096, 2048)[::2]
        gate_up[-1].normal_(std=1 / 64)
        experts = Experts(ExpertWeights(gate_up, down, 130), "silu", 1, True)
        last = experts._replace(weights=ExpertWeights(gate_up[-1:], down[-1:], 130, 129))
        for tokens in (3, 40):  # the GEMV, and the grouped GEMM
            inputs = torch.randn(tokens, 4096).to(device, HALF)
            logits = torch.arange(130).repeat(tokens, 1).to(device, HALF)
            assert_close(ops.moe(inputs, logits, experts), reference_moe(inputs, logits, last), roundings=2)
