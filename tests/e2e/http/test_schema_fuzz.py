"""schemathesis, seeded, over every route of the daemon's own OpenAPI schema."""

import subprocess
import sys

import pytest

from tests.support.daemon import running_daemon
from tests.support.embeddings import make_cross_encoder

# These take the model away, after which most routes would answer 503 without reading the request.
TAKING_AWAY = "/unload$"
SETTINGS = """
[checks.not_a_server_error]
expected-statuses = ["2xx", "3xx", "4xx", 503]

# With a name that exists, the other fields of a load reach the planner.
[[operations]]
include-path = "/v1/model/plan"
parameters = { "body.model_name" = "tiny" }
"""


@pytest.mark.slow
def test_no_request_gets_a_500(tiny_folder, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/tiny").symlink_to(tiny_folder)
    config = {"model": {"model_name": "tiny", "max_seq_len": 64}, "logging": {"log_requests": True}}
    make_cross_encoder(tmp_path / "models/reranker")
    config["embeddings"] = {"embedding_model_name": "reranker"}
    config["network"] = {"api_servers": ["kobold"]}
    environment = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    (tmp_path / "schemathesis.toml").write_text(SETTINGS)
    with running_daemon(tmp_path, config, environment=environment) as daemon:
        for choice in ("--exclude-path-regex", "--include-path-regex"):
            command = [sys.executable, "-m", "schemathesis.cli", "run", f"{daemon.url}/openapi.json"]
            command += ["--seed=4", "--max-examples=30", "--checks=not_a_server_error", choice, TAKING_AWAY]
            command += ["--phases=coverage,fuzzing", "--generation-database=none", "--no-color"]
            command += ["--header", f"Authorization: Bearer {daemon.admin_key}"]
            run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
            assert run.returncode == 0, run.stdout + run.stderr
        log = daemon.log()
    assert ("Traceback" in log, ": 500 in " in log) == (False, False)
    generating = ("/v1/completions", "/v1/chat/completions", "/api/v1/generate")
    generating += ("/v1/responses", "/v1/messages", "/v1/messages/count_tokens")
    for route in (*generating, "/v1/rerank", "/v2/rerank", "/v1/model/plan", "/v1/model/unload"):
        assert f"POST '{route}' from '127.0.0.1': 200" in log
