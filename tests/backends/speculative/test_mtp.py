"""The MTP head's drafts, on top of everything that can disturb its cache."""

import random

import pytest
import torch

from backends.layers.mtp import MtpModel
from backends.protocol.requests import Request
from backends.quantization.checkpoint import CheckpointReader
from backends.quantization.loader import MatrixLoader
from backends.speculative.proposers import MtpProposer
from loaders.checkpoint import find_checkpoint
from loaders.planner.draft_lm_head import draft_lm_head, draft_lm_head_bytes
from tests.support.engine import GREEDY, generate, load
from tests.support.families import FAMILIES, save_model
from tests.support.mtp import MtpOracle

VOCAB_SIZE = 4  # so that a random head is often right


@pytest.fixture
def proposals(monkeypatch):
    """Collects each proposal's known tokens, draft tokens and logits, and whether it was begun ahead."""
    seen, rounds = [], []
    compute_logits, propose = MtpModel.compute_logits, MtpProposer.propose

    def spy_on_logits(self, hidden):
        rounds.append(logits := compute_logits(self, hidden))
        return logits

    def spy_on_proposals(self, wanted):
        earlier_rounds, proposal = len(rounds), propose(self, wanted)
        logits, was_ahead = (
            torch.cat(rounds[-8:])[-len(proposal.device_tokens) :],
            len(rounds) == earlier_rounds,
        )
        for chunk, _ in wanted:
            indices = proposal.drafts[chunk.sequence.id]
            drafts = proposal.device_tokens[indices].tolist()
            seen.append((chunk.sequence.tokens.tolist(), drafts, logits[indices].cpu(), was_ahead))
        return proposal

    monkeypatch.setattr(MtpModel, "compute_logits", spy_on_logits)
    monkeypatch.setattr(MtpProposer, "propose", spy_on_proposals)
    return seen


@pytest.mark.parametrize(
    "model_type",
    [
        "qwen3_5_text",
        "qwen3_5_moe_text",
        "qwen3_next",
        "glm4_moe",
        "qwen4_exp_text",
        "deepseek_v3",
        "glm4_moe_lite",
        "nemotron_h",
    ],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_draft_logits_equal_the_definition_and_answers_do_not_change(tmp_path, proposals, model_type, device):
    changes = FAMILIES[model_type] | {"vocab_size": VOCAB_SIZE}
    if "indexer_budget" in changes:  # Past it, the head's groups of keys begin a token earlier than defined.
        changes["indexer_budget"] = 128
    folder = save_model(tmp_path, model_type, **changes)
    oracle, generator = MtpOracle(folder), random.Random(0)
    stem = generator.choices(range(VOCAB_SIZE), k=48)
    # The shared stem ends at a block's edge, and each request goes on from there with another token.
    prompts = [[*stem, number % VOCAB_SIZE, *stem[: 3 * number + 15]] for number in range(5)]
    requests = [Request(prompt, 20, GREEDY, top_logprobs=0) for prompt in [*prompts, [1]]]
    options = {
        "num_blocks": 10,
        "chunk_size": 40,
        "max_batch_size": 3,
        "overlap": True,
        "graph_sizes": (4, 16),
    }
    outputs, stats = generate(load(folder, with_mtp=True, device=device)[0], requests, draft="mtp", **options)
    assert 0 < stats.accepted_tokens < stats.drafted_tokens and stats.reused_tokens and stats.preemptions

    checked = [each for each in proposals[::3] if len(each[0]) > 1]  # One token has no state before it.
    assert {was_ahead for *_, was_ahead in checked} == {False, True}
    for tokens, drafts, logits, _ in checked:
        torch.testing.assert_close(logits, oracle.draft_logits(tokens, drafts), atol=1e-3, rtol=0)
    plain = load(folder)[0]
    for request, row in zip(requests, outputs, strict=True):
        (alone,), _ = generate(plain, [request])
        assert [output.token_id for output in row] == [output.token_id for output in alone]
        assert [output.logprobs.chosen for output in row] == pytest.approx(
            [output.logprobs.chosen for output in alone], abs=1e-3
        )


@pytest.mark.parametrize("tied", [False, True])
def test_on_a_gpu_the_head_drafts_with_a_4_bit_lm_head_of_the_planned_size(tmp_path, tied):
    changes = {"hidden_size": 128, "tie_word_embeddings": tied, "vocab_size": 1024 + tied}
    MtpOracle(folder := save_model(tmp_path, "qwen3_5_text", **FAMILIES["qwen3_5_text"] | changes))
    model = load(folder, with_mtp=True)[0]
    reader = CheckpointReader(find_checkpoint(folder, model.spec), model.device)
    exact, rounded = (
        MtpModel.load(model, MatrixLoader(reader, model.dtype, lambda _: None), runs_triton)
        for runs_triton in (False, True)
    )
    assert exact.draft_lm_head is None
    _, planned_bytes = draft_lm_head_bytes(*draft_lm_head(model.spec, model.shard, runs_triton=True), 1, 4)
    assert rounded.draft_lm_head.nbytes == planned_bytes < model.weights.lm_head.nbytes / 6

    hidden = torch.randn(200, 128, generator=torch.Generator().manual_seed(0))
    expected, logits = exact.compute_logits(hidden), rounded.compute_logits(hidden)
    torch.testing.assert_close(logits[logits.isfinite()], expected[logits.isfinite()], atol=1e-4, rtol=0)
    by_copy_alone = model.ops.linear(rounded.final_norm(hidden), rounded.draft_lm_head)
    wrong, wrong_alone = ((each.argmax(1) != expected.argmax(1)).sum() for each in (logits, by_copy_alone))
    assert wrong < wrong_alone / 5
