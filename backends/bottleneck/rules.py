"""Turns a window into a verdict. The first rule that applies names the cause."""

from backends.bottleneck import advice
from backends.bottleneck.window import WINDOW_S, Verdict, Window
from loaders.planner.explain.phrases import format_count, format_list

_BUSY_FRACTION = 0.5
_QUEUE_FRACTION = 0.25
_PREFILL_FRACTION = 0.6
_LINK_FRACTION = 0.4
_UNEVEN_RATIO = 1.5  # the slowest pipeline stage's time over the others' mean
# A GPU runs one step while the host prepares the next, so it starves only if the host hardly ever waits.
_HOST_FRACTION_ON_GPU, _HOST_FRACTION_ON_CPU = 0.85, 0.5
_SATURATED_FRACTION = 0.9
_CACHE_READ_FRACTION = 0.75  # above this, each sequence's own cache dominates, so a larger batch gains little
# Any heavy load takes a card to its power cap, at about 80% of its highest clock.
_MIN_CLOCK_FRACTIONS = {"power": 0.6, "thermal": 0.9, "hardware": 0.9}
_THROTTLE_PHRASES = {"power": "its power cap", "thermal": "heat", "hardware": "a hardware slowdown"}


def judge(window: Window) -> Verdict:
    load_rules = _no_evidence, _api, _idle, _throttled, _cache_full, _batch_full
    step_rules = _host_link, _link, _uneven_stage, _host, _prefill, _few_requests
    verdicts = (rule(window) for rule in (*load_rules, *step_rules))
    return next(filter(None, verdicts), None) or _hardware_limit(window)


def _no_evidence(window: Window) -> Verdict | None:
    """A short load is mostly its prefill, whatever would limit the model if the load went on."""
    if not (window.busy_s or window.requests):
        return Verdict("none", "The model is idle.", advice.FOR_NO_EVIDENCE)
    if window.seconds < WINDOW_S:
        return Verdict("none", f"The load began only {window.seconds:.1f} s ago.", advice.FOR_NO_EVIDENCE)
    return None


def _api(window: Window) -> Verdict | None:
    if window.api_fraction < _SATURATED_FRACTION:
        return None
    evidence = f"The API process used {window.api_fraction:.0%} of its one core {_period(window)}."
    return Verdict("host", evidence, advice.FOR_API)


def _idle(window: Window) -> Verdict | None:
    config = window.config
    if not window.busy_s:
        evidence = (
            f"No step has ended {_period(window)} with {format_count(window.requests, 'request')} "
            "in flight, as during a long prefill."
        )
        return Verdict("prefill", evidence, advice.for_prefill(window))
    is_loaded_now = window.requests > config.max_batch_size or _saturates(window, window.requests)
    if is_loaded_now or window.busy_s >= _BUSY_FRACTION * window.seconds:
        return None
    evidence = (
        f"The engine was busy for only {window.busy_s:.2f} s {_period(window)}, "
        f"with {_requests(window.running)} at once."
    )
    return Verdict("too_few_requests", evidence, advice.for_few_requests(config))


def _throttled(window: Window) -> Verdict | None:
    for index, card in window.cards.items():
        clock = card.clock_fraction
        if clock is None:
            continue
        if reasons := [reason for reason in card.throttle_reasons if clock < _MIN_CLOCK_FRACTIONS[reason]]:
            evidence = (
                f"Device {index} is held to {clock:.0%} of its highest clock by "
                f"{format_list(_THROTTLE_PHRASES[reason] for reason in reasons)}, and {_achieved(window)}."
            )
            return Verdict("throttled", evidence, advice.for_throttling(index, reasons))
    return None


def _cache_full(window: Window) -> Verdict | None:
    if window.cache_full_fraction < max(_QUEUE_FRACTION, window.batch_full_fraction):
        return None
    pool = f"{window.config.cache_tokens:,}"
    if window.lacks_windows:
        pool = f"the sliding-window pool's {window.config.window_tokens:,}"
    evidence = (
        f"Requests waited for cache {window.cache_full_fraction:.0%} of the time {_period(window)}: "
        f"{_queue(window)}, with up to {window.peak_cache_usage:.0%} of {pool} tokens in use and "
        f"{format_count(window.preemptions, 'preemption')}."
    )
    return Verdict("cache_full", evidence, advice.for_full_cache(window))


def _batch_full(window: Window) -> Verdict | None:
    config = window.config
    may_grow = config.max_batch_size < advice.max_useful_batch(config)
    if window.batch_full_fraction < _QUEUE_FRACTION or not may_grow:
        return None
    evidence = (
        f"Requests waited at max_batch_size {config.max_batch_size} for {window.batch_full_fraction:.0%} "
        f"of the time {_period(window)}: {_queue(window)}, with up to {window.peak_cache_usage:.0%} of the "
        "cache in use."
    )
    return Verdict("max_batch_size", evidence, advice.for_full_batch(window))


