"""Models and machines for the planner's tests, and the invariants that every plan must keep."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace

from loaders.checkpoint.config_file import read_model_spec
from loaders.devices.description import describe_machine
from loaders.devices.device import GIB, MIB, Device
from loaders.models.lora import LoraAdapter, LoraPair
from loaders.models.tensor_info import FileVersion, TensorInfo
from loaders.models.tensors import layer_prefix, model_tensors
from loaders.models.weights import Linear
from loaders.planner import memory
from loaders.planner.plan import BLOCK_TOKENS, HOST_COPY_STAGING_BYTES, NO_HOST_CACHE, min_window_tokens
from loaders.planner.planner import fits, make_plan
from loaders.planner.request import PlanRequest
from loaders.settings.model import EMBEDDING_KEY, ModelSettings
from loaders.sources.encoder import EncoderSpec
from loaders.sources.resolved import ResolvedModel

EXAMPLES = Path(__file__).parents[2] / "examples"
SHAPES = {
    "tiny": "tiny",
    "3B": "Llama-3.2-3B",
    "7B": "Llama-2-7b-chat-hf",
    "8B": "Llama-3.1-8B",
    "13B": "Llama-2-13b-hf",
    "8x7B": "Mixtral-8x7B",
    "70B-AWQ": "Llama-3.3-70B-AWQ",
    "104B": "command-r-plus-08-2024",
    "qwen-32B-AWQ": "Qwen3-32B-AWQ",
    "qwen-30B-A3B": "Qwen3-30B-A3B",
    "qwen-27B": "Qwen3.8-27B",
    "qwen-35B-A3B": "Qwen3.6-35B-A3B",
    "flash-next": "Qwen3.8-Flash-Next",
    "glm-flash": "GLM-4.7-Flash",
    "gemma-31B": "gemma-4-31B-it",
    "gemma-26B-A4B": "gemma-4-26B-A4B",
    "oss-20B": "gpt-oss-20b",
    "oss-120B": "gpt-oss-120b",
}


def model(shape, **settings):
    with_mtp = settings.get("draft_model", {}).get("draft_mode") == "mtp"
    return model_of(read_model_spec(EXAMPLES / "shapes" / SHAPES[shape], with_mtp), shape, **settings)


def model_of(spec, name="m", **settings):
    return ResolvedModel(ModelSettings(model_name=name, **settings), spec, Path(name))


def with_draft(main, draft, **drafting):
    own = main.settings.draft_model.model_copy(update={"draft_model_name": "draft", **drafting})
    settings = main.settings.model_copy(update={"draft_model": own})
    return replace(main, settings=settings, spec=replace(main.spec, draft=draft))


def with_adapters(main, *ranks, chosen=lambda target: True):
    """Adds a LoRA adapter of each rank. The adapters have shapes but no files."""

    def tensor(*shape):
        return TensorInfo("", FileVersion(0, 0), "", "F32", 0, shape, (shape[1], 1))

    def is_adaptable(tensor_spec):
        matrix = tensor_spec.linear
        return matrix and matrix.stays_packed and not matrix.routing and tensor_spec.layer is not None

    def adapter(number, rank):
        pairs = tuple(
            LoraPair(
                tensor_spec.layer,
                name,
                tensor(rank, tensor_spec.shape[1]),
                tensor(tensor_spec.shape[0], rank),
                1.0,
            )
            for name, tensor_spec in model_tensors(main.spec).items()
            if is_adaptable(tensor_spec) and chosen(name)
        )
        return LoraAdapter(f"lora{number}", 1.0, True, pairs)

    adapters = tuple(adapter(number, rank) for number, rank in enumerate(ranks))
    return replace(main, spec=replace(main.spec, loras=adapters))


def embedding(weights_gib, device, key=EMBEDDING_KEY, **settings):
    """An embedding model without activations. On a GPU, its CUDA context and slack add 0.75 GiB or more."""
    return EncoderSpec(
        key=key,
        task="embed",
        id="vectors" if key == EMBEDDING_KEY else key,
        folder=Path("vectors"),
        settings=ModelSettings(encoder_device=device, **settings),
        family="bert",
        dtype="float16",
        parameters=int(weights_gib * GIB / 2),
        max_tokens=0,
        hidden_size=0,
        intermediate_size=0,
        num_heads=0,
        num_kv_heads=0,
        head_dim=0,
    )


def cpus(*sizes_gib, virtual=True):
    sizes = [int(size_gib * GIB) for size_gib in sizes_gib]
    return tuple(
        Device(index=index, kind="cpu", name="CPU", total_bytes=size, free_bytes=size, virtual=virtual)
        for index, size in enumerate(sizes)
    )


def request_for(machine, *models, embedding=None, running=None):
    """`machine` is devices, or a text as `--gpus` takes it. The models of the plan `running` stay put."""
    devices = describe_machine(machine) if isinstance(machine, str) else machine
    request = PlanRequest((), devices).with_models([*models, embedding] if embedding else models)
    if running is None:
        return request
    return replace(
        request,
        current={plan.id: plan for plan in running.models},
        current_encoders={plan.spec.key: plan for plan in running.encoders},
    )


def plan_on(machine, *models, **options):
    return checked_plan(request_for(machine, *models, **options))


def plan_change(machine, before, *models):
    """As the reconciler does, this moves the running models only if the others do not fit beside them."""
    request = request_for(machine, *models, running=before)
    return make_plan(request if fits(request) else replace(request, current={}, movable=request.current))


def remedy_steps(problems):
    """The changes that a plan's remedies name, without the contexts that they give."""
    matches = (re.fullmatch(r"It fits if you (.+?)\.(?: That gives .*)?", problem) for problem in problems)
    return [match[1] for match in matches if match]


