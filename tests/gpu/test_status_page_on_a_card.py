"""The status and its page, with a real driver and a load that really runs out of memory."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect

from backends.protocol.messages import WorkerPhase
from loaders.devices.device import GIB, MIB
from loaders.devices.inventory import read_inventory
from loaders.settings.hardware import HardwareSettings
from tests.support.daemon import running_daemon
from tests.support.live import load, repeating
from tests.support.page import SCREENSHOTS, badge, open_tab, row, running_browser, take_screenshots
from tests.support.serving import greedy, model_status, wait_for, with_faults

OUT_OF_MEMORY = re.compile("ran out of memory")


def card_name():
    return read_inventory(HardwareSettings())[0].name


def load_without_memory(daemon, name, **fields):
    """This process takes the card's memory once the load is planned and its worker has a CUDA context."""

    def is_reading_weights():
        workers = [
            own
            for model in daemon.status()["models"]
            if model["id"] == fields["id"]
            for own in model["workers"]
        ]
        return loading.done() or any(worker["stage"] == str(WorkerPhase.WEIGHT_READING) for worker in workers)

    (marker := daemon.log_file.with_name("hold-loads")).touch()
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load, daemon, name, **fields)
        try:
            wait_for(is_reading_weights)
            taken = torch.empty(torch.cuda.mem_get_info()[0] - 256 * MIB, dtype=torch.uint8, device="cuda")
        finally:
            marker.unlink()
        error = loading.result()
    del taken
    torch.cuda.empty_cache()
    return error


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, random_model):
    """`first` is busy, and the load of `second` has failed."""
    folder = random_model("Llama-3.2-3B", layers=4)
    model = {"model_dir": folder.parent, "gpus": [0], "max_seq_len": 4096, "cache_size": 4096}
    config = {
        "network": {"disable_auth": True},
        "model": model,
        "models": [{"model_name": folder.name, "id": "first"}],
    }
    environment = with_faults(holdable_loads=True)
    with running_daemon(tmp_path_factory.mktemp("page"), config, environment=environment) as daemon:
        error = load_without_memory(daemon, "first", id="second", keep_others=True)
        assert OUT_OF_MEMORY.search(error or "")
        with repeating(1, lambda: greedy(daemon, [5, 6, 7], 2000, "first")):
            wait_for(lambda: (daemon.status()["devices"][0]["utilization"] or 0) > 0.5, 30)
            yield daemon


def test_the_status_has_all_that_the_page_shows(daemon):
    """It needs no browser. tests/support/page.py can draw the status that it saves."""
    wait_for(lambda: model_status(daemon, "first")["bottleneck"]["cause"] != "none", 30)
    status = daemon.status()
    if SCREENSHOTS:
        Path(SCREENSHOTS, "card.json").write_text(json.dumps(status))
    (card, *_), (failure,), (first,) = status["devices"], status["failed_loads"], status["models"]
    assert failure["id"] == "second" and OUT_OF_MEMORY.search(failure["error"])
    assert card["name"] == card_name() and card["utilization"] is not None
    assert first["state"] == "ready" and GIB < first["workers"][0]["memory_bytes"] < card["used_bytes"]


def test_the_page_shows_the_card_and_why_the_load_failed(daemon):
    with running_browser() as browser, open_tab(browser) as page:
        page.goto(daemon.url)
        card = page.locator("#cards > li").first
        expect(card).to_contain_text(card_name())
        expect(card).to_contain_text(re.compile(r"[1-9]\d+% busy · budget [\d.]+ GiB of [\d.]+ GiB"))
        expect(card.locator(".legend li")).to_have_text(
            [re.compile(r"first[\d.]+ GiB planned, [\d.]+ GiB observed"), re.compile("Other use")]
        )
        expect(badge(page, "first")).to_have_text("ready")
        expect(badge(page, "second")).to_have_text("failed")
        expect(row(page, "second")).to_contain_text(OUT_OF_MEMORY)
        take_screenshots(page, "card")
