"""deploy/nginx.conf in a real nginx, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import psutil
import pytest

from tests.support.daemon import CHECKOUT, free_port, running_daemon
from tests.support.live import hold
from tests.support.serving import model_status, virtual_cpus, wait_for, with_faults

MAIN_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    log_format ends '{"ended_s": $msec, "label": "$args", "tried": "$upstream_addr"}';
    access_log access.log ends;
    include gpuloom.conf;
}
"""
CLIENTS, MOST_REQUESTS_EACH, LONG_TOKENS = 8, 2000, 1000


@pytest.fixture(scope="module")
def nginx():
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    return program or (pytest.fail if os.environ.get("CI") else pytest.skip)("needs nginx")


@contextmanager
def balancer(nginx, folder, first_port, second_port):
    """A client, which never retries, of an nginx whose file differs from ours only in its ports."""
    text, port = (CHECKOUT / "deploy/nginx.conf").read_text(), free_port()
    for old, new in (("5000 ", f"{first_port} "), ("5001 ", f"{second_port} "), ("8080;", f"{port};")):
        assert text.count(f" 127.0.0.1:{old}") == 1
        text = text.replace(f" 127.0.0.1:{old}", f" 127.0.0.1:{new}")
    (folder / "gpuloom.conf").write_text(text)
    (folder / "nginx.conf").write_text(MAIN_CONFIG)

    def listens():
        assert process.poll() is None, (folder / "error.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "error.log"]) as process:
        try:
            wait_for(listens)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client:
                yield client
        finally:
            process.kill()


@contextmanager
def stand_in(status):
    """Reads each POST, and answers `status`, or with None hangs up. Gives its port and the bodies' sizes."""
    sizes = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sizes.append(len(self.rfile.read(int(self.headers["Content-Length"]))))
            if status:
                self.send_response(status)
                self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_port, sizes
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("path", "first", "second", "answer", "repeats"),
    [
        ("/v1/chat/completions", None, 200, 200, 1),
        ("/v1/completions", 503, 200, 200, 1),
        ("/v1/embeddings", 429, 200, 200, 1),
        ("/v1/responses", 503, 200, 200, 1),
        ("/v1/messages", 503, 200, 200, 1),
        ("/v2/rerank", 503, 200, 200, 1),
        ("/v1/completions", 429, 429, 429, 1),
        ("/v1/completions", 500, 200, 500, 0),
        ("/v1/model/unload", None, 200, 502, 0),
        ("/v1/model/load", 503, 200, 503, 0),
    ],
)
def test_only_requests_that_change_nothing_are_repeated(
    nginx, tmp_path, path, first, second, answer, repeats
):
    body = b" " * 2**21  # over nginx's own limit, and its buffer
    with (
        stand_in(first) as (first_port, first_got),
        stand_in(second) as (second_port, second_got),
        balancer(nginx, tmp_path, first_port, second_port) as client,
    ):
        assert client.post(path, content=body).status_code == answer
    assert (first_got, second_got) == ([len(body)], [len(body)] * repeats)


@pytest.fixture
def daemons(tmp_path, tiny_folder):
    keys = tmp_path / "api_tokens.yml"
    keys.write_text("{api_key: for-clients, admin_key: for-admins}")
    config = {
        "network": {"sse_ping_interval": 1},
        "model": {"model_name": tiny_folder, "max_seq_len": 2048, "cache_size": 8192},
        "hardware": virtual_cpus(2),
        "limits": {"shutdown_timeout_s": 120},
    }
    environment = with_faults(holdable=True)
    environment |= {"GPULOOM_NETWORK_API_TOKENS_FILE": str(keys), "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        pair = [
            stack.enter_context(
                running_daemon(tmp_path / name, config, environment=environment, wait_ready=False)
            )
            for name in ("stopped", "survivor")
        ]
        for daemon in pair:
            daemon.wait_ready()
        yield pair


def complete(client, label, tokens, stream, on_line=lambda: None):
    """Fails unless the reply comes whole. `label` shows in nginx's log."""
    body = {"model": "tiny", "prompt": [5, 6, 7], "max_tokens": tokens, "ignore_eos": True}
    if stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    headers, lines = {"Authorization": "Bearer for-clients"}, []
    with client.stream("POST", f"/v1/completions?{label}", json=body, headers=headers) as response:
        assert response.status_code == 200, response.read()
        for line in filter(None, response.iter_lines()):
            lines.append(line.removeprefix("data: "))
            on_line()
    if stream:
        assert lines.pop() == "[DONE]"
    assert json.loads(lines[-1])["usage"]["completion_tokens"] == tokens


def connections_to(daemon):
    connections = psutil.Process(daemon.process.pid).net_connections("tcp")
    return sum(connection.status == psutil.CONN_ESTABLISHED for connection in connections)


@pytest.mark.slow
def test_stopping_one_of_two_daemons_under_load_loses_no_request(nginx, daemons, tmp_path):
    stopped, survivor = daemons
    enough, long, answered = threading.Event(), [], []

    def keep_asking(stream):
        for _ in range(MOST_REQUESTS_EACH):
            complete(client, "short", 2, stream)
            answered.append(stream)
            if enough.is_set():
                return

    def wait_for_answers(count):
        goal = len(answered) + count
        wait_for(lambda: len(answered) >= goal or any(asker.done() for asker in askers))

    ports = [httpx.URL(daemon.url).port for daemon in daemons]
    with ThreadPoolExecutor(CLIENTS + 4) as pool, balancer(nginx, tmp_path, *ports) as client:
        # While no worker steps, each daemon is given one long request of each kind.
        with ExitStack() as held:
            for daemon in daemons:
                held.callback(hold(daemon, model_status(daemon)["workers"][0]["pid"]))
            for _ in daemons:
                heard = threading.Event()
                long.append(pool.submit(complete, client, "stream", LONG_TOKENS, True, heard.set))
                assert heard.wait(60), "nginx holds back what an unfinished stream has sent"
            long += [pool.submit(complete, client, "whole", LONG_TOKENS, False) for _ in daemons]
            wait_for(lambda: [connections_to(daemon) for daemon in daemons] == [2, 2])
        askers = [pool.submit(keep_asking, number % 2 == 0) for number in range(CLIENTS)]
        wait_for_answers(40)
        stopped.process.terminate()
        signalled_s = time.time()
        assert stopped.process.wait(150) == 0
        wait_for_answers(40)
        enough.set()
        for request in long + askers:
            request.result()

    entries = [json.loads(line) for line in (tmp_path / "access.log").read_text().splitlines()]
    gone, alive = (f"127.0.0.1:{port}" for port in ports)
    drained = {each["label"] for each in entries if each["tried"] == gone and each["ended_s"] > signalled_s}
    assert drained >= {"stream", "whole"}
    assert any(each["tried"] == f"{gone}, {alive}" for each in entries)
    # What the daemon had begun, it finished itself.
    assert all(each["tried"] in (gone, alive) for each in entries if each["label"] != "short")
    assert "Traceback" not in stopped.log() + survivor.log()
