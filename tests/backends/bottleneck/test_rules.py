"""The rules, as a table. The figures are those of Llama-3.1-8B on an H100, unless a case changes them."""

import re
from dataclasses import replace

import pytest

from backends.bottleneck.advice import with_place
from backends.bottleneck.rules import judge
from backends.bottleneck.window import ReplicaConfig, Window
from loaders.devices.readings import CardReading
from loaders.settings.model import ModelSettings

H100 = ReplicaConfig(
    on_gpu=True,
    max_batch_size=256,
    chunk_size=2048,
    cache_tokens=480_000,
    max_cache_tokens=480_000,
    peak_bytes_per_s=3350e9,
    peak_flops_per_s=989e12,
)
AT_POWER_CAP = CardReading(utilization=1.0, throttle_reasons=("power",), clock_fraction=0.79)
SINGLE = Window(
    config=H100,
    seconds=5,
    busy_s=4.95,
    requests=1,
    running=1,
    peak_requests=1,
    host_fraction=0.08,
    bytes_per_s=2840e9,
    flops_per_s=2.8e12,
    cards={0: CardReading(utilization=1.0, clock_fraction=1.0)},
)
FULL = replace(
    SINGLE,
    requests=256,
    running=240,
    peak_requests=256,
    prefill_fraction=0.4,
    host_fraction=0.2,
    request_tokens=768,
    bytes_per_s=1900e9,
    cache_read_fraction=0.45,
    flops_per_s=430e12,
    cards={0: AT_POWER_CAP},
)


def changed(window, **changes):
    of_config = {name: changes.pop(name) for name in list(changes) if hasattr(window.config, name)}
    return replace(window, config=replace(window.config, **of_config), **changes)


def with_card(*reasons, clock_fraction):
    return changed(FULL, cards={3: CardReading(throttle_reasons=reasons, clock_fraction=clock_fraction)})


QUEUED = changed(
    FULL, max_batch_size=64, running=64, waiting=136, peak_requests=200, batch_full_fraction=0.97
)
CRAMPED = changed(FULL, cache_tokens=32768, running=45, waiting=211, cache_full_fraction=0.9, preemptions=7)
PIPELINE = changed(
    FULL, stage_devices=(2, 5), transport="nccl", is_estimated=True, stage_fractions=(0.4, 0.9)
)
TENSOR = changed(FULL, tp_size=4, transport="nccl", is_estimated=True, link_fraction=0.55)
STARVED = changed(FULL, host_fraction=0.95, cards={0: CardReading(utilization=0.4)})

