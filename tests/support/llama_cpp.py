"""Runs llama.cpp's programs and its converter, which are the oracle for GGUF. `.ci/run` puts them on PATH."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# The converter brings its own version of the gguf package, so it needs a process. One converts all folders.
_CONVERT_ALL = """
import json, os, runpy, sys
script, jobs, pre_tokenizer = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]
sys.path[:0] = [os.path.dirname(script), os.path.join(os.path.dirname(script), "gguf-py")]
if pre_tokenizer:
    from conversion.base import TextModel
    TextModel.get_vocab_base_pre = lambda self, tokenizer: pre_tokenizer
for arguments in jobs:
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")
"""


def find(name: str) -> Path:
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs llama.cpp's {name} on PATH")
    return Path(path)


def source_folder() -> Path:
    return find("convert_hf_to_gguf.py").resolve().parent


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-1000:]
    return done.stdout + done.stderr


def convert(*jobs: tuple[object, ...], pre_tokenizer: str = "") -> None:
    """Each job is a folder, the file to write, and the converter's flags.

    The converter recognizes only published tokenizers, so a made-up one needs `pre_tokenizer`.
    """
    arguments = [[str(folder), f"--outfile={file}", *flags] for folder, file, *flags in jobs]
    # The converter stores this flag on a model's class, from which a later job's class could inherit it.
    arguments.sort(key=lambda job: "--no-mtp" in job)
    run(
        sys.executable,
        "-c",
        _CONVERT_ALL,
        source_folder() / "convert_hf_to_gguf.py",
        json.dumps(arguments),
        pre_tokenizer,
    )


def quantize(source: Path, target: Path, quantization: str, *flags: str) -> Path:
    run(find("llama-quantize"), *flags, source, target, quantization)
    return target


def tokenize(model: Path, text: str) -> list[int]:
    command = [find("llama-tokenize"), "--model", model, "--ids", "--stdin", "--no-escape", "--log-disable"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


MIXED_TEXT = (
    "The keeper's log: it's 12345.678 km, THEY'RE late, isn't it?\n\n  Die Straße führt über Zürich. "
    "Привет, мир! Καλημέρα κόσμε. 日本語のテキストと中文文本，还有 한국어 문장. مرحبا بالعالم ١٢٣ שלום "  # noqa: RUF001
    "नमस्ते दुनिया สวัสดีครับ Tiếng Việt cafe\u0301 🧑‍🚀😀 𓀀\r\n"
    "\tdef camelCase(x):\n        return x**2 / a/b  # ok\n"
    "<|im_start|>user\nHi<|im_end|> <s> and   \n"
)
