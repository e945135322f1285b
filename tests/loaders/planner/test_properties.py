"""Random models on random machines. `plan_on` checks every budget and span of each plan."""

import json
import random
from collections import Counter
from itertools import combinations, pairwise, product

import pytest
from msgspec.structs import replace

from loaders.devices.device import GIB, Device
from loaders.models.families import spec_from_config
from loaders.models.quantization_config import quantized_on_load
from loaders.models.shard import Span
from loaders.models.weight_format import WeightFormat
from loaders.planner import memory, planner
from loaders.planner.apportion import apportion, partition, split_aligned
from loaders.planner.explain.remedies import find_remedies
from loaders.planner.explain.report import draw_plan
from loaders.planner.explain.report_json import plan_json
from loaders.planner.plan import BLOCK_TOKENS
from loaders.planner.planner import fits, make_plan
from tests.support.planning import (
    checked_plan,
    embedding,
    model_of,
    plan_on,
    replica_devices,
    request_for,
    with_adapters,
    with_draft,
)


def random_config(rng):
    kv_heads = rng.choice([1, 2, 3, 5, 8, 32])
    heads = kv_heads * rng.choice([1, 1, 2, 3] if kv_heads > 8 else [1, 2, 3, 4, 7])
    head_dim = rng.choice([32, 64, 128])
    return {
        "model_type": "llama",
        "num_hidden_layers": rng.choice([1, 2, 3, 7, 30, 32, 80]),
        "hidden_size": heads * head_dim,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "intermediate_size": rng.choice([5, 100, 1536, 11008, 14336, 28672]),
        "vocab_size": rng.choice([259, 32001, 49152, 128256]),
        "max_position_embeddings": rng.choice([100, 2048, 8192, 131072]),
        "tie_word_embeddings": rng.random() < 0.5,
        "dtype": rng.choice(["float16", "bfloat16", "float32"]),
    }


def random_spec(rng):
    return spec_from_config(random_config(rng))


def random_mixed_spec(rng):
    """Returns a model with sliding windows or recurrent layers, and often with experts."""
    config = random_config(rng) | {"num_hidden_layers": rng.choice([4, 7, 12, 30])}
    experts, width = rng.choice([4, 32, 128]), rng.choice([2, 96, 512, 704])
    config |= {"sliding_window": rng.choice([16, 1024, 4096]), "moe_intermediate_size": width}
    qwen = {"linear_num_key_heads": rng.choice([2, 16]), "num_experts": experts, "num_experts_per_tok": 2}
    families = {
        "mistral": {},
        "gemma3_text": {},
        "gemma4_text": {
            "layer_types": [("sliding_attention", "full_attention")[index % 2] for index in range(30)],
            "vocab_size_per_layer_input": config["vocab_size"],
            "hidden_size_per_layer_input": rng.choice([0, 64]),
            "num_kv_shared_layers": rng.choice([0, 2]),
            "use_double_wide_mlp": True,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": rng.random() < 0.5,
            "num_experts": experts,
            "top_k_experts": 2,
        },
        "gpt_oss": {"num_local_experts": experts, "intermediate_size": width},
        "qwen3_5_text": qwen,
        "qwen3_5_moe_text": qwen,
        "qwen3_next": qwen | {"mlp_only_layers": [0]},
    }
    family = rng.choice(list(families))
    return spec_from_config(config | families[family] | {"model_type": family}, with_mtp=rng.random() < 0.5)


def random_machine(rng):
    kind = rng.choice(["cuda", "cuda", "cuda", "cpu"])
    sizes_gib = rng.choice([[24], [8, 24], [1, 4, 11, 24, 80], [0.2, 2, 6]])
    devices = []
    for index in range(rng.choice([1, 2, 2, 3, 4, 5, 7, 8])):
        total_bytes = int(rng.choice(sizes_gib) * GIB)
        devices.append(
            Device(
                index=index,
                kind=kind,
                name="card",
                total_bytes=total_bytes,
                free_bytes=int(total_bytes * rng.choice([1, 1, 1, 0.98, rng.random(), 0])),
                compute_capability=rng.choice([(7, 5), (8, 6), (9, 0)]),
                virtual=kind == "cpu",
                memory_bytes_per_s=rng.choice([300e9, 900e9]),
                nvlink_group=rng.choice([None, None, 0, 1]),
                nvlink_bytes_per_s=100e9,
            )
        )
    return devices


