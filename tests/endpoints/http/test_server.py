"""Clients that stall, against the real HTTP server and routes that need no model."""

import asyncio
import socket
import threading
import time
from types import SimpleNamespace

import pytest
from fastapi import FastAPI, Response

from endpoints.http.context import HttpContext, HttpOptions
from endpoints.http.logs import RequestLogMiddleware
from endpoints.http.responses import CancellableResponse, EventStream
from endpoints.http.server import HttpServer
from loaders.settings.limits import LimitSettings
from tests.support.serving import wait_for

TIMEOUT_S = 0.5
WHOLE_BYTES = 2**25


def eventually(condition):
    wait_for(condition, timeout_s=20)


@pytest.fixture(scope="module")
def server():
    app = FastAPI()
    app.add_middleware(RequestLogMiddleware)
    limits = LimitSettings(receive_timeout_s=TIMEOUT_S, send_timeout_s=TIMEOUT_S)
    context = app.state.context = HttpContext(HttpOptions(limits=limits))
    running = set()

    async def endless(stream):
        running.add(stream)
        try:
            await stream.open()
            while True:
                await stream.write(b"x" * 2**16)
                await asyncio.sleep(0)
        finally:
            running.remove(stream)

    async def slow():
        await asyncio.sleep(3 * TIMEOUT_S)
        return b"done"

    app.get("/endless")(lambda: CancellableResponse(endless(stream := EventStream(0)), stream))
    app.get("/slow")(lambda: CancellableResponse(slow()))
    app.get("/whole")(lambda: Response(b"x" * WHOLE_BYTES))
    server = HttpServer(app, context)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield SimpleNamespace(
            address=listener.getsockname(), connections=server.server_state.connections, running=running
        )
        server.should_exit = True
        thread.join()


@pytest.fixture
def client(server):
    eventually(lambda: not server.connections)
    with socket.create_connection(server.address, timeout=20) as client:
        yield client


def read_to_end(client):
    return b"".join(iter(lambda: client.recv(2**16), b""))


@pytest.mark.parametrize("path", [b"/endless", b"/whole"])
def test_a_client_that_stops_reading_is_cut_off(server, client, path):
    client.sendall(b"GET %b HTTP/1.1\r\n\r\n" % path)
    assert client.recv(12) == b"HTTP/1.1 200"
    eventually(lambda: not server.connections and not server.running)


def test_a_client_that_reads_slowly_gets_everything(client):
    client.sendall(b"GET /whole HTTP/1.1\r\nconnection: close\r\n\r\n")
    with client.makefile("rb") as reply:
        received = 0
        while piece := reply.read(2**22):
            received += piece.count(b"x")
            time.sleep(TIMEOUT_S / 3)
    assert received == WHOLE_BYTES


def test_a_slow_handler_does_not_trigger_the_receive_timeout(client):
    client.sendall(b"GET /slow HTTP/1.1\r\nconnection: close\r\n\r\n")
    assert read_to_end(client).endswith(b"done")


@pytest.mark.parametrize(
    ("sent", "status", "words"),
    [
        (b"", b"", b""),
        (b"GET /whole HTTP/1.1\r\nhalf: a head", b"408", b"limits.receive_timeout_s"),
        (b"GET /whole HTTP/1.1\r\nlong: " + b"x" * 2**16, b"431", b"64 KiB"),
        (b"POST /nothing HTTP/1.1\r\ncontent-length: 9\r\n\r\nhalf", b"404", b""),
    ],
    ids=["silent", "slow head", "endless head", "refused body"],
)
def test_a_request_that_never_ends_loses_its_connection(client, sent, status, words):
    client.sendall(sent)
    reply = read_to_end(client)
    assert (reply[9:12], words in reply) == (status, True)
