"""Draft models, LoRA adapters, guidance and the embedding model in a plan. `plan_on` checks their bytes."""

import math

import pytest
from msgspec.structs import replace

from loaders.devices.description import describe_machine
from loaders.devices.device import GIB, MIB
from loaders.planner.explain.report import draw_plan
from loaders.planner.explain.report_json import plan_json
from loaders.planner.plan import HOST_INDEX
from loaders.planner.planner import fits, make_plan, plan_turns
from tests.support.planning import (
    cpus,
    embedding,
    model,
    placed,
    plan_on,
    remedy_steps,
    replica_devices,
    request_for,
    with_adapters,
    with_draft,
)


def drafted(shape, **settings):
    return with_draft(model(shape, **settings), model("3B").spec)


def drawn_text(plan):
    return " ".join(draw_plan(plan).split())


@pytest.mark.parametrize("strategy", ["tensor", "layers"])
def test_the_leader_takes_less_of_the_model_to_make_room_for_the_draft(strategy):
    plan = plan_on("2x24", drafted("13B", gpu_strategy=strategy))
    (replica,) = plan.models[0].replicas
    assert plan.models[0].limits.draft_tokens == 4
    assert all(entry.budget_bytes - entry.planned_bytes < GIB for entry in plan.devices)
    draft = plan_json(plan)["models"][0]["draft"]
    assert draft["devices"] == [replica.leader_rank]
    assert draft["cache_bytes_per_token"] == 2 * 28 * 8 * 128 * 2
    assert "proposes up to 4 tokens a step. It takes 5.98 GiB of the weights" in drawn_text(plan)


def test_a_pipeline_is_reversed_if_only_its_first_card_holds_the_draft():
    resolved = drafted("13B", gpu_strategy="layers", pipeline_parallel_size=2, max_seq_len=4096)
    assert replica_devices(placed("32,8", resolved)) == [[1, 0]]


def test_graphs_are_counted_for_draft_tokens_for_the_draft_model_and_for_adapters():
    def overhead(resolved):
        return placed("80", resolved).replicas[0].shards[0].overhead_bytes

    bare = model("8B", max_batch_size=1, max_seq_len=4096)
    ngrams = with_draft(bare, None, draft_mode="ngram")
    assert overhead(bare) < overhead(ngrams) < overhead(with_draft(bare, model("3B").spec)) - 14 * MIB
    scratch = 3 * (2048 + 1) * 48 * 2
    assert overhead(with_adapters(bare, 16)) - overhead(bare) == 32 * MIB + scratch


def test_adapters_are_shown():
    plan = plan_on("24", with_adapters(model("8B"), 5, 6, chosen=lambda name: "q_proj" in name))
    described = plan_json(plan)["models"][0]
    assert described["adapter_bytes"] == 32 * 16 * ((4096 + 6144) * 2 + 8)
    assert described["adapters"][1] == {"name": "lora1", "scaling": 1.0, "active": True, "rank": 6}
    assert "The adapters lora0 and lora1 take 10 MiB" in drawn_text(plan)


def test_a_running_model_pays_for_adapters_with_cache_and_gets_it_back():
    bare = model("7B", gpu_strategy="tensor")
    before = plan_on("2x12", bare)
    loaded = plan_on("2x12", with_adapters(bare, 64), running=before)
    assert loaded.models[0].replicas[0].cache_tokens < before.models[0].replicas[0].cache_tokens
    assert plan_on("2x12", bare, running=loaded).models[0].replicas == before.models[0].replicas


def test_a_running_model_with_no_room_for_adapters_says_so():
    bare = model("7B")
    problems = plan_on("2x20", with_adapters(bare, 1024), running=plan_on("2x20", bare)).problems
    assert "short on devices 0 and 1: as it is laid out now, it has no room for these adapters" in problems[0]
    assert "unload the model first, and load it with the change" in remedy_steps(problems)
    assert "remove the adapters in loras" in remedy_steps(problems)


