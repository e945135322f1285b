"""Drafts, guidance, LoRA and grammars under CUDA graphs and overlapped steps, against a CPU's answers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.adapters import save_adapter
from tests.support.daemon import running_daemon
from tests.support.families import FAMILIES, save_model
from tests.support.mtp import MtpOracle
from tests.support.serving import greedy, model_status, virtual_cpus

SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["x", "y"]}},
    "required": ["a"],
    "additionalProperties": False,
}
EXTRAS = [
    {"lora": False},
    {"lora": "one"},
    {"lora": "two"},
    {},
    {"cfg_scale": 2, "negative_prompt": "a b c"},
    {"json_schema": SCHEMA, "ignore_eos": False},
    {"dry_multiplier": 2, "dry_base": 1.75, "dry_allowed_length": 1, "repetition_penalty": 1.2},
    {"temperature": 0.7, "seed": 1, "top_k": 5, "typical": 0.9, "xtc_probability": 0.5},
]


def answers_of(scratch, config):
    scratch.mkdir()
    with running_daemon(scratch, config) as daemon, ThreadPoolExecutor(len(EXTRAS)) as pool:
        pids = [worker["pid"] for worker in model_status(daemon)["workers"]]
        loaded = daemon.request(
            "/v1/lora/load", {"loras": [{"name": "one"}, {"name": "two", "scaling": 0.5}]}
        )
        assert loaded["success"] == ["one", "two"]
        answers = list(
            pool.map(lambda extra: greedy(daemon, list(range(300, 340)), 30, logprobs=0, **extra), EXTRAS)
        )
        status = model_status(daemon)
        assert [worker["pid"] for worker in status["workers"]] == pids
        return answers, status


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize(("devices", "strategy"), [(1, "auto"), (2, "tensor"), (2, "layers")])
def test_answers_equal_a_cpus(tmp_path, tiny_folder, on_cards, model_type, devices, strategy):
    changes = FAMILIES[model_type] | {"hidden_size": 384, "attention_bias": False}
    folder = save_model(tmp_path / "model", model_type, tiny_folder, **changes)
    for seed, name in enumerate(("one", "two")):
        save_adapter(folder, tmp_path / "loras" / name, seed)
    model = {"model_name": folder, "dtype": "float32", "max_batch_size": 16, "max_seq_len": 256}
    common = {"lora": {"lora_dir": tmp_path / "loras"}}
    drafting = {"draft_model_name": folder}
    if model_type != "llama":
        MtpOracle(folder)
        drafting = {"draft_mode": "mtp"}
    config = on_cards(devices, 3) | common | {"draft_model": drafting}
    config["model"] |= model | {"gpu_strategy": strategy}
    with ThreadPoolExecutor(1) as pool:
        on_cpu = pool.submit(
            answers_of, tmp_path / "cpu", {"hardware": virtual_cpus(1), "model": model, **common}
        )
        answers, status = answers_of(tmp_path / "gpu", config)
    for extra, ours, expected in zip(EXTRAS, answers, on_cpu.result()[0], strict=True):
        assert ours["text"] == expected["text"], extra
        assert ours["logprobs"]["token_logprobs"] == pytest.approx(
            expected["logprobs"]["token_logprobs"], abs=2e-3
        )
    assert json.loads(answers[5]["text"])["a"] in "xy"
    assert status["accepted_tokens" if model_type == "llama" else "drafted_tokens"] > 0  # The head is random.
    assert all(
        (worker["peak_memory_bytes"] or 0) <= worker["planned_bytes"]
        for worker in status["workers"]
        if worker["uuid"]
    )
