"""Named keys against a whole daemon in this process, whose fake workers a test can hold still."""

import asyncio
import itertools
import json
import logging
import random
import shutil
from contextlib import asynccontextmanager, contextmanager

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from daemon.config.load import load_config
from daemon.server import run_daemon
from loaders.version import VERSION
from tests.support.adapters import save_adapter
from tests.support.daemon import free_port
from tests.support.embeddings import make_cross_encoder, make_encoder
from tests.support.fake_worker import FakeLauncher
from tests.support.serving import virtual_cpus

KEYS = """\
admin_key: secret-admin
api_key:
  ann: secret-ann
  only-b: {key: secret-only-b, models: [b, embedder-2]}
  by-alias: {key: secret-by-alias, models: [main]}
  tenant: {key: secret-tenant, models: [sql]}
  one-at-once: {key: [secret-one-at-once, secret-rotated], max_concurrent_requests: 1}
  bo: secret-bo
"""
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
PROMPT = {"prompt": [5, 6, 7], "max_tokens": 2}
ENDLESS = {"model": "a", "max_tokens": 4000, "stream": True}
GENERATION_ROUTES = {
    "/v1/completions": PROMPT,
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/api/v1/generate": {"prompt": "Hi", "max_length": 2},
    "/api/extra/generate/stream": {"prompt": "Hi", "max_length": 2},
}
TOKEN_ROUTES = {
    "/v1/messages/count_tokens": CHAT,
    "/v1/token/encode": {"text": "Hi"},
    "/v1/token/decode": {"tokens": [5]},
    "/api/extra/tokencount": {"prompt": "Hi"},
}
DESCRIBING_ROUTES = ("/v1/model", "/props", "/v1/lora", "/v1/loras", "/v1/templates")


class HoldableLauncher(FakeLauncher):
    is_held = False

    async def pause(self):
        await super().pause()
        while self.is_held:
            await asyncio.sleep(0.005)


class Server:
    def __init__(self, folder, port):
        self.folder = folder
        self.launcher = HoldableLauncher(random.Random(0))
        self.http = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
        self._edits = itertools.count()

    def build(self, name, path, body=None, **headers):
        headers |= {"Authorization": f"Bearer secret-{name}"}
        return self.http.build_request("GET" if body is None else "POST", path, json=body, headers=headers)

    async def call(self, name, path, body=None, **headers):
        return await self.http.send(self.build(name, path, body, **headers))

    @asynccontextmanager
    async def streaming(self, name, path, body):
        response = await self.http.send(self.build(name, path, body), stream=True)
        try:
            yield response.raise_for_status().aiter_lines()
        finally:
            await response.aclose()

    @contextmanager
    def holding_workers(self):
        self.launcher.is_held = True
        try:
            yield
        finally:
            self.launcher.is_held = False

    async def status(self):
        return (await self.call("admin", "/v1/status")).json()

    async def model(self, model_id):
        return next(model for model in (await self.status())["models"] if model["id"] == model_id)

    async def usage(self, name):
        """Returns requests, prompt tokens and completion tokens, once none of the key's requests is open."""
        await self.until_open(name, 0)
        return list((await self.status())["usage"][name].values())

    async def used_since(self, name, before):
        return [now - then for now, then in zip(await self.usage(name), before, strict=True)]

    async def metrics(self, name="admin"):
        families = text_string_to_metric_families((await self.call(name, "/metrics")).text)
        samples = (sample for family in families for sample in family.samples)
        return {(s.name.removeprefix("gpuloom_"), *sorted(s.labels.values())): s.value for s in samples}

    async def until_open(self, name, count):
        await until(self.metrics, lambda metrics: metrics["key_concurrent_requests", name] == count)

    async def save_keys(self, text):
        """The edit adds a key, by which it shows that it has been read."""
        name = f"edit-{next(self._edits)}"
        (self.folder / "api_tokens.yml").write_text(f"{text}  {name}: secret-{name}\n")
        await until(lambda: self.call(name, "/v1/models"), lambda response: response.is_success)


async def until(read, holds):
    async with asyncio.timeout(60):
        while not holds(await read()):
            await asyncio.sleep(0.01)


