"""JSON schemas and banned strings work however the model is split."""

import json

import pytest

from tests.support.daemon import running_daemon
from tests.support.serving import model_status, virtual_cpus

SCHEMA = {
    "type": "object",
    "properties": {"capital": {"type": "string", "pattern": "^[A-Z][a-z]{2,9}$"}},
    "required": ["capital"],
    "additionalProperties": False,
}


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["tensor", "layers"])
def test_constraints_on_two_devices(tmp_path, smol_folder, strategy):
    model = {"model_name": smol_folder, "max_seq_len": 128, "cache_size": 256, "gpu_strategy": strategy}
    config = {"hardware": virtual_cpus(1, 1), "model": model}
    with (
        running_daemon(tmp_path, config, environment={"OMP_NUM_THREADS": "1"}) as daemon,
        daemon.client() as client,
    ):
        assert len(model_status(daemon)["workers"]) == 2

        def capital(**fields):
            messages = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
            reply = client.chat.completions.create(
                model="any", messages=messages, temperature=0, extra_body={"json_schema": SCHEMA, **fields}
            )
            return json.loads(reply.choices[0].message.content)["capital"]

        assert capital() == "Paris"
        assert capital(banned_strings=['paris"']) != "Paris"