def random_model(rng, name, device_count, make_spec=random_spec):
    choices = {
        "gpus": rng.sample(range(device_count), rng.randint(1, device_count)),
        "gpu_split": [rng.choice([3, 20]), *rng.choices([0, 2.5, 6, 22], k=rng.randint(0, device_count))],
        "autosplit_reserve": rng.choices([-1, 0, 512, 3000], k=rng.randint(1, device_count)),
        "gpu_memory_utilization": rng.choice([0.3, 0.7, 0.95]),
        "tensor_parallel_size": rng.randint(1, 4),
        "pipeline_parallel_size": rng.randint(1, 3),
        "replicas": rng.randint(1, 3),
        "optimize_for": "latency",
        "dtype": rng.choice(["float32", "bfloat16"]),
        "max_seq_len": rng.choice([1, 1000, 4096, 200_000]),
        "cache_size": rng.choice([1, 1000, 16384, 500_000]),
        "max_batch_size": rng.choice([1, 8, 1024]),
        "chunk_size": rng.choice([1, 512, 16384]),
    }
    settings = {key: value for key, value in choices.items() if rng.random() < 0.15}
    strategy = rng.choice(["auto", "auto", "auto", "replicas", "tensor", "layers", "compact"])
    spec = make_spec(rng)
    if spec.mtp:
        settings["draft_model"] = {"draft_mode": "mtp"}
    if group_size := rng.choice([0, 0, 0, 96, 128]):
        spec = quantized_on_load(spec, WeightFormat("int4", group_size, "gptq"))
    return model_of(spec, name, gpu_strategy=strategy, **settings)


def random_cases(seed, count=60, make_spec=random_spec):
    rng = random.Random(seed)
    for _ in range(count):
        devices = random_machine(rng)
        names = "abcd"[: rng.choice([1, 1, 2, 3, 4])]
        yield devices, [random_model(rng, name, len(devices), make_spec) for name in names]


@pytest.fixture
def found_remedies(monkeypatch):
    """Records what `make_plan` finds, since searching again would double the time."""
    found = []

    def record(request, failed):
        found.append(find_remedies(request, failed))
        return found[-1]

    monkeypatch.setattr(planner, "find_remedies", record)
    return found


@pytest.mark.parametrize(
    ("seed", "count", "make_spec"),
    [
        *((seed, 60, random_spec) for seed in range(2)),
        (0, 24, random_mixed_spec),
        *(pytest.param(seed, 60, random_spec, marks=pytest.mark.slow) for seed in range(2, 8)),
    ],
)
def test_plans_keep_their_invariants_and_every_listed_remedy_fits(seed, count, make_spec, found_remedies):
    fitting = remedied = 0
    for devices, models in random_cases(seed, count, make_spec):
        plan = plan_on(devices, *models)
        assert json.loads(json.dumps(plan_json(plan)))["fits"] == ("Does not fit" not in draw_plan(plan))
        fitting += plan.fits
        placed_ids = {model.id for model in plan.models}
        failed = {index for index, model in enumerate(models) if model.id not in placed_ids}
        remedies = found_remedies.pop() if failed else []
        assert len(plan.problems) == len(failed) + len(remedies)
        for remedy, problem in zip(remedies, plan.problems[len(failed) :], strict=True):
            assert remedy.steps
            assert all(step in problem for step in remedy.steps)
            assert checked_plan(remedy.request).fits, problem
            remedied += 1
    assert fitting >= count // 6
    assert remedied >= count // 6


def with_random_adapters(rng, model):
    fraction = rng.choice([0.1, 1])
    ranks = rng.choices([1, 4, 20, 500], k=rng.randint(0, 3))
    return with_adapters(model, *ranks, chosen=lambda _: rng.random() < fraction)


def with_random_optional_parts(rng, model):
    def stored(layer, fused):
        mixer, ffn = (replace(own, fused_on_disk=fused) for own in (layer.mixer, layer.ffn))
        return replace(layer, mixer=mixer, ffn=ffn)

    settings, fused = (
        model.settings.model_copy(update={"use_cfg": rng.random() < 0.3}),
        rng.choice([False, True]),
    )
    model = replace(model, settings=settings, spec=model.spec.map_layers(lambda layer: stored(layer, fused)))
    if rng.random() < 0.5:
        draft = random_spec(rng)
        draft = replace(draft, layers=draft.layers[:1] * rng.choice([1, 4]))
        model = with_draft(
            model, draft, draft_num_tokens=rng.choice([1, 32]), draft_cache_mode=rng.choice(["FP16", "Q4"])
        )
    return with_random_adapters(rng, model)


