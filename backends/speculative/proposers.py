"""The sources of draft tokens: n-gram lookup in the sequence, a small draft model, and an MTP head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy
import torch
from msgspec.structs import replace
from torch import Tensor

from backends.engine.batch_builder import pack_step
from backends.engine.model_runner import DecodeChoice, ModelRunner
from backends.kernels.batch import upload
from backends.protocol.packed_step import NO_SLOT, PackedStep
from backends.scheduler.block_pool import BlockPool
from backends.scheduler.scheduler import Scheduler
from backends.scheduler.sequence import Chunk, Sequence, Step
from backends.speculative.ngram_index import NgramIndex
from loaders.planner.plan import BLOCK_TOKENS

Wanted = list[tuple[Chunk, int]]  # scheduled decodes, and how many draft tokens may follow each


class Proposal(NamedTuple):
    drafts: dict[int, list[int]]  # by sequence id: the tokens, or their indices in `device_tokens`
    is_typical: bool  # whether proposing took as long as it usually does
    device_tokens: Tensor | None = None


class Proposer(ABC):
    def can_propose(self, sequence: Sequence) -> bool:
        """Whether a draft is likely enough to be worth waiting for the sequence's newest token."""
        return True

    @abstractmethod
    def propose(self, wanted: Wanted) -> Proposal:
        """Proposes up to the given number of tokens for each sequence."""


class NgramProposer(Proposer):
    """Finds the sequence's last tokens earlier in the sequence, and proposes what followed them there."""

    def __init__(self, min_match: int) -> None:
        self._match_sizes = (4 * min_match, 2 * min_match, min_match)
        self._indexes: WeakKeyDictionary[Sequence, NgramIndex] = WeakKeyDictionary()

    def can_propose(self, sequence: Sequence) -> bool:
        return self._end_of_match(sequence) is not None

    def propose(self, wanted: Wanted) -> Proposal:
        drafts = {}
        for chunk, count in wanted:
            sequence = chunk.sequence
            if start := self._end_of_match(sequence):
                following = sequence.tokens[start : start + count].tolist()
                drafts[sequence.id] = (following * count)[:count]  # A match near the end means a loop.
        return Proposal(drafts, bool(drafts))

    def _end_of_match(self, sequence: Sequence) -> int | None:
        """Only a sequence with a constraint is ever truncated, and such a one gets no drafts."""
        if sequence not in self._indexes:
            self._indexes[sequence] = NgramIndex(self._match_sizes)
        return self._indexes[sequence].end_of_match(sequence.tokens)


class _Round(NamedTuple):
    """One step of a proposer's model, which drafts a token for each of its rows."""

    rows: dict[int, int]  # by sequence id
    tokens: Tensor


class _GreedyProposer(Proposer):
    """Queues a step for each draft token, and never waits for the device."""

    def __init__(
        self, runner: ModelRunner, vocab_size: int, send_to_followers: Callable[[PackedStep], None]
    ) -> None:
        self._runner = runner
        self._vocab_size = vocab_size
        self._send_to_followers = send_to_followers

    def _run(
        self, step: Step, prev_samples: Tensor | None = None, choice: DecodeChoice | None = None
    ) -> _Round | None:
        runner, sampled = self._runner, []
        packed = replace(pack_step(step, runner.graph_sizes), is_provisional=choice is not None)
        self._send_to_followers(packed)
        batch = runner.prepare_inputs(packed, prev_samples, choice)
        for _, logits in runner.compute_logits(batch, runner.forward(batch)):
            sampled.append(logits[:, : self._vocab_size].argmax(1))
            del logits
        if not sampled:
            return None
        rows = {chunk.sequence.id: row for row, chunk in enumerate(step.sampling_chunks)}
        return _Round(rows, sampled[0] if len(sampled) == 1 else torch.cat(sampled))

    def _extend(self, last: _Round | None, wanted: Wanted, is_typical: bool) -> Proposal:
        """Goes on from the round that drafted the first token of each sequence."""
        drafts: dict[int, list[int]] = {}
        tokens: list[Tensor] = []
        while last:
            offset, chunks = sum(map(len, tokens)), []
            for chunk, count in wanted:
                sequence, position = chunk.sequence, chunk.stop + len(tokens)
                if (row := last.rows.get(sequence.id)) is None:
                    continue
                drafts.setdefault(sequence.id, []).append(offset + row)
                if position + 1 < chunk.stop + count:
                    slot = self._hidden_slot(row)
                    chunks.append(Chunk(sequence, position, position + 1, True, row, state_source=slot))
            tokens.append(last.tokens)
            last = self._run(Step.of(chunks), last.tokens) if chunks else None
        return Proposal(drafts, is_typical, torch.cat(tokens) if tokens else None)

    def _hidden_slot(self, row: int) -> int:
        """Returns where the model has kept the hidden state of a row of its last step, if it needs that."""
        return NO_SLOT


