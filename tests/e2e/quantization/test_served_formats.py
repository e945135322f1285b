"""Each quantized format, served with tensor parallelism, against transformers on the dequantized weights."""

import pytest

from tests.support.daemon import running_daemon
from tests.support.live import load
from tests.support.quantized_models import CASES, PROMPT, quantized_model
from tests.support.serving import greedy, model_status, virtual_cpus


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    config = {"hardware": virtual_cpus(2, 1, link_route="host"), "model": {"gpu_strategy": "tensor"}}
    with running_daemon(tmp_path_factory.mktemp("formats"), config) as daemon:
        yield daemon


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "name"), CASES)
def test_on_an_uneven_tensor_split(daemon, tmp_path, tiny_folder, model_type, name):
    packed, oracle = quantized_model(tmp_path, tiny_folder, model_type, name)
    (models := daemon.log_file.with_name("models")).mkdir(exist_ok=True)
    assert load(daemon, packed.rename(models / f"{model_type}-{name}").name) is None
    shards = model_status(daemon)["plan"]["replicas"][0]["shards"]
    assert [shard["heads"] for shard in shards] == [[0, 4], [4, 6]]
    answer = greedy(daemon, PROMPT, 3, echo=True, logprobs=0)
    expected = oracle.chosen_logprobs(PROMPT) + oracle.greedy(PROMPT, 3)[1]
    assert answer["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
