"""`gpuloom status` and `chat`, and `doctor` beside a daemon that runs."""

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
from daemon.cli.console.chat import Conversation
from daemon.cli.console.status import ConfigState, Model, Replica, Status, Totals, Verdict, format_status
from daemon.cli.console.terminal import escape_controls
from tests.support.commands import run_command
from tests.support.daemon import GPULOOM, checkout_environment, free_port, running_daemon
from tests.support.serving import greedy, virtual_cpus

NAME = "[bold]tiny[/bold]"
TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("console")


@pytest.fixture(scope="module")
def daemon(home, tiny_folder):
    (home / "templates").mkdir()
    (home / "templates/lines.jinja").write_text(TEMPLATE)
    model = {"model_name": tiny_folder, "id": NAME, "prompt_template": "lines"}
    with running_daemon(home, {"model": model, "hardware": virtual_cpus(1)}) as running:
        yield running


@contextmanager
def started(folder, *arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [*GPULOOM, *arguments],
        cwd=folder,
        env=checkout_environment(),
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


class Talker(BaseHTTPRequestHandler):
    """Says what no real model can be made to say: control codes, split between events."""

    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        self.server.asked.append(messages)
        self.send_response(200)
        self.end_headers()
        for piece in ("[red]a\x1b", "[2Jb\n"):
            self.wfile.write(f"data: {json.dumps({'choices': [{'delta': {'content': piece}}]})}\n\n".encode())
        if messages[-1]["content"] == "go on for ever":
            self.rfile.read()
            self.server.left.set()
        else:
            self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *arguments):
        pass


def test_chat_remembers_stops_at_ctrl_c_and_prints_only_text(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Talker) as server:
        server.asked, server.left = [], threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"127.0.0.1:{server.server_port}"
        with started(tmp_path, "chat", "--url", url, "--model", "m", "--system", "Be brief.") as chat:
            print("go on for ever", file=chat.stdin, flush=True)
            assert chat.stdout.readline() == "[red]a\\x1b[2Jb\n"
            chat.send_signal(signal.SIGINT)
            assert server.left.wait(60)
            _, errors = chat.communicate("\nand now?\r\n", 60)
        server.shutdown()
    assert (chat.returncode, errors) == (0, "note: stopped\n")
    said = ["Be brief.", "go on for ever", "[red]a\x1b[2Jb\n", "and now?"]
    assert [message["content"] for message in server.asked[-1]] == said


def test_an_answer_starts_on_a_line_of_its_own_after_reasoning(monkeypatch, capsys):
    async def stream(target, path, body, kind, timeout_s):
        for delta in ({"reasoning_content": "H"}, {"reasoning_content": "m."}, {"content": "Yes."}, {}):
            yield msgspec.convert({"choices": [{"delta": delta}]}, kind)

    monkeypatch.setattr(f"{Conversation.__module__}.stream", stream)
    with monkeypatch.context() as terminal:
        terminal.setattr(sys, "stderr", sys.stdout)
        Conversation(ServerAddress(""), "m", None, None).ask("Well?")
    assert capsys.readouterr().out == "Hm.\nYes.\n"


def test_no_control_code_survives():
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


def test_the_command_line_starts_without_the_heavy_parts():
    code = "import sys, daemon.cli; print({'torch', 'fastapi', 'rich', 'msgspec'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], env=checkout_environment()) == b"set()\n"


@pytest.mark.slow
def test_status_shows_a_real_daemon(daemon, home):
    greedy(daemon, [5, 6, 7], 4)
    text = run_command(home, "status").stdout
    assert f"{NAME}: ready, on device 0" in text
    assert "tokens/s generated" in text
    assert all(f"  {row} " in text for row in ("verdict", "evidence", "advice"))
    assert "planned of 1.00 GiB" in text
    with started(home, "status", "--watch", "--json") as watch:
        assert [json.loads(watch.stdout.readline())["models"][0]["id"] for _ in range(2)] == [NAME] * 2
        watch.send_signal(signal.SIGINT)
        assert "Traceback" not in watch.communicate(timeout=60)[1]
    assert "admin key" in run_command(home, "status", "--api-key", daemon.api_key).stderr
    assert "nothing listens" in run_command(home, "status", "--url", f"127.0.0.1:{free_port()}").stderr


@pytest.mark.slow
def test_each_piped_line_is_a_turn(daemon, home):
    def served():
        return daemon.status()["models"][0]["replicas"][0]["served"]

    before = served()
    done = run_command(home, "chat", "--max-tokens", 4, typed="hello\nagain")
    assert (done.returncode, served() - before) == (0, 2), done.stderr
    refused = run_command(home, "chat", typed="a b c " * 20_000)
    assert refused.returncode == 1
    assert "answered 400" in refused.stderr


@pytest.mark.slow
def test_doctor_passes_while_our_daemon_holds_the_port(daemon, home):
    done = run_command(home, "doctor", "--timeout", 200)
    assert done.returncode == 0, done.stdout
    assert "held by this config's daemon" in done.stdout