@pytest.mark.parametrize("seed", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3))])
def test_optional_parts_keep_the_invariants_and_their_remedies_fit(seed, found_remedies):
    rng, seen = random.Random(seed), Counter()
    for devices, bare in random_cases(seed, 40):
        models = [with_random_optional_parts(rng, model) for model in bare[:2]]
        vectors = embedding(rng.choice([0.1, 3]), rng.choice(["cpu", "auto", "cuda"]))
        request = request_for(devices, *models, embedding=vectors)
        plan = checked_plan(request)
        assert plan.fits == fits(request)
        assert json.loads(json.dumps(plan_json(plan)))["fits"] == ("Does not fit" not in draw_plan(plan))
        seen.update(fitting=plan.fits)
        for remedy in [] if plan.fits else found_remedies.pop():
            assert remedy.steps
            assert checked_plan(remedy.request).fits, remedy.steps
            seen.update(remedied=1)
    assert seen["fitting"] >= 5 and seen["remedied"] >= 5


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 4))])
def test_adapters_come_and_go_on_a_running_model_without_moving_anything(seed):
    def shards(model):
        return [(shard.device, shard.shard) for replica in model.replicas for shard in replica.shards]

    rng, seen = random.Random(seed), Counter()
    for devices, models in random_cases(seed):
        if not fits(request := request_for(devices, *models)):
            continue
        plan = make_plan(request)
        for _ in range(3):
            running = list(models)
            index = rng.randrange(len(running))
            running[index] = with_random_adapters(rng, running[index])
            after = plan_on(devices, *running, running=plan)
            if not after.fits:
                assert "no room for these adapters" in after.problems[0]
                continue
            assert list(map(shards, after.models)) == list(map(shards, plan.models))
            assert [outcome.limits for outcome in after.models] == [outcome.limits for outcome in plan.models]
            assert after.models[index].spec.loras == running[index].spec.loras
            old, new = (outcome.models[index].replicas[0].cache_tokens for outcome in (plan, after))
            seen.update(shrunk=new < old, grown=new > old)
            models, plan = running, after
    assert seen["shrunk"] and seen["grown"]


@pytest.mark.parametrize("seed", range(3))
def test_a_lone_model_takes_the_memory_that_is_left_and_explains_each_idle_device(seed):
    rng = random.Random(seed)
    idle = 0
    for _ in range(100):
        devices = random_machine(rng)
        plan = plan_on(devices, model_of(random_spec(rng)))
        budgets = {device.device.index: device.budget_bytes for device in plan.devices}
        for model in plan.models:
            has_idle_device = sum(map(len, replica_devices(model))) < len(devices)
            assert has_idle_device == (" idle, as " in model.reason)
            idle += has_idle_device
            for replica in model.replicas:
                spare_tokens = min(
                    (budgets[shard.device.index] - shard.planned_bytes)
                    // memory.Footprint(model.spec, model.dtype).cache_cost(shard.shard).token_bytes
                    for shard in replica.shards
                )
                is_capped = replica.cache_tokens >= model.limits.max_batch_size * model.limits.max_seq_len
                assert is_capped or spare_tokens < BLOCK_TOKENS
    assert idle >= 5


def test_a_window_pool_never_costs_a_model_its_place_or_any_context():
    rng, seen = random.Random(0), Counter()
    for _ in range(80):
        spec, devices = random_mixed_spec(rng), random_machine(rng)[:1]
        if spec.has_state:
            continue
        unwindowed = spec.map_layers(
            lambda layer: replace(layer, mixer=replace(layer.mixer, sliding_window=0))
        )
        settings = rng.choice([{}, {}, {"use_cfg": True}, {"max_seq_len": 8192}, {"cache_size": 16384}])
        if fits(request := request_for(devices, model_of(unwindowed, **settings))):
            (before,), (after,) = (
                make_plan(request).models,
                plan_on(devices, model_of(spec, **settings)).models,
            )
            assert after.limits.max_seq_len >= before.limits.max_seq_len
            seen.update(fitting=1, longer=after.limits.max_seq_len > before.limits.max_seq_len)
    assert seen["fitting"] >= 15 and seen["longer"]


