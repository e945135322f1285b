"""The real Claude Code works on a file, against a daemon whose model recites its replies.

Both run in a network namespace that has only loopback, and Claude Code gets an empty environment and home
folder. The fixture runs this file as a script inside that namespace, and the tests read what it left.
"""

import json
import os
import shutil
import subprocess
import sys
from base64 import b64decode
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support.daemon import running_daemon
from tests.support.network_namespace import run_isolated, start_loopback
from tests.support.reciting import MAX_SEQ_LEN, cue, reciting_config, reply

pytestmark = pytest.mark.slow

KEY = "a-dummy-key"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
# These are the settings in docs/agents.md.
SETTINGS = {
    "ANTHROPIC_AUTH_TOKEN": KEY,
    "ANTHROPIC_MODEL": "reciter",
    **{f"ANTHROPIC_DEFAULT_{size}_MODEL": "reciter" for size in ("HAIKU", "SONNET", "OPUS")},
    "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(MAX_SEQ_LEN),
    "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "8192",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
}


def scripts(work):
    greeting = {"file_path": str(work / "greeting.txt")}
    return {
        "plain": [reply("There is nothing to do.")],
        "fix": [
            reply(
                "I will read both files.",
                ("Read", greeting),
                ("Read", {"file_path": str(work / "pixel.png")}),
                reasoning="The typo must be in the file.",
            ),
            reply(
                "",
                ("Edit", greeting | {"old_string": "Helo, world", "new_string": 'Hello, "wörld"'}),
                reasoning="One l is missing.",
            ),
            reply("", ("Bash", {"command": "cat greeting.txt"})),
            reply("The typo is fixed.", reasoning="That worked."),
        ],
        "review": [reply("", ("Bash", {"command": "wc -l greeting.txt"})), reply("It has one line.")],
    }


def run_sessions(folder, claude):
    start_loopback()
    (folder / "api_tokens.yml").write_text(f"api_key: {KEY}\nadmin_key: another-{KEY}\n")
    work, home = folder / "work", folder / "home"
    work.mkdir()
    home.mkdir()
    (work / "greeting.txt").write_text("Helo, world\n")
    (work / "pixel.png").write_bytes(b64decode(PIXEL))

    def run(name, prompt, *arguments, **settings):
        basics = {"HOME": str(home), "TMPDIR": str(home), "PATH": os.defpath}
        command = [claude, "--print", "--verbose", "--output-format=stream-json", *arguments]
        with (folder / f"{name}.jsonl").open("w") as output:
            subprocess.run(
                [*command, "--permission-mode=acceptEdits", "--disallowedTools", "WebSearch"],
                input=prompt,
                cwd=work,
                env=basics | {"ANTHROPIC_BASE_URL": daemon.url} | SETTINGS | settings,
                stdout=output,
                text=True,
                timeout=150,
            )

    with running_daemon(
        folder,
        reciting_config(folder, scripts(work)),
        fork_workers=False,
    ) as daemon:
        run("fix", f"Fix the typo in greeting.txt. {cue('fix')}")
        run("review", f"How long is it? {cue('review')}", "--continue")
        # With a larger context, Claude Code does not see the overflow coming.
        run("overflow", "1 " * MAX_SEQ_LEN, CLAUDE_CODE_MAX_CONTEXT_TOKENS="1000000")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not (claude := shutil.which("claude")):
        pytest.skip("needs Claude Code")
    folder = tmp_path_factory.mktemp("claude-code")
    run_isolated(__file__, folder, claude)
    return folder


def records(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def test_it_edits_a_file_over_several_turns_and_survives_an_image(folder):
    *steps, result = records(folder / "fix.jsonl")
    assert (result["is_error"], result["result"]) == (False, "The typo is fixed.")
    assert (folder / "work/greeting.txt").read_text() == 'Hello, "wörld"\n'
    results = [block for step in steps if step["type"] == "user" for block in step["message"]["content"]]
    assert [bool(block.get("is_error")) for block in results] == [False] * 4
    assert any(block["content"][0]["type"] == "image" for block in results if type(block["content"]) is list)


def test_it_resumes_a_session(folder):
    assert records(folder / "review.jsonl")[-1]["result"] == "It has one line."


def test_each_turn_finds_the_last_prompt_in_the_cache(folder):
    [session] = (file for file in (folder / "home").rglob("*.jsonl") if cue("fix") in file.read_text())
    replies = [record["message"] for record in records(session) if record["type"] == "assistant"]
    turns = {message["id"]: message["usage"] for message in replies}
    assert len(turns) == 6
    for earlier, later in pairwise(turns.values()):
        prompt_tokens = earlier["input_tokens"] + earlier["cache_read_input_tokens"]
        assert prompt_tokens > 10_000
        assert later["cache_read_input_tokens"] >= 0.9 * prompt_tokens


def test_it_recognizes_a_full_context(folder):
    """These are Claude Code's own words. It shows any other error as "API Error"."""
    assert records(folder / "overflow.jsonl")[-1]["result"].startswith("Prompt is too long")


if __name__ == "__main__":
    run_sessions(Path(sys.argv[1]), sys.argv[2])
