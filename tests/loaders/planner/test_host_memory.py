"""Offloaded weights and host caches in the plan."""

import random
import re

import pytest
from msgspec.structs import replace

from loaders.devices.description import describe_host, describe_machine
from loaders.devices.device import GIB, MIB, DeviceError
from loaders.planner.explain.report import draw_plan
from loaders.planner.explain.report_json import plan_json
from loaders.planner.plan import NO_OFFLOAD, HostCache
from loaders.planner.planner import fits
from tests.loaders.planner.test_properties import random_machine, random_mixed_spec, random_model
from tests.support.planning import checked_plan, cpus, embedding, model, remedy_steps, request_for


def plan_with_ram(machine, ram_gib, *models, **options):
    host = describe_host(str(ram_gib)) if ram_gib else None
    return checked_plan(replace(request_for(machine, *models, **options), host=host))


def shards_of(plan, index=0):
    return [shard for replica in plan.models[index].replicas for shard in replica.shards]


def test_a_model_that_fits_offloads_nothing():
    plan, resident = (plan_with_ram("3090", 64, model("oss-20B", expert_offload=on)) for on in (True, False))
    assert plan.models == resident.models
    assert "Host" not in draw_plan(plan)


def test_the_card_keeps_a_long_context_and_the_rest_caches_experts():
    plan = plan_with_ram("3090", 128, model("oss-120B", expert_offload=True))
    (shard,), (device,) = shards_of(plan), plan.devices
    assert plan.models[0].limits.max_seq_len == 65536
    assert (len(shard.offload.layers), shard.offload.tables) == (36, ("embed_tokens",))
    assert device.budget_bytes - device.planned_bytes < shard.expert_cache_bytes / shard.offload.expert_slots
    assert (
        plan_json(plan)["models"][0]["replicas"][0]["shards"][0]["host_bytes"] == plan.host_bytes > 57 * GIB
    )
    assert re.search(r"(?m)^Host +\[#+\.+\] +58\.\d\d GiB", draw_plan(plan))


@pytest.mark.parametrize(("ram_gib", "replicas"), [(64, 0), (128, 1), (256, 2), (512, 4), (None, 4)])
def test_each_replicas_ngram_table_must_fit_in_host_memory(ram_gib, replicas):
    plan = plan_with_ram("4xH100", ram_gib, model("flash-next", quantization="int4"))
    assert sum(len(own.replicas) for own in plan.models) == replicas
    assert plan.host_bytes == replicas * 320_001_536 * 160 * 2
    assert ("short of host memory" in draw_plan(plan)) == (not replicas)


def test_less_is_offloaded_to_a_smaller_host_or_from_a_larger_card():
    offloading = model("oss-120B", expert_offload=True)
    for machines in ([("24", 128), ("24", 56), ("24", 50)], [("24", 128), ("48", 128), ("60", 128)]):
        sizes = [plan_with_ram(*machine, offloading).host_bytes for machine in machines]
        assert sizes[0] > sizes[1] > sizes[2] > 0


def test_a_plan_that_would_swap_is_refused_and_names_enough_ram():
    offloading = model("oss-120B", expert_offload=True)
    (problem, *_) = plan_with_ram("3090", 32, offloading).problems
    assert "short of host memory, so the machine would swap" in problem
    enough = int(re.search(r"(\d+) GiB would be enough", problem)[1])
    assert plan_with_ram("3090", enough, offloading).fits
    assert not plan_with_ram("3090", enough - 1, offloading).fits


def test_without_a_size_the_plan_says_what_it_assumes():
    offloading = model("oss-120B", expert_offload=True)
    plan = plan_with_ram("3090", None, offloading)
    assumed = int(re.search(r"assumes that the machine has (\d+) GiB", draw_plan(plan))[1])
    assert plan_json(plan)["host"]["required_bytes"] == assumed * GIB
    assert plan_with_ram("3090", assumed, offloading).models == plan.models
    assert plan_with_ram("3090", assumed - 1, offloading).host_bytes < plan.host_bytes


