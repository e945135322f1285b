"""`gpuloom status` and `chat` against scripted servers, and the HTTP client that they share."""

import json
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import pytest

from daemon.cli.console.address import ServerAddress
from daemon.cli.console.chat import Conversation, typed_image
from daemon.cli.console.client import ServerError, fetch
from daemon.cli.console.status import ConfigState, Model, Replica, Status, Totals, Verdict, format_status
from daemon.cli.console.terminal import escape_controls
from loaders.version import VERSION
from tests.support.commands import call_command, run_and_list_imports, started_command
from tests.support.daemon import checkout_environment, free_port


class ScriptedChat(BaseHTTPRequestHandler):
    """Streams what no real model can be made to say: an escape sequence that is split between events."""

    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        self.server.histories.append(messages)
        self.send_response(200)
        self.end_headers()
        for piece in ("[red]a\x1b", "[2Jb\n"):
            self.wfile.write(f"data: {json.dumps({'choices': [{'delta': {'content': piece}}]})}\n\n".encode())
        if messages[-1]["content"] == "go on for ever":
            self.rfile.read()
            self.server.disconnected.set()
        else:
            self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *arguments):
        pass


def test_chat_remembers_stops_at_ctrl_c_and_prints_only_text(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedChat) as server:
        server.histories, server.disconnected = [], threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"127.0.0.1:{server.server_port}"
        with started_command(tmp_path, "chat", "--url", url, "--model", "m", "--system", "Be brief.") as chat:
            print("go on for ever", file=chat.stdin, flush=True)
            assert chat.stdout.readline() == "[red]a\\x1b[2Jb\n"
            chat.send_signal(signal.SIGINT)
            assert server.disconnected.wait(60)
            _, errors = chat.communicate("\nand now?\r\n", 60)
        server.shutdown()
    assert (chat.returncode, errors) == (0, "note: stopped\n")
    said = ["Be brief.", "go on for ever", "[red]a\x1b[2Jb\n", "and now?"]
    assert [message["content"] for message in server.histories[-1]] == said


@pytest.mark.parametrize("name", ["a b.png", "'a b.png' ", r"a\ b.png"])
def test_an_image_is_named_as_typed_or_as_a_terminal_pastes_it(name):
    assert (str(typed_image(f"/image {name}")), typed_image(f"/images {name}")) == ("a b.png", None)


def test_an_answer_starts_on_a_line_of_its_own_after_reasoning(monkeypatch, capsys):
    async def stream(target, path, body, kind, timeout_s):
        for delta in ({"reasoning_content": "H"}, {"reasoning_content": "m."}, {"content": "Yes."}, {}):
            yield msgspec.convert({"choices": [{"delta": delta}]}, kind)

    monkeypatch.setattr(f"{Conversation.__module__}.stream", stream)
    with monkeypatch.context() as terminal:
        terminal.setattr(sys, "stderr", sys.stdout)
        Conversation(ServerAddress(""), "m", None, None).ask("Well?")
    assert capsys.readouterr().out == "Hm.\nYes.\n"


def test_control_codes_are_escaped():
    cleaned = escape_controls("".join(map(chr, range(0xA0))) + "\u202e\ud800")
    assert cleaned.replace("\n", "").replace("\t", "").isprintable()
    assert escape_controls("é 👩‍💻\t[b]\n") == "é 👩‍💻\t[b]\n"


def test_rates_are_the_growth_of_counters():
    def reading(*totals):
        replicas, verdict = [Replica(3, 1, 64, 16, 0, None, [])], Verdict("host", "It waits.", "Do this.")
        model = Model("a\nb", "ready", None, [], replicas, totals=Totals(*totals), bottleneck=verdict)
        return Status(ConfigState(None), [model])

    before, after = reading(10, 100, 1, 1.0, 9, 1.0), reading(50, 300, 3, 1.5, 109, 2.0)
    text = format_status(after, before, 2.0)
    for part in (
        "a\\nb: ready",
        "100 tokens/s generated, 20 prefilled",
        "250.0 ms to",
        "10.0 ms between",
        "Do this.",
    ):
        assert part in text
    assert "tokens/s" not in format_status(before, after, 2.0)


