"""Breaks things underneath a worker: Python runs this file in any process that has its folder on its path.

FAULTS is a JSON object. The product has no hook for it; what is patched is the transport, not the checks.
"""

import ctypes
import importlib.machinery
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

FAULTS = json.loads(os.environ.get("FAULTS", "{}"))


def spoil(tensor, kind):
    if kind == "stalls":
        threading.Event().wait()
    elif kind == "zeros":
        tensor.zero_()
    else:
        tensor.view(-1)[-1] += 1


def break_direct_copies(module):
    copy, kind, earlier = module.copy_directly, FAULTS["direct_copy"], {}

    def faulty_copy(source, target):
        copy(earlier.setdefault(len(source), source) if kind == "stale" else source, target)
        if kind != "stale":
            spoil(target, kind)

    module.copy_directly = faulty_copy


def break_collectives(module):
    in_place = module.Group._in_place

    def faulty_in_place(group, tensor, collective):
        trigger = FAULTS.get("freeze_in_collective_once_exists")
        if trigger and group.size > 1 and group.rank == 1 and Path(trigger).exists():
            os.kill(os.getpid(), signal.SIGSTOP)
        in_place(group, tensor, collective)
        kind = FAULTS.get("host_collective" if group.through_host else "direct_collective")
        if kind and group.rank == 1:
            spoil(tensor, kind)

    module.Group._in_place = faulty_in_place


def break_weight_reading(module):
    module.WeightReader.read_shard = lambda *arguments: threading.Event().wait()


def break_long_prompts(module):
    run_layers = module.Transformer.run_layers

    def faulty_run_layers(model, hidden, batch, cache):
        if (batch.host.token_ids == 5).sum() >= 400:
            if FAULTS["long_prompts"] == "crash":
                os.abort()
            hidden.new_empty(2**40)
        run_layers(model, hidden, batch, cache)

    module.Transformer.run_layers = faulty_run_layers


def make_steps_holdable(module):
    advance = module.Engine.advance

    def held_advance(engine):
        while (marker := Path(f"hold-{os.getpid()}")).exists():
            # Each of these is one call, during which no other thread runs.
            if marker.with_suffix(".asleep").exists():
                ctypes.PyDLL(None).sleep(600)
            if marker.with_suffix(".computing").exists():
                sum(range(10**15))
            time.sleep(0.01)
        return advance(engine)

    module.Engine.advance = held_advance


def slowed(function, marker, applies=lambda *arguments: True):
    """It takes 30 ms longer while the daemon's folder has a file of that name."""

    def slow_function(*arguments, **keywords):
        if Path(marker).exists() and applies(*arguments):
            time.sleep(0.03)
        return function(*arguments, **keywords)

    return slow_function


def make_links_slowable(module):
    collectives = module.distributed
    collectives.broadcast = slowed(collectives.broadcast, "slow-links")
    collectives.all_reduce = slowed(collectives.all_reduce, "slow-links")


def make_first_stage_slowable(module):
    module.Transformer.run_layers = slowed(
        module.Transformer.run_layers, "slow-stage", lambda model, *_: model.shard.layers.start == 0
    )


def make_scheduler_slowable(module):
    module.Scheduler.schedule = slowed(module.Scheduler.schedule, "slow-host")


class PatchOnImport:
    def __init__(self, patches):
        self.patches = patches

    def find_spec(self, name, path, target=None):
        if name not in self.patches:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), self.patches[name](module))
        return spec


def install():
    if marker := FAULTS.get("first_worker_never_starts"):
        try:
            Path(marker).touch(exist_ok=False)
        except FileExistsError:
            pass
        else:
            threading.Event().wait()
    patches = {"backends.links.group": break_collectives}
    if "direct_copy" in FAULTS:
        patches["backends.links.probe"] = break_direct_copies
    if "long_prompts" in FAULTS:
        patches["backends.model.transformer"] = break_long_prompts
    if "holdable" in FAULTS:
        patches["backends.engine.engine"] = make_steps_holdable
    if "weight_reading_stalls" in FAULTS:
        patches["backends.model.weights"] = break_weight_reading
    if "slowable" in FAULTS:
        patches["backends.links.group"] = make_links_slowable
        patches["backends.model.transformer"] = make_first_stage_slowable
        patches["backends.engine.scheduler"] = make_scheduler_slowable
    sys.meta_path.insert(0, PatchOnImport(patches))


if "backends.workers.main" in sys.orig_argv:
    install()
