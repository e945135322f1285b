"""Loads a worker's shard, measures its memory, and builds a model runner that has passed a warm-up."""

import dataclasses
import gc
from bisect import bisect_right
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from msgspec.structs import replace

from backends.distributed.groups import GroupCoordinator, ProcessGroups, init_process_groups
from backends.engine.model_runner import ModelRunner, cuda_graph_sizes
from backends.engine.warmup import compile_kernels, profile_run, require_finite_logits
from backends.kernels.interface import Kernels, LinearOps
from backends.kernels.offload import choose_offload_ops
from backends.layers.decoder import Transformer
from backends.layers.mtp import MtpModel
from backends.layers.weights import WeightLoader
from backends.protocol.messages import AllocateCache, LoadShard, LoraUpdate, ProfileResult, WorkerPhase
from backends.quantization.checkpoint import CheckpointReader
from backends.quantization.loader import MatrixLoader
from backends.worker.device import choose_kernels, memory_reader, open_device, own_uuid
from backends.worker.process import HeartbeatSender
from loaders.devices.device import MIB
from loaders.planner.memory import cache_bytes, outside_torch_bytes
from loaders.planner.plan import BLOCK_TOKENS, HOST_COPY_STAGING_BYTES, NO_HOST_CACHE, EngineLimits
from loaders.settings.hardware import LinkRoute

if TYPE_CHECKING:
    from backends.worker.image_encoder import ImageEncoder

_LATE_KERNELS_BYTES = 32 * MIB  # cuBLAS loads more kernels as it sees new sizes.
_MAPPING_BYTES = 40 * MIB  # Memory is mapped in segments, so the KV cache takes a little more than its size.


