"""Conversations that were evicted to host memory come back on every rank."""

import pytest

from tests.support.host_cache import check_conversations_return
from tests.support.serving import virtual_cpus


@pytest.mark.parametrize(
    ("model_type", "strategy", "devices"),
    [
        ("qwen3_5_text", "layers", 2),
        pytest.param("nemotron_h", "layers", 3, marks=pytest.mark.slow),
        pytest.param("gemma2", "tensor", 2, marks=pytest.mark.slow),
    ],
)
def test_answers_equal_transformers(tmp_path, tiny_folder, model_type, strategy, devices):
    config = {"hardware": virtual_cpus(*[1] * devices), "model": {"gpu_strategy": strategy}}
    check_conversations_return(tmp_path, tiny_folder, model_type, config)