def placed(machine, one_model):
    plan = plan_on(machine, one_model)
    assert plan.fits, plan.problems
    return plan.models[0]


def replica_devices(model_plan):
    """The devices of each replica, in rank order."""
    return [[shard.device.index for shard in replica.shards] for replica in model_plan.replicas]


def checked_plan(request):
    plan, models, devices = make_plan(request), request.models, request.devices
    by_id = {resolved.id: resolved for resolved in models}
    placed_ids = [model_plan.id for model_plan in plan.models]
    assert placed_ids == [name for name in by_id if name in placed_ids]
    assert plan.fits == (len(placed_ids) == len(models) and len(request.encoders) == len(plan.encoders))

    taken = Counter()
    for encoder in plan.encoders:
        taken[encoder.device.index] += encoder.planned_bytes
    for model_plan in plan.models:
        _check_model(model_plan, by_id[model_plan.id])
        for replica in model_plan.replicas:
            taken.update({shard.device.index: shard.planned_bytes for shard in replica.shards})

    assert [device_plan.device for device_plan in plan.devices] == list(devices)
    for device_plan in plan.devices:
        device = device_plan.device
        assert (
            taken[device.index] == device_plan.planned_bytes <= device_plan.budget_bytes <= device.free_bytes
        )
    for model_plan in plan.models:
        for shard in (shard for replica in model_plan.replicas for shard in replica.shards):
            reserve_bytes = _reserve_bytes(by_id[model_plan.id].settings, shard.device)
            assert 0 <= reserve_bytes <= shard.device.free_bytes - taken[shard.device.index]
    return plan


def _reserve_bytes(settings, device):
    if device.index < len(settings.autosplit_reserve):
        return int(settings.autosplit_reserve[device.index] * MIB)
    return 96 * MIB if device.kind == "cuda" and not device.virtual else 0


def _check_model(plan, resolved):
    settings, limits = resolved.settings, plan.limits
    used = [index for replica in replica_devices(plan) for index in replica]
    assert len(used) == len(set(used))
    assert settings.replicas in (None, len(plan.replicas))
    wanted_context = settings.max_seq_len or plan.spec.max_position_embeddings
    assert 0 < limits.max_seq_len <= wanted_context
    if limits.max_seq_len < wanted_context:
        assert any("max_seq_len is lowered" in note for note in plan.notes)
        assert not settings.max_seq_len or settings.cache_size < settings.max_seq_len
    _check_pools(plan, settings)

    for replica in plan.replicas:
        assert settings.tensor_parallel_size in (None, replica.tp_size)
        assert settings.pipeline_parallel_size in (None, replica.pp_size)
        assert len({shard.device.kind for shard in replica.shards}) == 1
        assert replica.cache_tokens % BLOCK_TOKENS == 0
        assert replica.cache_tokens >= limits.max_seq_len
        if settings.cache_size:
            assert 0 <= replica.cache_tokens - settings.cache_size < BLOCK_TOKENS
        else:
            contexts = 2 if settings.use_cfg else 1
            max_tokens = max(contexts, limits.max_batch_size) * (limits.max_seq_len + BLOCK_TOKENS)
            assert contexts * limits.max_seq_len <= replica.cache_tokens < max_tokens
        _check_spans(replica, plan.spec)
        for shard in replica.shards:
            _check_bytes(shard, replica, plan, settings)


def _check_pools(plan, settings):
    spec, limits = plan.spec, plan.limits
    if limits.max_batch_size != (settings.max_batch_size or 128):
        assert spec.has_recurrent_layers and not settings.max_batch_size and 0 < limits.max_batch_size < 128
        assert any("max_batch_size is lowered" in note for note in plan.notes)
    assert bool(limits.state_slots) == spec.has_state
    if limits.state_slots:
        assert limits.state_slots >= max(2, limits.max_batch_size) + 2
    if limits.window_tokens:
        branch_tokens = min_window_tokens(spec.sliding_window, limits.max_step_tokens)
        assert limits.window_tokens >= (2 if settings.use_cfg else 1) * branch_tokens
        assert limits.window_tokens % BLOCK_TOKENS == 0
        assert 0 < spec.sliding_window < limits.max_seq_len


