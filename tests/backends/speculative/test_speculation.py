"""Draft tokens change how many steps an answer takes, and nothing else."""

import random
from array import array
from collections import Counter
from itertools import count
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from scipy.stats import chisquare
from transformers import AutoTokenizer

from backends.protocol.requests import Guidance, Request
from backends.protocol.sampling_params import SamplingParams
from backends.scheduler.sequence import Chunk, Sequence
from backends.speculative.ngram_index import NgramIndex
from backends.speculative.proposers import NgramProposer
from tests.support.engine import GREEDY, generate, load
from tests.support.families import FAMILIES, save_model
from tests.support.oracle import Oracle


def summary(outputs):
    return [[(output.token_id, output.finish_reason) for output in row] for row in outputs]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), vocab_size=200)


@pytest.fixture(scope="module")
def mixed(folder):
    """Requests of every kind, many with a common prefix, and their answers without drafts."""
    generator = random.Random(1)
    stem = generator.choices(range(200), k=35)
    samplings = [
        SamplingParams(temperature=0, logit_bias=dict.fromkeys(range(20, 24), 20.0)),  # repeats itself
        SamplingParams(temperature=0.3, seed=1, top_p=0.9),
        SamplingParams(temperature=0, frequency_penalty=0.3, repetition_penalty=1.1),
    ]
    requests = [
        Request(
            stem * (number % 2) + generator.choices(range(6), k=generator.randint(1, 30)),
            max_tokens=generator.randint(1, 45),
            sampling=samplings[number % 3],
            stop_token_ids=frozenset(range(number)),
            min_tokens=10,
            top_logprobs=0,
            guidance=Guidance(1.5, [3, 4]) if number == 4 else None,
        )
        for number in range(9)
    ]
    return requests, generate(load(folder)[0], requests)[0]


@pytest.mark.parametrize("draft", ["ngram", "rough copy", "other vocabulary"])
def test_answers_are_the_same(folder, tmp_path, mixed, draft):
    requests, expected = mixed
    if draft == "rough copy":
        draft = load(folder, quantization="int4", cache_mode="Q8")[0]
    elif draft == "other vocabulary":
        draft = load(save_model(tmp_path, "qwen2", vocab_size=256))[0]
    options = {"num_blocks": 13, "chunk_size": 24, "overlap": True, "graph_sizes": (4, 8)}
    outputs, stats = generate(load(folder)[0], requests, draft=draft, **options)
    assert summary(outputs) == summary(expected)
    logprobs = [[output.logprobs.chosen for row in run for output in row] for run in (outputs, expected)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
    assert stats.drafted_tokens > stats.accepted_tokens and stats.preemptions and not stats.used_blocks


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "gpt_oss"])
def test_answers_are_the_same_with_recurrent_state_or_windows(tmp_path, mixed, model_type):
    """Prefix caching, drafts and preemption are all on, and each request gets what it gets alone."""
    model = load(save_model(tmp_path, model_type, vocab_size=200, **FAMILIES[model_type]))[0]
    requests, _ = mixed
    expected = [generate(model, [request])[0][0] for request in requests]
    options = {"num_blocks": 13, "chunk_size": 24, "overlap": True, "graph_sizes": (4, 8)}
    outputs, stats = generate(model, requests, draft="ngram", **options)
    assert summary(outputs) == summary(expected)
    logprobs = [[output.logprobs.chosen for row in run for output in row] for run in (outputs, expected)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
    assert stats.drafted_tokens > stats.accepted_tokens > 0 and stats.preemptions and stats.reused_tokens


@pytest.mark.parametrize("with_windows", [False, True])
def test_a_models_own_drafts_are_all_accepted(folder, tmp_path, with_windows):
    """This shows that the draft's KV cache is right after prefix hits, chunked prefills and preemptions."""
    if with_windows:
        folder = save_model(tmp_path, "gemma4_text", **FAMILIES["gemma4_text"] | {"enable_moe_block": False})
    stem, model = random.Random(0).choices(range(200), k=70), load(folder)[0]
    requests = [Request([*stem, number], 40, GREEDY) for number in range(6)]
    _, stats = generate(
        model, requests, draft=model, num_blocks=10, chunk_size=24, max_batch_size=3, overlap=True
    )
    assert stats.accepted_tokens == stats.drafted_tokens > 150 and stats.preemptions and stats.reused_tokens


def test_drafts_stop_before_longrope_changes_frequencies(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
    changes = {"original_max_position_embeddings": 32, "rope_parameters": rope}
    model = load(save_model(tmp_path, "phi3", **changes))[0]
    requests = [Request(list(range(3, length)), 20, GREEDY) for length in range(24, 29)]
    assert summary(generate(model, requests, draft=model)[0]) == summary(generate(model, requests)[0])


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 1, 2], [3, 4, 5, 6]),
        ([7, 8, 1, 2, 3, 9, 1, 2, 4, 7, 8, 1, 2], [3, 9, 1, 2]),  # the longer match, not the later one
        ([5, 1, 2, 1, 2], [1, 2, 1, 2]),
        ([256, 512, 0, 9, 1, 2], None),  # the same bytes, across the edges of tokens
        ([1], None),
    ],
)
def test_ngrams(tokens, expected):
    sequence = Sequence(0, Request(tokens, 9))
    assert (
        NgramProposer(2).propose([(Chunk(sequence, len(tokens) - 1, len(tokens), True), 4)])[0].get(0)
        == expected
    )
    assert sequence.tokens == array("i", tokens)


