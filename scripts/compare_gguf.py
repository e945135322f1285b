"""Compares token ids and perplexity with llama.cpp's, on SmolLM2-360M as llama.cpp converts and quantizes it.

    python -m scripts.compare_gguf FOLDER [QUANTIZATION ...]

llama.cpp's programs and its convert_hf_to_gguf.py must be on PATH. FOLDER keeps the GGUF files for the next
run. The exit status is 1 if the ids differ, or a perplexity differs by more than 1%.
"""

import argparse
import math
import re
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

from loaders.settings.model import ModelSettings
from loaders.sources.hub import locate_model
from tests.support import llama_cpp
from tests.support.daemon import Daemon, running_daemon

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
WINDOW_TOKENS = 256
SETTINGS = {"max_seq_len": WINDOW_TOKENS, "cache_size": WINDOW_TOKENS, "dtype": "float32", "replicas": 1}
TEXT = " ".join(topics["execmodel"].split())


class Comparison(NamedTuple):
    same_ids: bool
    ours: float
    theirs: float


def compare(daemon: Daemon, file: Path, num_windows: int) -> Comparison:
    """`daemon` serves `file`."""
    ids = daemon.request("/v1/token/encode", {"text": llama_cpp.MIXED_TEXT})["tokens"]
    same_ids = ids == llama_cpp.tokenize(file, llama_cpp.MIXED_TEXT)
    return Comparison(same_ids, served_perplexity(daemon, num_windows), their_perplexity(file, num_windows))


def served_perplexity(daemon: Daemon, num_windows: int) -> float:
    """Like llama.cpp, scores the second half of each window."""
    tokens, logprobs = daemon.request("/v1/token/encode", {"text": TEXT})["tokens"], []
    for start in range(0, num_windows * WINDOW_TOKENS, WINDOW_TOKENS):
        body = {"prompt": tokens[start : start + WINDOW_TOKENS], "max_tokens": 0, "echo": True, "logprobs": 0}
        (choice,) = daemon.request("/v1/completions", body, timeout_s=600)["choices"]
        logprobs += choice["logprobs"]["token_logprobs"][WINDOW_TOKENS // 2 + 1 :]
    return math.exp(-sum(logprobs) / len(logprobs))


def their_perplexity(file: Path, num_windows: int) -> float:
    flags = f"--ctx-size {WINDOW_TOKENS} --batch-size {WINDOW_TOKENS} --chunks {num_windows} --threads 1"
    program = llama_cpp.find("llama-perplexity")
    output = llama_cpp.run(
        program, "--model", file, "--prompt", TEXT, "--no-escape", "--no-warmup", *flags.split()
    )
    return float(re.findall(r"Final estimate: PPL = ([0-9.]+)", output)[0])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("quantizations", nargs="*", default=["Q8_0", "Q4_K_M", "IQ4_XS"])
    options = parser.parse_args()
    (folder := options.folder.resolve()).mkdir(parents=True, exist_ok=True)
    if not (floats := folder / "smol-f16.gguf").exists():
        source = locate_model(ModelSettings(model_name=MODEL), download="everything")
        llama_cpp.convert((source, floats, "--outtype=f16"))
    different = []
    for name in options.quantizations:
        if not (file := folder / f"smol-{name}.gguf").exists():
            llama_cpp.quantize(floats, file, name)
        config = {"model": SETTINGS | {"model_name": file}}
        with tempfile.TemporaryDirectory() as scratch, running_daemon(Path(scratch), config) as daemon:
            same_ids, ours, theirs = compare(daemon, file, num_windows=4)
        ids = "the same ids" if same_ids else "other ids"
        print(f"{name:8} {ours:8.3f}, llama.cpp {theirs:8.3f} {ours / theirs - 1:+7.2%}; {ids}", flush=True)
        different += [name] * (not same_ids or abs(ours / theirs - 1) > 0.01)
    if different:
        sys.exit(f"error: gpuloom differs from llama.cpp on {', '.join(different)}")


if __name__ == "__main__":
    main()