# The window, its cause, and words of the evidence and of the advice.
CASES = {
    "idle": (Window(config=H100), "none", "idle", "5 s of load"),
    "one short chat": (
        changed(SINGLE, seconds=0.9, busy_s=0.8, prefill_fraction=0.7),
        "none",
        "0.9 s ago",
        "5 s of load",
    ),
    "one short chat in its first step": (Window(config=H100, seconds=1.5, requests=1), "none", "1.5", "5 s"),
    "one stream near the bandwidth": (SINGLE, "too_few_requests", "2,840 GB/s (85% of peak)", "no setting"),
    "one stream fills a batch of one": (
        changed(SINGLE, max_batch_size=1),
        "too_few_requests",
        "Only 1 request ran",
        "`max_batch_size: 128`",
    ),
    "a team": (changed(FULL, running=32, requests=32), "too_few_requests", "32 requests", "Send more"),
    "short bursts": (changed(QUEUED, busy_s=1, requests=0), "too_few_requests", "only 1.00 s", "Send more"),
    "a full batch and no queue": (FULL, "hardware_limit", "430 TFLOP/s (43% of peak)", "`replicas: 2`"),
    "a burst that has just begun": (
        changed(FULL, seconds=0.2, busy_s=0.2, running=16, waiting=240, prefill_fraction=1.0),
        "none",
        "0.2 s ago",
        "5 s of load",
    ),
    "long prompts from many": (changed(FULL, prefill_fraction=0.8), "prefill", "80%", "`replicas: 2`"),
    "long prompts from one": (changed(SINGLE, prefill_fraction=0.8), "prefill", "80%", "cache finds it."),
    "long contexts": (
        changed(FULL, running=12, requests=12, cache_read_fraction=0.8),
        "hardware_limit",
        "12 ran",
        "`cache_mode: FP8`",
    ),
    "a queue": (QUEUED, "max_batch_size", "64 ran and 136 waited", "`max_batch_size: 256`"),
    "a vast queue": (changed(QUEUED, peak_requests=4000), "max_batch_size", "97%", "`max_batch_size: 512`"),
    "a queue that no batch would help": (
        changed(QUEUED, max_batch_size=512, running=512, requests=900),
        "hardware_limit",
        "136 waited",
        "`replicas: 2`",
    ),
    "a passing queue": (changed(FULL, batch_full_fraction=0.1), "hardware_limit", "240 ran", "replicas"),
    "a small cache": (CRAMPED, "cache_full", "7 preemptions", "`cache_size: 216320`"),
    "some room for cache": (
        changed(CRAMPED, max_cache_tokens=100_000),
        "cache_full",
        "32,768",
        "`cache_size: 99840`",
    ),
    "no room for cache": (
        changed(CRAMPED, max_cache_tokens=32768),
        "cache_full",
        "90%",
        "`cache_mode: FP8`, since",
    ),
    "no room for a cache whose size is set": (
        changed(CRAMPED, max_cache_tokens=32768, cache_size_is_set=True),
        "cache_full",
        "90%",
        "`cache_mode: FP8` and `cache_size: 55552`",
    ),
    "no room for the smallest cache": (
        changed(CRAMPED, max_cache_tokens=32768, cache_mode="Q4"),
        "cache_full",
        "90%",
        "`replicas: 2`",
    ),
    "small chunks": (
        changed(FULL, prefill_fraction=0.8, chunk_size=256),
        "prefill",
        "80%",
        "`chunk_size: 2048`",
    ),
    "one long step": (Window(config=H100, seconds=9, requests=2), "prefill", "9.0 s", "prefix"),
    "a burst in its first step": (Window(config=H100, seconds=0.1, requests=256), "none", "0.1", "5 s"),
    "followers that spin while they wait for the leader": (
        changed(STARVED, tp_size=2, cards=STARVED.cards | {1: CardReading(utilization=1.0)}),
        "host",
        "95%",
        "free core",
    ),
    "one stream on a slow host": (
        changed(STARVED, requests=1, peak_requests=1),
        "host",
        "95%",
        "and grammars.",
    ),
    "a starved card": (STARVED, "host", "95%", "free core"),
    "launches that block on a busy card": (
        changed(FULL, host_fraction=0.95),
        "hardware_limit",
        "busy",
        "more",
    ),
    "host work that a card hides": (changed(STARVED, host_fraction=0.6), "hardware_limit", "busy", "more"),
    "the same on a CPU": (changed(STARVED, host_fraction=0.6, on_gpu=False), "host", "GFLOP/s", "free core"),
    "a busy API process": (changed(SINGLE, api_fraction=0.98), "host", "98% of its one core", "two daemons"),
    "NCCL": (TENSOR, "link", "an estimated 55%", "`gpu_strategy: layers`"),
    "a fallback transport": (
        changed(TENSOR, transport="host", is_estimated=False),
        "link",
        "took 55%",
        "gpuloom doctor",
    ),
    "a slow stage": (PIPELINE, "uneven_stage", "device 5 computed for an estimated 90%", "device 5"),
    "even stages": (changed(PIPELINE, stage_fractions=(0.8, 0.9)), "hardware_limit", "busy", "more"),
    "stages in turn": (changed(PIPELINE, running=1, requests=1), "too_few_requests", "Only 1", "about 256"),
    "heat": (with_card("power", "thermal", clock_fraction=0.7), "throttled", "70% of its highest", "cooling"),
    "a low power cap": (with_card("power", clock_fraction=0.45), "throttled", "Device 3", "nvidia-smi -pl"),
    "a brake": (with_card("hardware", clock_fraction=0.25), "throttled", "slowdown", "power supply"),
    "an unknown clock": (with_card("power", clock_fraction=None), "hardware_limit", "busy", "more"),
    "a low clock for no reason": (with_card(clock_fraction=0.2), "hardware_limit", "busy", "more"),
}


@pytest.mark.parametrize(("window", "cause", "evidence", "advice"), CASES.values(), ids=CASES)
def test_verdict(window, cause, evidence, advice):
    verdict = judge(window)
    assert verdict.cause == cause
    assert evidence in verdict.evidence
    assert advice in verdict.advice.text
    written = dict(re.findall(r"`(\w+): (\w+)`", verdict.advice.text))
    assert {key: str(value) for key, value in verdict.advice.settings.items()} == written
    ModelSettings(**verdict.advice.settings)


def test_advice_says_where_its_settings_go():
    advice = judge(QUEUED).advice
    assert with_place(advice, loaded_by_call=False).text.endswith("entry of the config.")
    assert "not from the config" in with_place(advice, loaded_by_call=True).text
    assert with_place(judge(SINGLE).advice, loaded_by_call=True) == judge(SINGLE).advice
