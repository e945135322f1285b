"""The status page in headless Chromium, against a real daemon."""

import json
import re

import httpx
import pytest
import yaml
from playwright.sync_api import expect

from loaders.version import VERSION
from tests.support.daemon import running_daemon
from tests.support.live import save
from tests.support.page import button, enter, row, states, take_screenshots
from tests.support.serving import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

MARKUP = "<img src=x onerror=alert(1)><b>bold"
ENVIRONMENT = {"OMP_NUM_THREADS": "1"}


def check_files(daemon):
    with httpx.Client(base_url=daemon.url, trust_env=False) as http:
        policy = http.get("/").headers["content-security-policy"]
        assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(
            policy.split("; ")
        )
        assert http.get("/page/missing.js").status_code == 404


def unlock(page, daemon):
    page.goto(daemon.url)
    for wrong in (daemon.api_key, "ключ"):
        with page.expect_response("**/page/access"):
            enter(page, "Admin key", wrong)
        expect(page.locator("#key-error")).to_contain_text("not the admin key")
        expect(page.locator("#dashboard")).to_be_hidden()
    enter(page, "Admin key", daemon.admin_key)
    expect(row(page, "first")).to_contain_text("ready")
    page.reload()
    expect(page.locator("#cards > li")).to_have_count(2)
    assert page.context.storage_state() == {"cookies": [], "origins": []}


def preview_and_load(page, daemon):
    page.get_by_label("Cache, in tokens").fill(str(2**26))
    enter(page, "Model name", MARKUP)
    expect(page.locator("#plan")).to_contain_text("does not fit")
    expect(button(page, "Load")).to_be_disabled()

    page.get_by_label("Cache, in tokens").fill("")
    expect(page.locator("#plan")).to_be_hidden()
    page.get_by_label("Replace the other models").check()
    button(page, "Preview plan").click()
    expect(page.locator("#plan")).to_contain_text("This unloads first.")

    page.get_by_label("Replace the other models").uncheck()
    button(page, "Preview plan").click()
    expect(page.locator("#plan-text strong")).to_have_text(["first", MARKUP])
    assert states(daemon) == {"first": "ready"}
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#load-state")).to_have_text(f"Loaded {MARKUP}.")
    assert states(daemon) == {"first": "ready", MARKUP: "ready"}
    share = page.locator("#cards .legend li").filter(has_text=MARKUP)
    expect(share).to_contain_text(re.compile(r"\d [MG]iB planned, [\d.,]+ [MG]iB observed"))
    expect(row(page, MARKUP).locator(".verdict")).to_be_hidden()


def chat(page):
    sent, steering = [], {"regex_pattern": re.escape(MARKUP)}

    def steer(route):
        """A random model says what a test needs only when the request makes it."""
        sent.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(sent[-1] | steering))

    page.route("**/v1/chat/completions", steer)
    page.get_by_label("Chat model").select_option(MARKUP)
    enter(page, "Message", MARKUP)
    expect(page.locator(".answer")).to_have_text(MARKUP)
    expect(button(page, "Send")).to_be_enabled()

    steering = {"ignore_eos": True}
    enter(page, "Message", "Go on")
    expect(page.locator(".answer").nth(1)).not_to_be_empty()
    expect(page.locator(".figure").first).to_have_text(re.compile("[1-9]"))
    expect(page.locator(".figure").last).to_have_text(re.compile(r"\d m?s"))
    button(page, "Stop").click()
    expect(page.locator(".ending").last).to_have_text("Stopped")
    expect(row(page, MARKUP)).to_contain_text("0 running")
    assert sent[-1]["model"] == MARKUP
    assert [message["content"] for message in sent[-1]["messages"]] == [MARKUP, MARKUP, "Go on"]


def break_the_config(page, daemon, config):
    error = save(daemon, config | {MARKUP: 1})
    assert MARKUP in error
    expect(page.locator("#config-error")).to_contain_text(error)
    assert page.locator("main img, main b").count() == 0
    assert save(daemon, config) is None
    expect(page.locator("#config-error")).to_be_hidden()