class DraftModelProposer(_GreedyProposer):
    """Decodes greedily with a draft model, whose KV cache uses the target model's block tables.

    It prefills a context only once drafts are wanted, so it never delays a first token.
    """

    def __init__(self, runner: ModelRunner, scheduler: Scheduler, vocab_size: int) -> None:
        super().__init__(runner, vocab_size, lambda step: None)
        self._scheduler = scheduler

    def propose(self, wanted: Wanted) -> Proposal:
        step = self._catch_up([chunk.sequence for chunk, _ in wanted])
        first = self._run(step) if step.chunks else None
        return self._extend(first, wanted, is_typical=step.num_decodes == len(step.chunks))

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


class MtpProposer(_GreedyProposer):
    """Decodes greedily with the model's MTP head, whose KV cache each of the model's steps has filled."""

    def __init__(self, runner: ModelRunner, send_to_followers: Callable[[PackedStep], None]) -> None:
        super().__init__(runner, runner.model.spec.vocab_size, send_to_followers)
        self._ahead: Proposal | None = None

    def propose(self, wanted: Wanted) -> Proposal:
        ahead, self._ahead = self._ahead, None
        if ahead and all(chunk.sequence.id in ahead.drafts for chunk, _ in wanted):
            drafts = {chunk.sequence.id: ahead.drafts[chunk.sequence.id][:count] for chunk, count in wanted}
            return ahead._replace(drafts=drafts)
        chunks = [
            Chunk(chunk.sequence, chunk.start, chunk.stop, samples=True, state_source=chunk.state_source)
            for chunk, _ in wanted
        ]
        return self._extend(self._run(Step.of(chunks)), wanted, is_typical=True)

    def draft_ahead(
        self, step: Step, wanted: list[tuple[list[int], int]], token_ids: Tensor, samples: Tensor
    ) -> None:
        """Drafts after a queued step, whose inputs and samples are given, before the host knows its outcome.

        `wanted` has a sequence's rows in that step, and how many tokens may follow. The host prepares a
        decode after each row, and the device picks the one after the last accepted draft token.
        """
        self._ahead = None
        if not wanted:
            return
        # The sequences with the most drafts come first, so each has the same row in every round.
        wanted, width = sorted(wanted, key=lambda each: -each[1]), max(len(rows) for rows, _ in wanted)
        padded = [rows + rows[-1:] * (width - len(rows)) for rows, _ in wanted]
        chosen = _last_accepted(upload(numpy.array(padded), samples.device), token_ids, samples)
        drafts: dict[int, list[int]] = {}
        tokens: list[Tensor] = []
        for depth in range(wanted[0][1]):
            size = sum(count > depth for _, count in wanted)
            options = list(self._decodes_after(step, padded[:size], depth))
            choice = DecodeChoice(pack_step(Step.of(options), []), chosen[:size])
            last = self._run(Step.of(options[width - 1 :: width]), tokens[-1] if depth else samples, choice)
            assert last
            for sequence_id, row in last.rows.items():
                drafts.setdefault(sequence_id, []).append(sum(map(len, tokens)) + row)
            tokens.append(last.tokens)
        self._ahead = Proposal(drafts, True, torch.cat(tokens))

    def _decodes_after(self, step: Step, rows_by_sequence: list[list[int]], depth: int) -> Iterator[Chunk]:
        """Yields, for each row, the decode that follows its sample and `depth` draft tokens."""
        for index, rows in enumerate(rows_by_sequence):
            for row in rows:
                chunk = step.chunks[row]
                position = chunk.stop + depth
                source, slot = (index, self._hidden_slot(index)) if depth else (row, chunk.state_target)
                yield Chunk(chunk.sequence, position, position + 1, True, source, state_source=slot)

    def _hidden_slot(self, row: int) -> int:
        return self._runner.limits.state_slots + row


def _last_accepted(rows: Tensor, token_ids: Tensor, samples: Tensor) -> Tensor:
    """`rows` is [sequences, width]. Returns the flat index in it of each sequence's last accepted row."""
    is_accepted = token_ids[rows[:, 1:]] == samples[rows[:, :-1]]
    return is_accepted.cumprod(1).sum(1) + torch.arange(0, rows.numel(), rows.shape[1], device=rows.device)


def _draft_cache_hit(sequence: Sequence, pool: BlockPool) -> int:
    """Returns how many leading tokens the draft model has already computed for other sequences."""
    missing = (index for index, block in enumerate(sequence.block_table) if block not in pool.draft_filled)
    return next(missing, len(sequence.block_table)) * BLOCK_TOKENS
