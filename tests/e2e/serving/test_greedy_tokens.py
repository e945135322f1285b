"""Real weights through the official client give transformers' float32 greedy tokens, however they are run."""

import pytest

from tests.support.daemon import running_daemon
from tests.support.serving import model_status, virtual_cpus, wait_for


def test_alone_and_in_a_mixed_batch(tmp_path, smol_folder, cases, check_all_at_once):
    with running_daemon(tmp_path, {"model": {"model_name": smol_folder}}) as daemon:
        with daemon.client() as client:
            reused = [case.check(client).prompt_tokens_details.cached_tokens for case in cases[:3]]
        assert reused == [0, 0, 32]
        check_all_at_once(daemon)


def test_with_chunked_prefill_and_preemption(tmp_path, smol_folder, check_all_at_once):
    model = {"model_name": smol_folder, "chunk_size": 12, "cache_size": 112, "max_seq_len": 80}
    with running_daemon(tmp_path, {"model": model}) as daemon:
        check_all_at_once(daemon)
        assert model_status(daemon)["replicas"][0]["preemptions"] > 0
        wait_for(lambda: model_status(daemon)["replicas"][0]["used_cache_tokens"] == 0)


def slow(*values, name):
    return pytest.param(*values, id=name, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("memory_gib", "settings", "replicas", "stages", "tp_size"),
    [
        slow([1, 1], {"gpu_strategy": "tensor"}, 1, 1, 2, name="tensor on 2"),
        slow([1, 1, 1], {"gpu_strategy": "tensor"}, 1, 1, 3, name="tensor on 3"),
        slow([1, 1, 1, 1], {"gpu_strategy": "tensor"}, 1, 1, 4, name="tensor on 4"),
        pytest.param([0.9, 0.3], {"gpu_strategy": "tensor"}, 1, 1, 2, id="uneven tensor"),
        pytest.param([1, 1, 1], {"gpu_strategy": "layers"}, 1, 3, 1, id="layers on 3"),
        slow([1, 1], {"gpu_strategy": "replicas"}, 2, 1, 1, name="replicas"),
        slow([1] * 4, {"replicas": 2, "tensor_parallel_size": 2}, 2, 1, 2, name="replicas of tensor"),
        slow(
            [1] * 4,
            {"pipeline_parallel_size": 2, "tensor_parallel_size": 2},
            1,
            2,
            2,
            name="layers of tensor",
        ),
    ],
)
def test_split_over_devices(
    tmp_path, smol_folder, check_all_at_once, memory_gib, settings, replicas, stages, tp_size
):
    model = {"model_name": smol_folder, "max_seq_len": 80, "cache_size": 160, "chunk_size": 32, **settings}
    with running_daemon(tmp_path, {"hardware": virtual_cpus(*memory_gib), "model": model}) as daemon:
        check_all_at_once(daemon)
        status = model_status(daemon)

    assert sorted(worker["device"] for worker in status["workers"]) == list(range(len(memory_gib)))
    assert len({worker["pid"] for worker in status["workers"]}) == len(memory_gib)
    assert [replica["served"] > 0 for replica in status["replicas"]] == [True] * replicas
    shards = status["plan"]["replicas"][0]["shards"]
    assert len(shards) == stages * tp_size
    assert len({tuple(shard["layers"]) for shard in shards}) == stages
    if len(set(memory_gib)) > 1:
        assert shards[0]["weights_bytes"] > 2 * shards[1]["weights_bytes"]
