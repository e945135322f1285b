"""Runs packed steps on one shard. All workers of a replica run the same steps in the same order."""

import time
from collections.abc import Callable

import numpy
import torch
from msgspec.structs import replace
from torch import Tensor

from backends.bottleneck.counters import ShardTimes
from backends.engine.graphs import DecodeGraphs
from backends.engine.packing import made_up_step
from backends.links.group import Links
from backends.model.batch import Batch, staged
from backends.model.cache import new_cache
from backends.model.layout import PackedStep, section_slices
from backends.model.transformer import Transformer
from loaders.planning.memory import GATHERED_PER_QUERY, LOGIT_BLOCK_ROWS
from loaders.planning.plan import EngineLimits, Shard, pages_for

TakeLogits = Callable[[int, Tensor], None]  # the block's place among the step's logit rows, and the block


def too_many_to_gather(shard: Shard, rows: int) -> int:
    """With a context of this length, a step of these many rows reads its keys from their pages."""
    return GATHERED_PER_QUERY * rows * shard.heads.size // (2 * shard.kv_heads.size)


class Runner:
    """Owns the cache, and the graphs that have its address built in."""

    def __init__(
        self, model: Transformer, links: Links, limits: EngineLimits, pages: int, graph_rows: list[int]
    ) -> None:
        self.model = model
        self.graph_rows = graph_rows
        self.draft: Runner | None = None
        self.is_alone = links == Links()
        # A CPU computes in the calling thread, and a copy to the host waits for the device.
        self.blocks = model.device.type == "cpu" or (links.upstream or links.tensor).through_host
        self.running_s = 0.0
        self._links = links
        self._cache = new_cache(model.architecture, model.shard, pages, model.dtype, model.device)
        # A sequence with guidance may be one row and one table over the limits, and a warm-up one page.
        tables_start = section_slices(limits.step_tokens + 1, limits.step_tokens + 1).pages.start
        tables_size = max(2, limits.max_batch_size) * pages_for(limits.max_seq_len) + 1
        tables_size = max(tables_size, pages_for(too_many_to_gather(model.shard, limits.step_tokens)))
        self._input = torch.zeros(tables_start + tables_size, dtype=torch.int32, device=model.device)
        self._graph_hidden = self._new_hidden(max(graph_rows, default=0)).zero_()
        self._graphs = DecodeGraphs()

    @property
    def times(self) -> ShardTimes:
        groups = self._links.tensor, self._links.upstream, self._links.downstream
        blocked_s = [group.stopwatch.total_s if group else 0.0 for group in groups]
        return ShardTimes(self.running_s, *blocked_s)

    def capture_graphs(self, rehearse: bool) -> None:
        """`rehearse` runs each size once first: a capture can neither load kernels nor meet peers."""
        for rows in reversed(self.graph_rows):  # largest first, so that the rest fit in its memory
            for adapted in (True, False) if self.model.adapters else (False,):
                batch = self._upload(replace(made_up_step(rows), adapted=adapted))
                if rehearse:
                    self._forward(batch, self._graph_hidden[:rows].zero_())
                with self._graphs.capture((rows, adapted)):
                    self._forward(batch, self._graph_hidden[:rows])

    def run(
        self,
        step: PackedStep,
        last_draws: Tensor | None = None,
        take_logits: TakeLogits | None = None,
        take_hidden: Callable[[Tensor], None] | None = None,
    ) -> None:
        """Queues the step on the device. Only the leader has draws, and only it is handed logits."""
        begun_s = time.perf_counter()
        self._run(step, last_draws, take_logits, take_hidden)
        self.running_s += time.perf_counter() - begun_s

    def _run(
        self,
        step: PackedStep,
        last_draws: Tensor | None,
        take_logits: TakeLogits | None,
        take_hidden: Callable[[Tensor], None] | None,
    ) -> None:
        batch = self._upload(step)
        if step.chained:
            self._fill_in_draws(batch, last_draws)
        key = step.rows, step.adapted and self.model.adapters is not None
        replayed = step.decode_rows == step.rows and key in self._graphs
        hidden = self._graph_hidden[: step.rows] if replayed else self._new_hidden(step.rows)
        if self._links.upstream:
            self._links.upstream.broadcast(hidden)
        if replayed:
            self._graphs.replay(key)
        else:
            self._forward(batch, hidden)
        if self._links.downstream:
            self._links.downstream.broadcast(hidden)
            return
        if take_hidden and step.pools:
            take_hidden(hidden)
        logit_rows = batch.device.logit_rows[: step.logit_rows]
        for start in range(0, step.logit_rows, LOGIT_BLOCK_ROWS):
            logits = self.model.logits(hidden.index_select(0, logit_rows[start : start + LOGIT_BLOCK_ROWS]))
            if take_logits and logits is not None:
                take_logits(start, logits)
            del logits  # the plan has room for one block

    def _forward(self, batch: Batch, hidden: Tensor) -> None:
        if not self._links.upstream:
            hidden.copy_(self.model.embed(batch.device.token_ids))
        self.model.run_layers(hidden, batch, self._cache)

    def _fill_in_draws(self, batch: Batch, last_draws: Tensor | None) -> None:
        token_ids, source_rows = batch.device.token_ids, batch.device.source_rows
        if last_draws is not None:
            drawn = last_draws.index_select(0, source_rows.clamp(min=0))
            token_ids.copy_(torch.where(source_rows >= 0, drawn, token_ids))
        self._links.tensor.broadcast(token_ids)

    def _upload(self, step: PackedStep) -> Batch:
        data = staged(numpy.frombuffer(step.data, numpy.int32), self.model.device)
        self._input[: len(data)].copy_(data, non_blocking=True)
        return Batch.view(step, self._input)

    def _new_hidden(self, rows: int) -> Tensor:
        model = self.model
        return torch.empty(rows, model.architecture.hidden_size, dtype=model.dtype, device=model.device)
