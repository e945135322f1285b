"""Whatever goes wrong in a guide ends its request, and no other."""

from threading import Semaphore

import pytest
import torch

from backends.engine.engine import Engine
from backends.engine.runner import Runner
from backends.engine.scheduler import Scheduler
from backends.guides.interface import GuideError, Review
from backends.guides.rules import Rules
from backends.links.group import Links
from backends.requests import Request
from backends.workers import reception
from loaders.planning.plan import EngineLimits
from tests.support.engine import GREEDY, load
from tests.support.families import save_model


class Panic(BaseException):
    """As a Rust extension raises it."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(save_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1))[0]


@pytest.mark.parametrize("place", ["__init__", "guide_for", "allowed", "review"])
@pytest.mark.parametrize("kind", [GuideError, RuntimeError, MemoryError, Panic])
@torch.inference_mode()
def test_a_guide_that_raises_fails_only_its_own_request(model, tmp_path, monkeypatch, place, kind):
    class Guides:
        def __init__(self, *_): ...

        def guide_for(self, request):
            return self

        def allowed(self, output): ...

        def review(self, output, finished):
            return Review(len(output), len(output))

    def fail(*_, **__):
        raise kind("the cause")

    monkeypatch.setattr(Guides, place, fail)
    monkeypatch.setattr(reception, "Guides", Guides)
    limits, woken = EngineLimits(64, 4, 64), Semaphore(0)
    scheduler = Scheduler(limits, 8)
    engine = Engine(scheduler, Runner(model, Links(), limits, 8, []), lambda step: None, 1, True)
    desk = reception.Reception(scheduler, tmp_path, 1024, woken.release)
    desk.receive(0, Request([3, 4], 5, GREEDY))
    desk.receive(1, Request([3, 4], 5, GREEDY, rules=Rules(banned_strings=("a",))))
    assert woken.acquire(timeout=30)

    failures, outputs = desk.let_in(()), []
    while engine.busy:
        report = engine.advance()
        failures += report.failures
        outputs += report.outputs
    ((sequence_id, reason, by_own_rules),) = failures
    assert sequence_id == 1 and "the cause" in reason
    assert (reason == "the cause") == by_own_rules == (kind is GuideError)
    assert [output.sequence_id for output in outputs] == [0] * 5 and not scheduler.stats.used_pages