@pytest.fixture(scope="module")
def config(tmp_path_factory, tiny_folder):
    models = tmp_path_factory.mktemp("models")
    for name in ("a", "b", "lazy", "unserved"):
        shutil.copytree(tiny_folder, models / name)
    shutil.copytree(make_encoder(models / "embedder-1"), models / "embedder-2")
    make_cross_encoder(models / "reranker")
    shutil.copytree(save_adapter(tiny_folder, models / "loras/sql", 0), models / "loras/poems")
    shared = {"model_dir": str(models), "max_seq_len": 4096, "cache_size": 4096}
    loras = [{"name": name, "active": False} for name in ("sql", "poems")]
    return {
        "network": {"port": free_port(), "api_servers": ["oai", "kobold"]},
        "logging": {"log_requests": True},
        "hardware": virtual_cpus(8),
        "model": shared | {"inline_model_loading": True, "use_dummy_models": True},
        "lora": {"lora_dir": str(models / "loras")},
        "embeddings": {"embedding_model_dir": str(models), "embedding_model_name": "embedder-1"},
        "models": [
            {"model_name": "a", "aliases": ["main"], "lora": {"loras": loras}},
            {"model_name": "b"},
            {"model_name": "lazy", "load": "on_demand"},
            {"model_name": "embedder-2"},
            {"model_name": "reranker"},
        ],
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory, config):
    """Runs a scenario, which takes the server."""
    folder = tmp_path_factory.mktemp("shared")
    (path := folder / "config.yml").write_text(json.dumps(config))
    (folder / "api_tokens.yml").touch(0o600)
    (folder / "api_tokens.yml").write_text(KEYS)
    server = Server(folder, config["network"]["port"])

    async def start():
        daemon = asyncio.create_task(
            run_daemon(path, lambda: load_config(path, environment={}), server.launcher)
        )
        await asyncio.sleep(0)  # It has now opened its port.
        await until(lambda: server.http.get("/ready"), lambda response: response.is_success)
        return daemon

    async def stop(daemon):
        await server.http.aclose()
        daemon.cancel()
        await asyncio.wait([daemon])

    with pytest.MonkeyPatch.context() as patch, asyncio.Runner() as runner:
        for tuning in ("gc.freeze", "gc.set_threshold"):  # They would outlast the daemon.
            patch.setattr(tuning, lambda *_: None)
        daemon = runner.run(start())
        yield lambda scenario: runner.run(scenario(server))
        runner.run(stop(daemon))


def code_of(response):
    error = response.json()["error"]
    return response.status_code, error.get("code", error["type"])


@pytest.mark.parametrize(("path", "body"), (GENERATION_ROUTES | TOKEN_ROUTES).items())
def test_a_limit_on_models_holds_for_ids_aliases_adapters_and_loads(run, path, body):
    async def scenario(server):
        async def status(name, model):
            return (await server.call(name, path, body | {"model": model})).status_code

        started = server.launcher.num_started
        assert [await status("only-b", model) for model in ("b", "gpt-3.5-turbo")] == [200, 200]
        for model in ("a", "main", "sql", "a:sql", "main:sql", "lazy"):
            assert await status("only-b", model) == 403, model
        assert await status("only-b", "unserved") in (403, 404)
        for model in ("a", "main", "sql", "a:poems"):
            assert await status("by-alias", model) == 200, model
        assert [await status("tenant", model) for model in ("sql", "main:sql", "poems", "a")] == [
            200,
            200,
            403,
            403,
        ]
        assert server.launcher.num_started == started

    run(scenario)


def test_the_default_model_is_one_of_the_keys_own(run):
    async def scenario(server):
        for fields in ({}, {"model": "gpt-3.5-turbo"}):
            assert (await server.call("only-b", "/v1/completions", PROMPT | fields)).json()["model"] == "b"
            assert (await server.call("tenant", "/v1/completions", PROMPT | fields)).status_code == 403
        for name, model in (("ann", "a"), ("only-b", "b")):
            assert (await server.call(name, "/api/v1/model")).json()["result"] == f"gpuloom/{model}"
            assert (await server.call(name, "/v1/model")).json()["id"] == model
            reply = await server.call(name, "/api/v1/generate", {"prompt": "Hi", "max_length": 1})
            assert (
                reply.json()["results"][0]["text"]
                == (await server.call("ann", "/v1/token/decode", {"tokens": [ord(model)]})).json()["text"]
            )
        base_model = PROMPT | {"model": "sql", "lora": False}
        assert (await server.call("tenant", "/v1/completions", base_model)).status_code == 400

    run(scenario)