def test_offloading_is_offered_with_a_speed_that_follows_the_link():
    def offered_tokens_per_s(card):
        offer = next(own for own in plan_with_ram(card, 128, model("oss-120B")).problems if "offload" in own)
        assert remedy_steps([offer]) == ["set expert_offload: true"]
        return float(re.search(r"an estimated ([\d.]+) tokens/s", offer)[1])

    (card,) = describe_machine("3090")
    narrow = replace(card, link_bytes_per_s=card.link_bytes_per_s / 4)
    assert 3 < offered_tokens_per_s([card]) / offered_tokens_per_s([narrow]) < 4
    assert not any("offload" in own for own in plan_with_ram("3090", 16, model("oss-120B")).problems)


def test_a_remedy_that_offloads_nothing_promises_no_speed():
    offers = [own for own in plan_with_ram("2xH100", 512, model("flash-next")).problems if "It fits" in own]
    assert len(offers) == 3 and all("in host memory" in offer for offer in offers)
    assert remedy_steps([offer for offer in offers if "tokens/s" in offer]) == ["set expert_offload: true"]


def test_several_cards_serve_one_replica():
    plan = plan_with_ram("2x3090", 128, model("oss-120B", expert_offload=True))
    assert [replica.device_indices for replica in plan.models[0].replicas] == [{0, 1}]
    assert all(shard.offload.expert_slots > 128 for shard in shards_of(plan))


def test_a_dense_model_that_nearly_fits_offloads_its_embedding():
    assert not plan_with_ram("15.6", 32, model("8B")).fits
    (shard,) = shards_of(plan_with_ram("15.6", 32, model("8B", expert_offload=True)))
    assert (shard.offload.tables, shard.host_bytes) == (("embed_tokens",), 128256 * 4096 * 2)


@pytest.mark.parametrize(("count", "layers"), [(4, 4), (999, 24)])
def test_a_count_of_layers_is_followed(count, layers):
    (shard,) = shards_of(plan_with_ram("24", 64, model("oss-20B", cpu_moe_offload_layers=count)))
    assert (shard.offload.layers, shard.offload.tables) == (tuple(range(layers)), ())


def test_a_count_of_layers_costs_no_context_if_the_model_fits_without_it():
    plan = plan_with_ram("24", 64, model("oss-20B", cpu_moe_offload_layers=4))
    assert plan.models[0].limits.max_seq_len == 131072


@pytest.mark.parametrize(
    ("shape", "settings", "cause"),
    [
        ("8B", {"cpu_moe_offload_layers": 4}, "cpu_moe_offload_layers, as it has no experts"),
        ("3B", {"expert_offload": True}, "expert_offload, as it has no experts or look-up tables"),
        ("oss-20B", {"cpu_moe_offload_layers": 24}, "cpu_moe_offload_layers, as host memory has no room"),
        ("8B", {"memory": {"sysmem_recurrent_cache": 64}}, "sysmem_recurrent_cache, as it has no recurrent"),
        ("8B", {"memory": {"sysmem_kv_cache": 8192}}, "sysmem_kv_cache, as it does not fit"),
        ("8B", {"memory": {"sysmem_kv_cache": 1}}, "too small to hold anything"),
    ],
)
def test_a_key_that_cannot_apply_or_does_not_fit_is_a_warning(shape, settings, cause):
    plan = plan_with_ram("24", 8, model(shape, **settings))
    (warning,) = plan.models[0].warnings
    assert cause in warning and warning in plan.models[0].notes
    assert plan.host_bytes == 0


def test_a_host_cache_goes_before_its_model_is_refused():
    needed = shards_of(plan_with_ram(cpus(1), 8, model("tiny", cache_size=256)))[0].planned_bytes
    cached = model("tiny", cache_size=256, memory={"sysmem_kv_cache": 16})
    assert "without sysmem_kv_cache" in plan_with_ram(cpus(needed / GIB), 8, cached).models[0].warnings[0]


