"""Loads a worker's shard, measures its memory, and builds a model runner that has passed a warm-up."""

import gc

import torch

from backends.engine.runner import ModelRunner, cuda_graph_sizes
from backends.engine.warmup import compile_kernels, profile_run, require_finite_logits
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

_LATE_KERNELS_BYTES = 32 * MIB  # cuBLAS loads more kernels as it sees new sizes.
_MAPPING_BYTES = 40 * MIB  # Memory is mapped in segments, so the KV cache takes a little more than its size.


class ShardLoader:
    """The KV cache is allocated last, because only a profile run shows how much memory the rest needs."""

    def __init__(self, assignment: Assignment, progress: Progress) -> None:
        self._assignment = assignment
        self._progress = progress
        replica, route = assignment.replica, assignment.route
        self._plan = plan = replica.shards[assignment.rank]
        self._block_bytes = plan.cache_bytes // (replica.cache_tokens // PAGE_TOKENS)
        self._non_cache_bytes = plan.weights_bytes + plan.overhead_bytes
        dtype = getattr(torch, assignment.dtype)

        device = open_device(plan.device)
        kernels, products = choose_kernels(plan.device)
        progress.uuid = own_uuid(plan.device)
        progress.read_memory_bytes = memory_reader(plan.device)

        progress.enter(Stage.GROUP_SET_UP)
        self._groups = connect(assignment, device, dtype)
        self._release_scratch()

        progress.enter(Stage.WEIGHT_READING)
        stored = StoredTensors(assignment.checkpoint, assignment.architecture.weight_format, device)
        self._reader = reader = WeightReader(
            assignment.architecture, plan.shard, MatrixReader(stored, dtype, progress.advance)
        )
        weights = reader.read_shard()
        if plan.device.kind == "cpu":
            products = TorchProducts(token_counts_faster_in_blocks(weights.matrices()))
        stage = tensor_groups(replica)[assignment.rank // replica.tensor_size]
        stage_shards = [replica.shards[rank].shard for rank in stage]
        self._model = Transformer(
            assignment.architecture,
            stage_shards,
            weights,
            kernels,
            products,
            self._groups.tensor,
            progress.tick,
        )
        self._model.adapters = read_adapters(assignment.architecture.adapters, reader)
        self._draft = self._read_draft(kernels, products)
        # A CUDA graph cannot capture a collective through the host, or the reference kernels' Python loops.
        collectives_on_host = route is not None and route.through_host and replica.tensor_size > 1
        uses_graphs = all(shard.device.runs_triton for shard in replica.shards) and not collectives_on_host
        self._graph_sizes = cuda_graph_sizes(assignment.limits.decode_rows) if uses_graphs else []

    def profile_memory(self) -> Measured:
        """Finds how many KV blocks fit beside the peak memory of a step."""
        self._progress.enter(Stage.WARM_UP)
        plan, limits = self._plan, self._assignment.limits
        planned_blocks = self._assignment.replica.cache_tokens // PAGE_TOKENS
        if plan.device.kind == "cpu":
            return Measured(planned_blocks, plan.overhead_bytes)

        self._release_scratch()
        torch.cuda.reset_peak_memory_stats()
        profiled = self._new_runner(num_blocks=1, warm_up=True)
        if all(shard.device.runs_triton for shard in self._assignment.replica.shards):
            compile_kernels(profiled, limits)
        if profiled.draft and plan.device.runs_triton:
            compile_kernels(profiled.draft, limits)
        for runner in filter(None, (profiled, profiled.draft)):
            # Only the reference kernels need more memory for a longer context.
            profile_run(runner, limits, 0 if plan.device.runs_triton else limits.max_seq_len)
        peak_bytes = torch.cuda.max_memory_reserved() + self._outside_torch_bytes() + _MAPPING_BYTES
        del profiled, runner
        self._release_scratch()
        free_bytes, block_bytes = plan.planned_bytes - peak_bytes, self._block_bytes
        num_blocks = max(
            min(planned_blocks, free_bytes // block_bytes),
            min(self._assignment.least_pages, (free_bytes + self._assignment.spare_bytes) // block_bytes),
            0,
        )
        self._non_cache_bytes = max(self._non_cache_bytes, peak_bytes)
        return Measured(num_blocks, peak_bytes - plan.weights_bytes)

    def create_runner(self, command: AllocateCache) -> ModelRunner:
        """Allocates the KV cache. This may be called again once the previous runner has been freed."""
        self._limit_allocator(None)
        if command.refit:
            self._replace_adapters(command.refit)
        self._release_scratch()
        runner = self._new_runner(command.pages, warm_up=command.refit is not None)
        require_finite_logits(runner, self._assignment.limits)
        if runner.draft:
            require_finite_logits(runner.draft, self._assignment.limits, "the draft model's")
        self._limit_allocator(self._non_cache_bytes + command.pages * self._block_bytes)
        # A garbage collection over all of torch's objects would pause every stream for tens of milliseconds.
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

    def _replace_adapters(self, refit: Refit) -> None:
        before, self._plan = self._plan, refit.replica.shards[self._assignment.rank]
        growth_bytes = self._plan.planned_bytes - before.planned_bytes
        self._non_cache_bytes += growth_bytes - (self._plan.cache_bytes - before.cache_bytes)
        self._model.adapters = None  # Free the old adapters before loading the new ones.
        self._model.adapters = read_adapters(refit.adapters, self._reader)

    def _limit_allocator(self, ceiling_bytes: int | None) -> None:
        """At its limit, the caching allocator releases unused memory instead of growing past the plan."""
        if self._plan.device.kind == "cuda":
            total_bytes = torch.cuda.mem_get_info()[1]
            allowed_bytes = ceiling_bytes - self._outside_torch_bytes() if ceiling_bytes else total_bytes
            torch.cuda.set_per_process_memory_fraction(min(1.0, allowed_bytes / total_bytes))

    def _new_runner(self, num_blocks: int, warm_up: bool) -> ModelRunner:
        runner = ModelRunner(
            self._model, self._groups, self._assignment.limits, num_blocks, self._graph_sizes
        )
        runner.capture_graphs(warm_up)
        if self._draft:
            limits = self._assignment.limits
            graph_sizes = cuda_graph_sizes(limits.decode_rows) if self._plan.device.runs_triton else []
            runner.draft = ModelRunner(self._draft, Links(), limits, num_blocks, graph_sizes)
            runner.draft.capture_graphs(warm_up)
        return runner

    def _outside_torch_bytes(self) -> int:
        """Returns the memory of the CUDA context, graphs, NCCL and kernels, measured if NVML can tell."""
        charged_bytes = self._progress.read_memory_bytes()
        if charged_bytes is None:
            plan, assignment = self._plan, self._assignment
            through_host = assignment.route is not None and assignment.route.through_host
            return outside_torch_bytes(
                assignment.architecture, plan.shard, plan.device, assignment.replica.tensor_size, through_host
            )
        return charged_bytes - torch.cuda.memory_reserved() + _LATE_KERNELS_BYTES

    def _release_scratch(self) -> None:
        if self._plan.device.kind == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
