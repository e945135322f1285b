"""Full-size shapes serve inside small devices, and take the memory that was planned."""

import pytest

from tests.support.daemon import running_daemon
from tests.support.gpu_checks import assert_peaks_match_the_plan, put_under_worst_load
from tests.support.live import load
from tests.support.serving import model_status

pytestmark = pytest.mark.slow

PINNED = [{"id": "first", "gpus": [0]}, {"id": "second", "gpus": [1]}]
LONG = {"max_seq_len": 32768}


@pytest.mark.parametrize(
    ("shape", "made_as", "devices", "memory_gib", "settings", "models"),
    [
        (
            "Llama-2-13b-hf",
            {},
            2,
            22.5,
            {"tensor_parallel": True, "gpu_memory_utilization": 0.95, "max_batch_size": 256},
            [{}],
        ),
        ("Llama-2-7b-chat-hf", {}, 4, 6, {"gpu_strategy": "layers"}, [{}]),
        ("Llama-2-7b-chat-hf", {}, 3, 22.5, {"replicas": 3}, [{}]),
        (
            "Llama-3.2-3B",
            {},
            2,
            22.5,
            {"dtype": "float16", "max_seq_len": 8192, "gpu_memory_utilization": 0.7},
            PINNED,
        ),
        (
            "Mixtral-8x7B",
            {"quantized": "gptq"},
            2,
            22.5,
            {"gpu_strategy": "layers", "max_seq_len": 4096},
            [{}],
        ),
        (
            "command-r-plus-08-2024",
            {"layers": 2},
            8,
            3.5,
            {"tensor_parallel": True, "max_seq_len": 512, "max_batch_size": 16},
            [{}],
        ),
        ("Qwen3.8-27B", {}, 1, 76, LONG, [{}]),
        ("Qwen3.8-27B", {"quantized": "gptq"}, 1, 22.5, LONG, [{}]),
        ("Qwen3.6-35B-A3B", {}, 1, 76, LONG, [{}]),
        ("Qwen3.6-35B-A3B", {}, 1, 76, LONG | {"draft_model": {"draft_mode": "mtp"}}, [{}]),
        ("gemma-4-31B-it", {}, 1, 76, LONG, [{}]),
        ("gpt-oss-20b", {}, 1, 22.5, LONG, [{}]),
        ("Nemotron-3.5-Lightning-30B-A3B", {}, 1, 76, LONG, [{}]),
    ],
    ids=[
        *("13B on 2", "7B on 4", "7B three times", "two 3B", "4-bit Mixtral", "Command R+ on 8"),
        *("Qwen 27B", "4-bit Qwen 27B", "Qwen 35B", "Qwen 35B with MTP", "Gemma 31B", "gpt-oss 20B"),
        "Nemotron 30B",
    ],
)
def test_peaks_match_the_plan(
    tmp_path, random_model, on_cards, shape, made_as, devices, memory_gib, settings, models
):
    config = on_cards(devices, memory_gib)
    if "virtual_gpus" in config["hardware"] and settings.get("tensor_parallel"):
        # NCCL's ranks take turns on a shared card, at 5 ms a collective.
        config["hardware"]["link_route"] = "host"
    config["model"] |= settings
    folder = random_model(shape, **made_as)
    config["models"] = [{"model_name": folder, **model} for model in models]
    with running_daemon(tmp_path, config) as daemon:
        statuses = daemon.status()["models"]
        assert sorted(worker["device"] for model in statuses for worker in model["workers"]) == list(
            range(devices)
        )
        for model in statuses:
            put_under_worst_load(daemon, model, settings.get("max_batch_size", 128))
            for replica, planned in zip(model["replicas"], model["plan"]["replicas"], strict=True):
                print(f"{model['id']}: caches {replica['cache_tokens']} of {planned['cache_tokens']} tokens")
        assert_peaks_match_the_plan(daemon)


def test_smaller_cache_modes_hold_more_tokens(tmp_path, random_model, on_cards):
    folder, config, tokens = random_model("Llama-3.2-3B", layers=4), on_cards(1, 5), {}
    config["model"] |= {"model_dir": folder.parent, "max_seq_len": 8192}
    with running_daemon(tmp_path, config) as daemon:
        for mode in ("FP16", "FP8", "Q8", "Q4"):
            assert load(daemon, folder.name, cache_mode=mode) is None
            put_under_worst_load(daemon, model := model_status(daemon), 128)
            assert_peaks_match_the_plan(daemon)
            tokens[mode] = model["replicas"][0]["cache_tokens"]
    gains = {mode: round(count / tokens["FP16"], 3) for mode, count in tokens.items()}
    print(tokens, gains)
    assert min(gains["FP8"], gains["Q8"]) >= 1.85 and gains["Q4"] >= 3.3
