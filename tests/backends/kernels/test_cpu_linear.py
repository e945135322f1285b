"""The CPU's products against float64, and the matrices that a CPU holds in 16 bits."""

import pytest
import torch

from backends.kernels.cpu_linear import CpuLinearOps
from backends.layers.weights import WeightLoader
from backends.quantization.checkpoint import CheckpointReader
from backends.quantization.loader import MatrixLoader
from loaders.checkpoint import find_checkpoint
from loaders.checkpoint.config_file import read_model_spec
from scripts.random_model import make_random_model
from tests.support.planning import cpus, model_of, placed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("num_tokens", [0, 1, 5, 32, 33])
@pytest.mark.parametrize("shape", [(1001, 577), (4100, 1030), (6, 64), (0, 8), (8, 0)], ids=str)
def test_any_shape_gives_the_product(dtype, num_tokens, shape):
    torch.manual_seed(0)
    matrix, bias = torch.randn(shape).to(dtype), torch.randn(shape[0])
    inputs = torch.randn(num_tokens, shape[1] + 3)[:, 3:]
    result = CpuLinearOps().linear(inputs, matrix, bias)
    assert result.is_contiguous()
    torch.testing.assert_close(
        result, (inputs.double() @ matrix.double().T + bias).float(), atol=3e-4, rtol=0
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_is_widened_exactly(dtype):
    matrix = torch.zeros(2**16, 64, dtype=dtype)
    matrix[:, 3] = torch.arange(2**16).to(torch.uint16).view(dtype)
    result = CpuLinearOps().linear(torch.ones(1, 64), matrix)
    torch.testing.assert_close(result[0], matrix[:, 3].float(), atol=0, rtol=0, equal_nan=True)


def test_the_number_of_threads_stays_as_torch_chose_it():
    threads = torch.get_num_threads()
    CpuLinearOps().linear(torch.ones(1, 512), torch.ones(512, 512))
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("stored", ["bfloat16", "float16", "float32"])
def test_matrices_are_planned_and_held_as_stored_whatever_the_config_says(tmp_path, stored):
    folder = make_random_model("tiny", tmp_path / "model", dtype=stored)
    config = folder / "config.json"
    config.write_text(config.read_text().replace(f'"{stored}"', '"bfloat16"'))
    plan = placed(cpus(4), model_of(read_model_spec(folder)))
    spec, reader = plan.spec, CheckpointReader(find_checkpoint(folder, plan.spec), torch.device("cpu"))
    sizes = []
    kept, widened = (
        WeightLoader(spec, spec.full_shard, loader).load_shard().layers[0].ffn.gate_up_proj
        for loader in (
            MatrixLoader(reader, torch.float32, sizes.append, spec.keeps_16_bits),
            MatrixLoader(reader, torch.float32, lambda _: None),
        )
    )
    assert kept.dtype == getattr(torch, stored) and torch.equal(kept.float(), widened)
    assert sum(sizes) == plan.replicas[0].shards[0].weights_bytes
