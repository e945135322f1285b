"""Perplexity of a real model under each weight and cache mode, beside a reference quantizer's at 4 bits.

    python scripts/perplexity.py [HuggingFaceTB/SmolLM2-360M-Instruct]

Our modes are measured through a running daemon. The reference is compressed-tensors' asymmetric round to
nearest, inside transformers. FP8 activations are simulated on the CPU, beside FP8 weights alone. The exit
status is 1 if they add over 1%, if an 8-bit mode loses over 2%, or if a 4-bit one loses more than the
reference.
"""

import argparse
import hashlib
import math
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from backends.kernels.fp8 import SimulatedFp8LinearOps
from backends.kernels.interface import LinearOps
from backends.kernels.linear import ReferenceLinearOps
from backends.protocol.requests import Request
from backends.scheduler.sequence import Sequence as EngineSequence
from loaders.planner.plan import EngineLimits, blocks_for
from loaders.settings.model import ModelSettings
from loaders.settings.overrides import INT4_GROUP_SIZE
from loaders.sources.hub import locate_model
from tests.support.daemon import running_daemon
from tests.support.engine import GREEDY, load, new_engine

WINDOW_TOKENS = 1024
TOPICS = (
    "execmodel",
    "import",
    "objects",
    "string-methods",
    "specialnames",
    "typesseq",
    "assignment",
    "calls",
)
MODES: dict[str, dict[str, object]] = {
    "16-bit": {},
    "fp8 weights": {"quantization": "fp8", "fp8_activations": False},
    **{f"{kind} weights": {"quantization": kind} for kind in ("int8", "int4")},
    **{f"{mode} cache": {"cache_mode": mode} for mode in ("FP8", "Q8", "Q4")},
}


def perplexity(logprobs: Sequence[float]) -> float:
    return math.exp(-sum(logprobs) / len(logprobs))


def served_logprobs(folder: Path, settings: dict[str, object], windows: Iterable[list[int]]) -> list[float]:
    config = {"model": {"model_name": folder, "max_seq_len": WINDOW_TOKENS, "replicas": 1, **settings}}
    logprobs = []
    with tempfile.TemporaryDirectory() as scratch, running_daemon(Path(scratch), config) as daemon:
        for window in windows:
            body = {"prompt": window, "max_tokens": 0, "echo": True, "logprobs": 0}
            (choice,) = daemon.request("/v1/completions", body, timeout_s=1800)["choices"]
            logprobs += choice["logprobs"]["token_logprobs"][1:]
    return logprobs


@torch.inference_mode()
def simulated_fp8_logprobs(folder: Path, ops: LinearOps, windows: Iterable[list[int]]) -> list[float]:
    """Runs the model with FP8 weights in this process, on the CPU."""
    model, logprobs, length = load(folder, quantization="fp8")[0], [], WINDOW_TOKENS + 1
    model.ops = ops
    engine = new_engine(model, EngineLimits(length, 1, WINDOW_TOKENS), blocks_for(length) + 1, [])
    for number, window in enumerate(windows):
        request = Request(window, 1, GREEDY, top_logprobs=0, score_prompt=True)
        engine.scheduler.add(EngineSequence(number, request, 0))
        while engine.busy:
            for output in engine.advance().outputs:
                logprobs += [row.chosen for row in output.prompt_logprobs or () if row]
    return logprobs


def rounded_to_nearest(values: Tensor, group_size: int) -> Tensor:
    """Groups run along the last dimension, and the last may be short, as ours is."""
    arguments = QuantizationArgs(num_bits=4, symmetric=False, strategy="channel")

    def rounded(group: Tensor) -> Tensor:
        rows = group.reshape(-1, group.shape[-1])
        scale, zero = calculate_qparams(rows.amin(1, keepdim=True), rows.amax(1, keepdim=True), arguments)
        result: Tensor = fake_quantize(rows, scale, zero, arguments)
        return result.view(group.shape)

    return torch.cat([rounded(group) for group in torch.split(values, group_size, dim=-1)], dim=-1)


class RoundedCache(DynamicCache):
    """One group for each token of each head, as in ours."""

    def update(self, keys: Tensor, values: Tensor, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        keys, values = (rounded_to_nearest(part, part.shape[-1]) for part in (keys, values))
        return super().update(keys, values, *arguments, **options)


@torch.inference_mode()
def reference_logprobs(folder: Path, mode: str, windows: Iterable[list[int]]) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name, weight in model.named_parameters():
        if mode == "int4 weights" and name.endswith("_proj.weight"):
            weight.copy_(rounded_to_nearest(weight, INT4_GROUP_SIZE))
    logprobs = []
    for window in windows:
        cache = RoundedCache() if mode == "Q4 cache" else None
        logits = model(torch.tensor([window]), past_key_values=cache).logits[0, :-1]
        logprobs += logits.log_softmax(1)[range(len(logits)), window[1:]].tolist()
    return logprobs


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a folder or hub id"
    )
    folder = locate_model(
        ModelSettings(model_dir=Path.cwd(), model_name=parser.parse_args().model), download="everything"
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [" ".join(topics[name].split())[:20_000] for name in TOPICS]
    windows = [tokenizer.encode(text)[:WINDOW_TOKENS] for text in texts]
    digest = hashlib.sha256(repr(windows).encode()).hexdigest()[:12]
    print(f"{sum(map(len, windows))} tokens of Python {sys.version.split()[0]}'s manual, digest {digest}")

    results: dict[str, float] = {}
    too_lossy = []
    for mode, settings in MODES.items():
        results[mode] = ours = perplexity(served_logprobs(folder, settings, windows))
        allowed, line = (
            1.02 * results["16-bit"],
            f"{mode:13} {ours:8.3f} {ours / results['16-bit'] - 1:+8.2%}",
        )
        if "4" in mode:
            allowed = perplexity(reference_logprobs(folder, mode, windows))
            line += f"   reference {allowed:8.3f} {allowed / results['16-bit'] - 1:+8.2%}"
        print(line, flush=True)
        too_lossy += [mode] * (ours > allowed)
    alone, both = (
        perplexity(simulated_fp8_logprobs(folder, ops, windows))
        for ops in (ReferenceLinearOps(), SimulatedFp8LinearOps())
    )
    print(f"fp8 activations {both:6.3f} {both / alone - 1:+8.2%}   beside fp8 weights alone at {alone:.3f}")
    too_lossy += ["fp8 activations"] * (both > 1.01 * alone)
    if too_lossy:
        sys.exit(f"error: too much is lost by {', '.join(too_lossy)}")


if __name__ == "__main__":
    main()
