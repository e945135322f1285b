import random

import pytest

from backends.protocol.requests import Request
from tests.support.engine import GREEDY, generate, load, scored
from tests.support.families import save_model
from tests.support.oracle import Oracle

PROMPT = random.Random(0).choices(range(1024), k=150)
ORIGINAL = {"original_max_position_embeddings": 64}
KINDS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        **ORIGINAL,
    },
    "yarn": {"rope_type": "yarn", "factor": 8.0, **ORIGINAL},
    "tuned yarn": {"rope_type": "yarn", "factor": 8.0, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}
    | {"mscale": 2.0, "mscale_all_dim": 0.5, **ORIGINAL},
    "longrope": {"rope_type": "longrope", "short_factor": [1.0 + n / 8 for n in range(8)], "factor": 8.0}
    | {"long_factor": [1.0 + n for n in range(8)], **ORIGINAL},
}


def with_rope(folder, theta=500.0, context=512, **rope):
    return save_model(
        folder,
        rope_parameters={"rope_type": "default", "rope_theta": theta, **rope},
        max_position_embeddings=context,
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [40, 150])
def test_each_kind_equals_transformers_from_the_model_or_the_config(tmp_path, kind, length):
    folder, plain = with_rope(tmp_path / "own", **KINDS[kind]), with_rope(tmp_path / "plain")
    for model in (load(folder)[0], load(plain, rope_scaling=KINDS[kind])[0]):
        tokens, logprobs = scored(model, PROMPT[:length], 5, chunk_size=37)
        assert logprobs == pytest.approx(Oracle(folder).chosen_logprobs(tokens), abs=1e-3)
    assert logprobs != pytest.approx(Oracle(plain).chosen_logprobs(tokens), abs=1e-2)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_length_dependent_rope_with_prefix_caching_and_past_the_original_context(tmp_path, kind, overlap):
    if kind == "dynamic":
        folder = with_rope(tmp_path, context=64, rope_type="dynamic", factor=4.0)
    else:
        folder = with_rope(tmp_path, **KINDS[kind])
    prompts = [PROMPT[:length] for length in (40, 150, 60, 100, 150)]
    requests = [Request(prompt, 10, GREEDY, top_logprobs=0) for prompt in prompts]
    outputs, stats = generate(load(folder)[0], requests, chunk_size=37, max_batch_size=2, overlap=overlap)
    for prompt, row in zip(prompts, outputs, strict=True):
        tokens = prompt + [output.token_id for output in row]
        if kind == "dynamic":  # transformers keeps the keys of earlier steps as they were rotated
            expected = Oracle(folder).greedy(prompt, 10)[1]
        else:  # but recomputes them when the long factors take over
            oracle = Oracle(folder)
            expected = [oracle.chosen_logprobs(tokens[: len(prompt) + n])[-1] for n in range(1, 11)]
        assert [output.logprobs.chosen for output in row] == pytest.approx(expected, abs=1e-3)
    assert stats.reused_tokens > 150 and stats.used_blocks == 0


@pytest.mark.parametrize(
    ("own", "settings", "same_as"),
    [
        ({}, {"rope_scale": 2}, {"rope_type": "linear", "factor": 2.0}),
        (KINDS["linear"], {"rope_scale": 2}, {"rope_type": "linear", "factor": 2.0}),
        (KINDS["linear"], {"rope_scale": 1.0}, KINDS["linear"]),
        ({}, {"rope_alpha": 3}, {"theta": 500 * 3 ** (16 / 14)}),
        ({}, {"max_seq_len": 1024}, {"theta": 500 * 2.62978 ** (16 / 14)}),
        ({}, {"max_seq_len": 1024, "rope_alpha": 1}, {}),
        (
            {},
            {"max_seq_len": 400, "override_base_seq_len": 100, "rope_alpha": "auto", "rope_scale": 2},
            {"theta": 500 * 7.70056 ** (16 / 14), "rope_type": "linear", "factor": 2.0},
        ),
    ],
    ids=str,
)
def test_tabbys_keys_follow_their_formulas(tmp_path, own, settings, same_as):
    tokens, logprobs = scored(load(with_rope(tmp_path / "ours", **own), **settings)[0], PROMPT, 1)
    assert logprobs == pytest.approx(
        Oracle(with_rope(tmp_path / "same", **same_as)).chosen_logprobs(tokens), abs=1e-3
    )