def test_an_integrated_gpu_keeps_everything():
    gpu = replace(describe_machine("100")[0], compute_capability=(12, 1))
    plan = plan_with_ram(
        [gpu], 128, model("oss-20B", cpu_moe_offload_layers=4, memory={"sysmem_kv_cache": 64})
    )
    assert plan.host_bytes == 0
    assert ["integrated GPU" in warning for warning in plan.models[0].warnings] == [True, True]


def test_replicas_divide_a_host_cache():
    plan = plan_with_ram("2x24", 64, model("8B", replicas=2, memory={"sysmem_kv_cache": 8192}))
    blocks = 4 * GIB // (16 * (128 * 1024 + 4))
    assert [replica.host_cache for replica in plan.models[0].replicas] == [HostCache(blocks)] * 2


@pytest.mark.parametrize(("shape", "pool"), [("qwen-27B", "state_slots"), ("gemma-31B", "window_blocks")])
def test_a_host_cache_covers_every_pool_within_its_keys(shape, pool):
    memory = {"sysmem_kv_cache": 8192, "sysmem_recurrent_cache": 8192 * (pool == "state_slots")}
    plan = plan_with_ram("2x48", 64, model(shape, memory=memory))
    cache = plan.models[0].replicas[0].host_cache
    assert cache.blocks and getattr(cache, pool)
    assert 0.98 < plan.host_bytes / (sum(memory.values()) * MIB) <= 1


def test_running_models_and_encoders_keep_their_host_memory():
    first, second = (
        model("3B", id=name, max_seq_len=8192, memory={"sysmem_kv_cache": 8192}) for name in "ab"
    )
    before = plan_with_ram("2x24", 20, first)
    after = plan_with_ram("2x24", 20, second, first, running=before)
    assert after.models[1].replicas[0].host_cache == before.models[0].replicas[0].host_cache
    assert after.models[0].warnings and after.host_bytes == before.host_bytes
    assert plan_with_ram("2x24", 20, first, embedding=embedding(8, "cpu")).models[0].warnings


def test_an_offloading_model_leaves_room_for_the_others_and_then_stays_put():
    models = model("oss-120B", expert_offload=True), model("3B", expert_offload=True)
    plan = plan_with_ram("24", 128, *models)
    assert shards_of(plan, 0)[0].offload.layers and shards_of(plan, 1)[0].offload == NO_OFFLOAD
    again = plan_with_ram("24", 8, *models, running=plan)  # Other programs have taken the free memory.
    assert [own.replicas for own in again.models] == [own.replicas for own in plan.models]


@pytest.mark.parametrize("size", ["", "0", "-8", "lots", "64TB"])
def test_a_host_size_must_be_gibibytes(size):
    with pytest.raises(DeviceError, match="--host-ram"):
        describe_host(size)


@pytest.mark.parametrize(("seed", "count"), [(0, 25), pytest.param(1, 100, marks=pytest.mark.slow)])
def test_random_plans_stay_within_the_devices_and_the_host(seed, count):
    rng, offloading = random.Random(seed), 0
    for _ in range(count):
        devices, models = random_machine(rng)[:3], []
        for name in "ab"[: rng.choice([1, 1, 2])]:
            own = random_model(rng, name, len(devices), random_mixed_spec)
            sizes = {key: rng.choice([0, 512, 50_000]) for key, _ in own.settings.memory}
            keys = {
                "expert_offload": rng.random() < 0.7,
                "cpu_moe_offload_layers": rng.choice([0, 1, 3, 99]),
                "memory": own.settings.memory.model_copy(update=sizes),
            }
            models.append(replace(own, settings=own.settings.model_copy(update=keys)))
        request = replace(request_for(devices, *models), host=describe_host(rng.choice(["8", "32", "512"])))
        if not fits(request):
            continue
        plan = checked_plan(request)
        assert plan.fits and plan.host_bytes <= plan.host.budget_bytes
        again = checked_plan(replace(request, current={own.id: own for own in plan.models}))
        assert again.host_bytes == plan.host_bytes
        offloading += any(shard.offload.layers for replica in plan.replicas for shard in replica.shards)
    assert offloading >= count // 12
