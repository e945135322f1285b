"""The sources of draft tokens: n-gram lookup in the sequence, a small draft model, and an MTP head."""

from array import array
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from backends.engine.batch_builder import pack_step
from backends.engine.model_runner import ModelRunner
from backends.protocol.packed_step import PackedStep
from backends.scheduler.block_pool import BlockPool
from backends.scheduler.scheduler import Scheduler
from backends.scheduler.sequence import Chunk, Sequence, Step
from loaders.planner.plan import BLOCK_TOKENS

Wanted = list[tuple[Chunk, int]]  # scheduled decodes, and how many draft tokens may follow each
Proposal = tuple[dict[int, list[int]], bool]  # draft tokens by sequence id, and whether the cost was typical


class Proposer(Protocol):
    def can_propose(self, sequence: Sequence) -> bool:
        """Whether a draft is likely enough to be worth waiting for the sequence's newest token."""

    def propose(self, wanted: Wanted) -> Proposal:
        """Proposes up to the given number of tokens for each sequence."""


class NgramProposer:
    """Finds the sequence's last tokens earlier in the sequence, and proposes what followed them there."""

    def __init__(self, min_match: int) -> None:
        self._match_sizes = (4 * min_match, 2 * min_match, min_match)

    def can_propose(self, sequence: Sequence) -> bool:
        return _end_of_last_match(sequence.tokens, self._match_sizes[-1]) is not None

    def propose(self, wanted: Wanted) -> Proposal:
        drafts = {}
        for chunk, count in wanted:
            sequence = chunk.sequence
            matches = (_end_of_last_match(sequence.tokens, size) for size in self._match_sizes)
            if start := next(filter(None, matches), None):
                following = sequence.tokens[start : start + count].tolist()
                drafts[sequence.id] = (following * count)[:count]  # A match near the end means a loop.
        return drafts, bool(drafts)


def _end_of_last_match(tokens: "array[int]", size: int) -> int | None:
    data, width = tokens.tobytes(), tokens.itemsize
    suffix, stop = data[-size * width :], len(data) - width
    while (found := data.rfind(suffix, 0, stop)) >= 0:
        if found % width == 0:
            return found // width + size
        stop = found + len(suffix) - 1
    return None


class DraftModelProposer:
    """Decodes greedily with a draft model, whose KV cache uses the target model's block tables.

    It prefills a context only once drafts are wanted, so it never delays a first token.
    """

    def __init__(self, runner: ModelRunner, scheduler: Scheduler, vocab_size: int) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._vocab_size = vocab_size

    def can_propose(self, sequence: Sequence) -> bool:
        return True

    def propose(self, wanted: Wanted) -> Proposal:
        step = self._catch_up([chunk.sequence for chunk, _ in wanted])
        drafts = _decode_greedily(self._runner, step, wanted, self._vocab_size, lambda packed: None)
        return drafts, step.num_decodes == len(step.chunks)

    def _catch_up(self, sequences: list[Sequence]) -> Step:
        """Builds one step of the tokens that the draft model has not computed yet."""
        limits, pool, chunks = self._scheduler.limits, self._scheduler.pool, []
        budget = limits.max_step_tokens
        for sequence in sorted(sequences, key=lambda other: len(other.tokens) - other.num_draft_computed):
            known = len(sequence.tokens)
            start = sequence.num_draft_computed or min(_draft_cache_hit(sequence, pool), known - 1)
            stop = sequence.num_draft_computed = min(known, start + budget)
            budget -= stop - start
            # A few tokens run as separate decodes, so that the step can use a CUDA graph.
            size = 1 if stop - start <= limits.draft_tokens + 1 else stop - start
            chunks += [Chunk(sequence, at, at + size, at + size == known) for at in range(start, stop, size)]
            pool.draft_filled.update(sequence.block_table[start // BLOCK_TOKENS : stop // BLOCK_TOKENS])
        return Step.of(chunks)


class MtpProposer:
    """Decodes greedily with the model's MTP head, whose KV cache each of the model's steps has filled."""

    def __init__(self, runner: ModelRunner, send_to_followers: Callable[[PackedStep], None]) -> None:
        self._runner = runner
        self._send_to_followers = send_to_followers

    def can_propose(self, sequence: Sequence) -> bool:
        return True

    def propose(self, wanted: Wanted) -> Proposal:
        chunks = [
            Chunk(chunk.sequence, chunk.start, chunk.stop, samples=True, state_source=chunk.state_source)
            for chunk, _ in wanted
        ]
        vocab_size = self._runner.model.spec.vocab_size
        return _decode_greedily(
            self._runner, Step.of(chunks), wanted, vocab_size, self._send_to_followers
        ), True


def _decode_greedily(
    runner: ModelRunner,
    step: Step,
    wanted: Wanted,
    vocab_size: int,
    send_to_followers: Callable[[PackedStep], None],
) -> dict[int, list[int]]:
    """Runs `step`, and then a step for each further draft token. The host waits only for the last."""
    counts = {chunk.sequence.id: count for chunk, count in wanted}
    rounds: list[tuple[list[Chunk], Tensor]] = []
    while step.chunks:
        send_to_followers(packed := pack_step(step, runner.graph_sizes))
        batch, sampled = runner.prepare_inputs(packed, rounds[-1][1] if rounds else None), []
        for _, logits in runner.compute_logits(batch, runner.forward(batch)):
            sampled.append(logits[:, :vocab_size].argmax(1))
            del logits
        if sampled:
            rounds.append((step.sampling_chunks, torch.cat(sampled)))
        step = Step.of(
            [
                Chunk(chunk.sequence, chunk.stop, chunk.stop + 1, samples=True, prev_sample_index=index)
                for index, chunk in enumerate(step.sampling_chunks)
                if counts[chunk.sequence.id] > len(rounds)
            ]
        )

    drafts: dict[int, list[int]] = {}
    for chunks, tokens in rounds:
        for chunk, token_id in zip(chunks, tokens.tolist(), strict=True):
            drafts.setdefault(chunk.sequence.id, []).append(token_id)
    return drafts


def _draft_cache_hit(sequence: Sequence, pool: BlockPool) -> int:
    """Returns how many leading tokens the draft model has already computed for other sequences."""
    missing = (index for index, block in enumerate(sequence.block_table) if block not in pool.draft_filled)
    return next(missing, len(sequence.block_table)) * BLOCK_TOKENS