def name_the_keys(page, daemon):
    """Names are the users' text, and one of these is special to JavaScript."""
    keys = {"api_key": {MARKUP: "first-key", "__proto__": "second-key"}, "admin_key": daemon.admin_key}
    daemon.keys_file.write_text(yaml.safe_dump(keys))
    body = {"model": "first", "prompt": [5, 6, 7], "max_tokens": 4, "ignore_eos": True}

    def complete(key):
        return httpx.post(
            f"{daemon.url}/v1/completions", json=body, headers={"x-api-key": key}, trust_env=False
        )

    for name, key in keys["api_key"].items():
        wait_for(lambda key=key: complete(key).is_success)
        cells = page.locator("#usage tr").filter(has_text=name).locator("> *")
        expect(cells).to_have_text([name, "1", "3", "4"])
    expect(page.locator("#version")).to_have_text(VERSION)

    daemon.keys_file.write_text(yaml.safe_dump(keys) + "oops: [")
    expect(page.locator("#file-errors")).to_contain_text("api_tokens.yml")
    take_screenshots(page, "usage-and-file-error")
    daemon.keys_file.write_text(yaml.safe_dump(keys))
    expect(page.locator("#file-errors")).to_be_hidden()


def unload(page, daemon):
    button(page, "Unload first").click()
    page.keyboard.press("Escape")
    button(page, f"Unload {MARKUP}").click()
    expect(page.get_by_role("dialog")).to_contain_text(f"Unload {MARKUP}?")
    with page.expect_response("**/v1/model/unload"):
        button(page, "Unload").click()
    expect(page.locator("#cards")).not_to_contain_text(MARKUP)
    expect(page.locator("#load-state")).to_be_empty()
    expect(page.get_by_label("Chat model").locator(":checked")).to_have_text(f"{MARKUP} (unloaded)")
    expect(button(page, "Send")).to_be_disabled()
    assert states(daemon) == {"first": "ready"}


def check_arithmetic(page):
    """Two polls' counters give a rate, and counters that start afresh give a gap."""
    rates = page.evaluate(
        """async () => {
          const history = new (await import("./page/history.js")).History();
          for (const [timeS, tokens] of [[0, 100], [2, 160], [3, 5], [4, 25], [20, 900]]) {
            history.add(timeS, [{ id: "a", totals: { tokens } }]);
          }
          const changes = history.points.map((point) => point.changes.get("a"));
          return changes.map((change) => (change ? change.tokens / change.span_s : null));
        }"""
    )
    assert rates == [None, 30, None, 20, None]


def test_an_operator_runs_the_server_from_the_page(page, tiny_folder, tmp_path):
    (tmp_path / "models").mkdir()
    for name in ("first", MARKUP):
        (tmp_path / "models" / name).symlink_to(tiny_folder)
    # The context is long, so that a reply is still running when it is stopped.
    model = {"max_seq_len": 65536, "cache_size": 65536, "max_batch_size": 2, "chunk_size": 256}
    config = {
        "hardware": {"virtual_gpus": [{"device": "cpu", "memory_gib": 2}] * 2},
        "model": model | {"replicas": 1},
        "models": [{"model_name": "first"}],
    }
    errors, addresses = [], []
    page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("request", lambda request: addresses.append(request.url))

    with running_daemon(tmp_path, config, environment=ENVIRONMENT) as daemon:
        check_files(daemon)
        unlock(page, daemon)
        preview_and_load(page, daemon)
        chat(page)
        name_the_keys(page, daemon)
        break_the_config(page, daemon, config)
        unload(page, daemon)
        check_arithmetic(page)
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert errors == []

    assert addresses
    assert [url for url in addresses if not url.startswith(f"{daemon.url}/") or daemon.admin_key in url] == []
