"""The EXL3 kernels against the reconstructed matrices, on the GPU or else in Triton's interpreter."""

import re

import pytest
import torch

from backends.kernels.interface import Experts, ExpertWeights
from backends.kernels.triton.linear import TritonLinearOps
from loaders.models.ffn import MLP, MoE, is_gated
from loaders.models.shard import Shard, Span
from loaders.models.weights import Linear, Part, Routing
from loaders.planner.matrix_memory import matmul_scratch_bytes
from tests.backends.kernels.test_scratch import peak_bytes
from tests.backends.kernels.test_triton_linear import HALF, ON_GPU, REFERENCE, assert_close
from tests.support.compiling import SHARED_MEMORY_BYTES, assert_all_fit, compile_only
from tests.support.exl3 import CODEBOOKS, load_random
from tests.support.interpreter import INTERPRETED, run_interpreted


@pytest.mark.parametrize("selected", ["3-mul1", pytest.param("not 3-mul1", marks=pytest.mark.slow)])
def test_in_the_interpreter(selected):
    run_interpreted("-k", selected, f"{__file__}::TestProducts")


test_in_the_interpreter.__test__ = not ON_GPU


def random_experts(folder, device, dtype, formats=((3, "mcg"), (4, "mul1")), activation="silu"):
    """Returns 2 of 4 experts, with channels that begin and end inside a block, packed and as floats."""
    routing, channels = Routing(Span(1, 3), 4, 2), Span(100, 150)
    names = "gu" if is_gated(activation) else "u"
    gate_up = Linear.of(72, *(Part(f"*.{name}", 200, (channels,)) for name in names))._replace(
        routing=routing
    )
    down = Linear((Part.whole("*.down", 72),), channels, 200, routing=routing)
    loaded = (
        load_random(folder, gate_up, formats[: len(names)], device),
        load_random(folder, down, formats[:1], device),
    )
    biases = [torch.randn(2, rows).to(device, dtype) for rows in (50 * len(names), 72)]
    packed = ExpertWeights(*(each[0] for each in loaded), 4, 1, *biases)
    floats = ExpertWeights(*(each[1][1:3] for each in loaded), 4, 1, *(bias.float() for bias in biases))
    return Experts(packed, activation, 2, True), Experts(floats, activation, 2, True)


class TestProducts:
    __test__ = ON_GPU or INTERPRETED

    @pytest.fixture
    def ops(self):
        torch.manual_seed(0)
        if not ON_GPU:
            return TritonLinearOps(8, 99 * 1024)
        gpu = torch.cuda.get_device_properties(0)
        return TritonLinearOps(gpu.multi_processor_count, gpu.shared_memory_per_block_optin, gpu.major >= 9)

    @pytest.mark.parametrize(
        ("bits", "codebook"), [(bits, CODEBOOKS[(bits + 2) % 3]) for bits in range(1, 9)]
    )
    def test_every_width(self, tmp_path, ops, device, bits, codebook):
        matrix, values, _ = load_random(
            tmp_path, Linear.of(128, Part.whole("a", 128)), [(bits, codebook)], device
        )
        inputs = torch.randn(2, 128).to(device, torch.float32 if bits == 2 else HALF)
        assert_close(ops.linear(inputs, matrix), inputs.float() @ values[0].T)

    def test_warps_that_take_different_numbers_of_blocks(self, tmp_path, ops, device):
        matrix, values, _ = load_random(tmp_path, Linear.of(640, Part.whole("a", 128)), [(4, "mcg")], device)
        inputs = torch.randn(3, 640).to(device, HALF)
        assert_close(ops.linear(inputs, matrix), inputs.float() @ values[0].T)

    @pytest.mark.parametrize(
        ("count", "columns"), [(9, Span(70, 1100)), (10, Span(0, 90)), *[(3, Span(70, 1100))] * ON_GPU]
    )
    def test_a_fused_shard_that_cuts_blocks(self, monkeypatch, tmp_path, ops, device, count, columns):
        """Each count takes another kernel. The NaNs would spoil the results if one read past its inputs."""
        monkeypatch.setattr("backends.kernels.triton.exl3.MAX_FUSED_ROWS", 9)
        parts = Part("a", 256, (Span(100, 140), Span(3, 9))), Part.whole("b", 50)
        matrix, values, _ = load_random(tmp_path, Linear(parts, columns, 1100), [(4, "mul1")] * 2, device)
        inputs = torch.full((count + 2, columns.size), torch.nan).to(device, HALF)[1:-1].normal_()
        bias = torch.randn(96).to(device, HALF)
        assert_close(ops.linear(inputs, matrix, bias), inputs.float() @ values[0].T + bias)

    @pytest.mark.parametrize("count", [1, 9, 300] if ON_GPU else [1, 3])
    @pytest.mark.parametrize("activation", ["silu", "relu2"])
    def test_experts(self, tmp_path, ops, device, count, activation):
        packed, floats = random_experts(tmp_path, device, HALF, activation=activation)
        inputs, logits = torch.randn(count, 72).to(device, HALF), torch.randn(count, 4).to(device, HALF)
        logits[:, 2] += 3
        logits[0, 0] += 6  # The shard does not hold this expert.
        expected = REFERENCE.moe(inputs.float(), logits, floats)
        assert_close(ops.moe(inputs, logits, packed), expected, roundings=2)


