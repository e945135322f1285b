"""How unhandled exceptions are logged and reported."""

import asyncio
import json

import httpx
import pytest
from fastapi import FastAPI

from endpoints.http.context import HttpContext, HttpOptions
from endpoints.http.keys import Keys
from endpoints.http.logs import RequestLogMiddleware, UnhandledErrorMiddleware
from endpoints.http.responses import CancellableResponse, EventStream

FORGERY = "x\nFORGED\rFORGED\u2028FORGED\x85FORGED\x1b[2K"


@pytest.mark.parametrize("sends_tracebacks", [False, True])
@pytest.mark.parametrize(("route", "status"), [("/whole", 500), ("/stream", 200)])
def test_a_traceback_forges_no_line_and_is_sent_only_on_request(caplog, route, status, sends_tracebacks):
    app = FastAPI()
    app.state.context = HttpContext(HttpOptions(send_tracebacks=sends_tracebacks), Keys(("SECRET",), "ADMIN"))
    app.add_middleware(UnhandledErrorMiddleware)
    app.add_middleware(RequestLogMiddleware)

    async def fail():
        raise RuntimeError(FORGERY) from KeyError(f"{FORGERY} SECRET")

    async def fail_in_a_stream(stream):
        await stream.open()
        await fail()

    app.get("/whole")(fail)
    app.get("/stream")(lambda: CancellableResponse(fail_in_a_stream(stream := EventStream(0)), stream))
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app))
    response = asyncio.run(client.get(f"http://localhost{route}"))
    error = json.loads(response.text.removeprefix("data: "))["error"]
    assert (response.status_code, "FORGED" in error["message"]) == (status, False)
    assert ("in fail" in error.get("trace", "")) == sends_tracebacks
    assert "in fail" in caplog.text
    assert "SECRET" not in caplog.text + response.text
    log = "\n".join(caplog.messages)
    assert "FORGED" in log
    assert [line for line in log.splitlines() if line.lstrip().startswith("FORGED") or "\x1b" in line] == []
