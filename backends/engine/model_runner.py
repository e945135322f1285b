"""Runs the model on one shard, with CUDA graphs for decode steps.

All workers of a replica run the same steps in the same order.
"""

import time
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy
import torch
from msgspec.structs import replace
from torch import Tensor

from backends.distributed.groups import ProcessGroups
from backends.engine.batch_builder import dummy_batch, max_packed_size
from backends.kernels.batch import Batch, pinned_copy, upload
from backends.layers.cache import PoolTensors
from backends.layers.decoder import Transformer
from backends.layers.mtp import MtpModel
from backends.protocol.counters import ShardTimes
from backends.protocol.packed_step import PackedStep, input_slices
from backends.protocol.transfers import PoolKind
from loaders.planner.memory import LOGITS_CHUNK_TOKENS, MAX_GRAPH_TOKENS
from loaders.planner.plan import BLOCK_TOKENS, EngineLimits


def cuda_graph_sizes(max_tokens: int) -> list[int]:
    """Small batches are memory-bound, so padding is nearly free and the sizes can be sparse."""
    largest = min(max_tokens, MAX_GRAPH_TOKENS)
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, MAX_GRAPH_TOKENS, 64)]
    return [*(size for size in sizes if size < largest), largest]


class DecodeChoice(NamedTuple):
    """For each decode of a provisional step, the device picks another decode of the same sequence.

    The step keeps its block tables, so each provisional decode must be its sequence's last option.
    """

    options: PackedStep
    rows: Tensor  # of `options`

    def apply(self, batch: Batch) -> None:
        data = upload(numpy.frombuffer(self.options.data, numpy.int32), self.rows.device)
        options = Batch.view(self.options, data).device
        for name in ("prev_sample_indices", "positions", "slot_mapping", "seq_lens", "state_sources"):
            chosen = getattr(batch.device, name)[: len(self.rows)]
            torch.index_select(getattr(options, name), 0, self.rows, out=chosen)


