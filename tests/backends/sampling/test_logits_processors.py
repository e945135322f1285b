"""Tests each logits processor and warper against transformers or a plain loop over its definition."""

import math
import random

import pytest
import torch
from msgspec.structs import replace
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, TypicalLogitsWarper

from backends.protocol.requests import Request
from backends.protocol.sampling_params import SamplingParams, pack_ids, worst_case_params
from backends.sampling import warpers as shaping
from backends.structured_output.token_mask import TokenLists, TokenMask
from tests.support.engine import generate, load
from tests.support.families import save_model
from tests.support.sampling import Row, kernels_for, make_row, sample_tokens

WIDTH = 40
SPARED = range(0, WIDTH, 7)


def random_logits(count, width=WIDTH):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(count)) * 2


class Recorder:
    """Replaces the sampling kernel, and records its arguments."""

    def __init__(self, logits):
        self.calls, self._kernels = [], kernels_for(logits)

    def __getattr__(self, name):
        return getattr(self._kernels, name)

    def sample(self, logits, best, settings):
        self.calls.append((logits, settings))
        return best


def final_logits(logits, rows):
    recorder = Recorder(logits)
    sample_tokens(logits, rows, recorder)
    ((logits, settings),) = recorder.calls
    temperature, top_k, top_p, min_p, _ = settings.T[:, :, None].cpu()
    assert (top_k == logits.shape[1]).all() and (top_p == 1).all()
    scores = logits.cpu() / temperature
    return scores.masked_fill((scores - scores.amax(1, keepdim=True)).exp() < min_p, -math.inf)


def keep(scores, tokens):
    return scores.masked_fill(torch.tensor([token not in tokens for token in range(len(scores))]), -math.inf)


def warp(warper, scores):
    return warper(None, scores[None])[0]


def ranked(scores):
    return sorted(((p, token) for token, p in enumerate(scores.softmax(0).tolist()) if p), reverse=True)


def tail_free(scores, fraction):
    p, tokens = zip(*ranked(scores), strict=True)
    bends = [abs(p[i] - 2 * p[i + 1] + p[i + 2]) for i in range(len(p) - 2)]
    within = sum(sum(bends[: i + 1]) / sum(bends) <= fraction for i in range(len(bends)))
    return keep(scores, tokens[: within + 1]) if bends else scores


def reference(logits, s):
    scores = logits.double()
    if s.smoothing_factor:
        scores = -s.smoothing_factor * (scores - scores.max()) ** 2
    scores = scores / (1 if s.temperature_last else s.temperature)
    scores = warp(TopPLogitsWarper(s.top_p), warp(TopKLogitsWarper(s.top_k or WIDTH), scores))
    best = ranked(scores)[0][0]
    scores = keep(scores, [token for p, token in ranked(scores) if p >= s.top_a * best**2])
    scores = warp(MinPLogitsWarper(s.min_p), scores)
    if s.tfs < 1:
        scores = tail_free(scores, s.tfs)
    if s.typical < 1:
        scores = warp(TypicalLogitsWarper(s.typical), scores)
    if s.min_temperature < s.max_temperature:
        left = [p for p, _ in ranked(scores)]
        evenness = -sum(p * math.log(p) for p in left) / (math.log(len(left)) or 1)
        span = s.max_temperature - s.min_temperature
        scores = scores / (s.min_temperature + span * evenness**s.temperature_exponent)
    elif s.temperature_last:
        scores = scores / s.temperature
    if s.xtc_probability:
        top = [token for p, token in ranked(scores) if p >= s.xtc_threshold and token not in SPARED]
        scores = keep(scores, set(range(WIDTH)) - set(top[:-1]))
    return scores


XTC = {"xtc_probability": 1.0, "xtc_threshold": 0.06, "xtc_spared": pack_ids(SPARED)}
DYNAMIC = {"min_temperature": 0.4, "max_temperature": 2.0, "temperature_exponent": 1.5}
FILTERS = {"top_k": 30, "top_p": 0.98, "top_a": 0.05, "min_p": 0.01, "tfs": 0.98, "typical": 0.9}
WARPERS = [
    {"typical": 0.3},
    {"typical": 0.9, "top_k": 8},
    {"tfs": 0.9},
    {"tfs": 0.99, "top_k": 4},
    {"tfs": 0.5, "top_k": 2},
    {"top_a": 0.3},
    {"top_a": 1.0, "top_p": 0.7, "min_p": 0.4},
    {"smoothing_factor": 0.3, "temperature": 1.4},
    DYNAMIC,
    DYNAMIC | {"temperature": 1.5, "top_k": 6},
    DYNAMIC | {"temperature": 1.5, "temperature_last": True, "min_p": 0.1},
    {"temperature_last": True, "temperature": 3.0, "top_p": 0.8},
    {"temperature_last": True, "temperature": 3.0, "min_p": 0.1},
    XTC,
    XTC | FILTERS | DYNAMIC | {"smoothing_factor": 0.1, "temperature": 1.2},
    XTC | FILTERS | {"temperature": 1.7, "temperature_last": True},
]


