import socket
from urllib.parse import quote

FORGERY = "x\nFORGED\rFORGED\u2028FORGED\x85FORGED\x1b[2K"
EVERYTHING = {"log_prompt": True, "log_generation_params": True, "log_requests": True}
BODIES = {"log_chat_completion_requests": True}
TEXT_FIELDS = """model prompt stop text name model_name id prompt_template prompt_template_name preset repo_id
    folder_name revision backend"""


def assert_not_forged(log):
    assert "FORGED" in log
    assert [line for line in log.splitlines() if line.lstrip().startswith("FORGED") or "\x1b" in line] == []


def test_prompts_are_logged_only_when_asked(configure, http_client, open_daemon):
    def send(secret):
        http_client.post("/v1/completions", json={"prompt": secret, "max_tokens": 1}).raise_for_status()
        http_client.post("/v1/completions", json={"prompt": [secret, 5]})
        messages = [{"role": "user", "content": secret}]
        http_client.post(
            "/v1/chat/completions", json={"messages": messages, "max_tokens": 1}
        ).raise_for_status()
        return open_daemon.log().count(secret)

    configure(logging=EVERYTHING | {"log_prompt": False})
    assert send("the first secret") == 0
    configure(logging={"log_prompt": True})
    assert send("the second secret") == 2


def test_no_route_lets_a_client_forge_a_line(configure, http_client, open_daemon):
    configure(
        logging=EVERYTHING | BODIES, model={"inline_model_loading": True}, network={"api_servers": "kobold"}
    )
    logged_before = len(open_daemon.log())
    base = {"prompt": "a", "max_tokens": 1, "model_name": "missing"}
    bodies = [base | {field: FORGERY} for field in TEXT_FIELDS.split()]
    bodies += [base | {FORGERY: 1}, {"overrides": {FORGERY: {"override": 1}}}]
    bodies += [base | {"messages": [{"role": "user", "content": FORGERY}]}]
    for path, methods in http_client.get("/openapi.json").json()["paths"].items():
        http_client.get(f"{path}/{quote(FORGERY)}", headers={"X-Forwarded-For": b"x\x85FORGED"})
        for body in bodies if "post" in methods and "unload" not in path else ():
            assert http_client.post(path, json=body).status_code != 500
    for broken in (
        b"x\nFORGED\r\n\r\n",
        b"GET /\x1b[2K HTTP/1.1\r\n\r\n",
        b"GET / HTTP/1.1\r\na: b\nFORGED\r\n\r\n",
    ):
        with socket.create_connection(
            (http_client.base_url.host, http_client.base_url.port), timeout=20
        ) as client:
            client.sendall(broken)
            assert client.recv(12) == b"HTTP/1.1 400"
    assert_not_forged(open_daemon.log()[logged_before:])


def test_keys_stay_out_of_the_log_wherever_they_are_sent(configure, http_client, open_daemon):
    configure(logging=EVERYTHING, network={"disable_auth": False})
    logged_before = len(open_daemon.log())
    keys = open_daemon.api_key, open_daemon.admin_key
    for key in keys:
        for headers in ({"Authorization": f"Bearer {key}"}, {"x-admin-key": key}, {"x-api-key": f"{key}x"}):
            http_client.get(f"/v1/models/{key}", params={"key": key}, headers=headers)
            http_client.get("/v1/status", headers=headers)
            http_client.post(
                "/v1/completions", json={"prompt": key, "stop": key, "max_tokens": 1}, headers=headers
            )
    log = open_daemon.log()[logged_before:]
    assert "prompt: '<key>'" in log
    assert [key for key in keys if key in log] == []


def test_a_chats_body_is_logged_on_request_even_if_it_is_refused(configure, http_client, open_daemon):
    configure(logging=BODIES, network={"disable_auth": False})
    body = {"messages": f"not a list {open_daemon.api_key}"}
    reply = http_client.post("/v1/chat/completions", json=body, headers={"x-api-key": open_daemon.api_key})
    assert reply.status_code == 400
    assert """Chat request: '{"messages":"not a list <key>"}'""" in open_daemon.log()
