"""Each architecture, cut into uneven shards in a real daemon, against transformers."""

import random

import pytest

from tests.support.daemon import running_daemon
from tests.support.families import FAMILIES, save_model
from tests.support.live import load
from tests.support.oracle import Oracle
from tests.support.serving import greedy, model_status, virtual_cpus

PROMPT = random.Random(0).choices(range(3, 1024), k=150)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")
    config = {"hardware": virtual_cpus(2, 1, 1, 1, link_route="host"), "model": {"chunk_size": 37}}
    with running_daemon(folder, config) as daemon:
        yield daemon


def assert_equals_transformers(daemon, tiny_folder, model_type, changes=None, **settings):
    folder = daemon.log_file.with_name("models") / "-".join([model_type, *(changes or {})])
    if not folder.exists():
        save_model(folder, model_type, tiny_folder, **FAMILIES[model_type] | (changes or {}))
    assert load(daemon, folder.name, **settings) is None
    oracle = Oracle(folder)
    expected = oracle.chosen_logprobs(PROMPT) + oracle.greedy(PROMPT, 6)[1]
    answer = greedy(daemon, PROMPT, 6, echo=True, logprobs=0)
    assert answer["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
    return model_status(daemon)["plan"]["replicas"][0]["shards"]


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(name, marks=[] if name == "cohere" else pytest.mark.slow) for name in FAMILIES],
)
def test_on_a_tensor_split(daemon, tiny_folder, model_type):
    shards = assert_equals_transformers(daemon, tiny_folder, model_type, gpus=[0, 1], gpu_strategy="tensor")
    assert [shard["heads"] for shard in shards] == [[0, 4], [4, 6]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "key"),
    [
        ("gpt_oss", "num_local_experts"),
        ("qwen3_5_moe_text", "num_experts"),
        ("gemma4_text", "num_experts"),
        ("nemotron_h", "n_routed_experts"),
    ],
)
def test_with_experts_split_by_index(daemon, tiny_folder, model_type, key):
    settings = {"gpus": [0, 1], "gpu_strategy": "tensor"}
    first, second = assert_equals_transformers(daemon, tiny_folder, model_type, {key: 21}, **settings)
    assert 0 < first["experts"][1] == second["experts"][0] < 21


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "stages"), [("cohere", 1), ("minimax_m2", 1), ("gemma3_text", 2)])
def test_with_repeated_kv_heads_and_in_stages(daemon, tiny_folder, model_type, stages):
    degrees = {"pipeline_parallel_size": stages, "tensor_parallel_size": 4 // stages}
    assert len(assert_equals_transformers(daemon, tiny_folder, model_type, **degrees)) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type",
    [
        "ministral3",
        "deepseek_v3",
        "glm4_moe_lite",
        "mistral4",
        "gpt_oss",
        "qwen3_5_text",
        "qwen3_5_moe_text",
        "qwen3_next",
        "qwen4_exp_text",
        "nemotron_h",
        *("qwen2_moe", "cohere2", "smollm3", "glm4", "glm4_moe", "minimax_m2", "laguna", "muse_glimmer_text"),
        "gemma4_unified_text",
        "gemma4_text",
    ],
)
def test_in_a_pipeline(daemon, tiny_folder, model_type):
    shards = assert_equals_transformers(daemon, tiny_folder, model_type, gpus=[0, 1], gpu_strategy="layers")
    assert len(shards) == 2 and shards[0]["layers"][1] == shards[1]["layers"][0] > 0
