"""Speculation and guidance through a daemon, however the model is split."""

import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.daemon import running_daemon
from tests.support.oracle import Oracle
from tests.support.serving import greedy, model_status, virtual_cpus

PROMPTS = [list(range(300, 300 + length)) * 2 for length in (3, 20, 45)]


def slow(*values, name):
    return pytest.param(*values, id=name, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("devices", "split", "mode"),
    [
        pytest.param(2, {"gpu_strategy": "layers"}, "model", id="layers"),
        slow(1, {}, "ngram", name="n-grams"),
        slow(2, {"gpu_strategy": "tensor"}, "model", name="tensor"),
        slow(2, {"gpu_strategy": "replicas"}, "model", name="replicas"),
    ],
)
def test_answers_equal_transformers(tmp_path, tiny_folder, devices, split, mode):
    drafting = {"draft_mode": mode, "dynamic_draft": True} | (
        {"draft_model_name": tiny_folder} if mode == "model" else {}
    )
    model = {"model_name": tiny_folder, "max_seq_len": 256, "use_cfg": True, **split}
    config = {"hardware": virtual_cpus(*[1] * devices), "model": model, "draft_model": drafting}
    oracle, tokenizer = Oracle(tiny_folder), AutoTokenizer.from_pretrained(tiny_folder)
    oracle.model.generation_config.eos_token_id = None
    # The bias makes a text that repeats, which n-grams need.
    bias = {"logit_bias": {"301": 100}} if mode == "ngram" else {}
    with running_daemon(tmp_path, config) as daemon, ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda prompt: greedy(daemon, prompt, 40, logprobs=0, **bias), PROMPTS))
        for prompt, answer in zip(PROMPTS, answers, strict=True):
            tokens = prompt + ([301] * 40 if bias else oracle.greedy(prompt, 40)[0])
            assert answer["logprobs"]["token_logprobs"] == pytest.approx(
                oracle.chosen_logprobs(tokens)[-40:], abs=1e-3
            )
        status = model_status(daemon)
        assert status["accepted_tokens"] == status["drafted_tokens"] > 0

        for negative in ("", "a b c"):
            negative_ids = torch.tensor([tokenizer.encode(negative)]) if negative else None
            tokens = oracle.model.generate(
                torch.tensor(PROMPTS[:1]),
                guidance_scale=3,
                negative_prompt_ids=negative_ids,
                max_new_tokens=12,
                do_sample=False,
            )[0].tolist()
            answer = greedy(daemon, PROMPTS[0], 12, logprobs=0, guidance_scale=3, negative_prompt=negative)
            assert answer["logprobs"]["token_logprobs"] == pytest.approx(
                oracle.chosen_logprobs(tokens)[-12:], abs=1e-3
            )
            assert tokens[-12:] != oracle.greedy(PROMPTS[0], 12)[0]

        for extra in ({"cfg_scale": 2, "negative_prompt": "a b " * 300}, {"lora": "missing"}):
            with pytest.raises(urllib.error.HTTPError) as refusal:
                greedy(daemon, PROMPTS[0], 5, **extra)
            assert refusal.value.code == 400 and list(extra)[-1] in refusal.value.read().decode()
