"""The engine's counters, and the estimates that are derived from them."""

import pytest
from msgspec.structs import replace

from backends.bottleneck.estimates import (
    estimate_parallel_times,
    estimate_work,
    measure_parallel_times,
    peak_bytes_per_s,
    peak_flops_per_s,
)
from backends.engine.batch_builder import pack_step
from backends.engine.output_processor import count_step
from backends.protocol.counters import ShardTimes, StepCounters
from backends.protocol.requests import EngineStats, Request
from backends.scheduler.scheduler import Scheduler
from backends.scheduler.sequence import Sequence
from backends.serving.history import History, Snapshot
from loaders.devices.description import describe_machine
from loaders.planner.plan import EngineLimits
from tests.support import engine
from tests.support.planning import cpus, model, placed

ONE_TOKEN = StepCounters(steps=1, tokens=1, logit_tokens=1, context_tokens=1000, attention_pairs=1000)


@pytest.mark.parametrize("overlap", [False, True])
def test_steps_are_counted_without_their_padding(tiny_folder, overlap):
    transformer, _ = engine.load(tiny_folder)
    request = Request(list(range(10, 30)), 3, engine.GREEDY)
    _, stats = engine.generate(transformer, [request], chunk_size=12, overlap=overlap, graph_sizes=(4,))
    counters = stats.counters
    assert (counters.steps, counters.tokens, counters.logit_tokens) == (4, 22, 3)
    assert counters.context_tokens == 12 + 20 + 21 + 22
    assert counters.attention_pairs == sum(range(1, 23))
    assert min(counters.prefill_s, counters.decode_s) > 0
    assert 0 < counters.device_s < counters.busy_s
    assert (counters.batch_full_s, counters.cache_full_s, stats.projected_blocks) == (0, 0, 0)


@pytest.mark.parametrize(
    ("limits", "lacking"), [({"max_batch_size": 1}, (True, False)), ({"num_blocks": 3}, (False, True))]
)
def test_the_reason_for_waiting_is_counted(tiny_folder, limits, lacking):
    transformer, _ = engine.load(tiny_folder)
    requests = [Request([token] * 20, 8, engine.GREEDY) for token in (10, 11)]
    counters = engine.generate(transformer, requests, **limits)[1].counters
    assert (counters.batch_full_s > 0, counters.cache_full_s > 0) == lacking


def test_a_short_prompt_among_many_streams_is_a_small_part_of_its_step():
    scheduler = Scheduler(EngineLimits(64, 32, 256), num_blocks=64)
    for number in range(18):
        scheduler.add(Sequence(number, Request([number], 9)))
    scheduler.add(Sequence(18, Request([20, 21], 9)))
    step = scheduler.schedule()
    count_step(scheduler, step, pack_step(step, []), step_s=1.0, device_s=1.0)
    assert (scheduler.counters.prefill_s, scheduler.counters.decode_s) == pytest.approx((0.1, 0.9))


@pytest.mark.parametrize(("shape", "parameters"), [("8B", 7.505e9), ("8x7B", 12.75e9)])
def test_a_token_uses_the_active_parameters_less_the_embedding(shape, parameters):
    plan = placed("H200", model(shape))
    estimate = estimate_work(plan, plan.spec.full_shard, ONE_TOKEN)
    assert estimate.weight_bytes == pytest.approx(2 * parameters, rel=0.002)
    assert estimate.cache_bytes == 1000 * 128 * 1024
    assert estimate.flops == pytest.approx(2 * parameters + 1000 * 32 * 4 * 4096, rel=0.002)


@pytest.mark.parametrize(
    ("shape", "active", "cache_bytes", "state_bytes"),
    [
        ("qwen-27B", 25.62e9, 8192 * 64 * 1024, 2 * 48 * (48 * 128 * 128 * 4 + 3 * 10240 * 2)),
        ("qwen-35B-A3B", 2.95e9, 8192 * 20 * 1024, 2 * 30 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)),
        ("gemma-31B", 30.81e9, 8192 * 80 * 1024 + 1024 * 800 * 1024, 0),
    ],
)
def test_a_token_reads_its_window_and_its_experts_and_rewrites_its_state(
    shape, active, cache_bytes, state_bytes
):
    plan = placed("H200", model(shape))
    counters = replace(ONE_TOKEN, context_tokens=8192, attention_pairs=8192)
    estimate = estimate_work(plan, plan.spec.full_shard, counters)
    assert estimate.weight_bytes == pytest.approx(2 * active, rel=0.005)
    assert (estimate.cache_bytes, estimate.state_bytes) == (cache_bytes, state_bytes)
    assert 2 * active < estimate.flops < 2.5 * active


