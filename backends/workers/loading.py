"""Takes a worker from a bare process to a runner that has proved itself."""

import gc

import torch

from backends.engine.graphs import graph_sizes
from backends.engine.runner import Runner
from backends.engine.warmup import compile_kernels, require_finite_logits, run_worst_case
from backends.kernels.interface import Kernels
from backends.links.connect import connect
from backends.links.group import Group, Links
from backends.links.routes import tensor_groups
from backends.matrices.few_rows import token_counts_faster_in_blocks
from backends.matrices.products import Products, TorchProducts
from backends.matrices.reader import MatrixReader
from backends.matrices.stored import StoredTensors
from backends.model.adapters import read_adapters
from backends.model.transformer import Transformer
from backends.model.weights import WeightReader
from backends.workers.messages import AllocateCache, Assignment, Measured, Refit, Stage
from backends.workers.own_device import choose_kernels, open_device, own_uuid
from backends.workers.own_memory import memory_reader
from backends.workers.progress import Progress
from loaders.planning.memory import MIB, outside_torch_bytes
from loaders.planning.plan import PAGE_TOKENS, Shard

_LATE_KERNELS_BYTES = 32 * MIB  # cuBLAS loads more of its kernels as it meets new sizes
_MAPPING_BYTES = 40 * MIB  # memory is mapped in pieces, so the cache takes a little more than its size