@pytest.mark.parametrize("settings", WARPERS, ids="+".join)
def test_a_distribution_matches_its_definition(device, settings):
    logits = random_logits(30)
    expected = torch.stack([reference(row, SamplingParams(**settings)) for row in logits])
    # The bias changes nothing, and has the logits copied even where the kernel alone would do.
    found = final_logits(logits.to(device), [make_row(logit_bias={0: 0.0}, **settings)] * 30)
    assert torch.equal(found.isfinite(), expected.isfinite())
    torch.testing.assert_close(found.softmax(1), expected.softmax(1).float(), atol=1e-5, rtol=1e-4)


def test_xtc_uses_its_own_random_number(device):
    logits, count = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log(), 8000
    expected = 0.7 * logits[0].exp() + 0.3 * torch.tensor([0, 0, 0.75, 0.25])
    rows = [make_row(seed, xtc_probability=0.3) for seed in range(count)]
    frequencies = sample_tokens(logits.to(device).repeat(count, 1), rows).cpu().bincount() / count
    assert ((frequencies - expected).abs() <= 4.5 * (expected / count).sqrt()).all()


def plain_ranged(logits, history, prompt_length, s):
    logits, seen = logits.tolist(), set()
    deductions = [0.0] * len(logits)
    for age, token in enumerate(history[::-1][: s.penalty_range + s.repetition_decay]):
        strength = 1 if age <= s.penalty_range else 1 - (age - s.penalty_range) / s.repetition_decay
        if token not in seen:
            penalty = 1 + (s.repetition_penalty - 1) * strength
            logits[token] *= 1 / penalty if logits[token] > 0 else penalty
        if len(history) - 1 - age >= prompt_length:
            deductions[token] += strength * (s.frequency_penalty + s.presence_penalty * (token not in seen))
        seen.add(token)
    return torch.tensor(logits) - torch.tensor(deductions)


def plain_dry(logits, history, s):
    context, longest = history[-s.dry_range :], {}
    for index, token in enumerate(context):
        length = 0
        while length < min(index, 50) and context[index - 1 - length] == context[-1 - length]:
            if context[-1 - length] in s.dry_breakers:
                break
            length += 1
        if length >= s.dry_allowed_length and token not in s.dry_breakers:
            longest[token] = max(length, longest.get(token, 0))
    logits = logits.clone()
    for token, length in longest.items():
        logits[token] -= s.dry_multiplier * s.dry_base ** (length - s.dry_allowed_length)
    return logits


def random_penalized_row(rng):
    history = [rng.randrange(5) for _ in range(rng.randint(1, 30))]
    history += history[-rng.randint(1, 9) :] * rng.choice([0, 1, 30])
    return make_row(
        history=history,
        prompt_length=rng.randint(1, len(history)),
        repetition_penalty=rng.choice([1.0, 1.4]),
        frequency_penalty=rng.choice([0.0, 0.3]),
        presence_penalty=rng.choice([0.0, -0.7]),
        penalty_range=rng.choice([1, 3, 10, 1000]),
        repetition_decay=rng.choice([0, 1, 6]),
        dry_multiplier=0.8,
        dry_base=1.2,
        dry_allowed_length=rng.randint(1, 3),
        dry_range=rng.choice([0, 1, 2, 12]),
        dry_breakers=rng.choice([(), (), (3,), (0, 30)]),
    )


def test_ranged_penalties_and_dry_match_their_definitions(device):
    rng, logits = random.Random(0), random_logits(300)
    rows = [random_penalized_row(rng) for _ in logits]
    expected = [
        plain_dry(plain_ranged(row, d.history, d.prompt_length, d.params), d.history, d.params)
        for row, d in zip(logits, rows, strict=True)
    ]
    torch.testing.assert_close(final_logits(logits.to(device), rows), torch.stack(expected))


def test_a_range_that_holds_the_whole_sequence_changes_nothing(device):
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.1, "presence_penalty": 0.7}
    rows = [
        make_row(history=[1, 2, 3, 2, 4, 4, 4], prompt_length=3, penalty_range=tokens, **penalties)
        for tokens in (0, 7)
    ]
    assert torch.equal(*final_logits(random_logits(1).to(device).repeat(2, 1), rows))


def test_dry_on_a_long_context_that_only_repeats():
    """Work that grew with the square of the context would not end."""
    row = make_row(history=[3] * 2**19, dry_multiplier=1.0, dry_base=1.1)
    assert final_logits(torch.zeros(1, 5), [row])[0].tolist() == pytest.approx([0, 0, 0, -(1.1**48), 0])


@pytest.mark.parametrize(
    ("settings", "stop_ids", "constrained", "left"),
    [
        ({"allowed_tokens": (1, 2, 3), "banned_tokens": frozenset({2})}, [3], None, [1]),
        ({"allowed_tokens": (1,)}, [1], None, [1]),
        ({"banned_tokens": frozenset(range(5))}, [0], None, [1, 2, 3, 4]),
        ({"allowed_tokens": (1, 2)}, [], [2, 3], [2]),
        ({"allowed_tokens": (0, 1), "banned_tokens": frozenset({3})}, [], [2, 3], [2]),
        ({"banned_tokens": frozenset({2, 3})}, [2], [2, 3], [3]),
        ({}, [2, 3], [2, 3], [2, 3]),
    ],
)
def test_a_token_list_that_would_leave_nothing_is_skipped(settings, stop_ids, constrained, left):
    lists = TokenLists(Request([1], 1, SamplingParams(**settings), frozenset(stop_ids)), 5)
    assert lists.narrow(constrained and TokenMask.of(constrained, 5), may_stop=False).ids() == left


