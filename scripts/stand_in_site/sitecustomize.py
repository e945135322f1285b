"""Makes each worker a stand-in that computes nothing, and reports random tokens at a fast card's pace."""

import random
import sys
import time
from types import ModuleType
from typing import Any

STEP_S = 0.02


def load_and_serve(load: Any, channel: Any, heartbeat: Any) -> None:
    from backends.protocol.messages import Cancel, ProfileResult, Ready, StepReport, WorkerPhase
    from backends.protocol.requests import EngineStats, Output
    from loaders.planner.plan import blocks_for

    channel.send(ProfileResult(blocks_for(load.replica.cache_tokens), 0))
    channel.inbox.get()
    heartbeat.enter(WorkerPhase.SERVING)
    channel.send(Ready(num_cuda_graphs=0))
    tokens_left: dict[int, int] = {}
    while True:
        due_s = time.monotonic() + STEP_S
        while not channel.inbox.empty():
            if isinstance(command := channel.inbox.get(), Cancel):
                tokens_left.pop(command.sequence_id, None)
            else:
                tokens_left |= {sequence_id: request.max_tokens for sequence_id, request in command.requests}
        tokens = random.choices(range(300, load.spec.vocab_size), k=len(tokens_left))
        outputs = [
            Output(sequence_id, token, "length" if left == 1 else None)
            for (sequence_id, left), token in zip(tokens_left.items(), tokens, strict=True)
        ]
        tokens_left = {sequence_id: left - 1 for sequence_id, left in tokens_left.items() if left > 1}
        channel.send(StepReport(outputs, [], EngineStats(running=len(tokens_left))))
        heartbeat.advance()
        time.sleep(max(0.0, due_s - time.monotonic()))


if "backends.worker.main" in sys.orig_argv:
    stand_in = sys.modules["backends.worker.loop"] = ModuleType("stand_in")
    vars(stand_in)["load_and_serve"] = load_and_serve
