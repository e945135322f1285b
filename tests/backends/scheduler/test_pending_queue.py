"""Whatever goes wrong in a constraint ends its request, and no other."""

from threading import Semaphore

import pytest
import torch

from backends.distributed.groups import ProcessGroups
from backends.engine.engine import Engine
from backends.engine.model_runner import ModelRunner
from backends.protocol.requests import ConstraintSpec, Request
from backends.scheduler import pending_queue
from backends.scheduler.scheduler import Scheduler
from backends.structured_output.constraint import ConstraintError, Review
from loaders.planner.plan import EngineLimits
from tests.support.engine import GREEDY, load
from tests.support.families import save_model


class Panic(BaseException):
    """A Rust extension raises such an exception when it panics."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(save_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1))[0]


@pytest.mark.parametrize("method", ["__init__", "create", "token_mask", "review"])
@pytest.mark.parametrize("kind", [ConstraintError, RuntimeError, MemoryError, Panic])
@torch.inference_mode()
def test_a_constraint_that_raises_fails_only_its_own_request(model, tmp_path, monkeypatch, method, kind):
    class Factory:
        def __init__(self, *_): ...

        def create(self, request):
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
