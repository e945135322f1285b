"""A constraint delays or ends its own request, and no other."""

from itertools import count
from threading import Event, Semaphore
from types import SimpleNamespace

import pytest
import torch

from backends.distributed.groups import ProcessGroups
from backends.engine.engine import Engine
from backends.engine.model_runner import ModelRunner
from backends.protocol.requests import ConstraintSpec, Request
from backends.scheduler import pending_queue
from backends.scheduler.scheduler import Scheduler
from backends.structured_output import matcher, text_constraint
from backends.structured_output.constraint import ConstraintError, Review
from loaders.planner.plan import EngineLimits
from tests.support.engine import GREEDY, load
from tests.support.families import save_model


class Panic(BaseException):
    """A Rust extension raises such an exception when it panics."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(save_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1))[0]


@pytest.mark.parametrize("method", ["__init__", "compile", "create", "token_mask", "review"])
@pytest.mark.parametrize("kind", [ConstraintError, RuntimeError, MemoryError, Panic])
@torch.inference_mode()
def test_a_constraint_that_raises_fails_only_its_own_request(model, tmp_path, monkeypatch, method, kind):
    class Factory:
        def __init__(self, *_): ...

        def compile(self, request):
            return self

        def create(self, max_tokens):
            return self

        def token_mask(self, output): ...

        def review(self, output, finished):
            return Review(len(output), len(output))

    def fail(*_, **__):
        raise kind("the cause")

    monkeypatch.setattr(Factory, method, fail)
    monkeypatch.setattr(pending_queue, "ConstraintFactory", Factory)
    limits, ready = EngineLimits(64, 4, 64), Semaphore(0)
    scheduler = Scheduler(limits, 8)
    engine = Engine(scheduler, ModelRunner(model, ProcessGroups(), limits, 8, []), lambda step: None, 1, True)
    queue = pending_queue.PendingQueue(scheduler, tmp_path, 1024, ready.release)
    queue.add(0, Request([3, 4], 5, GREEDY))
    queue.add(1, Request([3, 4], 5, GREEDY, constraint=ConstraintSpec(banned_strings=("a",))))
    assert ready.acquire(timeout=30)

    failures, outputs = queue.submit_ready(()), []
    while engine.busy:
        report = engine.advance()
        failures += report.failures
        outputs += report.outputs
    ((sequence_id, reason, unsatisfiable),) = failures
    assert sequence_id == 1 and "the cause" in reason
    assert (reason == "the cause") == unsatisfiable == (kind is ConstraintError)
    assert [output.sequence_id for output in outputs] == [0] * 5 and not scheduler.stats.used_blocks


class Worker:
    """A pending queue with real constraints. A grammar that mentions `slow` compiles only once released."""

    def __init__(self, folder, monkeypatch):
        self.scheduler, self.ready = Scheduler(EngineLimits(64, 4, 64), 8), Semaphore(0)
        self.queue = pending_queue.PendingQueue(self.scheduler, folder, 1024, self.ready.release)
        self.release, self.compiled, compile_grammar = Event(), [], text_constraint.compile_grammar

        def gated(vocabulary, grammar):
            assert "slow" not in grammar or self.release.wait(30)
            self.compiled.append(grammar)
            return compile_grammar(vocabulary, grammar)

        monkeypatch.setattr(text_constraint, "compile_grammar", gated)

    def add(self, group_id, caller="", n=1, **spec):
        request = Request([3], 9, constraint=ConstraintSpec(**spec), caller=caller, group_id=group_id)
        for index in range(n):
            self.queue.add(1000 * group_id + index, request)

    def admit(self, compilations):
        assert all(self.ready.acquire(timeout=30) for _ in range(compilations))
        assert not self.queue.submit_ready(())
        return sorted(self.scheduler.waiting.values(), key=lambda sequence: sequence.id)


@pytest.fixture
def worker(tiny_folder, monkeypatch):
    worker = Worker(tiny_folder, monkeypatch)
    yield worker
    worker.release.set()


def test_forty_grammars_delay_neither_another_key_nor_a_request_without_one(worker):
    for group_id in range(40):
        worker.add(group_id, "batch", grammar=f'start: "slow {group_id}"')
    worker.add(40, "batch", banned_strings=["a"])
    worker.add(41, "chat", grammar='start: "call"')
    assert [sequence.request.group_id for sequence in worker.admit(2)] == [40, 41]
    assert worker.compiled == ['start: "call"']
    worker.release.set()
    assert len(worker.admit(40)) == 42


def test_a_request_compiles_once_and_each_choice_has_its_own_state(worker):
    worker.add(1, n=128, grammar="start: /slow|fast/")
    worker.queue.cancel(1000)
    worker.release.set()
    sequences = worker.admit(1)
    assert (len(sequences), len(worker.compiled)) == (127, 1)
    first, second = (sequence.constraint for sequence in sequences[:2])
    opening = second.token_mask([])
    assert first.token_mask(opening.ids()[:1]) != opening
    assert all(sequence.constraint.token_mask([]) == opening for sequence in sequences[1:])


def test_a_cancelled_request_is_not_compiled(worker):
    for group_id in range(3):
        worker.add(group_id, n=2, grammar=f'start: "slow {group_id}"')
    worker.queue.cancel(2000)
    worker.queue.cancel(2001)
    worker.release.set()
    assert len(worker.admit(3)) == 4 and len(worker.compiled) == 2


def stepping_clock(step_s):
    """Whatever is timed with this takes `step_s`."""
    return SimpleNamespace(thread_time=count(0, step_s).__next__)


@pytest.mark.parametrize(("mask_s", "masks"), [(0.019, 120), (0.15, 16)])
def test_the_choices_of_a_request_share_one_time_budget(worker, monkeypatch, mask_s, masks):
    worker.add(1, n=120, grammar="start: /a+/")
    worker.add(2, grammar="start: /a+/")
    *choices, other = worker.admit(2)
    monkeypatch.setattr(matcher, "time", stepping_clock(mask_s))
    errors = []
    for sequence in choices:
        try:
            sequence.constraint.token_mask([])
        except ConstraintError as error:
            errors.append(str(error))
    assert len(errors) == 120 - masks and all("takes too long" in error for error in errors)
    assert other.constraint.token_mask([]).ids()
