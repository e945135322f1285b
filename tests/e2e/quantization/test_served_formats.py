"""Each checkpoint format, served, against transformers on the floats that its packer says it stands for."""

import random

import pytest

from tests.support import engine
from tests.support.daemon import running_daemon
from tests.support.families import save_model
from tests.support.live import load
from tests.support.oracle import Oracle
from tests.support.packers import FORMATS, quantize_folder
from tests.support.serving import greedy, model_status, virtual_cpus

PROMPT = random.Random(0).choices(range(3, 1024), k=60)
# 4 heads end inside a group of 128 columns, and their keys inside a block of 128 rows.
SIZES = {"num_hidden_layers": 2, "intermediate_size": 288, "hidden_size": 192, "head_dim": 48}
FAMILIES = {
    "llama": {"attention_bias": True},
    "phi3": {},
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
}
CASES = [
    *(("llama", name) for name in FORMATS),
    ("phi3", "awq"),
    ("phi3", "fp8-blocks"),
    ("mixtral", "gptq-act-order"),
    ("qwen3_moe", "ct-w4"),
]


@pytest.fixture
def prepare(tmp_path, tiny_folder):
    def prepare(model_type, name):
        source = save_model(tmp_path / "source", model_type, tiny_folder, **SIZES | FAMILIES[model_type])
        # One matrix stays as floats, among quantized ones that it is stacked with.
        left_out = "model.layers.1.self_attn.k_proj"
        packed, floats = quantize_folder(
            source,
            tmp_path,
            FORMATS[name] | {"modules_to_not_convert": [left_out]},
            lambda module: module.endswith(("_proj", "w1", "w2", "w3", "lm_head")) and module != left_out,
        )
        return packed, Oracle(floats)

    return prepare


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    config = {"hardware": virtual_cpus(2, 1, link_route="host"), "model": {"gpu_strategy": "tensor"}}
    with running_daemon(tmp_path_factory.mktemp("formats"), config) as daemon:
        yield daemon


@pytest.mark.parametrize(("model_type", "name"), CASES)
@pytest.mark.slow
def test_on_one_device(prepare, model_type, name):
    packed, oracle = prepare(model_type, name)
    tokens, logprobs = engine.scored(engine.load(packed)[0], PROMPT, 3)
    assert logprobs == pytest.approx(oracle.chosen_logprobs(tokens), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "name"), CASES)
def test_on_an_uneven_tensor_split(daemon, prepare, model_type, name):
    packed, oracle = prepare(model_type, name)
    (models := daemon.log_file.with_name("models")).mkdir(exist_ok=True)
    assert load(daemon, packed.rename(models / f"{model_type}-{name}").name) is None
    shards = model_status(daemon)["plan"]["replicas"][0]["shards"]
    assert [shard["heads"] for shard in shards] == [[0, 4], [4, 6]]
    answer = greedy(daemon, PROMPT, 3, echo=True, logprobs=0)
    expected = oracle.chosen_logprobs(PROMPT) + oracle.greedy(PROMPT, 3)[1]
    assert answer["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