@pytest.mark.parametrize(("make_spec", "count"), [(random_spec, 150), (random_mixed_spec, 30)])
def test_a_model_that_fits_still_fits_with_one_more_card(make_spec, count):
    rng = random.Random(0)
    fitting = 0
    for _ in range(count):
        devices = random_machine(rng)
        model = model_of(make_spec(rng))
        if plan_on(devices, model).fits:
            fitting += 1
            extra = replace(devices[0], index=len(devices), total_bytes=GIB, free_bytes=GIB)
            assert plan_on([*devices, extra], model).fits
    assert fitting >= count // 3


def test_apportion_matches_a_search_of_every_division():
    rng = random.Random(0)
    for _ in range(200):
        weights = [rng.randint(1, 100) for _ in range(rng.randint(1, 4))]
        count = rng.randint(len(weights), 9)

        def tightest(parts, weights=weights):
            return min(weight / part for weight, part in zip(weights, parts, strict=True))

        divisions = [parts for parts in product(range(1, 10), repeat=len(weights)) if sum(parts) == count]
        parts = apportion(count, weights)
        assert tuple(parts) in divisions
        assert tightest(parts) == max(map(tightest, divisions))


def test_partition_matches_a_search_of_every_division():
    rng = random.Random(0)
    for _ in range(200):
        weights = [rng.randint(1, 100) for _ in range(rng.randint(1, 4))]
        sizes = [rng.randint(1, 9) * GIB for _ in range(rng.randint(len(weights), 9))]
        last_start = rng.randint(len(weights) - 1, len(sizes) - 1)

        def load(starts, sizes=sizes, weights=weights):
            runs = pairwise([*starts, len(sizes)])
            return max(sum(sizes[start:stop]) / own for (start, stop), own in zip(runs, weights, strict=True))

        divisions = [(0, *starts) for starts in combinations(range(1, last_start + 1), len(weights) - 1)]
        starts = tuple(span.start for span in partition(sizes, weights, last_start))
        assert starts in divisions
        assert load(starts) <= 1.001 * max(min(map(load, divisions)), max(sizes) / min(weights))


@pytest.mark.parametrize(
    ("size", "weights", "alignment", "edges"),
    [
        (11008, [1, 1, 1, 1], 1, [0, 2752, 5504, 8256, 11008]),
        (11008, [1, 1, 1, 1], 128, [0, 2816, 5632, 8320, 11008]),
        (32001, [1, 1], 1, [0, 16000, 32001]),
        (1024, [3, 1], 1, [0, 768, 1024]),
        (100, [1, 1, 1], 1, [0, 32, 64, 100]),
        (3, [9, 1, 1], 1, [0, 1, 2, 3]),
    ],
)
def test_edges_are_aligned_as_far_as_the_size_allows(size, weights, alignment, edges):
    assert split_aligned(size, weights, alignment) == list(map(Span, edges, edges[1:]))


@pytest.mark.parametrize(("seed", "make_spec"), [(0, random_spec), (1, random_spec), (0, random_mixed_spec)])
def test_models_come_and_go_around_running_ones_within_every_budget(seed, make_spec):
    rng, changes = random.Random(seed), Counter()
    for devices, _ in random_cases(seed, count=25):
        running, plan, taken_before = [], None, Counter()
        for name in "abcde":
            leaves = running and rng.random() < 0.3
            models = running[1:] if leaves else [*running, random_model(rng, name, len(devices), make_spec)]
            if not fits(request := request_for(devices, *models, running=plan)):
                continue
            plan = make_plan(request)
            for entry in plan.devices:  # a newcomer's reserve does not bind a device that it stays off
                assert entry.planned_bytes <= max(entry.budget_bytes, taken_before[entry.device.index])
                taken_before[entry.device.index] = entry.planned_bytes
            for planned in plan.models:
                if current := request.current.get(planned.id):
                    assert (planned.limits, planned.dtype) == (current.limits, current.dtype)
                    for old, new in zip(current.replicas, planned.replicas, strict=True):
                        assert [(s.device, s.shard) for s in old.shards] == [
                            (s.device, s.shard) for s in new.shards
                        ]
                        assert new.cache_tokens >= planned.limits.max_seq_len
                        changes.update(
                            shrunk=new.cache_tokens < old.cache_tokens,
                            grown=new.cache_tokens > old.cache_tokens,
                        )
            running = models

            fuller = [replace(device, free_bytes=device.free_bytes - 2**20) for device in devices]
            assert [
                model.replicas for model in make_plan(request_for(fuller, *running, running=plan)).models
            ] == [model.replicas for model in plan.models]
    assert changes["shrunk"] > 2 and changes["grown"] > 0
