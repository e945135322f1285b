"""Runs the scheduler on a simulated device, which knows a step only as `pack_step` packs it.

A position in a KV block, and a recurrent state, hold a digest of the whole prefix that ends there. So a
read of another sequence's cache, or of the wrong moment in its own, is caught where it happens.
"""

from array import array
from collections import Counter, deque
from itertools import chain

from backends.engine import batch_builder, decode_groups
from backends.protocol.packed_step import NO_SLOT, GroupMember, StepInputs, input_slices
from backends.scheduler.scheduler import Scheduler
from backends.scheduler.sequence import Sequence
from loaders.planner import plan

VOCAB_SIZE = 4
GRAPH_SIZES = (1, 4)


def root(request, lora_id):
    """The digest of an empty prefix. A read from another namespace is caught like any other wrong read."""
    return 1 + lora_id + 2 * int.from_bytes(request.cache_namespace)


def digests(tokens, state):
    return [state := (state * 1000003 + token + 1) % (2**61 - 1) for token in tokens]


def next_token(digest):
    return digest // 7 % VOCAB_SIZE


def expected_output(request, lora_id=0):
    prompts, output = [request.prompt, *([request.guidance.negative_prompt] if request.guidance else [])], []
    states = [digests(prompt, root(request, lora_id))[-1] for prompt in prompts]
    for _ in range(max(request.max_tokens, 1)):
        output.append(next_token(sum(states)))
        states = [digests(output[-1:], state)[0] for state in states]
        if output[-1] in request.stop_token_ids:
            break
    return output


