"""What models with sliding windows or recurrent state reuse, in small pools with blocks of the real size."""

import random

import pytest

from backends.protocol.requests import ConstraintSpec, Guidance, Request
from loaders.planner.plan import EngineLimits, min_window_tokens
from tests.support.scheduler_simulation import Simulation, expected_output

END, THINK = 8, 9  # The simulated model samples neither.
WINDOW, CHUNK = 64, 128
MIN_WINDOW_TOKENS = min_window_tokens(WINDOW, CHUNK)

each_model = pytest.mark.parametrize("model", ["recurrent", "windowed", "both"])


def simulate(model, state_slots=4, windows=3, max_batch_size=2, max_seq_len=4096, **options):
    """The window pool holds this many windows beside its minimum. Steps overlap, as on a GPU."""
    window = 0 if model == "recurrent" else WINDOW
    limits = EngineLimits(
        max_seq_len,
        max_batch_size,
        CHUNK,
        window_tokens=window and MIN_WINDOW_TOKENS + windows * WINDOW,
        state_slots=0 if model == "windowed" else state_slots,
    )
    return Simulation(limits, max_seq_len // 8, sliding_window=window, **{"depth": 2, **options})


def text(seed, length):
    return random.Random(seed).choices(range(10, 1000), k=length)


def complete(simulation, prompt, max_tokens=1):
    """Returns the reply, and how many of the prompt's tokens were not found in the cache."""
    number, request = len(simulation.outputs), Request(prompt, max_tokens, stop_token_ids=frozenset([END]))
    simulation.add(number, request)
    first_step = len(simulation.steps)
    simulation.drain()
    assert simulation.outputs[number] == expected_output(request)
    chunks = (chunk for step in simulation.steps[first_step:] for chunk in step if chunk[0] == number)
    _, first_position, _ = next(chunks)
    return simulation.outputs[number], len(prompt) - first_position


class Chat:
    """Its template opens the reasoning in the prompt, and may drop it from earlier turns."""

    def __init__(self, simulation, system, seed, drops_reasoning=True):
        self.simulation, self.drops_reasoning = simulation, drops_reasoning
        self.history, self.reply, self.generator = [*system, END], [], random.Random(seed)

    def turn(self):
        """Returns how many tokens were computed beyond the last reply and the new message."""
        message = [*text(self.generator.random(), self.generator.randint(5, 120)), END]
        prompt = [*self.history, *message, THINK]
        output, computed = complete(self.simulation, prompt, self.generator.randint(40, 90))
        extra = computed - len(message) - len(self.reply)
        self.reply = [*output[30:], END] if self.drops_reasoning else [THINK, *output, END]
        self.history += message + self.reply
        return extra


@each_model
@pytest.mark.parametrize("drafts", [False, True])
def test_ten_turns_reread_no_history_and_then_a_second_chat_reuses_the_system_prompt(model, drafts):
    options = {"chance": random.Random(0), "depth": 1} if drafts else {}
    simulation, system = simulate(model, **options), text("system", 300)
    chat = Chat(simulation, system, seed=1)
    assert chat.turn() > 300
    assert max(chat.turn() for _ in range(9)) <= 64
    assert Chat(simulation, system, seed=2).turn() <= 18
    assert not drafts or simulation.scheduler.stats.accepted_tokens > 50


@each_model
def test_a_reply_that_the_template_keeps_is_not_computed_again(model):
    chat = Chat(simulate(model), text("system", 100), seed=1, drops_reasoning=False)
    chat.turn()
    for _ in range(3):
        reply_length = len(chat.reply)
        assert chat.turn() + reply_length <= 18


@each_model
@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_a_busy_chat_does_not_evict_an_idle_one(model, drops_reasoning):
    simulation, system = simulate(model, state_slots=6, windows=4), text("system", 200)
    idle, busy = (Chat(simulation, system, seed, drops_reasoning) for seed in (1, 2))
    idle.turn()
    idle.turn()
    assert max(busy.turn() for _ in range(6)) <= 64
    assert idle.turn() <= 64


@each_model
@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_ten_chats_that_take_turns_need_little_more_than_a_snapshot_each(model, drops_reasoning):
    simulation, system = simulate(model, state_slots=14, windows=12, max_seq_len=8192), text("system", 200)
    chats = [Chat(simulation, system, seed, drops_reasoning) for seed in range(10)]
    extras = [chat.turn() for _ in range(3) for chat in chats]
    assert max(extras[1:]) <= 64


@each_model
def test_a_long_prefill_does_not_evict_a_chat(model):
    simulation = simulate(model, state_slots=5)
    chat = Chat(simulation, text("system", 200), seed=1)
    chat.turn()
    complete(simulation, text("document", 3000))
    assert chat.turn() <= 64


@each_model
def test_a_prefix_that_was_seen_twice_is_kept(model):
    simulation, document = simulate(model), text("document", 800)
    computed = [complete(simulation, document + text(seed, 700), 20)[1] for seed in range(5)]
    assert computed == [1500, 1500, 700, 700, 700]


@each_model
def test_siblings_compute_their_prompt_once(model):
    simulation = simulate(model, state_slots=7, windows=4, max_batch_size=4)
    for number in range(4):
        simulation.add(number, Request(text("prompt", 1000), 1))
    simulation.drain()
    assert simulation.computed.total() <= 1000 + 3 * 31
    assert len(simulation.steps) <= 1000 // CHUNK + 2


@each_model
def test_a_rollback_across_a_block_edge_recomputes_at_most_two_blocks(model):
    simulation = simulate(model, windows=0)
    request = Request(text("prompt", 200), 400, constraint=ConstraintSpec(banned_strings=["a"]))
    simulation.add(0, request)
    for kept in range(150, 380, 13):
        while len(simulation.outputs[0]) < kept + 10:
            simulation.advance()
        simulation.roll_back(simulation.scheduler.running[0], 10)
        first_step = len(simulation.steps)
        while len(simulation.steps) == first_step:
            simulation.advance()
        ((_, start, stop),) = simulation.steps[first_step]
        assert stop == 200 + kept and stop - start <= 32
    simulation.drain()
    assert simulation.outputs[0] == expected_output(request)


@each_model
def test_a_cancelled_prefill_resumes_where_it_stopped(model):
    simulation, prompt = simulate(model, depth=1), text("prompt", 1000)
    simulation.add(0, Request(text("other", 5), 50))  # Its decodes move the chunks off the block edges.
    simulation.add(1, Request(prompt, 1))
    for _ in range(5):
        simulation.advance()
    simulation.scheduler.finish(1)
    assert complete(simulation, prompt)[1] <= 1000 - simulation.computed[1] + 16


def test_a_prompt_of_30000_tokens_runs_in_full_chunks_in_the_smallest_window_pool():
    limits = EngineLimits(32768, 1, 2048, window_tokens=min_window_tokens(1024, 2048))
    simulation = Simulation(limits, 2048, depth=2, sliding_window=1024)
    assert complete(simulation, text("prompt", 30_000), 20)[1] == 30_000
    assert len(simulation.steps) == 15 + 19 and not simulation.scheduler.stats.preemptions


def test_drafts_leave_half_of_the_snapshots():
    simulation = simulate("recurrent", state_slots=17, depth=1)
    prompts = [text(seed, 100) for seed in range(16)]
    for prompt in prompts:
        complete(simulation, prompt)
    simulation.add(16, Request([1], 100))
    simulation.advance()
    scheduler = simulation.scheduler
    step = scheduler.schedule()
    assert scheduler.allocate_draft_slots(step.chunks[0].sequence, 16) == 8


def test_a_full_window_pool_shows_in_the_statistics():
    simulation = simulate("windowed", windows=0, max_batch_size=16)
    for number in range(16):
        simulation.add(number, Request(text(number, 100), 100))
    for _ in range(20):
        simulation.advance()
    scheduler, stats = simulation.scheduler, simulation.scheduler.stats
    assert scheduler.limited_by == "cache" and stats.waiting > 10
    assert (
        scheduler.pool.num_blocks / 2
        < stats.used_blocks
        <= scheduler.pool.num_blocks
        < stats.projected_blocks
    )
    simulation.drain()
    assert scheduler.stats.used_blocks == scheduler.stats.projected_blocks == 0


def test_guidance_fits_only_if_the_window_pool_holds_both_branches():
    limits = EngineLimits(4096, 2, 64, window_tokens=min_window_tokens(1024, 64))
    fits = Simulation(limits, 512, sliding_window=1024).scheduler.fits
    assert fits(Request([1] * 2000, 50, guidance=Guidance(2, [1] * 10)))
    assert not fits(Request([1] * 2000, 50, guidance=Guidance(2, [1] * 500)))
