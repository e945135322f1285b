"""A daemon's status as text. Rates come from two readings of its counters."""

from collections.abc import Iterator

from msgspec.structs import astuple

from daemon.console.status import Card, Model, Status, Totals
from daemon.console.text import one_line
from loaders.planning.phrases import counted, numbered_devices, size


def draw_status(status: Status, earlier: Status | None, elapsed_s: float) -> str:
    totals = {model.id: model.totals for model in earlier.models} if earlier else {}
    sections = [
        list(_draw_config(status)),
        *(list(_draw_model(model, totals.get(model.id), elapsed_s)) for model in status.every_model),
        [] if status.every_model else ["No model is configured or loaded."],
        [_draw_card(card) for card in status.devices],
    ]
    return "\n\n".join("\n".join(map(one_line, lines)) for lines in sections if lines)


def _draw_config(status: Status) -> Iterator[str]:
    if status.config.error:
        yield "The config file was refused, and the last good one runs:"
        yield from (f"  {line}" for line in status.config.error.splitlines())
    if status.config.restart_needed:
        yield f"A restart is needed for {', '.join(status.config.restart_needed)}."


def _draw_model(model: Model, earlier: Totals | None, elapsed_s: float) -> Iterator[str]:
    facts = [model.state]
    if model.state == "loading":
        facts += [] if model.loaded_share is None else [f"{model.loaded_share:.0%}"]
        facts += dict.fromkeys(worker.stage for worker in model.workers if worker.stage)
    if devices := sorted({worker.device for worker in model.workers if worker.device is not None}):
        facts.append(f"on {numbered_devices(devices)}" + (f" ({model.plan.strategy})" if model.plan else ""))
    yield f"{model.id}: {', '.join(facts)}"
    rows = [("error", line) for line in (model.error or "").splitlines()]
    if replicas := model.replicas:
        waiting = model.held_requests + sum(each.waiting for each in replicas)
        used, whole = (
            sum(each.used_cache_tokens for each in replicas),
            sum(each.cache_tokens for each in replicas),
        )
        rows.append(("requests", f"{sum(each.running for each in replicas):,} running, {waiting:,} waiting"))
        rows += [("cache", f"{used:,} of {whole:,} tokens in use")] if whole else []
        if restarts := sum(each.restarts for each in replicas):
            rows.append(("restarts", f"{restarts:,}"))
        if routes := sorted({each.route for each in replicas if each.route}):
            rows.append(("route", ", ".join(routes)))
        if model.totals:
            rows += _draw_speed(model.totals, earlier, elapsed_s)
    if verdict := model.bottleneck:
        rows += [("verdict", verdict.cause), ("evidence", verdict.evidence), ("advice", verdict.advice)]
    yield from (f"  {label:<11}{text}" for label, text in rows)


def _draw_speed(now: Totals, earlier: Totals | None, elapsed_s: float) -> Iterator[tuple[str, str]]:
    yield "so far", f"{counted(now.generated_tokens, 'token')} written, {now.prompt_tokens:,} read"
    if earlier is None:
        return
    growth = [after - before for after, before in zip(astuple(now), astuple(earlier), strict=True)]
    if min(growth) < 0:  # the daemon was restarted
        return
    new = Totals(*growth)
    written, read = new.generated_tokens / elapsed_s, new.prompt_tokens / elapsed_s
    yield "throughput", f"{written:,.0f} tokens/s written, {read:,.0f} read"
    means = [
        f"{1000 * sum_s / count:,.1f} ms {what}"
        for sum_s, count, what in (
            (new.first_token_s, new.first_tokens, "to the first token"),
            (new.token_gap_s, new.token_gaps, "between tokens"),
        )
        if count
    ]
    if means:
        yield "latency", ", ".join(means)


def _draw_card(card: Card) -> str:
    facts = [f"{size(card.planned_bytes)} planned of {size(card.total_bytes)}"]
    facts += [] if card.used_bytes is None else [f"{size(card.used_bytes)} in use"]
    facts += [] if card.utilization is None else [f"{card.utilization:.0%} busy"]
    return f"device {card.index} ({card.name}): {', '.join(facts)}"
