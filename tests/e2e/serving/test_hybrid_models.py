"""A recurrent model in a real daemon: chats that reuse their state, and drafts from its MTP head."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import running_daemon
from tests.support.families import FAMILIES, save_model
from tests.support.mtp import MtpOracle
from tests.support.oracle import Oracle
from tests.support.serving import greedy, model_status, virtual_cpus

# Like Qwen's, it opens the reasoning for the model, and drops the reasoning of earlier turns.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}\n{{ message.content }}{{ eos_token }}\n{% endfor %}"
    "assistant\n<think>\n"
)
SYSTEM = {"role": "system", "content": "Answer with care, and keep to what you know. " * 8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_folder):
    changes = FAMILIES["qwen3_5_moe_text"] | {"max_position_embeddings": 4096}
    folder = save_model(
        tmp_path_factory.mktemp("hybrid") / "model", "qwen3_5_moe_text", tiny_folder, **changes
    )
    MtpOracle(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def test_each_turn_of_a_chat_computes_only_what_is_new(tmp_path, folder):
    with running_daemon(tmp_path, {"model": {"model_name": folder}}) as daemon:

        def usage(messages):
            body = {"messages": messages, "max_tokens": 20, "min_tokens": 20, "temperature": 0}
            counts = daemon.request("/v1/chat/completions", body)["usage"]
            return counts["prompt_tokens"], counts["prompt_tokens_details"]["cached_tokens"]

        messages, lengths = [SYSTEM], [0]
        for turn in range(10):
            messages.append({"role": "user", "content": f"This is question number {turn}."})
            prompt_tokens, cached_tokens = usage(messages)
            assert cached_tokens >= lengths[-1] - 64
            lengths.append(prompt_tokens)
            messages.append({"role": "assistant", "content": f"This is the answer to question {turn}."})

        system_tokens = daemon.request("/v1/token/encode", {"text": SYSTEM["content"]})["length"]
        _, cached_tokens = usage([SYSTEM, {"role": "user", "content": "Another chat begins here."}])
        assert cached_tokens > system_tokens - 16 > 64


@pytest.mark.parametrize(("tp_size", "pp_size"), [(2, 1), pytest.param(2, 2, marks=pytest.mark.slow)])
def test_mtp_drafts_on_a_split_model(tmp_path, folder, tp_size, pp_size):
    config = {
        "hardware": virtual_cpus(*[2, 1] * pp_size, link_route="host"),
        "model": {"model_name": folder, "tensor_parallel_size": tp_size, "pipeline_parallel_size": pp_size},
        "draft_model": {"draft_mode": "mtp"},
    }
    prompts, oracle = [list(range(5, 5 + length)) for length in (40, 7, 18)], Oracle(folder)
    with running_daemon(tmp_path, config) as daemon, ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda prompt: greedy(daemon, prompt, 16, logprobs=0), prompts))
        assert model_status(daemon)["drafted_tokens"] > 0
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer["logprobs"]["token_logprobs"] == pytest.approx(oracle.greedy(prompt, 16)[1], abs=1e-3)


@pytest.mark.slow
def test_mamba2_on_a_split_pipeline_with_drafts_prefix_reuse_and_preemption(tmp_path, tiny_folder):
    MtpOracle(folder := save_model(tmp_path / "model", "nemotron_h", tiny_folder, **FAMILIES["nemotron_h"]))
    sizes = {"max_seq_len": 256, "cache_size": 256, "chunk_size": 40}
    config = {
        "hardware": virtual_cpus(2, 1, 2, 1, link_route="host"),
        "model": {"model_name": folder, "tensor_parallel_size": 2, "pipeline_parallel_size": 2, **sizes},
        "draft_model": {"draft_mode": "mtp"},
    }
    prompts, oracle = (
        [[*range(5, 55), *range(first, first + 20)] for first in range(100, 600, 100)],
        Oracle(folder),
    )
    with running_daemon(tmp_path, config) as daemon, ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(lambda prompt: greedy(daemon, prompt, 40, logprobs=0), prompts))
        status = model_status(daemon)
    assert status["drafted_tokens"] and status["replicas"][0]["preemptions"]
    assert status["replicas"][0]["reused_tokens"]
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer["logprobs"]["token_logprobs"] == pytest.approx(oracle.greedy(prompt, 40)[1], abs=1e-3)
