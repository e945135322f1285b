"""The judgement: a pure function of a window. The first rule that applies names the cause."""

from backends.bottleneck import advice
from backends.bottleneck.window import Verdict, Window
from loaders.planner.explain.phrases import format_count, format_list

_SHORTEST_WINDOW_S = 1.0  # less than this says little, so the rest of it counts as idle
_BUSY_SHARE = 0.5
_QUEUE_SHARE = 0.25
_PREFILL_SHARE = 0.6
_LINK_SHARE = 0.4
_UNEVEN_RATIO = 1.5  # of the slowest stage's time to the others' mean
# A GPU runs one step while the host prepares the next, so it starves only if the host hardly ever waits.
_HOST_SHARE_ON_GPU, _HOST_SHARE_ON_CPU = 0.85, 0.5
_SATURATED_SHARE = 0.9
_CACHE_READ_SHARE = 0.75  # from here on, another request costs nearly as much as it brings
# Any heavy load takes a card to its power cap, at about 80% of its highest clock.
_THROTTLED_CLOCK_SHARES = {"power": 0.6, "thermal": 0.9, "hardware": 0.9}
_THROTTLE_PHRASES = {"power": "its power cap", "thermal": "heat", "hardware": "a hardware slowdown"}


def judge(window: Window) -> Verdict:
    rules = (_api, _idle, _throttled, _cache, _batch, _link, _uneven, _host, _prefill, _few)
    return next(filter(None, (rule(window) for rule in rules)), None) or _at_the_limit(window)


def _api(window: Window) -> Verdict | None:
    if window.seconds < _SHORTEST_WINDOW_S or window.api_share < _SATURATED_SHARE:
        return None
    evidence = f"The API process used {window.api_share:.0%} of its one core {_period(window)}."
    return Verdict("host", evidence, advice.FOR_API)


def _idle(window: Window) -> Verdict | None:
    setup = window.setup
    is_loaded_now = window.requests > setup.max_batch_size or _are_enough(window, window.requests)
    if not window.busy_s:
        if is_loaded_now or (window.requests and window.seconds >= _SHORTEST_WINDOW_S):
            evidence = (
                f"No step has ended {_period(window)} with {format_count(window.requests, 'request')} in hand, "
                "as when a long prompt is read."
            )
            return Verdict("prefill", evidence, advice.for_prefill(setup))
        evidence = "No step has run in the last second."
        return Verdict("too_few_requests", evidence, advice.for_few_requests(setup))
    if is_loaded_now or window.busy_s >= _BUSY_SHARE * max(window.seconds, _SHORTEST_WINDOW_S):
        return None
    evidence = (
        f"The engine was busy for only {window.busy_s:.2f} s {_period(window)}, "
        f"with {_requests(window.running)} at once."
    )
    return Verdict("too_few_requests", evidence, advice.for_few_requests(setup))


def _throttled(window: Window) -> Verdict | None:
    for card in window.cards:
        clock = card.clock_share
        if clock is None:
            continue
        if reasons := [each for each in card.throttle_reasons if clock < _THROTTLED_CLOCK_SHARES[each]]:
            evidence = (
                f"Device {card.index} is held to {clock:.0%} of its highest clock by "
                f"{format_list(_THROTTLE_PHRASES[each] for each in reasons)}, and {_achieved(window)}."
            )
            return Verdict("throttled", evidence, advice.for_throttling(card.index, reasons))
    return None


def _cache(window: Window) -> Verdict | None:
    if window.cache_full_share < max(_QUEUE_SHARE, window.batch_full_share):
        return None
    evidence = (
        f"Requests waited for cache {window.cache_full_share:.0%} of the time {_period(window)}: "
        f"{_queue(window)}, with up to {window.used_cache_share:.0%} of {window.setup.cache_tokens:,} tokens "
        f"in use and {format_count(window.preemptions, 'preemption')}."
    )
    return Verdict("cache_full", evidence, advice.for_full_cache(window))