def test_an_admin_header_beside_a_limited_key_loads_nothing_outside_the_limit(run):
    async def scenario(server):
        started, admin = server.launcher.num_started, {"x-admin-key": "secret-admin"}
        for model in ("unserved", "lazy"):
            reply = await server.call("only-b", "/v1/completions", PROMPT | {"model": model}, **admin)
            assert code_of(reply) == (403, "model_not_allowed")
        assert server.launcher.num_started == started

    run(scenario)


def test_a_limited_key_is_shown_only_its_models(run):
    async def scenario(server):
        async def listed(name, path="/v1/models"):
            return [card["id"] for card in (await server.call(name, path)).json()["data"]]

        assert await listed("only-b") == ["gpt-3.5-turbo", "b", "embedder-2"]
        assert await listed("by-alias") == ["gpt-3.5-turbo", "a", "main", "sql", "poems"]
        assert await listed("tenant") == ["sql"]
        assert await listed("only-b", "/v1/model/embedding/list") == ["embedder-2"]
        assert (await listed("ann", "/v1/lora"), await listed("only-b", "/v1/lora")) == (["sql", "poems"], [])
        for path in (
            "/v1/models/a",
            "/v1/model/embedding",
            *(f"{p}?model_name=a" for p in DESCRIBING_ROUTES),
        ):
            assert (await server.call("ann", path)).status_code == 200, path
            assert (await server.call("only-b", path)).status_code == 403, path
        unknown = await server.call("only-b", "/v1/completions", PROMPT | {"model": "x"})
        assert unknown.json()["detail"] == "No model is served as 'x'. This key's models are: b, embedder-2."

    run(scenario)


def test_a_limit_on_models_holds_for_embeddings_and_rerank(run):
    async def scenario(server):
        async def served_by(name, model, path="/v1/embeddings"):
            body = {"model": model, "input": "a", "query": "a", "documents": ["b"]}
            reply = await server.call(name, path, body)
            return reply.json().get("model", reply.status_code)

        for model in (None, "text-embedding-ada-002"):
            assert await served_by("ann", model) == "embedder-1"
            assert await served_by("only-b", model) == "embedder-2"
            assert await served_by("by-alias", model) == 403
        for model in ("embedder-1", "some-org/embedder-1", "a"):
            assert await served_by("only-b", model) == 403, model
        for model in (None, "reranker", "rerank-v3.5"):
            assert await served_by("ann", model, "/v1/rerank") == "reranker"
            assert await served_by("only-b", model, "/v2/rerank") == 403

    run(scenario)


def test_requests_at_once_are_limited_by_name_and_every_ending_frees_its_place(run):
    async def scenario(server):
        short = PROMPT | {"model": "a"}
        with server.holding_workers():
            async with server.streaming("one-at-once", "/v1/completions", PROMPT | ENDLESS):
                for path in (*GENERATION_ROUTES, "/v1/embeddings", "/v1/rerank"):
                    reply = await server.call("rotated", path, {})
                    assert (reply.status_code, reply.headers["retry-after"]) == (429, "1"), path
                assert "max_concurrent_requests is 1" in reply.json()["detail"]
                for path, body in (*TOKEN_ROUTES.items(), ("/api/extra/abort", {}), ("/v1/models", None)):
                    reply = await server.call("one-at-once", path, body and body | {"model": "a"})
                    assert reply.status_code == 200, path
        await server.until_open("one-at-once", 0)
        for body in (short, {"prompt": 5}, short | {"model": "x"}, short | {"stream": True}) * 5:
            assert (await server.call("one-at-once", "/v1/completions", body)).status_code != 429

    run(scenario)


@pytest.mark.parametrize(
    ("path", "body", "used"),
    [
        ("/v1/completions", PROMPT | {"model": "a"}, [1, 3, 2]),
        ("/v1/completions", PROMPT | {"model": "a", "stream": True}, [1, 3, 2]),
        ("/v1/completions", {"model": "a", "prompt": [[5, 6], [7]], "n": 3, "max_tokens": 4}, [1, 3, 24]),
        ("/v1/embeddings", {"input": ["a", "b", "c"]}, [1, 3, 0]),  # A fake encoder reads one token a text.
        ("/v1/rerank", {"query": "a", "documents": ["b", "c"]}, [1, 2, 0]),
        ("/v1/completions", PROMPT | {"model": "a", "top_p": 7}, [0, 0, 0]),
        ("/v1/token/encode", {"text": "Hi"}, [0, 0, 0]),
    ],
)
def test_usage_goes_to_the_keys_name(run, path, body, used):
    async def scenario(server):
        before = {name: await server.usage(name) for name in ("ann", "bo")}
        await server.call("ann", path, body)
        assert await server.used_since("ann", before["ann"]) == used
        assert await server.usage("bo") == before["bo"]

    run(scenario)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_usage_is_what_the_reply_says(run, path):
    async def scenario(server):
        before = await server.usage("ann")
        usage = (await server.call("ann", path, GENERATION_ROUTES[path] | {"model": "a"})).json()["usage"]
        names = (
            ("prompt_tokens", "completion_tokens") if "chat" in path else ("input_tokens", "output_tokens")
        )
        assert await server.used_since("ann", before) == [1, *(usage[name] for name in names)]

    run(scenario)


