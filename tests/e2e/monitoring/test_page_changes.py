"""The status page stays true while models, workers and the daemon itself come and go."""

import os
import re
import shutil
import signal
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.support.daemon import (
    FORKING_GPULOOM,
    checkout_environment,
    free_port,
    running_command,
    running_daemon,
)
from tests.support.live import config_file, load, pids, repeating
from tests.support.page import badge, button, enter, open_tab, row, states, take_screenshots
from tests.support.serving import greedy, model_status, virtual_cpus, with_faults

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

ENVIRONMENT = {"OMP_NUM_THREADS": "1"}


def make_config(folder, tiny_folder, *models):
    """The folders `first`, `second` and `third` are there to be loaded."""
    (folder / "models").mkdir()
    for name in ("first", "second", "third"):
        (folder / "models" / name).symlink_to(tiny_folder)
    return {
        "network": {"port": free_port(), "disable_auth": True},
        "hardware": virtual_cpus(4),
        "model": {"max_seq_len": 512, "cache_size": 4096, "max_batch_size": 2},
        "models": list(models),
    }


@pytest.fixture(scope="module")
def shared_daemon(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    config = make_config(folder, tiny_folder, {"model_name": "first", "load": "on_demand"})
    with running_daemon(folder, config, environment=ENVIRONMENT | with_faults(holdable_loads=True)) as daemon:
        yield daemon


@pytest.fixture
def daemon(shared_daemon, page):
    """It has only `first`, which waits for a request, and the page is open."""
    for model_id in pids(shared_daemon):
        shared_daemon.request("/v1/model/unload", {"model_name": model_id})
    page.goto(shared_daemon.url)
    return shared_daemon


@contextmanager
def marked(daemon, name):
    (marker := daemon.log_file.with_name(name)).touch()
    try:
        yield
    finally:
        marker.unlink()


def load_on_page(page, name):
    enter(page, "Model name", name)
    button(page, "Load").click()
    expect(page.locator("#load-state")).to_have_text(f"Loaded {name}.")


def expect_answer(page, model_id):
    """A random model's answer may be blank, but a request that fails takes its turns out of the log."""
    expect(button(page, "Send")).to_be_enabled()
    expect(page.locator(".turn h3")).to_have_text(["You", model_id])
    expect(page.locator("#chat-error")).to_be_hidden()


def test_a_restart_leaves_nothing_of_the_old_daemon(browser, page, tiny_folder, tmp_path):
    config = make_config(tmp_path, tiny_folder, {"model_name": "first", "load": "on_demand"})
    config["network"]["disable_auth"] = False
    with open_tab(browser) as planning:
        with running_daemon(tmp_path, config, environment=ENVIRONMENT) as daemon:
            for tab in (page, planning):
                tab.goto(daemon.url)
                enter(tab, "Admin key", daemon.admin_key)
            load_on_page(page, "second")
            page.get_by_label("Chat model").select_option("second")
            enter(page, "Message", "long " * 2000)
            expect(page.locator("#chat-error")).to_contain_text("tokens")
            enter(planning, "Model name", "third")
            expect(button(planning, "Load")).to_be_enabled()
        expect(page.locator("#outage")).to_contain_text("does not answer")
        take_screenshots(page, "outage")

        config["network"]["disable_auth"] = True
        with running_daemon(tmp_path, config, environment=ENVIRONMENT):
            for tab in (page, planning):
                expect(tab.locator("#connection")).to_have_text("Live")
                expect(tab.locator("#models h3")).to_have_text(["first"])
                assert (
                    tab.locator("#outage, #load-state, #chat-error, #plan").filter(visible=True).count() == 0
                )
            expect(button(page, "Forget key")).to_be_hidden()
            expect(page.get_by_label("Chat model").locator(":checked")).to_have_text("second (unloaded)")
            take_screenshots(page, "restarted")


def test_a_load_never_unloads_what_its_preview_did_not_name(browser, page, daemon):
    page.get_by_label("Replace the other models").check()
    enter(page, "Model name", "second")
    expect(button(page, "Load")).to_be_enabled()
    with open_tab(browser) as slow, open_tab(browser) as other:
        # This tab's polls tell it nothing new, as when Load is pressed between two of them.
        before = daemon.status()
        slow.route("**/v1/status", lambda route: route.fulfill(json=before))
        slow.goto(daemon.url)
        slow.get_by_label("Replace the other models").check()
        enter(slow, "Model name", "second")
        expect(button(slow, "Load")).to_be_enabled()

        other.goto(daemon.url)
        load_on_page(other, "third")
        with slow.expect_response("**/v1/model/load") as reply:
            button(slow, "Load").click()
        assert reply.value.status == 409
        expect(button(slow, "Preview again")).to_be_visible()
    assert states(daemon) == {"first": "unloaded", "third": "ready"}
    assert daemon.status()["failed_loads"] == []

    expect(button(page, "Load")).to_be_hidden()
    take_screenshots(page, "outdated-preview")
    button(page, "Preview again").click()
    expect(page.locator("#plan")).to_contain_text("This unloads third.")
    button(page, "Load").click()
    expect(page.locator("#load-state")).to_have_text("Loaded second.")
    assert pids(daemon).keys() == {"second"}


def test_advice_for_a_model_loaded_on_the_page_is_applied_there(page, daemon):
    page.get_by_label("Context, in tokens").fill("256")
    load_on_page(page, "second")
    expect(page.get_by_label("Chat model")).to_have_value("second")
    greedy(daemon, [5], 1, "first")
    saved, verdict = config_file(daemon).read_bytes(), row(page, "second").locator(".verdict")
    with repeating(8, lambda: greedy(daemon, [5, 6, 7], 60, "second")):
        expect(verdict).to_contain_text("max_batch_size reached")
        expect(verdict).to_contain_text("not from the config")
        expect(verdict.locator("code").first).to_have_text("max_batch_size: 8")
        button(page, "Apply the advice for second").click()
        expect(page.locator("#plan")).to_contain_text("This sets max_batch_size: 8 for second")
        take_screenshots(page, "advice")
    button(page, "Apply").click()
    expect(page.locator("#load-state")).to_have_text("Changed the settings of second.")
    plan = model_status(daemon, "second")["plan"]
    assert (plan["max_batch_size"], plan["max_seq_len"]) == (8, 256)
    assert states(daemon) == {"first": "ready", "second": "ready"}
    assert config_file(daemon).read_bytes() == saved


def test_a_load_that_fails_after_a_page_reload_shows_its_reason(page, daemon):
    with marked(daemon, "no-memory"):
        with marked(daemon, "hold-loads"):
            enter(page, "Model name", "second")
            button(page, "Load").click()
            expect(badge(page, "second")).to_have_text("loading")
            page.reload()
            expect(badge(page, "second")).to_have_text("loading")
        expect(row(page, "second")).to_contain_text(re.compile("The last load failed: .* ran out of memory"))
    expect(badge(page, "second")).to_have_text("failed")
    take_screenshots(page, "failed-load")
    assert daemon.request("/health")["status"] == "healthy"
    button(page, "Dismiss the failed load of second").click()
    expect(page.locator("#models h3")).to_have_text(["first"])


def test_a_restarting_worker_says_so_and_keeps_the_chat(page, daemon):
    assert load(daemon, "second", keep_others=True) is None
    choice = page.get_by_label("Chat model")
    choice.select_option("second")
    with marked(daemon, "hold-loads"):
        os.kill(pids(daemon)["second"][0], signal.SIGKILL)
        expect(badge(page, "second")).to_have_text("restarting")
        expect(row(page, "second")).to_contain_text("was killed")
        expect(choice).to_have_value("second")
        take_screenshots(page, "restarting")
        enter(page, "Message", "Hello")
    expect_answer(page, "second")
    expect(badge(page, "second")).to_have_text("ready")
    expect(choice).to_have_value("second")
    assert pids(daemon).keys() == {"second"}


def test_an_on_demand_model_can_be_chosen_and_loaded(page, daemon):
    expect(badge(page, "first")).to_have_text("on demand")
    expect(page.locator("#cards")).to_contain_text("budget 4.00 GiB of 4.00 GiB")
    expect(page.get_by_label("Chat model").locator(":checked")).to_have_text("first (on demand)")
    button(page, "Load first").click()
    expect(page.locator("#plan-text strong")).to_have_text(["first"])
    take_screenshots(page, "on-demand")
    enter(page, "Message", "Hello")
    expect_answer(page, "first")
    expect(badge(page, "first")).to_have_text("ready")


@pytest.mark.parametrize("kept_bytes", [None, 5000], ids=["missing", "truncated"])
def test_a_preview_names_broken_weights(page, daemon, tiny_folder, kept_bytes):
    folder = shutil.copytree(tiny_folder, daemon.log_file.parent / "models" / f"broken-{kept_bytes}")
    shard = max(folder.glob("*.safetensors"))
    os.truncate(shard, kept_bytes) if kept_bytes else shard.unlink()
    enter(page, "Model name", folder.name)
    expect(page.locator("#load-error")).to_contain_text(shard.name)
    expect(button(page, "Load")).to_be_hidden()
    take_screenshots(page, "broken-weights")


def test_a_first_config_takes_the_place_of_the_demo_model(page, tiny_folder, tmp_path):
    port, environment = free_port(), checkout_environment() | ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
    flags = [f"--fallback-model={tiny_folder}", f"--port={port}", "--max-seq-len=64"]
    command = [*FORKING_GPULOOM, "serve", *flags]
    with running_command(command, tmp_path, port=port, environment=environment) as daemon:
        daemon.wait_ready()
        page.goto(re.search(r"The status page is at (\S+)", daemon.log())[1])
        enter(page, "Admin key", daemon.admin_key)
        expect(badge(page, "tiny")).to_have_text("ready")
        config_file(daemon).write_text(f"model: {{model_name: {tiny_folder}, id: mine}}")
        expect(badge(page, "mine")).to_have_text("ready")
        expect(page.locator("#models h3")).to_have_text(["mine"])
        expect(page.get_by_label("Chat model")).to_have_value("mine")
        take_screenshots(page, "first-config")


def test_an_empty_server_shows_its_budget_and_the_figures_of_nvml(page, tmp_path):
    port, environment = free_port(), checkout_environment()
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    (tmp_path / "config.yml").write_text(
        "model: {gpu_memory_utilization: 0.5}\nnetwork: {disable_auth: true}"
    )
    flags = ["--host", "127.0.0.1", "--port", str(port)]
    command = [sys.executable, "-m", "tests.support.nvml_daemon", "serve", *flags]
    with running_command(command, tmp_path, port=port, environment=environment) as daemon:
        daemon.wait_ready()
        page.goto(daemon.url)
        expect(page.locator("#cards .heading > *")).to_have_text(
            ["0 · RTX 3090", "37% busy · budget 12.00 GiB of 24.00 GiB"]
        )
        expect(page.locator("#cards .legend li > *")).to_have_text(["Other use", "3.50 GiB observed"])
        expect(page.get_by_label("Chat model")).to_have_text("No model is loaded")
        expect(button(page, "Send")).to_be_disabled()
        take_screenshots(page, "no-model-fake-nvml")
