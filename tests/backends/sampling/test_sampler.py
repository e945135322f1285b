import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from backends.sampling.metadata import NO_TOKEN
from backends.structured_output.token_mask import TokenMask
from tests.support.sampling import make_row, sample_tokens

LOGITS = torch.randn(1, 24, generator=torch.Generator().manual_seed(0)) * 2
HISTORY = [int(LOGITS.argmax()), 3, 5]


@pytest.mark.parametrize(
    ("sampling", "processors"),
    [
        ({}, []),
        ({"temperature": 0.5}, [TemperatureLogitsWarper(0.5)]),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_p": 0.8}, [TopPLogitsWarper(0.8)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        (
            {"repetition_penalty": 1.7, "temperature": 2.0, "top_k": 9, "top_p": 0.7},
            [
                RepetitionPenaltyLogitsProcessor(1.7),
                TemperatureLogitsWarper(2.0),
                TopKLogitsWarper(9),
                TopPLogitsWarper(0.7),
            ],
        ),
    ],
)
def test_samples_follow_transformers_distribution(device, sampling, processors):
    scores, count = LOGITS, 20_000
    for processor in processors:
        scores = processor(torch.tensor([HISTORY]), scores)
    expected = scores.softmax(1)[0]
    rows = [make_row(seed, HISTORY, **sampling) for seed in range(count)]
    frequencies = (
        sample_tokens(LOGITS.to(device).expand(count, -1).contiguous(), rows).cpu().bincount(minlength=24)
        / count
    )
    assert not frequencies[expected == 0].any()
    assert ((frequencies - expected).abs() <= 4.5 * (expected / count).sqrt() + 1e-4).all()


def test_a_seeded_row_samples_the_same_token_in_any_batch(device):
    logits = torch.randn(3, 5000, generator=torch.Generator().manual_seed(1)).to(device)
    others = [make_row(top_p=0.5, frequency_penalty=1.0), make_row(temperature=0)]
    alone = [int(sample_tokens(logits[:1], [make_row(seed=seed)])) for seed in range(40)]
    assert alone == [int(sample_tokens(logits, [make_row(seed=seed), *others])[0]) for seed in range(40)]
    assert len(set(alone)) > 30


@pytest.mark.parametrize(
    ("settings", "token"),
    [
        ({"frequency_penalty": 0.4}, 0),
        ({"frequency_penalty": 0.6}, 1),  # token 0 is in the output twice, and the prompt does not count
        ({"presence_penalty": 0.9}, 0),
        ({"presence_penalty": 1.1}, 1),
        ({"presence_penalty": 1.6, "prompt_length": 0}, 2),
        ({"repetition_penalty": 3.0}, 2),  # which sees the prompt too
        ({"logit_bias": {3: 5.0}}, 3),
        ({"logit_bias": {0: 100.0}, "mask": TokenMask.of([2, 3], 4)}, 2),
        ({"repetition_penalty": 1e-300}, 0),
    ],
)
def test_bias_penalties_and_bans(device, settings, token):
    logits = torch.tensor([[3.0, 2.0, 1.5, 0.0]], device=device)
    row = make_row(history=[1, 0, 0], temperature=0, **settings)
    assert sample_tokens(logits, [row]).tolist() == [token]
    assert logits.tolist() == [[3.0, 2.0, 1.5, 0.0]]


@pytest.mark.parametrize(
    "sampling", [{"temperature": 1e-40}, {"top_k": 1}, {"top_p": 0.0}, {"top_p": 1e-30}, {"min_p": 1.0}]
)
def test_the_tightest_filter_leaves_the_best_token(device, sampling):
    rows = [make_row(seed, **sampling) for seed in range(50)]
    assert set(sample_tokens(LOGITS.to(device).repeat(50, 1), rows).tolist()) == {int(LOGITS.argmax())}


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "sampling", [{"temperature": 0}, {"top_p": 0.9}, {"top_k": 3, "presence_penalty": 1.0}]
)
def test_logits_that_are_not_finite_give_no_token_and_spare_the_batch(device, poison, sampling):
    logits = LOGITS.to(device).repeat(2, 1)
    logits[0, 7] = poison
    spoiled, sound = sample_tokens(logits, [make_row(**sampling)] * 2).tolist()
    assert (spoiled, sound) == (NO_TOKEN, int(sample_tokens(logits[1:], [make_row(**sampling)])))


@pytest.mark.parametrize("temperature", [0, 5.0])
def test_no_bias_overrides_a_mask(device, temperature):
    settings = {"temperature": temperature, "logit_bias": {0: 100.0, 5: -1e9}}
    rows = [make_row(seed, mask=TokenMask.of([2, 5], 24), **settings) for seed in range(50)]
    assert set(sample_tokens(LOGITS.to(device).repeat(50, 1), rows).tolist()) == {2}
