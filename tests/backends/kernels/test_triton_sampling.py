"""The sampler's Triton kernels against their references, on the GPU or else in Triton's interpreter."""

import random

import pytest
import torch

from backends.kernels.sampling import ReferenceSampling
from backends.kernels.triton import logits_processors, sampling, sampling_launch
from backends.kernels.triton.sampling_launch import TritonSampling
from backends.sampling.logits_processors import apply_logits_processors
from backends.structured_output.token_mask import TokenMask
from tests.support.compiling import assert_all_fit, compile_only, kernel_names
from tests.support.interpreter import INTERPRETED, run_interpreted
from tests.support.sampling import make_row, page_tokens

ON_GPU = torch.cuda.is_available()


def test_in_the_interpreter():
    run_interpreted(f"{__file__}::TestKernels")


test_in_the_interpreter.__test__ = not ON_GPU


def random_row(rng, width):
    history = rng.choices(rng.sample(range(width), rng.choice([2, 9])), k=rng.choice([1, 20, 1100]))
    history += history[-rng.randint(1, 9) :] * rng.choice([0, 1, 30])
    return make_row(
        history=history,
        prompt_length=rng.randint(1, len(history)),
        mask=rng.choice([None, TokenMask.of(rng.sample(range(width), width * 3 // 4), width)]),
        repetition_penalty=rng.choice([1.0, 1.4, 0.01]),
        frequency_penalty=rng.choice([0.0, 0.3]),
        presence_penalty=rng.choice([0.0, -0.7]),
        penalty_range=rng.choice([0, 0, 1, 17, 5000]),
        repetition_decay=rng.choice([0, 1, 30]),
        dry_multiplier=rng.choice([0.0, 0.8]),
        dry_base=rng.choice([1.0, 1.2, 1e300]),
        dry_allowed_length=rng.randint(1, 3),
        dry_range=rng.choice([0, 0, 1, 12]),
        dry_breakers=rng.choice([(), (history[0],), (0, history[len(history) // 2])]),
    )


def process(kernels, logits, rows):
    """Leaves out the first row of logits, and reverses the rest."""
    by_index = {len(rows) - index: row for index, row in enumerate(rows)}
    return apply_logits_processors(logits, by_index, page_tokens(rows, logits.device), kernels)


@pytest.mark.parametrize("capability", [86, 120])
def test_the_logits_processors_compile(monkeypatch, capability):
    compiled = compile_only(monkeypatch, capability)
    row = make_row(presence_penalty=1.0, dry_multiplier=1.0, mask=TokenMask.full(50257))
    process(TritonSampling(), torch.empty(2, 50257, dtype=torch.bfloat16), [row])
    assert {kernel.__name__ for kernel, _ in compiled} == kernel_names(logits_processors)
    assert_all_fit(compiled, capability)


class TestKernels:
    __test__ = ON_GPU or INTERPRETED

    @pytest.mark.parametrize("width", [50257, 262144] if ON_GPU else [4131])
    def test_logits_processors(self, device, monkeypatch, width):
        monkeypatch.setattr(sampling_launch, "SAMPLER_CHUNK_ELEMENTS", 5 * width)
        rng = random.Random(0)
        rows = [random_row(rng, width) for _ in range(100 if ON_GPU else 24)]
        logits = torch.randn(len(rows) + 1, width, generator=torch.Generator().manual_seed(0)).half()
        logits[:, 0], logits[:, 1] = -torch.inf, torch.nan
        found = process(TritonSampling(), logits.to(device), rows).cpu()
        torch.testing.assert_close(found, process(ReferenceSampling(), logits, rows), rtol=1e-4, atol=1e-4)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
    def test_top_k_and_top_p_whether_or_not_the_best_tokens_share_a_lane(self, device, dtype):
        """A lane keeps two candidates. With so few lanes, many rows need the full search."""
        width, lanes = 120, 32
        filters = [(top_k, top_p) for top_k in (1, 5, 20, 100, width) for top_p in (0.3, 0.97, 1)]
        # The second uniform number picks the last token that passes.
        rows = [(1, *each, 0, uniform) for each in filters for uniform in (0.4, 0.9999)]
        params = torch.tensor(rows, device=device)
        logits = (2 * torch.randn(len(rows), width, generator=torch.Generator().manual_seed(0))).round(
            decimals=1
        )
        logits[::4, 3:] = -torch.inf
        logits = logits.to(device, dtype)
        greedy_ids, tokens = logits.argmax(1), torch.empty(len(rows), dtype=torch.int64, device=device)
        sampling.sample[(len(rows),)](logits, greedy_ids, params, tokens, width, lanes, 4, num_warps=1)
        assert tokens.tolist() == ReferenceSampling().sample(logits, greedy_ids, params).tolist()
