"""A replica whose counts, which start again with each engine, are added to its model's totals."""

from collections.abc import Callable

from backends.generation import Ticket
from backends.launch import Blueprint
from backends.replica import Replica
from backends.requests import EngineStats
from backends.totals import ModelTotals
from backends.workers.messages import StepReport


class CountedReplica(Replica):
    def __init__(
        self,
        blueprint: Callable[[], Blueprint],
        index: int,
        on_change: Callable[[list[Ticket]], None],
        totals: ModelTotals,
    ) -> None:
        super().__init__(blueprint, index, on_change)
        self._totals = totals
        self._counted = EngineStats()

    def _deliver(self, report: StepReport) -> None:
        totals, before, now = self._totals, self._counted, report.stats
        totals.preemptions += now.preemptions - before.preemptions
        totals.drafted_tokens += now.drafted_tokens - before.drafted_tokens
        totals.accepted_tokens += now.accepted_tokens - before.accepted_tokens
        self._counted = now
        super()._deliver(report)

    async def _relaunch(self) -> None:
        self._totals.restarts += 1
        self._counted = EngineStats()
        await super()._relaunch()