def test_status_shows_the_version_side_file_errors_and_usage():
    reply = {
        "version": "0.0.9",
        "config": {"error": None, "file_errors": {"api_tokens.yml": "line 2: close the quote"}},
        "models": [],
        "usage": {"ann\nbo": {"requests": 2, "prompt_tokens": 1500, "completion_tokens": 7}},
    }
    lines = format_status(msgspec.convert(reply, Status), None, 1).splitlines()
    assert lines[0] == f"gpuloom 0.0.9 (this command is {VERSION})"
    assert lines[2:4] == ["api_tokens.yml has an error:", "  line 2: close the quote"]
    assert lines[-1] == "key ann\\nbo: 2 requests, 1,500 prompt and 7 completion tokens"


def test_status_tells_a_restart_from_a_failure():
    model = {"id": "a", "state": "failed", "restarting": True, "error": None, "workers": []}
    reply = {"config": {"error": None}, "models": [model], "failed_loads": [{"id": "b", "error": "Too big."}]}
    text = format_status(msgspec.convert(reply, Status), None, 1)
    assert text == "a: restarting\n\nb: could not be loaded\n  Too big."


def test_version_is_printed_without_a_subcommand(tmp_path):
    done = call_command(tmp_path, "--version")
    assert (done.returncode, done.stdout) == (0, f"gpuloom {VERSION}\n")


def test_the_command_line_starts_without_the_heavy_parts():
    code = (
        "import sys, daemon.cli.commands; print({'torch', 'fastapi', 'rich', 'msgspec'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], env=checkout_environment()) == b"set()\n"


def test_status_reports_a_closed_port_without_importing_the_server(tmp_path):
    done, imported = run_and_list_imports(tmp_path, "status", "--url", f"127.0.0.1:{free_port()}")
    assert "nothing listens" in done.stderr
    assert imported & {"aiohttp", "fastapi", "torch"} == {"aiohttp"}


class ScriptedReply(BaseHTTPRequestHandler):
    """Sends the server's `reply` as raw bytes. If that is None, it waits until the client disconnects."""

    def do_GET(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.wfile.write(self.server.reply if self.server.reply is not None else self.rfile.read())

    do_POST = do_GET


@contextmanager
def replying(reply):
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedReply) as server:
        server.reply = reply
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (None, "sent nothing for 0.2 s"),
        (b"", "/v1/status failed"),
        (b"SSH-2.0-OpenSSH\r\n", "/v1/status failed"),
        (b"HTTP/1.0 200 OK\r\n\r\n<html>", "does not answer as gpuloom does .*: '<html>'"),
        (b"HTTP/1.0 307 Moved\r\nLocation: /v1/other\r\n\r\n", "answered 307"),
        (b'HTTP/1.0 401 No\r\n\r\n{"error": {"message": "bad"}}', "401: 'bad'; give a key with --api-key"),
    ],
)
def test_a_failed_request_names_the_cause(reply, message):
    with replying(reply) as url, pytest.raises(ServerError, match=message):
        fetch(ServerAddress(url), "/status", Status, 0.2 if reply is None else 60)


@pytest.mark.parametrize(("ending", "exit_code"), [(b"data: [DONE]", 0), (b"", 1)])
def test_chat_ignores_proxies_reads_long_events_and_notices_a_cut_stream(tmp_path, ending, exit_code):
    event = json.dumps({"choices": [{"delta": {"content": "x" * 300_000}}]}).encode()
    proxy = dict.fromkeys(("http_proxy", "HTTP_PROXY"), f"http://127.0.0.1:{free_port()}") | {"no_proxy": ""}
    with replying(b"HTTP/1.0 200 OK\r\n\r\ndata: " + event + b"\n\n" + ending) as url:
        done = call_command(tmp_path, "chat", "--url", url, "--model", "m", environment=proxy, typed="Hi")
    assert (done.returncode, len(done.stdout)) == (exit_code, 300_001)
    assert ("the stream ended before" in done.stderr) == bool(exit_code)
