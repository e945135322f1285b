"""Makes each worker a stand-in that computes nothing, and reports random tokens at a fast card's pace."""

import random
import sys
import time
from types import ModuleType
from typing import Any

STEP_S = 0.02


def load_and_serve(assignment: Any, channel: Any, progress: Any) -> None:
    from backends.protocol.messages import Cancel, ProfileResult, Ready, StepReport, WorkerPhase
    from backends.protocol.requests import EngineStats, Output
    from loaders.planner.plan import blocks_for

    channel.send(ProfileResult(blocks_for(assignment.replica.cache_tokens), 0))
    channel.inbox.get()
    progress.enter(WorkerPhase.SERVING)
    channel.send(Ready(num_cuda_graphs=0))
    tokens_left: dict[int, int] = {}
    while True:
        due_s = time.monotonic() + STEP_S
        while not channel.inbox.empty():
            if isinstance(order := channel.inbox.get(), Cancel):
                tokens_left.pop(order.sequence_id, None)
            else:
                tokens_left |= {number: request.max_tokens for number, request in order.requests}
        tokens = random.choices(range(300, assignment.spec.vocab_size), k=len(tokens_left))
        outputs = [
            Output(number, token, "length" if left == 1 else None)
            for (number, left), token in zip(tokens_left.items(), tokens, strict=True)
        ]
        tokens_left = {number: left - 1 for number, left in tokens_left.items() if left > 1}
        channel.send(StepReport(outputs, [], EngineStats(running=len(tokens_left))))
        progress.advance()
        time.sleep(max(0.0, due_s - time.monotonic()))


if "backends.worker.main" in sys.orig_argv:
    stand_in = sys.modules["backends.worker.loop"] = ModuleType("stand_in")
    vars(stand_in)["load_and_serve"] = load_and_serve
