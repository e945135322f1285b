"""The FP8 kernels against the simulation in torch, on the GPU or else in Triton's interpreter."""

import pytest
import torch

from backends.kernels.fp8 import SimulatedFp8LinearOps
from backends.kernels.interface import Norm
from backends.kernels.linear import ReferenceLinearOps
from backends.kernels.reference import ReferenceKernels, quantize_activations
from backends.protocol.requests import Request
from loaders.checkpoint.config_file import read_model_spec
from loaders.checkpoint.lora_folder import read_lora
from loaders.models.shard import Span
from loaders.settings.model import LoraChoice
from tests.support.adapters import save_adapter
from tests.support.engine import GREEDY, generate, load
from tests.support.families import FAMILIES, save_model
from tests.support.interpreter import INTERPRETED, run_interpreted
from tests.support.matrix_cases import STORED_FORMATS, MatrixCase

ON_GPU = torch.cuda.is_available()
HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter has no bfloat16
# Quantizing the inputs changes a product by 2.6%. Hopper's tensor cores sum with about 14 bits.
TOLERANCE = 1e-2 if ON_GPU else 1e-3
FORMATS = {name: STORED_FORMATS[name] for name in ("fp8", "fp8 by 128")}
FORMATS["mixed"] = [FORMATS["fp8"], None]
# Rows of each part, stored columns, and the shard's columns.
SHAPES = {
    "whole": ([3072, 3072], 4096, Span(0, 4096)) if ON_GPU else ([40, 40], 1024, Span(0, 1024)),
    "shard": ([2048, 2048], 14336, Span(4864, 14336)) if ON_GPU else ([24, 24], 640, Span(256, 640)),
    "odd": ([37, 37], 331, Span(0, 331)),
}
TOKEN_COUNTS = (1, 2, 17, 40, 100, 250, 500, 1100, 2100) if ON_GPU else (1, 3, 260)
SIMULATION = SimulatedFp8LinearOps()


@pytest.mark.slow
def test_in_the_interpreter():
    run_interpreted(f"{__file__}::TestKernels")


test_in_the_interpreter.__test__ = not ON_GPU


def row_errors(result, expected):
    assert result.shape == expected.shape and result.dtype == expected.dtype
    return (result.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1).clamp(min=1e-30)


def random_inputs(tokens, columns, device, dtype):
    """The tokens differ in size, so that a token with another's scale stands out."""
    return (torch.randn(tokens, columns, device=device) * 4 ** torch.rand(tokens, 1, device=device)).to(dtype)


def test_the_simulation_quantizes_batches_but_not_one_token():
    matrix = MatrixCase(FORMATS["fp8"], [256], 200).read(torch.float32)[0]
    inputs = random_inputs(8, 200, "cpu", torch.float32) * torch.logspace(-12, 12, 8)[:, None]
    exact = ReferenceLinearOps().linear(inputs, matrix)
    errors = row_errors(SIMULATION.linear(inputs, matrix), exact)
    assert ((errors > 0.015) & (errors < 0.04)).all()
    assert row_errors(SIMULATION.linear(inputs[:1], matrix), exact[:1]) < 1e-6


class UnfusedSimulation(SimulatedFp8LinearOps):
    def quantizes_inputs(self, num_tokens, matrix):
        return False


@pytest.mark.parametrize(
    ("model_type", "with_lora"),
    [
        ("llama", False),
        ("llama", True),
        ("cohere", False),
        ("gemma4_text", False),
        ("qwen3_5_moe_text", False),
        ("nemotron_h", False),
    ],
)
def test_the_layers_give_the_same_result_wherever_they_quantize(tmp_path, model_type, with_lora):
    """The prompt takes three steps. The last finishes only one of its two tokens."""
    folder, adapters = save_model(tmp_path / "model", model_type, **FAMILIES[model_type]), ()
    if with_lora:
        saved = save_adapter(folder, tmp_path / "adapter", 0)
        adapters = (read_lora(saved, LoraChoice(name="adapter"), read_model_spec(folder)),)
    model, _ = load(folder, adapters=adapters, quantization="fp8")
    request, logprobs = Request(list(range(3, 13)), 2, GREEDY, top_logprobs=0), []
    for model.ops in (SIMULATION, UnfusedSimulation(), ReferenceLinearOps()):
        (outputs,), _ = generate(model, [request], chunk_size=4, adapters=adapters)
        logprobs.append([output.logprobs.chosen for output in outputs])
    fused, unfused, unquantized = logprobs
    assert fused == unfused != unquantized