def test_guidance_takes_cache_for_two_contexts_unless_cache_size_is_set():
    alone = {"max_batch_size": 1, "use_cfg": True}
    for machine in ("24", cpus(64, virtual=False)):
        assert placed(machine, model("7B", **alone)).replicas[0].cache_tokens == 8192
    fixed = placed("24", model("7B", cache_size=4096, **alone))
    assert (fixed.limits.max_seq_len, fixed.replicas[0].cache_tokens) == (4096, 4096)
    assert any("guidance cannot reach full length" in note for note in fixed.notes)


@pytest.mark.parametrize(
    ("resolved", "vectors", "step"),
    [
        (drafted("7B"), None, "set draft_mode: disabled"),
        (model("7B", max_seq_len=4096, use_cfg=True), None, "set use_cfg: false"),
        (with_adapters(model("7B"), 1024), None, "remove the adapters in loras"),
        (model("7B"), embedding(3.25, "cuda"), "set embeddings_device: cpu"),
        (model("7B"), embedding(3.25, "auto"), "remove embedding_model_name"),
        (model("7B"), embedding(40, "auto"), "set embeddings_device: cpu"),
    ],
)
def test_dropping_them_is_a_remedy(resolved, vectors, step):
    assert step in remedy_steps(plan_on("17", resolved, embedding=vectors).problems)
    assert step not in remedy_steps(plan_on("2", resolved, embedding=vectors).problems)


def test_on_the_host_the_embedding_model_costs_the_gpus_nothing():
    for machine in ("24", cpus(40)):
        plan, bare = (
            plan_on(machine, model("7B"), embedding=embedding(2, "cpu")),
            plan_on(machine, model("7B")),
        )
        assert (plan.encoders[0].device.index, plan.models, plan.devices) == (
            HOST_INDEX,
            bare.models,
            bare.devices,
        )
        assert plan_json(plan)["embedding"]["device"] is None
        assert "vectors: embeddings, 2.00 GiB on the host" in drawn_text(plan)


def test_without_a_gpu_auto_shares_the_cpu_and_cuda_is_a_problem():
    host = cpus(8, virtual=False)
    assert plan_on(host, embedding=embedding(2, "auto")).devices[0].planned_bytes == 2 * GIB
    problems = plan_on(host, model("tiny"), embedding=embedding(2, "cuda")).problems
    assert "no GPU is visible" in problems[0]
    assert remedy_steps(problems)[0] == "set embeddings_device: cpu"


def test_the_embedding_model_takes_the_emptiest_gpu_unless_it_runs_on_another():
    vectors = embedding(2, "auto")
    first = plan_on("24,20", embedding=vectors)
    assert first.encoders[0].device.index == 0
    large, small = describe_machine("24,20")
    busier = [replace(large, free_bytes=10 * GIB), small]
    assert make_plan(request_for(busier, embedding=vectors)).encoders[0].device.index == 1
    assert make_plan(request_for(busier, embedding=vectors, running=first)).encoders[0].device.index == 0


def test_the_embedding_model_moves_for_a_model_that_needs_the_emptiest_gpu():
    vectors, pinned = embedding(2, "cuda"), model("8B", gpus=(1,), max_seq_len=50_000)
    plan = plan_on("2x24", pinned, embedding=vectors)
    assert (plan.fits, plan.encoders[0].device.index) == (True, 0)

    filling = model("8B", gpus=(1,))
    before = plan_on("2x24", filling)
    after = plan_on("2x24", filling, running=before, embedding=vectors)
    assert (after.models[0].replicas, after.encoders[0].device.index) == (before.models[0].replicas, 0)


def test_a_running_embedding_model_must_fit_a_virtual_gpu_that_was_made_smaller():
    vectors = embedding(2, "cuda")
    before = plan_on(cpus(4), embedding=vectors)
    assert "vectors is 1.00 GiB short" in plan_on(cpus(1), embedding=vectors, running=before).problems[0]