def _host_link(window: Window) -> Verdict | None:
    link = window.host_link
    if link is None or link.fraction < _LINK_FRACTION:
        return None
    evidence = (
        f"Device {link.device} fetched {link.bytes_per_s / 1e9:,.1f} GB/s of experts from host memory "
        f"{_period(window)}, an estimated {link.fraction:.0%} of what its link carries. Its expert cache had "
        f"a hit rate of {link.hit_rate:.0%}, with {_requests(window.running)} at once."
    )
    return Verdict("host_link", evidence, advice.for_host_link(window, link.device))


def _link(window: Window) -> Verdict | None:
    if window.link_fraction < _LINK_FRACTION:
        return None
    evidence = (
        f"Transfers between devices over the transport {window.config.transport} took {_estimated(window)}"
        f"{window.link_fraction:.0%} of the time {_period(window)}, with {_requests(window.running)} at once."
    )
    return Verdict("link", evidence, advice.for_links(window.config))


def _uneven_stage(window: Window) -> Verdict | None:
    fractions = window.stage_fractions
    # With fewer requests than stages, the stages run one after another and imbalance costs nothing.
    if len(fractions) < 2 or window.running < len(fractions):
        return None
    slowest = max(fractions)
    others = (sum(fractions) - slowest) / (len(fractions) - 1)
    if slowest < max(_BUSY_FRACTION, _UNEVEN_RATIO * others):
        return None
    device = window.config.stage_devices[fractions.index(slowest)]
    evidence = (
        f"The stage on device {device} computed for {_estimated(window)}{slowest:.0%} of the time "
        f"{_period(window)}, and the rest of the pipeline for {others:.0%}."
    )
    return Verdict("uneven_stage", evidence, advice.for_uneven_stage(window.config, device))


def _host(window: Window) -> Verdict | None:
    threshold = _HOST_FRACTION_ON_GPU if window.config.on_gpu else _HOST_FRACTION_ON_CPU
    # A launch blocks when the card's queue is full, which a host clock cannot tell from work.
    # Only the leader's utilization is meaningful, since NCCL spins on the cards that wait for it.
    card = window.cards.get(window.config.stage_devices[-1])
    is_card_busy = card is not None and (card.utilization or 0) >= _SATURATED_FRACTION
    if window.host_fraction < threshold or is_card_busy:
        return None
    evidence = (
        f"Scheduling, launching and reporting took {window.host_fraction:.0%} of the time {_period(window)}, "
        f"with {_requests(window.running)} at once, and {_achieved(window)}."
    )
    return Verdict("host", evidence, advice.for_host(window))


def _prefill(window: Window) -> Verdict | None:
    if window.prefill_fraction < _PREFILL_FRACTION:
        return None
    evidence = (
        f"Prefill took {window.prefill_fraction:.0%} of the time {_period(window)}: "
        f"{_queue(window)}, and {_achieved(window)}."
    )
    return Verdict("prefill", evidence, advice.for_prefill(window))


def _few_requests(window: Window) -> Verdict | None:
    is_queueing = max(window.batch_full_fraction, window.cache_full_fraction) >= _QUEUE_FRACTION
    own_fraction = window.cache_read_fraction + window.state_fraction
    gains_little = window.running >= 2 and own_fraction >= _CACHE_READ_FRACTION
    if is_queueing or gains_little or _saturates(window, max(window.running, window.requests)):
        return None
    evidence = (
        f"Only {_requests(window.running)} ran at once {_period(window)}, where max_batch_size is "
        f"{window.config.max_batch_size}, and {_achieved(window)}."
    )
    return Verdict("too_few_requests", evidence, advice.for_few_requests(window.config))


def _hardware_limit(window: Window) -> Verdict:
    evidence = (
        f"The engine was busy for {window.busy_s:.1f} s {_period(window)}: {_queue(window)}, "
        f"and {_achieved(window)}."
    )
    return Verdict("hardware_limit", evidence, advice.for_hardware_limit(window))


def _saturates(window: Window, requests: float) -> bool:
    return requests >= 0.75 * advice.saturating_batch(window.config)


def _period(window: Window) -> str:
    return f"in the last {window.seconds:.1f} s"


def _estimated(window: Window) -> str:
    return "an estimated " if window.is_estimated else ""


def _mean(count: float) -> str:
    return f"{count:,.1f}".removesuffix(".0")


def _requests(count: float) -> str:
    return f"{_mean(count)} request{'' if _mean(count) == '1' else 's'}"


def _queue(window: Window) -> str:
    return f"on average {_mean(window.running)} ran and {_mean(window.waiting)} waited"


def _achieved(window: Window) -> str:
    def rate(per_s: float, peak: float | None, unit: str, scale: float) -> str:
        figure = f"{per_s / scale:,.{0 if per_s >= 10 * scale else 2}f} {unit}"
        return f"{figure} ({per_s / peak:.0%} of peak)" if peak else figure

    config = window.config
    flops_unit = ("TFLOP/s", 1e12) if config.on_gpu else ("GFLOP/s", 1e9)
    return (
        f"steps reached {rate(window.bytes_per_s, config.peak_bytes_per_s, 'GB/s', 1e9)} "
        f"and {rate(window.flops_per_s, config.peak_flops_per_s, *flops_unit)}"
    )
