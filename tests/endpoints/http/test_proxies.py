"""What proxies and monitors send, against the real app and HTTP server, with no model."""

import gzip
import socket
import threading
import zlib

import httpx
import pytest
from fastapi import Request, Response

from endpoints.app import create_app
from endpoints.http.body import read_body
from endpoints.http.context import HttpContext, HttpOptions
from endpoints.http.keys import Keys
from endpoints.http.server import HttpServer, open_port
from loaders.settings.limits import LimitSettings

BODY = b"0123456789abcdef" * 2**16  # One MiB, which is the limit.


@pytest.fixture(scope="module")
def context():
    return HttpContext(HttpOptions(limits=LimitSettings(max_body_mib=1)))


@pytest.fixture(scope="module")
def http(context):
    app = create_app(context)

    @app.post("/echo")
    async def echo(request: Request) -> Response:
        return Response(await read_body(request))

    app.get("/echo")(lambda: "here")
    server = HttpServer(app, context)
    with open_port("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        with httpx.Client(
            base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", trust_env=False
        ) as client:
            yield client
        server.should_exit = True
        thread.join()


def test_head_is_get_without_the_body(http):
    head, got = http.head("/echo"), http.get("/echo")
    assert (head.status_code, head.content, head.headers["content-length"]) == (200, b"", "6")
    assert got.json() == "here"


@pytest.mark.parametrize(
    ("method", "path", "status", "allowed"),
    [
        ("OPTIONS", "/echo", 204, "GET, HEAD, POST, OPTIONS"),
        ("PUT", "/echo", 405, "GET, HEAD, POST, OPTIONS"),
        ("HEAD", "/v1/chat/completions", 405, "POST, OPTIONS"),
        ("OPTIONS", "/v1/models/a/b", 204, "GET, HEAD, OPTIONS"),
        ("OPTIONS", "/nowhere", 404, None),
    ],
)
def test_a_routes_methods_are_listed(http, method, path, status, allowed):
    response = http.request(method, path)
    assert (response.status_code, response.headers.get("allow")) == (status, allowed)


@pytest.mark.parametrize(
    ("coding", "content"),
    [
        ("gzip", gzip.compress(BODY)),
        ("GZIP", gzip.compress(BODY[:5]) + gzip.compress(BODY[5:])),
        ("deflate", zlib.compress(BODY)),
        ("identity", BODY),
        ("utf-8", BODY),
    ],
    ids=["gzip", "members", "deflate", "identity", "mistaken"],
)
def test_a_compressed_body_is_inflated(http, coding, content):
    pieces = (content[start : start + 999] for start in range(0, len(content), 999))
    for sent in (content, pieces):
        assert http.post("/echo", content=sent, headers={"Content-Encoding": coding}).content == BODY


@pytest.mark.parametrize(
    ("coding", "content", "status", "cause"),
    [
        ("gzip", gzip.compress(BODY + b"!"), 413, "max_body_mib"),
        ("gzip", gzip.compress(BODY)[:-9], 400, "ends before"),
        ("gzip", gzip.compress(b"") * 1025, 400, "members"),
        ("gzip", b"plain", 400, "not gzip"),
        ("br", b"abc", 415, "Send gzip"),
    ],
    ids=["large", "cut", "members", "plain", "brotli"],
)
def test_a_compressed_body_is_refused_with_the_cause(http, coding, content, status, cause):
    response = http.post("/echo", content=content, headers={"Content-Encoding": coding})
    assert (response.status_code, cause in response.json()["detail"]) == (status, True)


def test_a_forwarded_prefix_is_kept_in_links_if_it_is_a_plain_path(http):
    for prefix in ("/llm", "/echo"):
        headers = {"X-Forwarded-Prefix": f"{prefix}/"}
        assert http.get("/echo", headers=headers).json() == "here"
        assert f"'{prefix}/openapi.json'" in http.get("/docs", headers=headers).text
        assert httpx.URL(http.get("/echo/", headers=headers).headers["location"]).path == f"{prefix}/echo"
    for prefix in ("//elsewhere", "/a'b", "/.."):
        assert "'/openapi.json'" in http.get("/docs", headers={"X-Forwarded-Prefix": prefix}).text


@pytest.mark.parametrize(
    ("headers", "kind"),
    [
        ({"Origin": "http://page.example"}, "permission_error"),
        ({}, "not_found_error"),
        ({"X-Forwarded-Prefix": "/llm"}, "not_found_error"),
    ],
)
def test_errors_under_anthropics_path_have_its_shape(http, headers, kind):
    body = http.post("/v1/messages/nothing", headers=headers).json()
    assert (body["type"], body["error"]["type"], set(body["error"])) == ("error", kind, {"type", "message"})


def test_an_empty_key_header_does_not_hide_the_bearer_token(http, context, monkeypatch):
    monkeypatch.setattr(context, "keys", Keys(("user-key",), "admin-key"))
    headers = {"x-api-key": "", "Authorization": "Bearer user-key"}
    assert http.post("/v1/token/decode", headers=headers).json()["error"]["param"] == "tokens"
    assert http.head("/v1/models").status_code == 401


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="This machine has no IPv6.")
@pytest.mark.parametrize("host", ["::", "[::]"])
def test_the_ipv6_wildcard_takes_ipv4_too(host):
    with open_port(host, 0) as listener, socket.create_connection(("127.0.0.1", listener.getsockname()[1])):
        connection, (address, *_) = listener.accept()
        connection.close()
    assert address == "::ffff:127.0.0.1"