EXTREMES = {
    "temperature": [1e-5, 10.0, 1e300],
    "temperature_last": [True],
    "top_k": [1, 2],
    **{name: [1e-300, 1 - 1e-12] for name in ("top_p", "min_p", "top_a", "tfs", "typical")},
    "smoothing_factor": [1e-300, 1e300],
    "min_temperature": [0.0],
    "max_temperature": [1e-300, 1e300],
    "temperature_exponent": [0.0, 1e300],
    "xtc_probability": [1.0],
    "xtc_threshold": [0.0, 1e-300, 1.0],
    "repetition_penalty": [1e-30, 1e30],
    "penalty_range": [2],
    "repetition_decay": [2**53],
    "dry_multiplier": [1e-300, 1e300],
    "dry_base": [1.0, 1e300],
    "logit_bias": [{1: 100.0}],
}


@pytest.mark.parametrize("scale", [0.0, 1.0, 1e37])
def test_extreme_values_give_no_nan_and_stay_within_the_mask(device, scale):
    rng, logits, rows = random.Random(1), (random_logits(500) * scale).to(device), []
    for seed in range(len(logits)):
        settings = {name: rng.choice(values) for name, values in EXTREMES.items() if rng.random() < 0.4}
        rows.append(make_row(seed, history=[1, 2] * 40, **settings))
        rows[-1].mask = TokenMask.of(range(rng.choice([1, 2, 3, WIDTH])), WIDTH)
    recorder = Recorder(logits)
    sample_tokens(logits, rows, recorder)
    assert recorder.calls[0][0].amax(1).isfinite().all()
    tokens = sample_tokens(logits, rows).tolist()
    assert all(token >= 0 and token in row.mask for row, token in zip(rows, tokens, strict=True))


def test_a_row_samples_the_same_token_alone_and_in_any_batch(device, monkeypatch):
    monkeypatch.setattr(shaping, "_PASS_ELEMENTS", 3 * 999)
    rng, logits = random.Random(2), random_logits(80, 999).to(device, torch.bfloat16)
    kinds = [
        *WARPERS,
        {},
        {"temperature": 0},
        {"top_p": 0.9},
        {"xtc_probability": 0.5, "xtc_threshold": 0.01},
    ]
    rows = [make_row(seed, **settings) for seed, settings in enumerate(kinds * 3)]
    rows += [random_penalized_row(rng) for _ in range(10)]
    rows += [make_row(seed, presence_penalty=1.0) for seed in range(10)]
    alone = [int(sample_tokens(row[None], [one])) for row, one in zip(logits, rows, strict=True)]
    assert sample_tokens(logits, rows).tolist() == alone
    assert sample_tokens(logits.flip(0), rows[::-1]).tolist() == alone[::-1]


def test_plain_rows_reach_the_kernel_uncopied_beside_others():
    recorder = Recorder(logits := random_logits(3))
    rows = [
        make_row(top_p=0.9),
        make_row(typical=0.5),
        make_row(temperature=0.5, temperature_last=True, min_p=0.1),
    ]
    sample_tokens(logits, rows, recorder)
    (plain, _), (copied, _) = recorder.calls
    assert plain is logits and len(copied) == 1


def test_no_sampler_waits_for_the_device():
    """A meta tensor has no values, so whatever would read one back fails."""
    worst_case = worst_case_params()
    ranged = replace(worst_case, penalty_range=1, max_temperature=0.0)
    rows = [Row(sampling, 2, 1, history=(0, 0)) for sampling in (worst_case, ranged, SamplingParams())]
    rows.append(make_row(presence_penalty=1.0, mask=TokenMask.full(9)))
    logits = torch.empty(4, 9, device="meta")
    assert sample_tokens(logits, rows, Recorder(logits)).shape == (4,)


def test_overlap_and_speculation_change_no_token(tmp_path):
    model = load(save_model(tmp_path, vocab_size=WIDTH))[0]
    kinds = [
        {"dry_multiplier": 2.0, "dry_allowed_length": 1},
        {"presence_penalty": 2.0, "penalty_range": 1, "repetition_decay": 2},
        {"xtc_probability": 0.5, "typical": 0.8},
    ]
    samplings = [SamplingParams(seed=1, allowed_tokens=(1, 2, 3, 4), **settings) for settings in kinds]
    requests = [Request([1, 2, 3, 1, 2], 30, sampling) for sampling in samplings]

    def tokens(**options):
        return [[output.token_id for output in row] for row in generate(model, requests, **options)[0]]

    assert tokens() == tokens(overlap=True) == tokens(draft="ngram")