class ShardLoader:
    """The cache comes last: only after a rehearsal is it known how much the rest takes."""

    def __init__(self, assignment: Assignment, progress: Progress) -> None:
        self._assignment = assignment
        self._progress = progress
        replica, route = assignment.replica, assignment.route
        self._own = own = replica.shards[assignment.rank]
        self._page_bytes = own.cache_bytes // (replica.cache_tokens // PAGE_TOKENS)
        self._beside_cache_bytes = own.weights_bytes + own.overhead_bytes  # the most that the rest may take
        dtype = getattr(torch, assignment.dtype)

        device = open_device(own.device)
        kernels, products = choose_kernels(own.device)
        progress.uuid = own_uuid(own.device)
        progress.read_memory_bytes = memory_reader(own.device)

        progress.enter(Stage.GROUP_SET_UP)
        self._links = connect(assignment, device, dtype)
        self._release_scratch()

        progress.enter(Stage.WEIGHT_READING)
        stored = StoredTensors(assignment.checkpoint, assignment.architecture.weight_format, device)
        self._reader = reader = WeightReader(
            assignment.architecture, own.shard, MatrixReader(stored, dtype, progress.advance)
        )
        weights = reader.read_shard()
        if own.device.kind == "cpu":
            products = TorchProducts(token_counts_faster_in_blocks(weights.matrices()))
        stage = tensor_groups(replica)[assignment.rank // replica.tensor_size]
        stage_shards = [replica.shards[rank].shard for rank in stage]
        self._model = Transformer(
            assignment.architecture,
            stage_shards,
            weights,
            kernels,
            products,
            self._links.tensor,
            progress.tick,
        )
        self._model.adapters = read_adapters(assignment.architecture.adapters, reader)
        self._draft = self._read_draft(kernels, products)
        # A graph cannot hold a detour through the host, nor the twins' loop over sequences.
        collectives_on_host = route is not None and route.through_host and replica.tensor_size > 1
        graphed = all(shard.device.runs_triton for shard in replica.shards) and not collectives_on_host
        self._graph_rows = graph_sizes(assignment.limits.decode_rows) if graphed else []

    def measure(self) -> Measured:
        self._progress.enter(Stage.WARM_UP)
        own, limits = self._own, self._assignment.limits
        planned_pages = self._assignment.replica.cache_tokens // PAGE_TOKENS
        if own.device.kind == "cpu":
            return Measured(planned_pages, own.overhead_bytes)

        self._release_scratch()
        torch.cuda.reset_peak_memory_stats()
        rehearsal = self._new_runner(pages=1, rehearse=True)
        if all(shard.device.runs_triton for shard in self._assignment.replica.shards):
            compile_kernels(rehearsal, limits)
        if rehearsal.draft and own.device.runs_triton:
            compile_kernels(rehearsal.draft, limits)
        for runner in filter(None, (rehearsal, rehearsal.draft)):
            # Only the twins need more memory for a longer context.
            run_worst_case(runner, limits, 0 if own.device.runs_triton else limits.max_seq_len)
        peak_bytes = torch.cuda.max_memory_reserved() + self._outside_torch_bytes() + _MAPPING_BYTES
        del rehearsal, runner
        self._release_scratch()
        room_bytes, page_bytes = own.planned_bytes - peak_bytes, self._page_bytes
        pages = max(
            min(planned_pages, room_bytes // page_bytes),
            min(self._assignment.least_pages, (room_bytes + self._assignment.spare_bytes) // page_bytes),
            0,
        )
        self._beside_cache_bytes = max(self._beside_cache_bytes, peak_bytes)
        return Measured(pages, peak_bytes - own.weights_bytes)

    def finish(self, order: AllocateCache) -> Runner:
        """May be called again, once the earlier runner is gone."""
        self._limit_allocator(None)
        if order.refit:
            self._refit(order.refit)
        self._release_scratch()
        runner = self._new_runner(order.pages, rehearse=order.refit is not None)
        require_finite_logits(runner, self._assignment.limits)
        if runner.draft:
            require_finite_logits(runner.draft, self._assignment.limits, "the draft model's")
        self._limit_allocator(self._beside_cache_bytes + order.pages * self._page_bytes)
        # A collection that walks all of torch's objects would pause every stream for tens of milliseconds.
        gc.freeze()
        return runner

    def _read_draft(self, kernels: Kernels, products: Products) -> Transformer | None:
        assignment, model = self._assignment, self._model
        architecture, speculation = assignment.architecture.draft, assignment.speculation
        if not (architecture and speculation and assignment.rank == assignment.replica.leader_rank):
            return None
        assert speculation.draft_checkpoint
        stored = StoredTensors(speculation.draft_checkpoint, architecture.weight_format, model.device)
        shard, matrices = Shard.whole(architecture), MatrixReader(stored, model.dtype, self._progress.advance)
        weights = WeightReader(architecture, shard, matrices).read_shard()
        return Transformer(architecture, [shard], weights, kernels, products, Group(), self._progress.tick)

    def _refit(self, refit: Refit) -> None:
        before, self._own = self._own, refit.replica.shards[self._assignment.rank]
        growth_bytes = self._own.planned_bytes - before.planned_bytes
        self._beside_cache_bytes += growth_bytes - (self._own.cache_bytes - before.cache_bytes)
        self._model.adapters = None  # the old ones go first
        self._model.adapters = read_adapters(refit.adapters, self._reader)

    def _limit_allocator(self, ceiling_bytes: int | None) -> None:
        """At its limit the allocator gives back what it has cached, instead of growing past the plan."""
        if self._own.device.kind == "cuda":
            total_bytes = torch.cuda.mem_get_info()[1]
            allowed_bytes = ceiling_bytes - self._outside_torch_bytes() if ceiling_bytes else total_bytes
            torch.cuda.set_per_process_memory_fraction(min(1.0, allowed_bytes / total_bytes))

    def _new_runner(self, pages: int, rehearse: bool) -> Runner:
        runner = Runner(self._model, self._links, self._assignment.limits, pages, self._graph_rows)
        runner.capture_graphs(rehearse)
        if self._draft:
            limits = self._assignment.limits
            graph_rows = graph_sizes(limits.decode_rows) if self._own.device.runs_triton else []
            runner.draft = Runner(self._draft, Links(), limits, pages, graph_rows)
            runner.draft.capture_graphs(rehearse)
        return runner

    def _outside_torch_bytes(self) -> int:
        """The context, graphs, NCCL and kernels: as the driver counts them if it does, else as planned."""
        charged_bytes = self._progress.read_memory_bytes()
        if charged_bytes is None:
            own, assignment = self._own, self._assignment
            through_host = assignment.route is not None and assignment.route.through_host
            return outside_torch_bytes(
                assignment.architecture, own.shard, own.device, assignment.replica.tensor_size, through_host
            )
        return charged_bytes - torch.cuda.memory_reserved() + _LATE_KERNELS_BYTES

    def _release_scratch(self) -> None:
        if self._own.device.kind == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
