"""Checks a daemon whose conversations do not all fit its KV cache, on CPUs or on GPUs."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import running_daemon
from tests.support.families import FAMILIES, save_model
from tests.support.oracle import Oracle
from tests.support.serving import greedy, model_status

FAMILY_CHANGES = {"llama": {}, "gemma2": {"sliding_window": 40}, "qwen3_5_text": FAMILIES["qwen3_5_text"]}
# In a pipeline of three stages, the last stage has no mixer, and so nothing to cache.
FAMILY_CHANGES["nemotron_h"] = FAMILIES["nemotron_h"] | {"layers_block_type": ["mamba", "attention", "moe"]}
PROMPTS = [random.Random(seed).choices(range(300, 900), k=150) for seed in range(8)]


def check_conversations_return(tmp_path, tokenizer_folder, model_type, config):
    """Eight conversations take two turns at once, in a cache that holds three."""
    folder = save_model(tmp_path / "model", model_type, tokenizer_folder, **FAMILY_CHANGES[model_type])
    sizes = {"max_seq_len": 256, "cache_size": 512, "max_batch_size": 2, "chunk_size": 64}
    config["model"] |= {"model_name": folder, "dtype": "float32", **sizes}
    config["memory"] = {"sysmem_kv_cache": 32} | (
        {"sysmem_recurrent_cache": 32} if model_type in ("qwen3_5_text", "nemotron_h") else {}
    )
    with running_daemon(tmp_path, config) as daemon, ThreadPoolExecutor(len(PROMPTS)) as pool:
        for turn in ([], [310, 311]):
            prompts = [prompt + turn for prompt in PROMPTS]
            answers = list(pool.map(lambda prompt: greedy(daemon, prompt, 8, logprobs=0), prompts))
        (replica,) = model_status(daemon)["replicas"]
    oracle = Oracle(folder)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer["logprobs"]["token_logprobs"] == pytest.approx(oracle.greedy(prompt, 8)[1], abs=2e-3)
    assert replica["host_reused_tokens"] >= 4 * 128
