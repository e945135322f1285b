"""Injects faults underneath a worker. Python runs this file in any process that has its folder on its path.

The variable FAULTS holds a JSON object of fault names and their settings. The product has no hook for it:
each fault wraps one function, and none of them is a check. `require_targets` runs in the test's process, so
a function that was moved or renamed fails the test instead of leaving the worker unharmed.
"""

import ctypes
import importlib.machinery
import importlib.util
import json
import os
import pkgutil
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

WORKER_MODULE = "backends.worker.main"


def corrupt(tensor, kind):
    if kind == "stalls":
        threading.Event().wait()
    elif kind == "zeros":
        tensor.zero_()
    else:
        tensor.view(-1)[-1] += 1


def faulty_copy(copy, kind):
    earlier = {}

    def wrapper(source, target):
        copy(earlier.setdefault(len(source), source) if kind == "stale" else source, target)
        if kind != "stale":
            corrupt(target, kind)

    return wrapper


def faulty_collective(run, kind, through_host):
    def wrapper(group, tensor, collective):
        run(group, tensor, collective)
        if group.through_host == through_host and group.rank == 1:
            corrupt(tensor, kind)

    return wrapper


def faulty_once_verified(init_process_groups, kind):
    def wrapper(*arguments):
        groups = init_process_groups(*arguments)
        coordinator = type(groups.tp)
        coordinator._in_place = faulty_collective(coordinator._in_place, kind, through_host=False)
        return groups

    return wrapper


def freezing_collective(run, trigger):
    def wrapper(group, tensor, collective):
        if group.size > 1 and group.rank == 1 and Path(trigger).exists():
            os.kill(os.getpid(), signal.SIGSTOP)
        run(group, tensor, collective)

    return wrapper


def stalling(function, _):
    return lambda *arguments: threading.Event().wait()


def failing_on_long_prompts(forward, kind):
    def wrapper(model, hidden, batch, cache):
        if (batch.host.token_ids == 5).sum() >= 400:
            if kind == "crash":
                os.abort()
            hidden.new_empty(2**40)
        forward(model, hidden, batch, cache)

    return wrapper


def holdable(step, _):
    def wrapper(engine):
        while (marker := Path(f"hold-{os.getpid()}")).exists():
            # Each of these is one call, during which no other thread runs.
            if marker.with_suffix(".asleep").exists():
                ctypes.PyDLL(None).sleep(600)
            if marker.with_suffix(".computing").exists():
                sum(range(10**15))
            time.sleep(0.01)
        return step(engine)

    return wrapper


def holdable_load(load_shard, _):
    """A load waits while the daemon's folder has `hold-loads`, and finds no memory if it has `no-memory`."""

    def wrapper(*arguments, **keywords):
        while Path("hold-loads").exists():
            time.sleep(0.01)
        if Path("no-memory").exists():
            sys.modules["torch"].empty(2**50)
        return load_shard(*arguments, **keywords)

    return wrapper


def slowable(function, _, marker, applies=lambda *arguments: True):
    """The function takes 30 ms longer while the daemon's folder has a file named `marker`."""

    def wrapper(*arguments, **keywords):
        if Path(marker).exists() and applies(*arguments):
            time.sleep(0.03)
        return function(*arguments, **keywords)

    return wrapper


def recording_steps(schedule, _):
    """Each step adds a line to `steps.jsonl`: the callers and groups that run, and those that wait."""

    def wrapper(scheduler):
        step = schedule(scheduler)
        running, waiting = (
            list({(each.request.caller, each.request.group_id) for each in sequences.values()})
            for sequences in (scheduler.running, scheduler.waiting)
        )
        with Path("steps.jsonl").open("a") as file:
            print(json.dumps({"running": running, "waiting": waiting}), file=file)
        return step

    return wrapper


COLLECTIVE = ("backends.distributed.groups", "GroupCoordinator._in_place")
RUN_LAYERS = ("backends.layers.decoder", "Transformer.forward")

# For each fault: the module and name of each function that it replaces, and what wraps that function.
PATCHES = {
    "first_worker_never_starts": [],
    "direct_copy": [("backends.distributed.probe", "copy_directly", faulty_copy)],
    "direct_collective": [(*COLLECTIVE, partial(faulty_collective, through_host=False))],
    "direct_collective_once_verified": [
        ("backends.distributed.groups", "init_process_groups", faulty_once_verified)
    ],
    "host_collective": [(*COLLECTIVE, partial(faulty_collective, through_host=True))],
    "freeze_in_collective_once_exists": [(*COLLECTIVE, freezing_collective)],
    "weight_reading_stalls": [("backends.layers.weights", "WeightLoader.load_shard", stalling)],
    "holdable_loads": [("backends.layers.weights", "WeightLoader.load_shard", holdable_load)],
    "long_prompts": [(*RUN_LAYERS, failing_on_long_prompts)],
    "holdable": [("backends.engine.engine", "Engine.advance", holdable)],
    "records_steps": [("backends.scheduler.scheduler", "Scheduler.schedule", recording_steps)],
    "slowable": [
        ("backends.distributed.groups", "distributed.broadcast", partial(slowable, marker="slow-links")),
        ("backends.distributed.groups", "distributed.all_reduce", partial(slowable, marker="slow-links")),
        ("backends.scheduler.scheduler", "Scheduler.schedule", partial(slowable, marker="slow-host")),
        (
            *RUN_LAYERS,
            partial(slowable, marker="slow-stage", applies=lambda model, *_: model.shard.layers.start == 0),
        ),
    ],
}


def require_targets(faults):
    """Raises unless the worker's entry point, and every function that these faults wrap, exists."""
    if importlib.util.find_spec(WORKER_MODULE) is None:
        raise ModuleNotFoundError(WORKER_MODULE)
    for fault in faults:
        for module, name, _ in PATCHES[fault]:
            pkgutil.resolve_name(f"{module}:{name}")


class PatchOnImport:
    """Waits for the worker's own imports, since it must report its start before it imports torch."""

    def __init__(self, faults):
        self.patches = [(*patch, setting) for fault, setting in faults.items() for patch in PATCHES[fault]]

    def find_spec(self, name, path, target=None):
        if not any(module == name for module, *_ in self.patches):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), self.patch(name))
        return spec

    def patch(self, imported):
        for module, name, wrap, setting in self.patches:
            if module == imported:
                owner_name, _, attribute = name.rpartition(".")
                owner = pkgutil.resolve_name(f"{module}:{owner_name}")
                setattr(owner, attribute, wrap(getattr(owner, attribute), setting))


def install():
    faults = json.loads(os.environ["FAULTS"])
    if marker := faults.get("first_worker_never_starts"):
        try:
            Path(marker).touch(exist_ok=False)
        except FileExistsError:
            pass
        else:
            threading.Event().wait()
    sys.meta_path.insert(0, PatchOnImport(faults))


if WORKER_MODULE in sys.orig_argv:
    install()
