"""One key's new schemas do not delay other requests. This is the real app, with fake workers."""

import asyncio
import json
import random
import threading

import httpx
import pytest

from backends.structured_output import grammar_check
from daemon.config.load import load_config
from daemon.reconciler.admin import Admin
from daemon.reconciler.context_updater import http_options
from daemon.reconciler.reconciler import Reconciler
from daemon.reconciler.reloader import Reloader
from endpoints.app import create_app
from endpoints.generation.context import AppContext
from endpoints.http.keys import read_keys
from tests.support.fake_worker import FakeLauncher
from tests.support.serving import virtual_cpus

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
TOOLS = [{"type": "function", "function": {"name": "find"}}]
# A key, a route, and a body.
BESIDE_THE_FORTY = [
    ("batch", "/v1/chat/completions", CHAT | {"tools": TOOLS}),
    ("chat", "/v1/chat/completions", CHAT | {"tools": TOOLS}),
    ("batch", "/v1/responses", {"input": "Hi", "max_output_tokens": 1}),
    ("batch", "/v1/messages", CHAT | {"model": "m", "tools": [{"name": "find", "input_schema": {}}]}),
    ("chat", "/v1/chat/completions", CHAT | {"tools": TOOLS, "tool_choice": "required"}),
]


class Checks:
    """Holds each check of one of the forty schemas until it is released, and counts checks and children."""

    def __init__(self, monkeypatch):
        self.release, self.finished, self.pids = threading.Event(), [], set()
        exchange = grammar_check._exchange

        def gated(child, check):
            assert "forty" not in check.grammar or self.release.wait(60)
            self.pids.add(child.pid)
            result = exchange(child, check)
            self.finished.append(check.grammar)
            return result

        monkeypatch.setattr(grammar_check, "_exchange", gated)


@pytest.fixture
def loaded(tool_folder, tmp_path):
    model = {"model_name": str(tool_folder), "max_seq_len": 1024, "prompt_template": "chatml"}
    (tmp_path / "config.yml").write_text(json.dumps({"hardware": virtual_cpus(1), "model": model}))
    (tmp_path / "api_tokens.yml").write_text("{api_key: [batch, chat], admin_key: admin}")
    return load_config(tmp_path / "config.yml", environment={})


def test_a_tools_request_is_answered_before_any_of_forty_new_schemas(loaded, monkeypatch):
    checks = Checks(monkeypatch)

    async def ask_beside_the_forty(client, context):
        async def ask(key, route, body):
            response = await client.post(route, json=body, headers={"x-api-key": key})
            assert response.status_code == 200, response.text

        bodies = (CHAT | {"json_schema": {"const": f"forty {index}"}} for index in range(40))
        forty = [asyncio.create_task(ask("batch", "/v1/chat/completions", body)) for body in bodies]
        try:
            async with asyncio.timeout(50):
                while context.registry.entries()[0].model.num_undispatched < 40:
                    await asyncio.sleep(0.01)
                for request in BESIDE_THE_FORTY:
                    await ask(*request)
            (only_check,) = checks.finished
            assert "find" in only_check
        finally:
            checks.release.set()
            await asyncio.gather(*forty)

    async def main():
        reconciler = Reconciler(loaded, FakeLauncher(random.Random(0)))
        reloader = Reloader(reconciler, lambda: loaded)
        admin = Admin(reconciler, reloader)
        context = AppContext(http_options(loaded.config), reconciler.registry, admin, loaded.folder)
        context.keys = read_keys(loaded.keys_file)
        transport = httpx.ASGITransport(create_app(context))
        try:
            await reloader.start_up()
            async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
                await ask_beside_the_forty(client, context)
        finally:
            await reconciler.stop()

    asyncio.run(main())
    assert len(checks.finished) == 41 and len(checks.pids) <= 3