class TestKernels:
    __test__ = INTERPRETED or (ON_GPU and torch.cuda.get_device_capability() >= (8, 9))

    @pytest.fixture(autouse=True)
    def convert_like_a_gpu(self, monkeypatch):
        """The interpreter's own conversions to FP8 lose the carry when they round up."""
        from triton import language as tl
        from triton.runtime import interpreter

        def convert(array, source, target, rounding, otherwise=interpreter._convert_float):
            if target == tl.float8e4nv:
                return torch.tensor(array).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
            if source == tl.float8e4nv:
                values = torch.tensor(array).view(torch.float8_e4m3fn)
                return values.to(torch.float16 if target == tl.float16 else torch.float32).numpy()
            return otherwise(array, source, target, rounding)

        monkeypatch.setattr(interpreter, "_convert_float", convert)
        torch.manual_seed(0)

    @pytest.fixture
    def chip(self):
        if not ON_GPU:
            return 2, 227 * 1024, True
        gpu = torch.cuda.get_device_properties(0)
        return gpu.multi_processor_count, gpu.shared_memory_per_block_optin, gpu.major >= 9

    @pytest.fixture(params=["own", "Ada"] if ON_GPU else ["own"])
    def ops(self, request, chip):
        """With Ada's limits, a Hopper card multiplies in Triton what it would leave to the library."""
        from backends.kernels.triton.linear import TritonLinearOps

        return TritonLinearOps(*(chip if request.param == "own" else (chip[0], 99 * 1024, False)), True)

    @pytest.mark.parametrize(
        ("name", "shape", "dtype"),
        [
            ("fp8", "whole", HALF),
            ("fp8", "shard", torch.float32),
            ("fp8 by 128", "shard", HALF),
            ("fp8 by 128", "odd", torch.float16),
            ("mixed", "odd", HALF),
        ],
        ids=str,
    )
    def test_linear(self, ops, device, name, shape, dtype):
        part_rows, stored_columns, columns = SHAPES[shape]
        matrix = MatrixCase(FORMATS[name], part_rows, stored_columns, device=device).read(dtype, columns)[0]
        bias = torch.randn(sum(part_rows)).to(device, dtype) if shape != "shard" else None
        for count in TOKEN_COUNTS:
            inputs = random_inputs(count, columns.size, device, dtype)
            result = ops.linear(inputs, matrix, bias)
            assert row_errors(result, SIMULATION.linear(inputs, matrix, bias)).max() < TOLERANCE, count

    @pytest.mark.parametrize(
        ("name", "shape", "activation"),
        [("fp8", "whole", "silu"), ("fp8", "odd", "gelu_tanh"), ("fp8 by 128", "whole", "silu")],
    )
    def test_gated(self, ops, device, name, shape, activation):
        part_rows, stored_columns, _ = SHAPES[shape]
        matrix = MatrixCase(FORMATS[name], part_rows, stored_columns, device=device).read(HALF)[0]
        inputs = random_inputs(1, stored_columns, device, HALF)
        assert ops.fuses_activation(1, matrix)
        expected = SIMULATION.gated(inputs.float(), matrix, activation).to(HALF)
        assert row_errors(ops.gated(inputs, matrix, activation), expected) < TOLERANCE

    @pytest.mark.parametrize("columns", [331, 4096])
    @pytest.mark.parametrize(
        ("centered", "activation"), [(False, "silu"), (True, "gelu_tanh"), (False, "relu2")]
    )
    def test_the_norm_and_the_activation_quantize_their_own_results(
        self, chip, device, columns, centered, activation
    ):
        from backends.kernels.triton.launch import TritonKernels

        kernels = TritonKernels(*chip)
        norm = Norm(torch.randn(columns, device=device), 1e-5, centered)
        hidden, update, gate_up = (random_inputs(5, n * columns, device, HALF) for n in (1, 1, 2))
        hidden[0], update[0], gate_up[0] = 0, 0, 0
        unfused, reference = hidden.clone(), hidden.clone()
        for fused, values in (
            (kernels.add_and_norm_fp8(hidden, update, norm), kernels.add_and_norm(unfused, update, norm)),
            (kernels.act_and_mul_fp8(gate_up, activation), kernels.act_and_mul(gate_up, activation)),
        ):
            expected = quantize_activations(values)
            assert fused.codes.shape == expected.codes.shape and fused.dtype == HALF
            assert (fused.codes.float() != expected.codes.float()).float().mean() < 1e-3
            torch.testing.assert_close(fused.scales, expected.scales, rtol=1e-6, atol=0)
        ReferenceKernels().add_and_norm_fp8(reference, update, norm)
        assert hidden.equal(reference)