def _check_spans(replica, spec):
    group_size = max((own.group_size for layer in spec.layers for _, own in layer.formats), default=0)

    def alignment(size):
        return group_size if 0 < 32 * group_size <= min(size, spec.vocab_size) else 1

    shards = [shard.shard for shard in replica.shards]
    assert len(shards) == replica.pp_size * replica.tp_size
    stages = [shards[start : start + replica.tp_size] for start in range(0, len(shards), replica.tp_size)]
    _check_tiling([stage[0].layers for stage in stages], spec.num_layers)
    assert stages[-1][0].layers.start < spec.max_pipeline_stages
    for stage in stages:
        assert len({shard.layers for shard in stage}) == 1
        vocab_alignment = alignment((spec.moe or spec.layers[0].ffn).intermediate_size)
        _check_tiling([shard.vocab for shard in stage], spec.vocab_size, vocab_alignment)
        whole = [axis for axis in spec.axes if all(shard.span(axis).size == axis.size for shard in stage)]
        if len(stage) > 1:  # Experts are split along exactly one of their two axes.
            assert [axis.name for axis in whole] in (
                [["experts"], ["expert_intermediate"]] if spec.moe else [[]]
            )
        for axis in set(spec.axes) - set(whole):
            spans = [shard.span(axis) for shard in stage]
            _check_tiling(spans, axis.size, alignment(axis.size) if "intermediate" in axis.name else 1)
            for span in spans:
                is_in_one_group = span.start // axis.group == (span.stop - 1) // axis.group
                assert is_in_one_group or span.start % axis.group == span.stop % axis.group == 0


def _check_tiling(spans, size, alignment=1):
    assert (spans[0].start, spans[-1].stop) == (0, size)
    assert all(span.size > 0 and span.start % alignment == 0 for span in spans)
    assert all(left.stop == right.start for left, right in pairwise(spans))


def _adapter_bytes(spec, shard, dtype):
    """Counts matrix by matrix, as a worker stacks the adapters."""
    ranks = Counter()
    for pair in (pair for adapter in spec.loras for pair in adapter.pairs):
        ranks[pair.target] += pair.lora_a.shape[0]
    total_bytes = 0
    for index in range(shard.layers.start, shard.layers.stop) if ranks else ():
        for matrix in spec.layers[index].weights(spec.hidden_size, shard).values():
            if isinstance(matrix, Linear):
                rank = sum(ranks[f"{layer_prefix(index)}{part.module}.weight"] for part in matrix.parts)
                rank += -rank % 8
                total_bytes += rank * (
                    (matrix.num_rows + matrix.columns.size) * memory.element_bytes(dtype) + 8
                )
    return total_bytes


def _check_bytes(shard, replica, plan, settings):
    device, described = shard.device, (plan.spec, shard.shard, plan.dtype)
    held = [described]
    if (draft := plan.spec.draft) and shard is replica.shards[replica.leader_rank]:
        held.append((draft, draft.full_shard, plan.dtype))
    own_bytes = sum(memory.weights_bytes(*arguments) for arguments in held)
    if plan.spec.vision and shard is replica.shards[replica.leader_rank]:
        own_bytes += plan.spec.vision.num_parameters * memory.element_bytes(plan.dtype)
    assert shard.loaded_bytes == own_bytes + _adapter_bytes(*described)
    if layers := shard.offload.layers:
        experts = plan.spec.moe.held_experts(shard.shard).size
        assert experts <= shard.offload.expert_slots <= len(layers) * experts
        assert shard.shard.layers.start <= min(layers) <= max(layers) < shard.shard.layers.stop
    num_blocks = replica.cache_tokens // BLOCK_TOKENS
    assert shard.cache_bytes == memory.cache_bytes(*described, plan.limits, num_blocks)
    footprint = memory.Footprint(plan.spec, plan.dtype)
    overhead_bytes = footprint.overhead_bytes(shard.shard, plan.limits, device, replica.tp_size)
    assert (
        shard.overhead_bytes
        == overhead_bytes + (replica.host_cache != NO_HOST_CACHE) * HOST_COPY_STAGING_BYTES
    )
    assert settings.gpus is None or device.index in settings.gpus or isinstance(settings.gpus[0], str)
    if settings.gpu_split:
        assert shard.planned_bytes <= settings.gpu_split[device.index] * GIB
    assert shard.planned_bytes <= (settings.gpu_memory_utilization or 1) * device.total_bytes
