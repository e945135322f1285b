"""The real Codex CLI works on a file, against a daemon whose model recites its replies.

Both run in a network namespace that has only loopback, and Codex gets an empty environment and home folder.
The fixture runs this file as a script inside that namespace, and the tests read what it left.
"""

import json
import os
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support.daemon import running_daemon
from tests.support.network_namespace import run_isolated, start_loopback
from tests.support.reciting import MAX_SEQ_LEN, OneToken, cue, reciting_config, reply

pytestmark = pytest.mark.slow

KEY = "a-dummy-key"
CONFIG = """\
model = "reciter"
model_provider = "gpuloom"
model_context_window = {context}

[model_providers.gpuloom]
name = "gpuloom"
base_url = "{url}/v1"
env_key = "GPULOOM_API_KEY"
"""
PATCH = '*** Begin Patch\n*** Update File: greeting.txt\n@@\n-Hello, world\n+Hello, "wörld"\n*** End Patch\n'
SCRIPTS = {
    "fix": [
        reply(
            "I will read it first.",
            ("exec_command", {"cmd": "cat greeting.txt"}),
            ("goals.get_goal", {}),
            reasoning="The typo must be in the file.",
        ),
        reply(
            "", ("exec_command", {"cmd": "sed -i s/Helo/Hello/ greeting.txt"}), reasoning="One l is missing."
        ),
        reply("", ("exec_command", {"cmd": "cat greeting.txt"})),
        reply("The typo is fixed.", reasoning="That worked."),
    ],
    "review": [reply("", ("exec_command", {"cmd": "wc -l greeting.txt"})), reply("It has one line.")],
    "patch": [OneToken(reply("", ("apply_patch", {"input": PATCH}))), reply("The patch is applied.")],
}


def run_sessions(folder, codex):
    start_loopback()
    (folder / "api_tokens.yml").write_text(f"api_key: {KEY}\nadmin_key: another-{KEY}\n")
    (work := folder / "work").mkdir()
    (work / "greeting.txt").write_text("Helo, world\n")
    results = {}

    def run(name, home_name, prompt, *arguments):
        home = folder / home_name
        (home / ".codex").mkdir(parents=True, exist_ok=True)
        (home / ".codex/config.toml").write_text(CONFIG.format(url=daemon.url, context=MAX_SEQ_LEN))
        path = os.pathsep.join([str(Path(shutil.which("node") or codex).parent), os.defpath])
        finished = subprocess.run(
            [codex, "exec", "--json", "--skip-git-repo-check", *arguments, "-"],
            input=prompt,
            cwd=work,
            env={"HOME": str(home), "PATH": path, "GPULOOM_API_KEY": KEY},
            capture_output=True,
            text=True,
            timeout=150,
        )
        results[name] = {
            "status": finished.returncode,
            "output": finished.stdout + finished.stderr,
            "file": (work / "greeting.txt").read_text(),
        }

    with running_daemon(folder, reciting_config(folder, SCRIPTS), fork_workers=False) as daemon:
        writable = ("--sandbox", "workspace-write")
        run("fix", "home", f"Fix the typo in greeting.txt. {cue('fix')}", *writable)
        # New permissions reach the model as a developer message in mid-conversation.
        run(
            "review", "home", f"How long is it? {cue('review')}", "--sandbox", "read-only", "resume", "--last"
        )
        # Codex offers its custom tool `apply_patch` only to models that it knows by name.
        run("patch", "patch-home", f"Quote the world. {cue('patch')}", *writable, "--model", "gpt-5.5")
        run("overflow", "overflow-home", "1 " * MAX_SEQ_LEN)
    (folder / "results.json").write_text(json.dumps(results))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not (codex := shutil.which("codex")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the Codex CLI")
    folder = tmp_path_factory.mktemp("codex")
    run_isolated(__file__, folder, codex)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return json.loads((folder / "results.json").read_bytes())


@pytest.fixture(scope="module")
def session(folder):
    """What Codex recorded of the conversation that it began with `fix` and resumed with `review`."""
    [file] = (folder / "home/.codex/sessions").rglob("*.jsonl")
    return [json.loads(line)["payload"] for line in file.read_bytes().splitlines()]


def test_it_edits_a_file_over_several_turns(results, session):
    assert results["fix"]["status"] == 0, results["fix"]["output"]
    assert results["fix"]["file"] == "Hello, world\n"
    assert "The typo is fixed." in results["fix"]["output"]
    outputs = [record["output"] for record in session if record.get("type") == "function_call_output"]
    assert any("Helo, world" in output for output in outputs)
    assert any('"goal":null' in output for output in outputs)  # The namespaced tool ran.


def test_it_resumes_with_a_developer_message_in_mid_conversation(results, session):
    assert results["review"]["status"] == 0, results["review"]["output"]
    assert "It has one line." in results["review"]["output"]
    roles = [record["role"] for record in session if record.get("type") == "message"]
    assert "developer" in roles[roles.index("assistant") :]


def test_each_turn_finds_the_last_prompt_in_the_cache(session):
    counts = [record["info"] for record in session if record.get("type") == "token_count" and record["info"]]
    turns = {count["total_token_usage"]["input_tokens"]: count["last_token_usage"] for count in counts}
    assert len(turns) == len(SCRIPTS["fix"]) + len(SCRIPTS["review"])
    for earlier, later in pairwise(turns.values()):
        assert earlier["input_tokens"] > 10_000
        assert later["cached_input_tokens"] >= 0.9 * earlier["input_tokens"]


def test_it_applies_a_patch_from_a_custom_tool(results):
    assert results["patch"]["status"] == 0, results["patch"]["output"]
    assert results["patch"]["file"] == 'Hello, "wörld"\n'


def test_it_knows_a_full_context_and_does_not_retry(results):
    assert "ran out of room in the model's context window" in results["overflow"]["output"]
    assert "Reconnecting" not in results["overflow"]["output"]


if __name__ == "__main__":
    run_sessions(Path(sys.argv[1]), sys.argv[2])