class PagedCache:
    def __init__(self, num_blocks, block_tokens):
        self.blocks, self.block_tokens = [[None] * block_tokens for _ in range(num_blocks)], block_tokens

    def write(self, slots, values):
        for slot, value in zip(slots, values, strict=True):
            assert slot >= 0
            self.blocks[slot // self.block_tokens][slot % self.block_tokens] = value

    def read(self, tables, table_start, first, stop):
        skipped, offset = divmod(first, self.block_tokens)
        assert table_start + skipped >= 0
        table = tables[table_start + skipped : table_start - (-stop // self.block_tokens)]
        return list(chain.from_iterable(map(self.blocks.__getitem__, table)))[offset : offset + stop - first]


class Device:
    def __init__(self, limits, num_blocks, block_tokens, sliding_window):
        self.limits, self.block_tokens, self.sliding_window = limits, block_tokens, sliding_window
        self.full = PagedCache(num_blocks, block_tokens)
        self.window = PagedCache(min(num_blocks, -(-limits.window_tokens // block_tokens)), block_tokens)
        self.states = [None] * limits.state_slots
        self.prev_samples, self._known = [], {}

    def run(self, step):
        """Returns the digest at the end of each chunk."""
        packed, inputs = self._pack(step)
        starts, contexts = inputs.query_start_loc, []
        # Each layer writes the keys of the whole step before any are read.
        for row, chunk in enumerate(step.chunks):
            span = slice(starts[row], starts[row + 1])
            assert inputs.positions[span] == list(range(chunk.start, inputs.seq_lens[row]))
            contexts.append(self._context(chunk, inputs.token_ids[span], inputs.prev_sample_indices[span][0]))
            self.full.write(inputs.slot_mapping[span], contexts[-1][chunk.start :])
            if self.sliding_window:
                self.window.write(inputs.window_slot_mapping[span], contexts[-1][chunk.start :])
        for row, (chunk, wanted) in enumerate(zip(step.chunks, contexts, strict=True)):
            found = self.full.read(inputs.block_tables, inputs.block_table_starts[row], 0, chunk.stop)
            assert found == wanted, "a sequence read another's cache"
            if self.sliding_window:
                first = max(0, chunk.start + 1 - self.sliding_window)
                found = self.window.read(
                    inputs.block_tables, inputs.window_table_starts[row], first, chunk.stop
                )
                assert found == wanted[first:], "a sequence read another's window"
        self._read_shared_keys(packed.num_decodes, inputs, contexts)
        if self.states:
            self._run_recurrent(step, inputs, dict(packed.snapshots), contexts)
        rows, tokens = len(step.chunks), starts[len(step.chunks)]
        padding = inputs.slot_mapping[tokens:] + inputs.window_slot_mapping[tokens:]
        assert {*padding, *inputs.state_sources[rows:], *inputs.state_targets[rows:]} <= {NO_SLOT}
        return [context[-1] for context in contexts]

    def _read_shared_keys(self, num_decodes, inputs, contexts):
        """A group reads its keys through the block table of any one member."""
        size, tables = len(GroupMember._fields), inputs.block_table_starts
        members = [GroupMember(*inputs.decode_groups[size * row :][:size]) for row in range(num_decodes)]
        order = [row + member.offset for row, member in enumerate(members)]
        assert sorted(order) == list(range(num_decodes))
        for row, member in enumerate(members):
            assert tables[order[row - member.sequence_before]] == tables[order[row]]
            if member.prefix_len:
                table = tables[order[row - member.prefix_before]]
                found = self.full.read(inputs.block_tables, table, 0, member.prefix_len)
                assert found == contexts[order[row]][:-1][: member.prefix_len], "a prefix was not shared"

    def _run_recurrent(self, step, inputs, snapshots, contexts):
        """Rows run in any order, except that a draft token follows the row before it."""
        readers, writers = [], {}
        for row, (chunk, context) in enumerate(zip(step.chunks, contexts, strict=True)):
            source, offset = inputs.state_sources[row], inputs.query_start_loc[row]
            follows = 0 < row < step.num_decodes and source == inputs.state_targets[row - 1]
            assert follows == bool(chunk.draft_tokens)
            if chunk.start:
                assert source >= 0 and self.states[source] == context[chunk.start - 1], (
                    "a wrong state was read"
                )
                readers.append((source, row - follows))
            else:
                assert source == NO_SLOT
            saves = [(inputs.state_targets[row], chunk.stop)]
            for index in [at for at in snapshots if offset < at < inputs.query_start_loc[row + 1]]:
                saves.append((snapshots.pop(index), chunk.start + index - offset))
            for slot, position in saves:
                assert slot >= 0 and slot not in writers, "a slot was written twice in one step"
                self.states[slot], writers[slot] = context[position - 1], row
        assert not snapshots
        assert all(writers.get(slot, row) == row for slot, row in readers), "a read raced with a write"

    def _context(self, chunk, token_ids, prev_sample_index):
        sequence = chunk.sequence
        if prev_sample_index >= 0:
            token_ids = [self.prev_samples[prev_sample_index]]
        else:
            assert token_ids == [*sequence.tokens[: chunk.stop], *chunk.draft_tokens][chunk.start :]
        before = (sequence.tokens + array("i", chunk.draft_tokens))[: chunk.start]
        assert len(before) == chunk.start
        tokens, known = self._known.get(sequence, (array("i"), []))
        empty = root(sequence.request, sequence.lora_id)
        known = known[: chunk.start] if tokens[: chunk.start] == before else digests(before, empty)
        context = known + digests(token_ids, known[-1] if known else empty)
        self._known[sequence] = before + array("i", token_ids), context
        return context

    def _pack(self, step):
        """Small blocks reach in a few tokens the cases that real ones reach in hundreds."""
        real, min_shared = plan.BLOCK_TOKENS, decode_groups.MIN_SHARED_BLOCKS
        try:
            plan.BLOCK_TOKENS = batch_builder.BLOCK_TOKENS = decode_groups.BLOCK_TOKENS = self.block_tokens
            decode_groups.MIN_SHARED_BLOCKS = 1
            packed = batch_builder.pack_step(step, GRAPH_SIZES if self.limits.max_batch_size >= 4 else ())
            data = array("i", packed.data).tolist()
            assert step.has_drafts or len(data) <= batch_builder.max_packed_size(self.limits)
        finally:
            plan.BLOCK_TOKENS = batch_builder.BLOCK_TOKENS = decode_groups.BLOCK_TOKENS = real
            decode_groups.MIN_SHARED_BLOCKS = min_shared
        return packed, StepInputs(*(data[part] for part in input_slices(packed.num_tokens, packed.num_seqs)))


class Simulation:
    def __init__(
        self,
        limits,
        num_blocks,
        block_tokens=16,
        stages=1,
        depth=1,
        chance=None,
        sliding_window=0,
        encoder_cache=None,
    ):
        """With `chance`, it adds draft tokens, most of them right, and sometimes rolls an output back.

        A request with a constraint then also gets wrong tokens, which stand for banned strings.
        """
        self.chance = chance
        self.scheduler = Scheduler(
            limits,
            num_blocks,
            stages,
            block_tokens,
            sliding_window=sliding_window,
            encoder_cache=encoder_cache,
        )
        self.device = Device(limits, num_blocks, block_tokens, sliding_window)
        self.limits, self.stages, self.depth = limits, stages, depth
        self.in_flight, self.steps = deque(), []
        self.outputs, self.scored, self.finished = {}, {}, {}
        self.banned_from = {}  # the first wrong token in an output
        self.computed = Counter()  # tokens, for each request

    def add(self, number, request, lora_id=0):
        self.outputs[number], self.scored[number] = [], []
        self.scheduler.add(Sequence(number, request, lora_id))

    @property
    def busy(self):
        return bool(self.in_flight or self.scheduler.running or self.scheduler.waiting)

    def advance(self):
        self.launch_steps()
        assert self.in_flight or not self.busy, "there is work, but nothing was scheduled"
        self.collect_step()

    def launch_steps(self):
        while (
            len(self.in_flight) < self.depth
            and not self.awaits_drafts
            and (step := self.scheduler.schedule())
        ):
            step = self.add_drafts(step)
            self.in_flight.append((step, *self.execute(step)))
            self.check_ref_counts()

    def collect_step(self):
        if self.in_flight:
            step, sampled, wrong_rows = self.in_flight.popleft()
            for chunk in step.chunks:
                chunk.sequence.num_scores_collected += len(chunk.scored)
            for row, (chunk, token) in enumerate(zip(step.sampling_chunks, sampled, strict=True)):
                if self.scheduler.append_token(chunk, token):
                    if row in wrong_rows:
                        self.banned_from.setdefault(chunk.sequence.id, len(self.outputs[chunk.sequence.id]))
                    self.receive(chunk.sequence, token, may_roll_back=not step.has_drafts)
        self.check_ref_counts()

    @property
    def awaits_drafts(self):
        """As in the engine, steps do not overlap after drafts, nor while it waits to propose some."""
        if self.stages > 1 or not self.in_flight:
            return False
        return self.in_flight[0][0].has_drafts or (self.chance and self.chance.random() < 0.2)

    def add_drafts(self, step):
        knows_tokens = self.stages > 1 or not self.in_flight
        if not (self.chance and knows_tokens and step.num_decodes == len(step.chunks)):
            return step
        drafts = {}
        for sequence in (chunk.sequence for chunk in step.sampling_chunks):
            is_eligible = not (sequence.negative or sequence.is_negative or sequence.request.constraint)
            if is_eligible and self.chance.random() < 0.5:
                tokens = list(sequence.tokens)
                count = self.scheduler.allocate_draft_slots(sequence, self.chance.randint(1, 4))
                for _ in range(count - (self.chance.random() < 0.2)):  # A proposer may find fewer.
                    right = next_token(digests(tokens, root(sequence.request, sequence.lora_id))[-1])
                    tokens.append(right if self.chance.random() < 0.7 else self.chance.randrange(VOCAB_SIZE))
                if len(tokens) > len(sequence.tokens):
                    drafts[sequence.id] = tokens[len(sequence.tokens) :]
        return self.scheduler.add_drafts(step, drafts) if drafts else step

    def receive(self, sequence, token, may_roll_back):
        output = self.outputs[sequence.id]
        output.append(token)
        if sequence.id in self.banned_from:
            if sequence.finish_reason() or self.chance.random() < 0.3:
                self.roll_back(sequence, len(output) - self.banned_from.pop(sequence.id))
        elif self.chance and may_roll_back and self.chance.random() < 0.05:
            self.roll_back(sequence, self.chance.randint(1, 3))
        elif reason := self.scheduler.check_stop(sequence):
            self.finished[sequence.id] = reason

    def roll_back(self, sequence, num_tokens):
        output = self.outputs[sequence.id]
        del output[max(0, len(output) - num_tokens) :]
        self.scheduler.rollback(sequence, len(output))

    def reset(self, num_blocks):
        for step, _, _ in self.in_flight:
            for chunk in step.chunks:
                del self.scored[chunk.sequence.id][len(self.scored[chunk.sequence.id]) - len(chunk.scored) :]
        self.in_flight.clear()
        self.device = Device(self.limits, num_blocks, self.device.block_tokens, self.device.sliding_window)
        self.scheduler.reset(num_blocks)

    def drain(self):
        for _ in range(20_000):
            if not self.busy:
                return
            self.advance()
        raise AssertionError("the requests never ended")

    def execute(self, step):
        self.steps.append([(chunk.sequence.id, chunk.start, chunk.stop) for chunk in step.chunks])
        assert all(chunk.sequence.block_table for chunk in step.chunks), (
            "a sequence was preempted in its step"
        )
        num_tokens = sum(chunk.stop - chunk.start for chunk in step.chunks if not chunk.draft_tokens)
        has_guidance = any(chunk.sequence.negative for chunk in step.chunks)
        assert num_tokens <= self.limits.max_step_tokens + has_guidance
        assert [c.stop - c.start == 1 for c in step.chunks] == [
            n < step.num_decodes for n in range(len(step.chunks))
        ]
        for chunk in step.chunks:
            assert chunk.prev_sample_index < 0 or self.stages == 1
            assert all(chunk.start <= position < chunk.stop for position in chunk.scored)
            self.scored[chunk.sequence.id] += chunk.scored
            self.computed[chunk.sequence.id] += chunk.stop - chunk.start
        ends = zip(step.chunks, self.device.run(step), strict=True)
        sampled = [digest for chunk, digest in ends if chunk.samples]
        for row, chunk in enumerate(step.sampling_chunks):
            if chunk.sequence.negative:
                assert row % 2 == 0 and step.sampling_chunks[row + 1].sequence is chunk.sequence.negative
                sampled[row] += sampled[row + 1]
        tokens, wrong_rows = [next_token(digest) for digest in sampled], set()
        for row, chunk in enumerate(step.sampling_chunks):
            if self.chance and chunk.sequence.request.constraint and self.chance.random() < 0.1:
                tokens[row] = (tokens[row] + 1) % VOCAB_SIZE
                wrong_rows.add(row)
        self.device.prev_samples = tokens
        return tokens, wrong_rows

    def check_ref_counts(self):
        scheduler, cache = self.scheduler, self.scheduler.kv_cache
        branches = [branch for sequence in scheduler.running.values() for branch in sequence.branches]
        _check_pool(cache.pool, [branch.block_table for branch in branches])
        if cache.window:
            _check_pool(cache.window.pool, [branch.window_table for branch in branches])
        if cache.states:
            _check_pool(cache.states.pool, [_slots(branch.state) for branch in branches])
        for branch in (branch for sequence in scheduler.waiting.values() for branch in sequence.branches):
            assert not (branch.block_table or branch.window_table or _slots(branch.state))
        assert scheduler._queue.batch_size == len(branches)
        assert scheduler.running or scheduler.waiting or not scheduler._queue._callers
        assert len(branches) <= self.limits.max_batch_size or len(scheduler.running) == 1


def _slots(state):
    return [*({state.own, state.current} - {NO_SLOT}), *state.pinned, *state.reserved, *state.drafts]


def _check_pool(pool, tables):
    held = [0] * pool.num_blocks
    for block in chain.from_iterable(tables):
        held[block] += 1
    assert pool.ref_counts == held
    assert pool.num_available == held.count(0) == len(pool._free) + sum(map(len, pool._evictable))