@pytest.mark.parametrize(("sizes", "vocab_size"), [((8, 4, 2), 3), ((8, 4, 2), 40), ((4, 2, 1), 150_000)])
def test_the_ngram_index_agrees_with_a_search_as_a_sequence_grows(sizes, vocab_size):
    generator, index, tokens, outcomes = random.Random(0), NgramIndex(sizes), array("i", [0]), Counter()
    while len(tokens) < 1500:
        start = generator.randrange(len(tokens) + 1)
        tokens += tokens[start : start + generator.randrange(10)]
        found = index.end_of_match(tokens)
        matches = [
            end
            for size in sizes
            for end in range(len(tokens) - 1, size - 1, -1)
            if tokens[end - size : end] == tokens[-size:]
        ]
        assert found is None or found in matches
        outcomes[found == next(iter(matches), None)] += 1
        tokens.append(generator.randrange(vocab_size))
    assert outcomes[False] < outcomes[True] / 10  # A collision may hide the best match.


def chances_of_three_tokens(oracle, prompt, temperature):
    chances = {(): 1.0}
    for _ in range(3):
        longer = {}
        for start, chance in chances.items():
            logprobs, tokens = oracle.logprobs([*prompt, *start])[-1].topk(3)
            for token, fraction in zip(
                tokens.tolist(), (logprobs.double() / temperature).softmax(0), strict=True
            ):
                longer[*start, token] = chance * float(fraction)
        chances = longer
    return chances


def p_value(counts, chances):
    """Outcomes that are expected fewer than five times are counted as one."""
    total, group = counts.total(), count(1)
    observed, expected = Counter(), Counter()
    for outcome, chance in chances.items():
        bucket = next(group) if chance * total >= 5 else 0
        observed[bucket] += counts[outcome]
        expected[bucket] += chance * total
    assert observed.total() == total, "an impossible text was sampled"
    return chisquare([observed[bucket] for bucket in expected], list(expected.values())).pvalue


@pytest.mark.slow
@torch.inference_mode()
def test_smollm2_drafted_by_its_smaller_sibling(smol_folder):
    patterns = ["*.json", "*.safetensors", "merges.txt"]
    large_folder = Path(snapshot_download("HuggingFaceTB/SmolLM2-360M-Instruct", allow_patterns=patterns))
    model, draft, oracle = load(large_folder)[0], load(smol_folder)[0], Oracle(large_folder)
    encode = AutoTokenizer.from_pretrained(large_folder).encode

    prompts = [encode(text) for text in ("def fibonacci(n):", "The three largest cities in France are")]
    outputs, stats = generate(model, [Request(prompt, 32, GREEDY) for prompt in prompts], draft=draft)
    assert [[output.token_id for output in row] for row in outputs] == [
        oracle.greedy(prompt, 32)[0] for prompt in prompts
    ]
    assert 0 < stats.accepted_tokens < stats.drafted_tokens

    prompt = encode("She said")
    counts, accepted_tokens = Counter(), 0
    for first_seed in range(0, 384, 64):
        requests = [Request(prompt, 3, SamplingParams(top_k=3, seed=first_seed + seed)) for seed in range(64)]
        outputs, stats = generate(model, requests, draft=draft, max_batch_size=64, num_blocks=128)
        counts.update(tuple(output.token_id for output in row) for row in outputs)
        assert stats.drafted_tokens == 64
        accepted_tokens += stats.accepted_tokens
    assert 64 < accepted_tokens < 320
    assert p_value(counts, chances_of_three_tokens(oracle, prompt, 1.0)) > 0.01
    # The test can detect a bias toward the draft's most likely tokens, which resembles a lower temperature.
    assert p_value(counts, chances_of_three_tokens(oracle, prompt, 0.5)) < 0.001