@pytest.mark.parametrize(
    ("shape", "strategy"), [("oss-120B", "tensor"), ("qwen-35B-A3B", "tensor"), ("gemma-26B-A4B", "layers")]
)
def test_the_shards_work_adds_up_to_the_models(shape, strategy):
    plan = placed("8xH100", model(shape, gpu_strategy=strategy))
    counters = StepCounters(steps=1, tokens=32, logit_tokens=32)
    whole = estimate_work(plan, plan.spec.full_shard, counters)
    parts = [estimate_work(plan, own.shard, counters) for own in plan.replicas[0].shards]
    assert sum(part.state_bytes for part in parts) == whole.state_bytes
    # Routers and some KV heads are replicated.
    assert whole.weight_bytes <= sum(part.weight_bytes for part in parts) + 1 < 1.1 * whole.weight_bytes
    assert whole.flops <= sum(part.flops for part in parts) + 1 < 1.1 * whole.flops


def test_peaks_are_given_only_where_known():
    (h100,) = describe_machine("H100")
    names = [
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H100 PCIe",
        "NVIDIA H200 NVL",
        "NVIDIA A100-SXM4-80GB",
        "NVIDIA A10G",
        "NVIDIA L40",
        "RTX 4090",
        "RTX 4090 Laptop GPU",
        "RTX 4090 D",
        "NVIDIA A10-4Q",
        "GRID A100-10C",
    ]
    spec = model("8B").spec
    peaks = [peak_flops_per_s(replace(h100, name=name), spec) for name in names]
    assert peaks == [989e12, 756e12, 835e12, 312e12, None, None, 165e12, None, None, None, None]
    for device in (replace(h100, virtual=True), *describe_machine("24"), *cpus(1, virtual=False)):
        assert (peak_bytes_per_s(device), peak_flops_per_s(device, spec)) == (None, None)


@pytest.mark.parametrize(
    ("card", "setting", "tflops"), [("H100", None, 1978), ("H100", False, 989), ("A100", None, 312)]
)
def test_fp8_arithmetic_doubles_the_peak(card, setting, tflops):
    plan = placed(card, model("8B", quantization="fp8", fp8_activations=setting))
    assert peak_flops_per_s(plan.replicas[0].shards[0].device, plan.spec) == tflops * 1e12


def test_nccl_is_estimated_from_the_links():
    counters = StepCounters(steps=1, tokens=256, logit_tokens=256)

    def link_s(machine, strategy):
        plan = placed(machine, model("8B", gpu_strategy=strategy))
        return estimate_parallel_times(plan, plan.replicas[0], counters).link_s

    # 64 all-reduces of two hops, each with half of 2 MiB, over PCIe 4.
    assert link_s("2xA10G", "tensor") == pytest.approx(128 * (6e-6 + 2**20 / 15.76e9))
    assert link_s("2xA10G", "layers") == pytest.approx(6e-6 + 2**21 / 15.76e9)
    assert link_s("2xH100", "tensor") == pytest.approx(128 * (0.6e-6 + 2**20 / 450e9))


def test_waiting_for_a_slow_stage_is_not_the_links_time():
    (replica,) = placed("2xA10G", model("8B", gpu_strategy="layers")).replicas
    slow = ShardTimes(running_s=5, sending_s=0.25, clock_s=5)
    starved = ShardTimes(running_s=10, receiving_s=8, clock_s=10)
    assert measure_parallel_times(replica, [slow, starved], 5) == (0.25, (4.75, 1.0))


def test_history_holds_five_seconds_and_forgets_across_a_pause():
    now_s = 100.0
    history = History(lambda: Snapshot(now_s, 0, EngineStats(), ()))
    for tick in range(1000):
        history.record(now_s := 100 + tick / 10)
    assert 5 <= now_s - history.snapshots(has_requests=True)[0].clock_s < 5.7
    now_s += 2
    assert len(history.snapshots(has_requests=False)) == 1
    assert len(history.snapshots(has_requests=True)) > 1
    history.mark_busy(now_s)
    assert history.snapshots(has_requests=True)[0].clock_s == now_s