def test_a_cancelled_request_is_charged_for_the_work_that_was_done(run, caplog):
    async def scenario(server):
        before, totals = await server.usage("ann"), (await server.model("a"))["totals"]
        with server.holding_workers():
            async with server.streaming("ann", "/v1/completions", PROMPT | ENDLESS):
                pass
            assert await server.used_since("ann", before) == [1, 0, 0]
        async with server.streaming("ann", "/v1/completions", PROMPT | ENDLESS) as lines:
            await anext(lines)
        used = await server.used_since("ann", before)
        generated = (await server.model("a"))["totals"]["generated_tokens"] - totals["generated_tokens"]
        assert used == [2, 3, generated] and 0 < generated < 4000
        assert (
            f"key='ann' model='a' prompt_tokens=3 completion_tokens={generated} cancelled=true" in caplog.text
        )

    with caplog.at_level(logging.INFO, "endpoints"):
        run(scenario)


def test_a_cancelled_embedding_is_charged_for_the_texts_that_were_read(run):
    async def scenario(server):
        async def tokens_read():
            return (await server.model("embedder-2"))["totals"]["prompt_tokens"]

        before, read_before = await server.usage("ann"), await tokens_read()
        body = {"model": "embedder-2", "input": ["a" * 1000] * 1000}
        request = asyncio.create_task(server.call("ann", "/v1/embeddings", body))
        await until(tokens_read, lambda tokens: tokens > read_before)
        with server.holding_workers():
            read = await tokens_read() - read_before
            request.cancel()
            assert await server.used_since("ann", before) == [1, read, 0]

    run(scenario)


def test_the_log_gives_the_reason_for_a_refusal_and_no_part_of_a_key_or_prompt(run, caplog):
    async def scenario(server):
        await server.call("only-b", "/v1/completions", PROMPT | {"model": "a"})
        await server.call("ann", "/v1/status")
        await server.call("nobody", "/v1/models")
        await server.call("ann", "/v1/completions", {"prompt": ["a secret " * 20, 5]})
        await server.call("ann", "/v1/completions", PROMPT | {"model": "secret-bo" * 9})

    with caplog.at_level(logging.INFO, "endpoints"):
        run(scenario)
    refused, not_admin, unknown, *_ = (message.partition(" ms ")[2] for message in caplog.messages)
    assert refused.startswith(
        "key='only-b' model='a' error=model_not_allowed reason=\"This key may not use a."
    )
    assert not_admin.startswith(
        "key='ann' error=invalid_api_key reason='The key that was sent is not the admin"
    )
    assert unknown.startswith("error=invalid_api_key")
    assert len(caplog.messages) == 5 and "secret" not in caplog.text


def test_metrics_count_requests_by_route_and_name_keys_only_to_the_admin(run):
    async def scenario(server):
        before = await server.metrics()
        for number in range(3):
            await server.call("ann", f"/nowhere/{number}")
            await server.call("ann", f"/v1/models/x{number}")
        body, proxied = {"prompt": "Hi", "max_length": 1}, {"x-forwarded-prefix": "/llm"}
        await server.call("ann", "/api/v1/generate", body, **proxied)
        await server.call("nobody", "/v1/completions", PROMPT)
        after = await server.metrics()
        grown = {series: value - before.get(series, 0) for series, value in after.items()}
        assert {series: n for series, n in grown.items() if n and series[0].startswith("request")} == {
            ("requests_total", "404", "other"): 3,
            ("requests_total", "/v1/models/{name:path}", "404"): 3,
            ("requests_total", "/api/v1/generate", "200"): 1,
            ("requests_total", "/v1/completions", "401"): 1,
            ("requests_total", "/metrics", "200"): 1,
            ("request_errors_total", "http_404", "other"): 3,
            ("request_errors_total", "/v1/models/{name:path}", "model_not_found"): 3,
            ("request_errors_total", "/v1/completions", "invalid_api_key"): 1,
        }
        assert grown["key_requests_total", "ann"] == grown["key_completion_tokens_total", "ann"] == 1
        assert after["build_info", VERSION] == 1 and (await server.status())["version"] == VERSION
        for name in ("ann", "nobody"):
            text = (await server.call(name, "/metrics")).text
            assert "gpuloom_requests_total" in text and "gpuloom_key" not in text and "only-b" not in text

    run(scenario)


