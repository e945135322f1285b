"""Converts model folders with Ollama, which `.ci/run` puts on PATH. Its server sees only loopback."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

from tests.support.llama_cpp import find
from tests.support.network_namespace import run_isolated, start_loopback


def convert(home: Path, *folders: Path) -> None:
    """Links FOLDER.gguf to the blob of each folder."""
    run_isolated(__file__, find("ollama"), home, *folders)


def _convert(program: str, home: str, *folders: str) -> None:
    start_loopback()
    os.environ |= {"HOME": home, "OLLAMA_MODELS": home, "OLLAMA_HOST": "127.0.0.1", "OLLAMA_NO_CLOUD": "1"}
    with subprocess.Popen([program, "serve"]) as server:
        try:
            deadline_s = time.monotonic() + 60
            while subprocess.run([program, "list"], capture_output=True).returncode:
                assert time.monotonic() < deadline_s and server.poll() is None, "Ollama did not start"
                time.sleep(0.1)
            for folder in map(Path, folders):
                (folder / "Modelfile").write_text("FROM .\n")
                subprocess.run([program, "create", "model"], cwd=folder, check=True, timeout=60)
                shown = subprocess.check_output([program, "show", "--modelfile", "model"], text=True)
                folder.with_suffix(".gguf").hardlink_to(re.findall("^FROM (.*)", shown, re.MULTILINE)[0])
        finally:
            server.terminate()


if __name__ == "__main__":
    _convert(*sys.argv[1:])
