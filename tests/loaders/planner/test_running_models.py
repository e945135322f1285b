"""A running model keeps its context when another arrives, and gets its room back when that one leaves."""

import random
import re
from collections import Counter

from msgspec.structs import replace

from loaders.devices.description import describe_machine
from loaders.devices.device import GIB
from loaders.planner.planner import fits, make_plan
from tests.support.planning import (
    embedding,
    model,
    plan_change,
    plan_on,
    remedy_steps,
    replica_devices,
    request_for,
)


def what_runs(plan):
    return [(own.id, own.spec, own.dtype, own.limits, own.replicas) for own in plan.models]


def test_a_model_that_would_shorten_a_running_one_is_refused_with_the_context_to_set():
    first, second = model("8B"), model("3B", quantization="int4")
    before = plan_on("3090", first)
    assert plan_on("3090", first, second).fits
    refused = plan_change("3090", before, first, second)
    assert refused.problems[0].startswith("3B is ")
    assert f"which is {before.models[0].limits.max_seq_len:,} tokens for 8B" in refused.problems[0]
    (shorten, *others) = remedy_steps(refused.problems)
    tokens = int(re.fullmatch(r"set max_seq_len: (\d+) for 8B", shorten)[1])
    assert others == ["add 1 device like device 0 (RTX 3090)", "leave out 3B"]

    contexts = [
        own.limits.max_seq_len for own in plan_on("3090", model("8B", max_seq_len=tokens), second).models
    ]
    assert min(contexts) > 8192
    assert refused.problems[1].endswith(f"{contexts[0]:,} tokens for 8B and {contexts[1]:,} tokens for 3B.")


def test_a_model_gives_up_a_replica_but_no_context_and_then_gets_it_back():
    first, second = model("7B"), model("8B")
    before = plan_on("2x24", first)
    beside = plan_change("2x24", before, first, second)
    assert [len(own.replicas) for own in (before.models[0], beside.models[0])] == [2, 1]
    assert beside.models[0].limits == before.models[0].limits
    assert what_runs(plan_change("2x24", beside, first, second)) == what_runs(beside)
    assert plan_change("2x24", beside, first) == before


def test_a_model_does_not_move_back_into_memory_that_another_program_has_taken():
    first, devices = model("7B"), describe_machine("2x24")
    beside = plan_change(devices, plan_on(devices, first), first, model("8B"))
    (freed,) = beside.models[1].replicas[0].device_indices
    busy = [replace(own, free_bytes=8 * GIB) if own.index == freed else own for own in devices]
    waiting = plan_change(busy, beside, first)
    assert waiting.models[0].replicas == beside.models[0].replicas
    assert replica_devices(plan_change(devices, waiting, first).models[0]) == [[0], [1]]


def test_a_cache_grows_back_however_little_it_gave():
    first = model("8B")
    before = plan_on("H100", first)
    beside = plan_change("H100", before, first, embedding(0.1, "cuda"))
    old, new = (plan.models[0].replicas[0].cache_tokens for plan in (before, beside))
    assert 0.95 * old < new < old
    assert plan_change("H100", beside, first) == before


def test_a_startup_model_leaves_room_for_each_model_that_loads_on_demand():
    resident = model("8B")
    deferred = [model("3B", id=own, quantization=own, load="on_demand") for own in ("int4", "int8")]
    before = make_plan(replace(request_for("3090", resident), deferred=deferred))
    (planned,) = before.models
    assert planned.limits.max_seq_len == plan_on("3090", resident, deferred[1]).models[0].limits.max_seq_len
    assert "what fits beside the models that load on demand" in planned.notes[0]
    assert plan_change("3090", before, resident) == before
    for visitor in deferred:
        kept, loaded = plan_change("3090", before, resident, visitor).models
        assert kept.limits == planned.limits
        assert loaded.limits.max_seq_len >= planned.limits.max_seq_len


def random_model(rng, name, num_devices):
    shape = rng.choice(["tiny", "3B", "7B", "8B", "13B", "oss-20B", "qwen-27B", "gemma-26B-A4B"])
    choices = {
        "max_seq_len": rng.choice([2048, 16384]),
        "gpu_strategy": rng.choice(["replicas", "tensor", "layers", "compact"]),
        "optimize_for": "latency",
        "gpus": rng.sample(range(num_devices), rng.randint(1, num_devices)),
        "quantization": "none" if shape == "oss-20B" else "int4",
    }
    return model(shape, id=name, **{key: value for key, value in choices.items() if rng.random() < 0.3})


def add_and_remove(seed):
    """Adds models one by one, and removes them in reverse. Counts how the running ones made room."""
    rng, seen = random.Random(seed), Counter()
    devices = describe_machine(",".join(rng.choices(["12", "24", "24", "48"], k=rng.randint(1, 4))))
    models = [random_model(rng, name, len(devices)) for name in "ab"[: rng.randint(1, 2)]]
    if not fits(request_for(devices, *models)):
        return seen
    plans = [plan_on(devices, *models)]
    for name in "xy":
        added = random_model(rng, name, len(devices))
        staying = request_for(devices, *models, added, running=plans[-1])
        if not fits(staying) and not fits(replace(staying, current={}, movable=staying.current)):
            seen.update(refused=1)
            continue
        plans.append(plan_change(devices, plans[-1], *models, added))
        models.append(added)
        for old, new in zip(plans[-2].models, plans[-1].models, strict=False):
            assert new.limits.max_seq_len == old.limits.max_seq_len, seed
            has_moved = replica_devices(old) != replica_devices(new)
            seen.update(moved=has_moved, resized=not has_moved and old.replicas != new.replicas)
    plan = plans.pop()
    for before in reversed(plans):
        models.pop()
        plan = plan_change(devices, plan, *models)
        assert what_runs(plan) == what_runs(before), seed
    return seen


def test_adding_and_then_removing_a_model_leaves_the_others_as_they_were():
    seen = sum(map(add_and_remove, range(40)), Counter())
    assert min(seen["moved"], seen["resized"], seen["refused"]) >= 3