class ModelRunner:
    """Owns the caches, the input buffers, and the CUDA graphs that have their addresses built in."""

    def __init__(
        self,
        model: Transformer,
        groups: ProcessGroups,
        limits: EngineLimits,
        num_blocks: int,
        graph_sizes: list[int],
        draft: "ModelRunner | None" = None,
    ) -> None:
        self.model = model
        self.limits = limits
        self.graph_sizes = graph_sizes
        self.draft = draft
        self.is_distributed = groups != ProcessGroups()
        # A CPU computes in the calling thread, and a collective through the host waits for the device.
        self.is_synchronous = model.device.type == "cpu" or (groups.prev_stage or groups.tp).through_host
        self.running_s = 0.0
        self._groups = groups
        self._num_blocks = num_blocks
        self._cache = model.allocate_cache(limits, num_blocks)
        self._input = torch.zeros(max_packed_size(limits), dtype=torch.int32, device=model.device)
        self._graph_hidden = self._new_hidden(max(graph_sizes, default=0)).zero_()
        self._graphs: dict[tuple[int, bool], torch.cuda.CUDAGraph] = {}  # by batch size and use of LoRA

    @property
    def times(self) -> ShardTimes:
        groups = self._groups.tp, self._groups.prev_stage, self._groups.next_stage
        reducing_s, receiving_s, sending_s = (group.stopwatch.total_s if group else 0.0 for group in groups)
        times = ShardTimes(self.running_s, reducing_s, receiving_s, sending_s)
        if not (cache := self.model.weights.expert_cache):
            return times
        hits, misses, fetched_bytes = cache.totals
        return replace(times, expert_hits=hits, expert_misses=misses, fetched_bytes=fetched_bytes)

    @cached_property
    def token_ids(self) -> Tensor:
        """The token at each slot of the full pool, for the leader's penalties. Padding has the last block."""
        return torch.zeros((self._num_blocks + 1) * BLOCK_TOKENS, dtype=torch.int32, device=self.model.device)

    def pool_tensors(self, is_leader: bool) -> PoolTensors:
        """Returns what this rank keeps for each block and slot. A draft model refills its own cache."""
        mtp = self.draft._cache.pools if self.draft and isinstance(self.draft.model, MtpModel) else []
        token_ids = [(PoolKind.FULL, self.token_ids.view(1, -1, BLOCK_TOKENS))] if is_leader else []
        return [*self._cache.pools, *mtp, *token_ids]

    def capture_graphs(self, warm_up: bool) -> None:
        """`warm_up` first runs each size eagerly, since a capture cannot load kernels or connect to peers."""
        # Graphs never run at once and keep no results, so all fit in the memory pool of the largest.
        for size in reversed(self.graph_sizes):
            for has_lora in (True, False) if self.model.loras else (False,):
                step = replace(dummy_batch(size), has_lora=has_lora)
                if warm_up:
                    self._run_model(self.prepare_inputs(step), self._graph_hidden[:size].zero_())
                batch = self.prepare_inputs(step)  # A new one, so that the graph computes what it derives.
                graph = torch.cuda.CUDAGraph()
                pool = next(iter(self._graphs.values())).pool() if self._graphs else None
                # NCCL's watchdog thread calls CUDA at any time, which is an error in the default mode.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                self._run_model(batch, self._graph_hidden[:size])
                graph.capture_end()
                self._graphs[size, has_lora] = graph

    def prepare_inputs(
        self, step: PackedStep, prev_samples: Tensor | None = None, choice: DecodeChoice | None = None
    ) -> Batch:
        """Uploads the step. Only the leader has the other arguments, and it broadcasts what they change."""
        data = pinned_copy(numpy.frombuffer(step.data, numpy.int32), self.model.device)
        uploaded = self._input[: len(data)].copy_(data, non_blocking=True)
        batch = Batch.view(step, self._input)
        token_ids, sources = batch.device.token_ids, batch.device.prev_sample_indices
        if choice:
            choice.apply(batch)
        if step.uses_prev_samples and prev_samples is not None:
            sampled = prev_samples.index_select(0, sources.clamp(min=0)).int()
            torch.where(sources >= 0, sampled, token_ids, out=token_ids)
        if step.is_provisional:
            self._groups.tp.broadcast(
                uploaded[: input_slices(step.num_tokens, step.num_seqs).block_tables.start]
            )
            if not self._graphs:  # Outside a graph, kernels may read the host's copy of the inputs.
                return Batch.view(replace(step, data=uploaded.cpu().numpy().tobytes()), self._input)
        elif step.uses_prev_samples:
            self._groups.tp.broadcast(token_ids)
        return batch

    def forward(self, batch: Batch) -> Tensor:
        """Runs this pipeline stage's layers, and returns the hidden states."""
        size, has_lora = batch.step.num_tokens, batch.step.has_lora and self.model.loras is not None
        fits_graph = batch.step.num_decodes == size and not batch.step.images
        graph = self._graphs.get((size, has_lora)) if fits_graph else None
        hidden = self._new_hidden(size) if graph is None else self._graph_hidden[:size]
        if self._groups.prev_stage:
            self._groups.prev_stage.broadcast(hidden)
        if graph is None:
            self._run_model(batch, hidden)
        else:
            graph.replay()
        if self._groups.next_stage:
            self._groups.next_stage.broadcast(hidden)
        return hidden

    def compute_logits(self, batch: Batch, hidden: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yields the logits in slices, each with its first row. Only the leader gets any.

        Memory is planned for one slice, so the caller must drop each before it asks for the next.
        """
        if self._groups.next_stage:
            return
        indices = batch.device.logits_indices[: batch.step.num_logits]
        for start in range(0, batch.step.num_logits, LOGITS_CHUNK_TOKENS):
            stop = start + LOGITS_CHUNK_TOKENS
            logits = self.model.compute_logits(hidden.index_select(0, indices[start:stop]))
            if logits is not None:
                yield start, logits
            del logits

    def run(self, step: PackedStep) -> None:
        """Runs a step without sampling, as a follower does."""
        start_s = time.perf_counter()
        batch = self.prepare_inputs(step)
        for _, logits in self.compute_logits(batch, self.forward(batch)):
            del logits  # Every rank of the last stage must compute its part, even if nothing reads it here.
        self.running_s += time.perf_counter() - start_s

    def agree_on_sizes(self, sizes: Iterable[int], max_size: int) -> set[int]:
        """Returns the step sizes that any shard of the replica asks for. Every shard must call this."""
        groups, counts = self._groups, torch.zeros(max_size + 1, dtype=self.model.dtype)
        counts[list(sizes)] = 1
        counts = groups.tp.all_reduce(counts.to(self.model.device))
        # The sum grows along the pipeline, and the last stage sends the total back.
        if groups.prev_stage:
            groups.prev_stage.broadcast(earlier := torch.empty_like(counts))
            counts += earlier
        if groups.next_stage:
            groups.next_stage.broadcast(counts)
            groups.next_stage.broadcast(counts, sender=1)
        if groups.prev_stage:
            groups.prev_stage.broadcast(counts, sender=1)
        return {size for size, count in enumerate(counts.tolist()) if count}

    def _run_model(self, batch: Batch, hidden: Tensor) -> None:
        if not self._groups.prev_stage:
            lanes = hidden.view(len(hidden), -1, self.model.spec.hidden_size)  # Most models have one.
            lanes.copy_(self.model.embed_inputs(batch)[:, None])
        self.model.forward(hidden, batch, self._cache)
        if self.draft and isinstance(self.draft.model, MtpModel):
            self.draft.model.fill_cache(self.model.hidden_for_mtp(hidden), batch, self.draft._cache)

    def _new_hidden(self, num_tokens: int) -> Tensor:
        model = self.model
        return torch.empty(num_tokens, model.spec.residual_size, dtype=model.dtype, device=model.device)
