"""The engine in this process, on models that transformers made."""

import random

import pytest

from backends.protocol.requests import Request
from backends.protocol.sampling_params import SamplingParams
from tests.support.engine import GREEDY, generate, load
from tests.support.families import save_model
from tests.support.oracle import Oracle


@pytest.mark.parametrize("chunk_size", [37, 2048])
def test_logprobs_and_their_alternatives_equal_transformers(tmp_path, chunk_size):
    folder, prompt = save_model(tmp_path), random.Random(0).choices(range(200), k=300)
    request = Request(prompt, 5, GREEDY, top_logprobs=3, score_prompt=True)
    (outputs,), _ = generate(load(folder)[0], [request], chunk_size=chunk_size)

    tokens, oracle = prompt + [output.token_id for output in outputs], Oracle(folder)
    reported = outputs[0].prompt_logprobs + [output.logprobs for output in outputs]
    assert [row.chosen for row in reported] == pytest.approx(oracle.chosen_logprobs(tokens), abs=1e-3)
    likeliest = oracle.logprobs(tokens[:-1]).topk(3).indices.tolist()
    assert [[token for token, _ in row.top] for row in reported] == likeliest


def test_overlap_padding_and_preemption_change_no_token(tmp_path):
    model, generator = load(save_model(tmp_path, vocab_size=200))[0], random.Random(1)
    samplings = [
        GREEDY,
        SamplingParams(seed=1, top_p=0.9),
        SamplingParams(temperature=0, frequency_penalty=2.0, repetition_penalty=1.5),
    ]
    requests = [
        Request(
            generator.choices(range(200), k=generator.randint(1, 40)),
            max_tokens=generator.randint(20, 50),
            sampling=samplings[number % 3],
            stop_token_ids=frozenset(range(number)),
            min_tokens=10,
        )
        for number in range(9)
    ]
    alone = [generate(model, [request])[0][0] for request in requests]
    together, stats = generate(
        model, requests, num_blocks=12, chunk_size=24, overlap=True, graph_sizes=(4, 8)
    )

    def summary(outputs):
        return [[(output.token_id, output.finish_reason) for output in row] for row in outputs]

    assert summary(together) == summary(alone)
    assert stats.preemptions > 0 and stats.used_blocks == 0
    assert {row[-1].finish_reason for row in alone} == {"stop", "length"}
    assert min(map(len, alone)) > 10