def test_revoking_a_key_ends_its_streams_and_queued_requests_and_no_others(run):
    async def scenario(server):
        async def whole_stream(name, path, body):
            async with server.streaming(name, path, body | {"model": "a", "stream": True}) as lines:
                return "\n".join([line async for line in lines])

        before = await server.metrics()
        with server.holding_workers():
            streamed = [
                (path, body) for path, body in GENERATION_ROUTES.items() if path != "/api/v1/generate"
            ]
            streams = [asyncio.create_task(whole_stream("bo", path, body)) for path, body in streamed]
            queued = [
                asyncio.create_task(server.call("bo", path, body))
                for path, body in (
                    ("/v1/completions", PROMPT | {"model": "a"}),
                    ("/v1/completions", PROMPT | {"model": "lazy"}),
                    ("/v1/embeddings", {"input": "a"}),
                )
            ]
            counting = asyncio.create_task(
                server.call("bo", "/v1/token/encode", {"text": "a", "model": "lazy"})
            )
            other = asyncio.create_task(whole_stream("ann", "/v1/completions", PROMPT))
            await server.until_open("bo", len(streams) + len(queued))
            await until(lambda: server.model("lazy"), lambda model: model["held_requests"] == 2)
            await server.save_keys(KEYS.replace("  bo:", "  # bo:"))
            assert all("The key was revoked" in text for text in await asyncio.gather(*streams))
            assert {code_of(reply) for reply in await asyncio.gather(*queued)} == {(401, "invalid_api_key")}
            assert (await server.call("bo", "/v1/models")).status_code == 401
        assert (await counting).status_code == 401
        assert "error" not in (text := await other) and "[DONE]" in text
        series = ("request_errors_total", "/v1/messages", "invalid_api_key")
        assert (await server.metrics())[series] - before.get(series, 0) == 1
        await until(lambda: server.model("a"), lambda model: not model["replicas"][0]["running"])
        await server.save_keys(KEYS)
        await server.call("admin", "/v1/model/unload", {"model_name": "lazy"})

    run(scenario)


def test_an_edit_reaches_requests_that_wait_for_a_load_or_still_send_their_body(run):
    async def scenario(server):
        may_finish = asyncio.Event()

        async def slow_body():
            yield b"{"
            await may_finish.wait()
            yield b'"prompt": "Hi", "model": "a"}'

        with server.holding_workers():
            waiting = asyncio.create_task(server.call("ann", "/v1/completions", PROMPT | {"model": "lazy"}))
            headers = {"x-api-key": "secret-bo"}
            sending = asyncio.create_task(
                server.http.post("/v1/completions", content=slow_body(), headers=headers)
            )
            await server.until_open("bo", 1)
            await until(lambda: server.model("lazy"), lambda model: model["held_requests"])
            limited = KEYS.replace("ann: secret-ann", "ann: {key: secret-ann, models: a}")
            await server.save_keys(limited.replace("  bo: secret-bo\n", ""))
        may_finish.set()
        assert code_of(await waiting) == (403, "model_not_allowed")
        assert code_of(await sending) == (401, "invalid_api_key")
        await server.save_keys(KEYS)
        await server.call("admin", "/v1/model/unload", {"model_name": "lazy"})

    run(scenario)


def test_a_model_that_a_key_lists_and_the_server_lacks_is_a_warning(run):
    async def scenario(server):
        def about_keys(status):
            return [warning for warning in status["config"]["warnings"] if "The key of" in warning]

        assert about_keys(await server.status()) == []
        await server.save_keys(KEYS.replace("[main]", "[mian]"))
        expected = "The key of by-alias lists the model 'mian', which this server does not have."
        assert about_keys(await server.status()) == [expected]
        assert (await server.call("by-alias", "/v1/completions", PROMPT | {"model": "a"})).status_code == 403
        await server.save_keys(KEYS)

    run(scenario)
