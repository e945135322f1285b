"""From counters to a verdict, for real plans on cards that the tests do not have."""

from types import SimpleNamespace

import pytest

from backends.protocol.counters import ShardTimes, StepCounters
from backends.protocol.requests import EngineStats
from backends.protocol.transport import NCCL_DIRECT
from backends.serving.history import Snapshot
from backends.serving.verdict import judge_model
from loaders.devices.readings import CardReading
from tests.support.planning import model, placed


def decoding(machine, streams, step_s, shape="8B", max_batch_size=256, **settings):
    """A served model whose replicas have each decoded for five seconds, with contexts of 640."""
    resolved = model(shape, max_batch_size=max_batch_size, **settings)
    plan, steps = placed(machine, resolved), round(5 / step_s)
    tokens = steps * streams
    work = StepCounters(
        steps, tokens, tokens, 640 * tokens, 640 * tokens, 0, 5, 4.5, running_request_s=5 * streams
    )
    stats = EngineStats(
        running=streams, used_blocks=40 * streams, projected_blocks=48 * streams, counters=work
    )
    snapshots = [Snapshot(0, 0, EngineStats(), ()), Snapshot(5, 1, stats, ())]
    replicas = [
        SimpleNamespace(
            index=index,
            plan=own,
            is_serving=True,
            load=streams,
            history=SimpleNamespace(snapshots=lambda has_requests: snapshots),
            launch=SimpleNamespace(
                transport=NCCL_DIRECT if own.shards[1:] else None, cache_tokens=own.cache_tokens
            ),
        )
        for index, own in enumerate(plan.replicas)
    ]
    launch_spec = SimpleNamespace(spare_bytes={})
    return SimpleNamespace(plan=plan, settings=resolved.settings, launch_spec=launch_spec, replicas=replicas)


@pytest.mark.parametrize(
    ("machine", "streams", "step_s", "strategy", "cause", "evidence"),
    [
        ("H100", 1, 1 / 189, "auto", "too_few_requests", "2,853 GB/s (85% of peak)"),
        ("H100", 256, 0.015, "auto", "hardware_limit", "256 ran and 0 waited"),
        ("4xH100", 256, 0.006, "tensor", "hardware_limit", "of peak"),
        ("4xA10G", 256, 0.03, "tensor", "link", "transport nccl took an estimated 50%"),
        ("2xA10G", 256, 0.04, "layers", "hardware_limit", "256 ran"),
    ],
)
def test_cards_at_their_power_cap(machine, streams, step_s, strategy, cause, evidence):
    cards = dict.fromkeys(range(4), CardReading(None, 1.0, ("power",), 0.79))
    verdict = judge_model(decoding(machine, streams, step_s, gpu_strategy=strategy), cards)
    assert verdict.cause == cause
    assert evidence in verdict.evidence


def with_queue(served, **waited_s):
    for replica in served.replicas:
        last = replica.history.snapshots(True)[-1].stats.counters
        last.waiting_request_s = 500
        for name, seconds in waited_s.items():
            setattr(last, name, seconds)
    return served


@pytest.mark.parametrize("settings", [{}, {"max_seq_len": 32768}])
def test_the_batch_that_is_advised_for_a_recurrent_model_fits(settings):
    settings |= {"quantization": "int4"}
    verdict = judge_model(decoding("1x3090", 1, 0.025, "qwen-27B", None, **settings), {})
    advised = verdict.advice.settings["max_batch_size"]
    assert (verdict.cause, 15 <= advised < 32) == ("too_few_requests", True)
    full = decoding("1x3090", advised, 0.04, "qwen-27B", advised, **settings)
    verdict = judge_model(with_queue(full, batch_full_s=5), {})
    assert (verdict.cause, "max_batch_size" in verdict.advice.text) == ("hardware_limit", False)


def test_a_full_window_pool_is_not_blamed_on_cache_size():
    served = with_queue(decoding("H100", 24, 0.025, "gemma-31B"), cache_full_s=5)
    verdict = judge_model(served, {})
    assert f"sliding-window pool's {served.plan.limits.window_tokens:,} tokens" in verdict.evidence
    assert verdict.advice.text.endswith("no room for more sliding windows, so set `cache_mode: FP8`.")


def test_a_throttled_replica_decides_the_verdict_while_it_serves():
    served = decoding("2xH100", 256, 0.015, replicas=2)
    cards = {1: CardReading(None, 1.0, ("thermal",), 0.5)}
    assert judge_model(served, cards).evidence.startswith("Replica 1: Device 1 is held to 50%")
    served.replicas[1].is_serving = False
    assert judge_model(served, cards).cause == "hardware_limit"
    served.replicas[0].is_serving = False
    assert judge_model(served, cards) is None


@pytest.mark.parametrize(("gb_per_s", "cause"), [(20, "host_link"), (2, "too_few_requests")])
def test_a_busy_host_link_is_named(gb_per_s, cause):
    served = decoding("2x3090", 1, 0.05, "oss-120B", expert_offload=True)
    snapshots = served.replicas[0].history.snapshots(True)
    quiet = ShardTimes(clock_s=5, expert_hits=99, expert_misses=1, fetched_bytes=10**6)
    busy = ShardTimes(clock_s=5, expert_hits=300, expert_misses=700, fetched_bytes=5 * gb_per_s * 10**9)
    snapshots[:] = (
        snapshots[0]._replace(times=(ShardTimes(),) * 2),
        snapshots[1]._replace(times=(quiet, busy)),
    )
    verdict = judge_model(served, {})
    assert verdict.cause == cause
    if cause == "host_link":
        assert "Device 1 fetched 20.0 GB/s" in verdict.evidence
        assert "estimated 79%" in verdict.evidence and "hit rate of 30%" in verdict.evidence
