import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from backends.kernels.reference import dequantize_kv, quantize_kv
from backends.layers.attention import hadamard_matrix
from tests.support.engine import load, scored
from tests.support.families import FAMILIES, save_model

RELATIVE_ERRORS = {"FP8": 0.03, "Q8": 0.008, "Q4": 0.115}


@pytest.mark.parametrize("head_dim", [20, 64, 96, 128, 256])
def test_the_hadamard_matrix_is_orthogonal(head_dim):
    hadamard = hadamard_matrix(head_dim)
    torch.testing.assert_close(hadamard @ hadamard.T, torch.eye(head_dim))


@pytest.mark.parametrize("mode", RELATIVE_ERRORS)
@pytest.mark.parametrize("size", [1e-6, 1.0, 3e4])
def test_vectors_with_outliers_survive_at_any_size(mode, size):
    vectors = size * torch.randn(200, 128, generator=torch.Generator().manual_seed(0))
    vectors[:, 5] *= 30
    vectors[0] = 0
    rotated = vectors @ hadamard_matrix(128)
    restored = dequantize_kv(*quantize_kv(rotated, mode), mode)
    assert (restored - rotated).norm() < RELATIVE_ERRORS[mode] * rotated.norm()
    assert restored[0].abs().max() < 1e-15


@pytest.mark.parametrize(
    "model_type", ["llama", "gemma2", "gpt_oss", "qwen3_5_text", "gemma4_text", "glm4_moe_lite"]
)
def test_each_mode_stays_near_the_16_bit_cache(tmp_path, model_type):
    # A choice among sigmoid experts that a rounding error changes would hide the cache's own error.
    changes = {"mlp_layer_types": ["dense"] * 3} if model_type == "glm4_moe_lite" else {}
    folder = save_model(tmp_path, model_type, **FAMILIES[model_type] | changes)
    if model_type == "gemma4_text":  # It has no 1 / sqrt(head_dim), so its random scores would be far larger.
        for file in folder.glob("*.safetensors"):
            weights = load_file(file).items()
            save_file({name: weight / 5 if "q_norm" in name else weight for name, weight in weights}, file)
    prompt = random.Random(0).choices(range(1024), k=150)

    def logprobs(mode):
        return torch.tensor(scored(load(folder, cache_mode=mode)[0], prompt, 1, chunk_size=37)[1])

    exact = logprobs("FP16")
    for mode, error in RELATIVE_ERRORS.items():
        assert 0 < (logprobs(mode) - exact).std() < 6 * error * exact.std(), mode