def test_a_running_cache_shrinks_once_for_the_embedding_model():
    resolved, vectors, (card,) = model("7B"), embedding(0.25, "cuda"), describe_machine("24")
    before = plan_on("24", resolved)
    after = plan_on("24", resolved, running=before, embedding=vectors)
    assert replica_devices(after.models[0]) == [[0]]
    assert after.models[0].replicas[0].cache_tokens == before.models[0].replicas[0].cache_tokens - 2048
    fuller = [replace(card, free_bytes=card.free_bytes - 64 * MIB)]
    assert make_plan(request_for(fuller, resolved, embedding=vectors, running=after)).models == after.models
    squeezed = plan_on("24", resolved, running=before, embedding=embedding(9, "cuda"))
    assert "no room for the embedding model" in squeezed.problems[0]


def test_on_demand_models_take_turns_beside_the_embedding_model():
    models, devices = [model("3B", id=name, load="on_demand") for name in "ab"], describe_machine("20")
    assert fits(request_for(devices, *models))
    turns = plan_turns(request_for(devices, *models, embedding=embedding(7.25, "cuda")))
    assert [(turn.fits, turn.encoders[0].id) for turn in turns] == [(True, "vectors")] * 2


@pytest.mark.parametrize(("device", "index"), [("cuda", 0), ("cpu", HOST_INDEX)])
def test_the_embedding_model_is_a_replica_of_one_shard(device, index):
    plan = plan_on("24", model("3B"), embedding=embedding(2, device))
    (replica,) = plan.encoders[0].replicas
    (shard,) = replica.shards
    assert plan.replicas == [*plan.models[0].replicas, replica]
    assert (replica.device_indices, replica.leader_rank, replica.cache_tokens) == ({index}, 0, 0)
    assert (shard.weights_bytes, shard.planned_bytes) == (2 * GIB, plan.encoders[0].planned_bytes)
    assert plan.has_device(shard.device)
    assert plan.budget_bytes(index) == (math.inf if device == "cpu" else 24 * GIB - 96 * MIB)


def test_a_redefined_device_is_not_the_plans():
    (device,) = cpus(4)
    plan = plan_on([device])
    assert plan.has_device(replace(device, free_bytes=GIB))
    assert not plan.has_device(*cpus(2))


def test_a_split_through_host_memory_is_not_charged_for_nccl():
    request = request_for("2x24", model("13B", gpu_strategy="layers"))
    with_nccl, through_host = (
        make_plan(replace(request, link_route=route)).replicas[0].shards[0] for route in ("auto", "host")
    )
    assert with_nccl.overhead_bytes - through_host.overhead_bytes == (288 + 64) * MIB


def devices_of(plan):
    return {encoder.id: encoder.device.index for encoder in plan.encoders}


def test_encoders_spread_over_the_gpus_that_they_may_use_and_then_stay():
    small, large = embedding(1, "auto", "small"), embedding(4, "auto", "large")
    before = plan_on("2x24", small, large, embedding(2, "cpu", "host"))
    assert devices_of(before) == {"small": 0, "large": 1, "host": -1}
    pinned = embedding(8, "cuda", "pinned", gpus=(0,))
    assert devices_of(plan_on("2x24", small, large, pinned)) == {"small": 1, "large": 1, "pinned": 0}
    after = plan_on("2x24", small, large, pinned, running=before)
    assert devices_of(after) == {"small": 0, "large": 1, "pinned": 0}


def test_encoders_that_fit_only_alone_name_a_remedy_or_take_turns():
    problems = plan_on(cpus(4), embedding(3, "auto", "one"), embedding(2, "auto", "two")).problems
    assert problems[0].startswith("two is 1.00 GiB short")
    assert "set encoder_device: cpu for one" in remedy_steps(problems)
    on_demand = [embedding(3, "auto", name, load="on_demand") for name in ("one", "two")]
    turns = plan_turns(request_for(cpus(4), *on_demand))
    assert [(turn.fits, devices_of(turn)) for turn in turns] == [(True, {"one": 0}), (True, {"two": 0})]