class ShardLoader:
    """The KV cache is allocated last, because only a profile run shows how much memory the rest needs."""

    def __init__(self, load: LoadShard, heartbeat: HeartbeatSender) -> None:
        self._load = load
        self._heartbeat = heartbeat
        replica, transport = load.replica, load.transport
        self._plan = plan = replica.shards[load.rank]
        self._non_cache_bytes = plan.weights_bytes + plan.overhead_bytes
        dtype = getattr(torch, load.dtype)

        device = open_device(plan.device)
        kernels, linear_ops = choose_kernels(plan.device, load.spec.fp8_activations)
        heartbeat.uuid = own_uuid(plan.device)
        heartbeat.read_memory_bytes = memory_reader(plan.device)

        heartbeat.enter(WorkerPhase.GROUP_SET_UP)
        self._groups = init_process_groups(load, device, dtype)
        self._release_scratch()

        heartbeat.enter(WorkerPhase.WEIGHT_READING)
        before_bytes = self._tensor_bytes()
        matrices = MatrixLoader(
            CheckpointReader(load.checkpoint, device), dtype, heartbeat.advance, load.spec.keeps_16_bits
        )
        self._loader = loader = WeightLoader(load.spec, plan.shard, matrices)
        weights = loader.load_shard(plan.offload, choose_offload_ops(plan.device))
        stage = replica.tp_groups[load.rank // replica.tp_size]
        stage_shards = [replica.shards[rank].shard for rank in stage]
        self._model = Transformer(
            load.spec, stage_shards, weights, kernels, linear_ops, self._groups.tp, heartbeat.tick
        )
        self._model.loras = loader.load_loras(load.spec.loras)
        self._draft = self._load_draft(kernels, linear_ops, matrices)
        self.image_encoder = self._load_image_encoder()
        self._weights_bytes = self._tensor_bytes() - before_bytes
        # A CUDA graph cannot capture a collective through the host, or the reference kernels' Python loops.
        collectives_on_host = transport is not None and transport.through_host and replica.tp_size > 1
        self._all_run_triton = all(shard.device.runs_triton for shard in replica.shards)
        uses_graphs = self._all_run_triton and not collectives_on_host
        self._graph_sizes = cuda_graph_sizes(load.limits.max_decode_tokens) if uses_graphs else []

    def profile_memory(self) -> ProfileResult:
        """Finds how many KV blocks fit beside the peak memory of a step."""
        self._heartbeat.enter(WorkerPhase.WARM_UP)
        plan, limits = self._plan, self._load.limits
        planned_blocks = self._load.replica.cache_tokens // BLOCK_TOKENS
        if plan.device.kind == "cpu":
            return ProfileResult(planned_blocks, plan.overhead_bytes)

        self._release_scratch()
        torch.cuda.reset_peak_memory_stats()
        least = replace(limits, state_slots=min(1, limits.state_slots))
        profiled = self._new_runner(least, num_blocks=1, warm_up=True)
        if self._all_run_triton:
            compile_kernels(profiled, limits)
        draft = profiled.draft if self._load.spec.draft else None  # An MTP head is warmed up with its model.
        if draft and plan.device.runs_triton:
            compile_kernels(draft, limits)
        for runner in filter(None, (profiled, draft)):
            # Only the reference kernels need more memory for a longer context.
            profile_run(runner, limits, 0 if plan.device.runs_triton else limits.max_seq_len)
        peak_bytes = torch.cuda.max_memory_reserved() + self._profile_image_encoder()
        peak_bytes += self._outside_torch_bytes() + _MAPPING_BYTES
        peak_bytes -= cache_bytes(self._load.spec, plan.shard, self._load.dtype, least, 1)
        if self._load.replica.host_cache != NO_HOST_CACHE:  # Its copier is made after the KV cache.
            peak_bytes += HOST_COPY_STAGING_BYTES
        del profiled, draft, runner
        self._release_scratch()
        free_bytes = plan.planned_bytes - peak_bytes
        num_blocks = max(
            self._blocks_within(free_bytes, planned_blocks),
            self._blocks_within(free_bytes + self._load.spare_bytes, self._load.min_blocks),
        )
        self._non_cache_bytes = max(self._non_cache_bytes, peak_bytes)
        return ProfileResult(num_blocks, peak_bytes - plan.weights_bytes, self._weights_bytes)

    def create_runner(self, command: AllocateCache) -> ModelRunner:
        """Allocates the KV cache. This may be called again once the previous runner has been freed."""
        self._limit_allocator(None)
        if command.lora_update:
            self._replace_loras(command.lora_update)
        self._release_scratch()
        runner = self._new_runner(
            self._load.limits, command.num_blocks, warm_up=command.lora_update is not None
        )
        if command.lora_update and self._all_run_triton:
            compile_kernels(runner, self._load.limits)
        require_finite_logits(runner, self._load.limits)
        if runner.draft and self._load.spec.draft:
            require_finite_logits(runner.draft, self._load.limits, "the draft model's")
        if expert_cache := self._model.weights.expert_cache:
            expert_cache.finish_warm_up()
        self._limit_allocator(self._non_cache_bytes + self._cache_bytes(command.num_blocks))
        # A garbage collection over all of torch's objects would pause every stream for tens of milliseconds.
        gc.freeze()
        return runner

    def _cache_bytes(self, num_blocks: int) -> int:
        load = self._load
        return cache_bytes(load.spec, self._plan.shard, load.dtype, load.limits, num_blocks)

    def _blocks_within(self, free_bytes: int, max_blocks: int) -> int:
        return bisect_right(range(1, max_blocks + 1), free_bytes, key=self._cache_bytes)

    def _load_draft(
        self, kernels: Kernels, linear_ops: LinearOps, matrices: MatrixLoader
    ) -> Transformer | None:
        load, model = self._load, self._model
        if model.weights.mtp:
            matrices = dataclasses.replace(matrices, on_bytes=lambda _: self._heartbeat.tick())
            return MtpModel.load(model, matrices, self._plan.device.runs_triton)
        spec, speculation = load.spec.draft, load.speculation
        if not (spec and speculation and load.rank == load.replica.leader_rank):
            return None
        assert speculation.draft_checkpoint
        checkpoint = CheckpointReader(speculation.draft_checkpoint, model.device)
        shard = spec.full_shard
        matrices = dataclasses.replace(matrices, reader=checkpoint, keeps_16_bits=spec.keeps_16_bits)
        weights = WeightLoader(spec, shard, matrices).load_shard(ops=choose_offload_ops(self._plan.device))
        group = GroupCoordinator()  # The draft model is not sharded.
        return Transformer(spec, [shard], weights, kernels, linear_ops, group, self._heartbeat.tick)

    def _load_image_encoder(self) -> "ImageEncoder | None":
        load, model = self._load, self._model
        if not (load.spec.vision and load.rank == load.replica.leader_rank):
            return None
        from backends.worker.image_encoder import ImageEncoder  # Nothing else needs transformers.

        return ImageEncoder(
            load.spec.vision, Path(load.folder), load.checkpoint, model.dtype, model.device, self._heartbeat
        )

    def _profile_image_encoder(self) -> int:
        """Returns the scratch of the largest image, which may be needed at the same time as a step's."""
        if not self.image_encoder:
            return 0
        self._release_scratch()
        torch.cuda.reset_peak_memory_stats()
        before_bytes = torch.cuda.memory_reserved()
        self.image_encoder.encode_largest()
        return torch.cuda.max_memory_reserved() - before_bytes

    def _replace_loras(self, update: LoraUpdate) -> None:
        before, self._plan = self._plan, update.replica.shards[self._load.rank]
        growth_bytes = self._plan.planned_bytes - before.planned_bytes
        self._non_cache_bytes += growth_bytes - (self._plan.cache_bytes - before.cache_bytes)
        self._model.loras = None  # Free the old adapters before loading the new ones.
        self._model.loras = self._loader.load_loras(update.adapters)

    def _limit_allocator(self, ceiling_bytes: int | None) -> None:
        """At its limit, the caching allocator releases unused memory instead of growing past the plan."""
        if self._plan.device.kind == "cuda":
            total_bytes = torch.cuda.mem_get_info()[1]
            allowed_bytes = ceiling_bytes - self._outside_torch_bytes() if ceiling_bytes else total_bytes
            torch.cuda.set_per_process_memory_fraction(min(1.0, allowed_bytes / total_bytes))

    def _new_runner(self, limits: EngineLimits, num_blocks: int, warm_up: bool) -> ModelRunner:
        draft = None
        if isinstance(self._draft, MtpModel):
            graph_sizes = cuda_graph_sizes(limits.max_verify_tokens) if self._graph_sizes else []
            draft = ModelRunner(self._draft, ProcessGroups(self._groups.tp), limits, num_blocks, graph_sizes)
        elif self._draft:
            graph_sizes = cuda_graph_sizes(limits.max_decode_tokens) if self._plan.device.runs_triton else []
            # All of its layers use the full pool's block tables.
            draft = ModelRunner(
                self._draft, ProcessGroups(), replace(limits, window_tokens=0), num_blocks, graph_sizes
            )
        runner = ModelRunner(self._model, self._groups, limits, num_blocks, self._graph_sizes, draft)
        for each in filter(None, (runner, draft)):
            each.capture_graphs(warm_up)
        return runner

    def _tensor_bytes(self) -> int:
        """Returns the size of all tensors on a GPU, without the allocator's rounding."""
        return int(torch.cuda.memory_stats().get("requested_bytes.all.current", 0))

    def _outside_torch_bytes(self) -> int:
        """Returns the memory of the CUDA context, graphs, NCCL and kernels, measured if NVML can tell."""
        charged_bytes = self._heartbeat.read_memory_bytes()
        if charged_bytes is None:
            plan, load = self._plan, self._load
            route: LinkRoute = load.transport.link_route if load.transport else "auto"
            return outside_torch_bytes(load.spec, plan.shard, plan.device, load.replica.tp_size, route)
        return charged_bytes - torch.cuda.memory_reserved() + _LATE_KERNELS_BYTES

    def _release_scratch(self) -> None:
        if self._plan.device.kind == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            torch._C._host_emptyCache()  # Weights pass through pinned memory, which torch would keep.