def _batch(window: Window) -> Verdict | None:
    setup = window.setup
    if window.batch_full_share < _QUEUE_SHARE or setup.max_batch_size >= advice.largest_useful_batch(setup):
        return None
    evidence = (
        f"Requests waited at max_batch_size {setup.max_batch_size} for {window.batch_full_share:.0%} of the "
        f"time {_period(window)}: {_queue(window)}, with up to {window.used_cache_share:.0%} of the cache "
        "in use."
    )
    return Verdict("max_batch_size", evidence, advice.for_full_batch(window))


def _link(window: Window) -> Verdict | None:
    if window.link_share < _LINK_SHARE:
        return None
    evidence = (
        f"Transfers between devices over the route {window.setup.route} took {_estimated(window)}"
        f"{window.link_share:.0%} of the time {_period(window)}, with {_requests(window.running)} at once."
    )
    return Verdict("link", evidence, advice.for_links(window.setup))


def _uneven(window: Window) -> Verdict | None:
    shares = window.stage_shares
    if len(shares) < 2 or window.running < len(shares):  # stages that take turns lose nothing by it
        return None
    slowest = max(shares)
    others = (sum(shares) - slowest) / (len(shares) - 1)
    if slowest < max(_BUSY_SHARE, _UNEVEN_RATIO * others):
        return None
    device = window.setup.stage_devices[shares.index(slowest)]
    evidence = (
        f"The stage on device {device} computed for {_estimated(window)}{slowest:.0%} of the time "
        f"{_period(window)}, and the rest of the pipeline for {others:.0%}."
    )
    return Verdict("uneven_stage", evidence, advice.for_uneven_stage(window.setup, device))


def _host(window: Window) -> Verdict | None:
    least_share = _HOST_SHARE_ON_GPU if window.setup.on_gpu else _HOST_SHARE_ON_CPU
    # A launch blocks when the card's queue is full, which a host clock cannot tell from work.
    # Only the leader's card tells: NCCL keeps a kernel running on those that wait for it.
    own_cards = (card for card in window.cards if card.index == window.setup.stage_devices[-1])
    is_card_busy = any((card.utilization or 0) >= _SATURATED_SHARE for card in own_cards)
    if window.host_share < least_share or is_card_busy:
        return None
    evidence = (
        f"Scheduling, launching and reporting took {window.host_share:.0%} of the time {_period(window)}, "
        f"with {_requests(window.running)} at once, and {_achieved(window)}."
    )
    return Verdict("host", evidence, advice.for_host(window.setup))


def _prefill(window: Window) -> Verdict | None:
    if window.prefill_share < _PREFILL_SHARE:
        return None
    evidence = (
        f"Reading prompts took {window.prefill_share:.0%} of the time {_period(window)}: "
        f"{_queue(window)}, and {_achieved(window)}."
    )
    return Verdict("prefill", evidence, advice.for_prefill(window.setup))


def _few(window: Window) -> Verdict | None:
    has_no_room = max(window.batch_full_share, window.cache_full_share) >= _QUEUE_SHARE
    gains_little = window.running >= 2 and window.cache_read_share >= _CACHE_READ_SHARE
    if has_no_room or gains_little or _are_enough(window, max(window.running, window.requests)):
        return None
    evidence = (
        f"Only {_requests(window.running)} ran at once {_period(window)}, where max_batch_size is "
        f"{window.setup.max_batch_size}, and {_achieved(window)}."
    )
    return Verdict("too_few_requests", evidence, advice.for_few_requests(window.setup))


def _at_the_limit(window: Window) -> Verdict:
    evidence = (
        f"The engine was busy for {window.busy_s:.1f} s {_period(window)}: {_queue(window)}, "
        f"and {_achieved(window)}."
    )
    return Verdict("hardware_limit", evidence, advice.for_hardware_limit(window))


def _are_enough(window: Window, requests: float) -> bool:
    return requests >= 0.75 * advice.saturating_batch(window.setup)


def _period(window: Window) -> str:
    return f"in the last {max(window.seconds, _SHORTEST_WINDOW_S):.1f} s"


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

    setup = window.setup
    flops_unit = ("TFLOP/s", 1e12) if setup.on_gpu else ("GFLOP/s", 1e9)
    return (
        f"steps reached {rate(window.bytes_per_s, setup.peak_bytes_per_s, 'GB/s', 1e9)} "
        f"and {rate(window.flops_per_s, setup.peak_flops_per_s, *flops_unit)}"
    )
