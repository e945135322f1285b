"""Each way to split a model, over each transport, gives the float32 tokens that one device gives."""

import pytest
import torch

from tests.support.daemon import running_daemon
from tests.support.gpu_checks import (
    assert_peaks_match_the_plan,
    put_under_worst_load,
    random_prompt,
    scored_answers,
)
from tests.support.serving import model_status, with_faults

PROMPTS = [random_prompt(length, length) for length in (700, 1, 17, 100, 64)]
BATCH_SIZE = 8


@pytest.fixture
def serve(tmp_path, random_model, on_cards):
    def serve(stages, tp_size, route="auto", environment=None):
        config = on_cards(stages * tp_size, 6 if stages * tp_size == 1 else 4.5, link_route=route)
        config["model"] |= {
            "model_name": random_model("Llama-3.2-3B", layers=4),
            "dtype": "float32",
            "max_seq_len": 1024,
            "chunk_size": 512,
            "max_batch_size": BATCH_SIZE,
            "pipeline_parallel_size": stages,
            "tensor_parallel_size": tp_size,
        }
        return running_daemon(tmp_path / f"{stages}x{tp_size}", config, environment=environment)

    return serve


@pytest.fixture(scope="module")
def cached_answers():
    return []


@pytest.fixture
def on_one_device(serve, cached_answers):
    if not cached_answers:
        with serve(1, 1) as daemon:
            cached_answers += scored_answers(daemon, PROMPTS, 16)
    return cached_answers


def assert_agrees(daemon, expected):
    largest = 0.0
    for answer, single in zip(scored_answers(daemon, PROMPTS, 16), expected, strict=True):
        assert answer["tokens"] == single["tokens"]
        pairs = zip(answer["token_logprobs"][1:], single["token_logprobs"][1:], strict=True)
        largest = max(largest, *(abs(ours - theirs) for ours, theirs in pairs))
    replica = model_status(daemon)["replicas"][0]
    print(f"route {replica['route']}, {replica['cuda_graphs']} graphs: logprobs within {largest:.1e}")
    print(*replica["link_findings"], sep="\n", end="")
    assert largest < 1e-3
    return replica


@pytest.mark.parametrize(
    ("stages", "tp_size", "route"),
    [(1, 2, "auto"), (1, 4, "auto"), (2, 2, "nccl-sockets"), (1, 3, "host")],
)
def test_a_split_agrees_with_one_device(on_one_device, serve, stages, tp_size, route):
    with serve(stages, tp_size, route) as daemon:
        replica = assert_agrees(daemon, on_one_device)
        assert replica["route"].startswith("host" if route == "host" else "nccl")
        assert (replica["cuda_graphs"] > 0) == (
            route != "host" and torch.cuda.get_device_capability() >= (8, 0)
        )
        put_under_worst_load(daemon, model_status(daemon), BATCH_SIZE)
        assert_peaks_match_the_plan(daemon)


@pytest.mark.slow
def test_when_every_nccl_transport_corrupts_the_host_carries_the_model(on_one_device, serve):
    with serve(2, 1, environment=with_faults(direct_collective="one wrong value")) as daemon:
        replica = assert_agrees(daemon, on_one_device)
        assert replica["route"] == "host" and len(replica["link_findings"]) == 3
