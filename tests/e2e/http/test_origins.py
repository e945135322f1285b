"""Every request goes to the test's daemon on loopback. Other names appear only in headers."""

import pytest

ALLOWED, UNTRUSTED = "http://friend.test:8000", "http://stranger.test"
BROWSER = {"Accept-Language": "en", "User-Agent": "Mozilla/5.0"}
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-admin-key"}
UNTRUSTED_PAGES = {
    "another site": {"Origin": UNTRUSTED},
    "another port": {"Origin": "http://127.0.0.1:1"},
    "a friend's other port": {"Origin": "http://friend.test:8001"},
    "a friend's lookalike": {"Origin": f"{ALLOWED}.stranger.test"},
    "a sandbox or a file": {"Origin": "null"},
    "a rebound name": {"Origin": "http://rebound.test:5000", "Host": "rebound.test:5000"},
    "a rebound lookalike": {"Origin": "http://127.0.0.1.rebound.test", "Host": "127.0.0.1.rebound.test"},
    "a broken host": {"Origin": "http://[", "Host": "["},
}
TRUSTED_CLIENTS = {
    "a tool": {},
    "a tool, by name": {"Host": "gpu-box.test:5000"},
    "Node, by name": {"Host": "gpu-box.test:5000", "Accept-Language": "*", "Sec-Fetch-Mode": "cors"},
    "the address bar": BROWSER | {"Sec-Fetch-Site": "none"},
    "an own page": BROWSER | {"Origin": "http://localhost:5000", "Host": "localhost:5000"},
    "an own page, by address": BROWSER | {"Origin": "http://[::1]:5000", "Host": "[::1]:5000"},
    "an own page, by an allowed name": BROWSER | {"Host": "friend.test:8000"},
    "an allowed page": BROWSER | {"Origin": ALLOWED, "Sec-Fetch-Site": "cross-site"},
}


def is_forbidden(response):
    return response.status_code == 403 and "network.allowed_origins" in response.json()["error"]["message"]


@pytest.mark.parametrize("page", UNTRUSTED_PAGES)
def test_an_untrusted_page_cannot_act_even_without_a_preflight(http_client, page):
    simple = UNTRUSTED_PAGES[page] | {"Content-Type": "text/plain"}
    for response in (
        http_client.post("/v1/model/unload", headers=simple, content="{}"),
        http_client.options("/v1/model/unload", headers=simple | PREFLIGHT),
        http_client.get("/v1/status", headers=simple),
    ):
        assert is_forbidden(response)
        assert "access-control-allow-origin" not in response.headers
    assert http_client.get("/v1/status").json()["models"][0]["state"] == "ready"


@pytest.mark.parametrize("headers", [{"Host": "rebound.test:5000"}, {"Sec-Fetch-Site": "cross-site"}])
def test_an_untrusted_page_that_sends_no_origin(http_client, headers):
    assert is_forbidden(http_client.get("/v1/status", headers=BROWSER | headers))


def test_a_link_from_another_site_leads_to_the_status_page(http_client):
    response = http_client.get("/", headers=BROWSER | {"Sec-Fetch-Site": "cross-site"})
    assert (response.status_code, response.headers["x-frame-options"]) == (200, "DENY")


def test_only_generating_and_listing_models_stay_open(http_client):
    paths = http_client.get("/openapi.json").json()["paths"]
    still_open = {
        path
        for path, methods in paths.items()
        for method in methods
        if not is_forbidden(http_client.request(method, path, headers={"Origin": UNTRUSTED}))
    }
    generating = {"/v1/completions", "/v1/chat/completions"}
    assert still_open == generating | {"/v1/models", "/v1/models/{name}", "/health", "/ready"}


def test_an_untrusted_page_cannot_load_a_model_inline(configure, http_client, tiny_folder, tmp_path):
    (tmp_path / "tiny").symlink_to(tiny_folder)
    (tmp_path / "other").symlink_to(tiny_folder)
    configure(model={"inline_model_loading": True, "model_dir": str(tmp_path)})
    body = {"model": "other", "prompt": "a", "max_tokens": 1}
    assert (
        http_client.post("/v1/completions", json=body, headers={"Origin": UNTRUSTED}).json()["model"]
        == "tiny"
    )


@pytest.mark.parametrize("client", TRUSTED_CLIENTS)
def test_tools_and_own_and_allowed_pages_are_admins(http_client, client):
    assert http_client.get("/v1/status", headers=TRUSTED_CLIENTS[client]).status_code == 200
    assert http_client.post("/v1/config/reload", headers=TRUSTED_CLIENTS[client]).status_code == 200


def test_cors_follows_the_config_while_serving(configure, http_client, open_daemon):
    def may_call(origin):
        asking = http_client.options("/v1/status", headers={"Origin": origin} | PREFLIGHT)
        calling = http_client.get(
            "/v1/status", headers={"Origin": origin, "x-admin-key": open_daemon.admin_key}
        )
        passed = {r.is_success and "access-control-allow-origin" in r.headers for r in (asking, calling)}
        [verdict] = passed
        return verdict

    assert (may_call(ALLOWED), may_call(UNTRUSTED)) == (True, False)
    configure(network={"disable_auth": False})
    assert (may_call(UNTRUSTED), may_call("null")) == (True, True)
    assert http_client.get("/v1/status", headers={"Origin": ALLOWED}).status_code == 401
    configure(network={"allowed_origins": []})
    assert (may_call(ALLOWED), may_call(UNTRUSTED)) == (False, False)
    configure(network={"allowed_origins": ["*"]})
    assert may_call(UNTRUSTED)
