"""A real daemon with experts in host memory, against the same model with all weights on its devices."""

import random

import psutil
import pytest

from loaders.devices.device import GIB
from tests.support.daemon import running_daemon
from tests.support.families import save_model
from tests.support.gpu_checks import scored_answers
from tests.support.live import load
from tests.support.serving import model_status, virtual_cpus, wait_for

LAYERS, EXPERTS, HIDDEN, INTERMEDIATE = 4, 16, 96, 512
EXPERTS_BYTES = LAYERS * EXPERTS * 3 * HIDDEN * INTERMEDIATE * 4
PROMPTS = [random.Random(length).choices(range(3, 1024), k=length) for length in (2, 9, 40, 150, 200)]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("offload")
    sizes = {"num_hidden_layers": LAYERS, "hidden_size": HIDDEN, "moe_intermediate_size": INTERMEDIATE}
    sizes |= {"num_experts": EXPERTS, "num_experts_per_tok": 3}
    save_model(folder / "models" / "moe", "qwen3_moe", tiny_folder, **sizes)
    config = {"hardware": virtual_cpus(1, 1, link_route="host"), "model": {"chunk_size": 128}}
    with running_daemon(folder, config) as daemon:
        yield daemon


@pytest.mark.parametrize(
    "split",
    [
        {"gpus": [0]},
        pytest.param({"gpus": [0, 1], "gpu_strategy": "tensor"}, marks=pytest.mark.slow),
        pytest.param({"gpus": [0, 1], "gpu_strategy": "layers"}, marks=pytest.mark.slow),
    ],
    ids=["one device", "tensor", "layers"],
)
def test_concurrent_answers_equal_the_resident_models(daemon, split):
    settings = split | {"dtype": "float32", "max_seq_len": 256, "cache_size": 256, "max_batch_size": 8}
    assert load(daemon, "moe", **settings) is None
    expected, workers = scored_answers(daemon, PROMPTS, 8), model_status(daemon)["workers"]

    # Each device now lacks room for a third of its experts.
    sizes = [(worker["planned_bytes"] - EXPERTS_BYTES / len(workers) / 3) / GIB for worker in workers]
    assert load(daemon, "moe", **settings, expert_offload=True, gpu_split=sizes) is None
    for ours, theirs in zip(scored_answers(daemon, PROMPTS, 8), expected, strict=True):
        assert ours["tokens"] == theirs["tokens"]
        assert ours["token_logprobs"][1:] == pytest.approx(theirs["token_logprobs"][1:], abs=1e-4)
    workers = model_status(daemon)["workers"]
    assert all(worker["host_bytes"] for worker in workers)
    # More misses than there are experts mean that some were evicted and came back.
    wait_for(lambda: model_status(daemon)["replicas"][0]["expert_misses"] > LAYERS * EXPERTS, 10)

    daemon.request("/v1/model/unload", {})
    assert not any(psutil.pid_exists(worker["pid"]) for worker in workers)
    assert not daemon.status()["host"]["planned_bytes"]
