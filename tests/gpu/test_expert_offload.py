"""Experts and look-up tables in pinned memory, under CUDA graphs and overlapped steps."""

import pytest

from tests.support.daemon import running_daemon
from tests.support.families import FAMILIES, save_model
from tests.support.gpu_checks import (
    assert_peaks_match_the_plan,
    put_under_worst_load,
    random_prompt,
    scored_answers,
)
from tests.support.live import load
from tests.support.serving import model_status


@pytest.mark.parametrize(("devices", "strategy"), [(1, "auto"), (2, "tensor"), (2, "layers")])
def test_answers_equal_the_resident_models(tmp_path, tiny_folder, on_cards, devices, strategy):
    changes = FAMILIES["qwen3_moe"] | {"hidden_size": 384, "num_hidden_layers": 6}
    save_model(tmp_path / "models" / "moe", "qwen3_moe", tiny_folder, **changes)
    config, prompts = on_cards(devices, 3), [random_prompt(length, length, 1024) for length in (2, 9, 200)]
    settings = config["model"] | {"dtype": "float32", "max_seq_len": 256, "gpu_strategy": strategy}
    with running_daemon(tmp_path, config) as daemon:
        assert load(daemon, "moe", **settings) is None
        expected = scored_answers(daemon, prompts, 20)
        assert load(daemon, "moe", **settings, cpu_moe_offload_layers=6) is None
        assert all(worker["host_bytes"] for worker in model_status(daemon)["workers"])
        for ours, theirs in zip(scored_answers(daemon, prompts, 20), expected, strict=True):
            assert ours["tokens"] == theirs["tokens"]
            assert ours["token_logprobs"][1:] == pytest.approx(theirs["token_logprobs"][1:], abs=2e-3)


@pytest.mark.slow
def test_gpt_oss_120b_serves_inside_its_plan_on_a_24_gb_card(tmp_path, random_model, on_cards):
    config, folder = on_cards(1, 22.5), random_model("gpt-oss-120b", layers=24)
    config["model"] |= {"model_name": folder, "expert_offload": True, "max_seq_len": 20480}
    with running_daemon(tmp_path, config) as daemon:
        put_under_worst_load(daemon, model_status(daemon), 128)
        assert_peaks_match_the_plan(daemon)
        assert 0 < model_status(daemon)["replicas"][0]["expert_hit_rate"] < 1
