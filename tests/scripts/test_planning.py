import os
from pathlib import Path

import pytest

from daemon.cli.bench.workloads import choose_workloads
from daemon.config.load import load_config
from scripts.planning import decode_step_bytes, model_settings, plan_config
from scripts.random_model import SHAPES_FOLDER


@pytest.mark.parametrize(
    ("shape", "workloads", "expected"),
    [
        ("Llama-3.1-8B", [], {"max_seq_len": 8192, "max_batch_size": 256}),
        ("gpt-oss-20b", ["deep_prompt,team"], {"max_seq_len": 32768, "max_batch_size": 256}),
        ("Qwen3.8-27B", ["single"], {"max_seq_len": 8192}),
    ],
)
def test_the_settings_suit_the_model_and_the_workloads(shape, workloads, expected):
    folder = SHAPES_FOLDER / shape
    assert model_settings(folder, choose_workloads(workloads)) == {"model_name": str(folder), **expected}


def test_a_decode_step_reads_the_weights_and_the_mean_context():
    loaded = load_config(Path(os.devnull), {"model.model_name": str(SHAPES_FOLDER / "tiny")}, environment={})
    (plan,) = plan_config(loaded, {"CUDA_VISIBLE_DEVICES": ""}).models
    layer = 128 * (128 + 64 + 64 + 128 + 3 * 256) + 2 * 128
    weights, cache = 2 * layer + 128 + 1024 * 128, 2 * 2 * 64 * (128 + 256 // 2)
    assert decode_step_bytes(plan, *choose_workloads(["single"])) == 4 * (weights + cache)
