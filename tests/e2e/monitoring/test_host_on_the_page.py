"""Host memory in the status, in `gpuloom status` and on the page, for a daemon that offloads experts."""

import pytest
from playwright.sync_api import expect

from scripts.random_model import make_random_model, read_shape
from tests.support.commands import run_command
from tests.support.daemon import running_daemon
from tests.support.page import enter, row, take_screenshots
from tests.support.serving import greedy, model_status, virtual_cpus, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_the_host_and_the_hit_rate_are_shown(page, tmp_path):
    experts = {
        "model_type": "mixtral",
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "intermediate_size": 2048,
    }
    make_random_model(read_shape("tiny") | experts, tmp_path / "models/moe", layers=4)
    config = {
        "hardware": virtual_cpus(0.25),
        "model": {"model_name": "moe", "max_seq_len": 256, "max_batch_size": 4, "cpu_moe_offload_layers": 3},
        "memory": {"sysmem_kv_cache": 128, "sysmem_recurrent_cache": 64},
    }
    with running_daemon(tmp_path, config, environment={"OMP_NUM_THREADS": "1"}) as daemon:
        greedy(daemon, [1, 2, 3], 16)
        hit_rate = wait_for(lambda: model_status(daemon)["replicas"][0]["expert_hit_rate"])
        status = daemon.status()
        (worker,) = status["models"][0]["workers"]
        assert 0 < hit_rate < 1
        assert (
            128 * 2**20
            < worker["host_bytes"]
            == status["host"]["planned_bytes"]
            < status["host"]["budget_bytes"]
        )
        assert "without sysmem_recurrent_cache" in daemon.log()

        text = run_command(tmp_path, "status", "--url", daemon.url, "--api-key", daemon.admin_key).stdout
        assert "hit rate in the expert cache" in text and "host memory: " in text

        page.goto(daemon.url)
        enter(page, "Admin key", daemon.admin_key)
        expect(row(page, "moe")).to_contain_text("expert cache hit rate")
        expect(page.locator("#cards > li").last).to_contain_text("Host memory")
        enter(page, "Model name", "moe")
        expect(page.locator("#plan-cards > li").last).to_contain_text("Host memory")
        take_screenshots(page, "host-memory")