@pytest.mark.parametrize(
    ("capability", "bits", "dtype", "count"),
    [
        (86, 4, torch.bfloat16, 1),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (86, 8, torch.float16, 200),
                (90, 1, torch.bfloat16, 64),
                (90, 5, torch.bfloat16, 1),
                (120, 3, torch.bfloat16, 32),
            ]
        ),
    ],
    ids=str,
)
def test_the_kernels_compile(monkeypatch, tmp_path, capability, bits, dtype, count):
    compiled = compile_only(monkeypatch, capability)
    ops = TritonLinearOps(80, SHARED_MEMORY_BYTES[capability], capability >= 90)
    own = [(bits, CODEBOOKS[bits % 3])]
    ops.linear(
        torch.empty(count, 1024, dtype=dtype),
        load_random(tmp_path, Linear.of(1024, Part.whole("a", 8)), own)[0],
    )
    if capability == 120:
        experts, _ = random_experts(tmp_path, "cpu", dtype, own * 2)
        ops.moe(torch.empty(count, 72, dtype=dtype), torch.empty(count, 4, dtype=dtype), experts)
    assert_all_fit(compiled, capability)
    # The weights are decoded in the threads that multiply them.
    ptx = next(binary.asm["ptx"] for kernel, binary in compiled if kernel.__name__ == "trellis_gemm")
    loop = next(block for block in ptx.split("$L__BB") if "mma" in block and ".f16" in block)
    assert not re.search(r"st\.shared|stmatrix|shfl", loop)


@pytest.mark.parametrize("runs_triton", [False, True], ids=["reference", "triton"])
@pytest.mark.parametrize("ffn", [MLP(1024), MoE(2, 2, 1024)], ids=["one MLP", "experts"])
@pytest.mark.parametrize("tokens", [16, 300])
def test_the_planned_scratch_holds_and_is_tight(monkeypatch, tmp_path, runs_triton, ffn, tokens):
    monkeypatch.setattr("triton.JITFunction.run", lambda *_, **__: None)  # a kernel allocates nothing
    ops = TritonLinearOps(132, 227 * 1024) if runs_triton else REFERENCE
    weights = ffn.weights(256, Shard.empty())
    linears = [linear for role, linear in weights.items() if role != "router"]
    (gate_up, _, first), (down, _, second) = (
        load_random(tmp_path, linear, [(8, "mul1")] * len(linear.parts)) for linear in linears
    )
    inputs, logits = torch.zeros(tokens, 256), torch.zeros(tokens, 2)
    if isinstance(ffn, MoE):
        experts = Experts(ExpertWeights(gate_up, down, 2), "silu", 2, True)
        peak, elsewhere = peak_bytes(lambda: ops.moe(inputs, logits, experts)), 4 * tokens * 256
    else:
        peak, elsewhere = peak_bytes(lambda: ops.linear(inputs, gate_up)), 4 * tokens * 2048
    assert (
        peak <= elsewhere + matmul_scratch_bytes(weights, first + second, tokens, 4, runs_triton) <= 3 * peak
    )
