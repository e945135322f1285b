"""The change to make for each cause. Settings are written as `key: value`, ready for the config."""

from collections.abc import Sequence

from backends.bottleneck.window import ReplicaConfig, Window

# Up to about these batch sizes, decoding is memory-bound, so a further request adds little time.
_SATURATING_BATCH_ON_GPU, _SATURATING_BATCH_ON_CPU = 128, 16
_EFFICIENT_CHUNK_TOKENS = 2048
_CACHE_STEP_TOKENS = 256
_CACHE_HEADROOM = 1.1
_SMALLER_CACHE_MODES = {"FP16": "FP8", "FP8": "Q4", "Q8": "Q4"}
_SMALLER_CACHE_GAIN = 1.7  # less than 2, since the quantized values come with scales
_FALLBACK_TRANSPORTS = ("nccl-shared-memory", "nccl-sockets", "host")

FOR_API = "Divide the devices between two daemons with `gpus`, and put a load balancer in front."


def saturating_batch(config: ReplicaConfig) -> int:
    per_stage = _SATURATING_BATCH_ON_GPU if config.on_gpu else _SATURATING_BATCH_ON_CPU
    return _within_memory(config, per_stage * len(config.stage_devices))


def max_useful_batch(config: ReplicaConfig) -> int:
    return _within_memory(config, 4 * saturating_batch(config))


def for_few_requests(config: ReplicaConfig) -> str:
    batch = saturating_batch(config)
    advice = f"Send more requests at once, up to about {batch * config.replicas:,}"
    if config.max_batch_size < batch:
        return f"{advice}, and set `max_batch_size: {batch}` to run them together."
    return f"{advice}; no setting holds them back."


def for_full_batch(window: Window) -> str:
    # A request with guidance runs two sequences, so fewer than max_batch_size can fill the batch.
    wanted = max(window.peak_requests, window.config.max_batch_size + 1)
    batch = min(1 << (wanted - 1).bit_length(), max_useful_batch(window.config))
    return f"Set `max_batch_size: {batch}`."


def for_full_cache(window: Window) -> str:
    config = window.config
    mode = _SMALLER_CACHE_MODES.get(config.cache_mode)
    if window.lacks_windows:  # The planner has given that pool all the memory that it could.
        change = f"set `cache_mode: {mode}`" if mode else _add_replica(config)
        return f"The memory budget has no room for more sliding windows, so {change}."
    needed = min(window.peak_requests, config.max_batch_size) * window.request_tokens
    tokens = _round_down(_CACHE_HEADROOM * max(needed, config.cache_tokens) + _CACHE_STEP_TOKENS - 1)
    if tokens <= config.max_cache_tokens:
        return f"Set `cache_size: {tokens}`."
    if (fitting := _round_down(config.max_cache_tokens)) >= 1.5 * config.cache_tokens:
        return f"Set `cache_size: {fitting}`, which is all that the memory budget has room for."
    if mode:
        fitting = min(tokens, _round_down(_SMALLER_CACHE_GAIN * config.max_cache_tokens))
        size = f" and `cache_size: {fitting}`" if config.cache_size_is_set else ""
        return f"Set `cache_mode: {mode}`{size}, since the memory budget has no room for {tokens:,} tokens."
    return f"The memory budget has no room for {tokens:,} tokens, so {_add_replica(config)}."


def for_prefill(config: ReplicaConfig) -> str:
    if config.chunk_size < _EFFICIENT_CHUNK_TOKENS:
        return f"Set `chunk_size: {_EFFICIENT_CHUNK_TOKENS}`, so that prefill takes fewer steps."
    return (
        f"Put what prompts have in common first, where the prefix cache finds it, or {_add_replica(config)}."
    )


def for_host(config: ReplicaConfig) -> str:
    return f"Leave each worker a free core, ask for fewer logprobs and grammars, or {_add_replica(config)}."


def for_links(config: ReplicaConfig) -> str:
    if config.tp_size > 1:
        change = "`gpu_strategy: layers` and no tensor_parallel_size, which sends far less"
    else:
        change = "`gpu_strategy: compact` and no pipeline_parallel_size, which takes the fewest devices"
    if config.transport in _FALLBACK_TRANSPORTS:
        return f"Set {change}, or see what `gpuloom doctor` says about direct transfers."
    return f"Set {change}."


def for_uneven_stage(config: ReplicaConfig, device: int) -> str:
    return (
        f"See whether other work shares device {device}; else lower its entry in gpu_split until it takes "
        f"fewer layers, or set `tensor_parallel_size: {config.tp_size * len(config.stage_devices)}` and "
        "`pipeline_parallel_size: 1` if the links are fast."
    )


def for_throttling(device: int, reasons: Sequence[str]) -> str:
    if "thermal" in reasons:
        remedy = "Improve the cooling of"
    elif "hardware" in reasons:
        remedy = "Check the power supply and the cooling of"
    else:
        remedy = "Raise the power limit (`nvidia-smi -pl`) of"
    return f"{remedy} device {device}, or leave it out of `gpus`."


def for_hardware_limit(window: Window) -> str:
    config = window.config
    mode = _SMALLER_CACHE_MODES.get(config.cache_mode)
    if mode and config.on_gpu and window.cache_read_fraction >= 0.5:
        return f"Set `cache_mode: {mode}`, since most of what is read is cache, or {_add_replica(config)}."
    return f"For more throughput, {_add_replica(config)}."


def _within_memory(config: ReplicaConfig, batch: int) -> int:
    return min(batch, config.max_fitting_batch or batch)


def _add_replica(config: ReplicaConfig) -> str:
    return f"add devices and set `replicas: {config.replicas + 1}`"


def _round_down(tokens: float) -> int:
    return int(tokens) // _CACHE_STEP_TOKENS * _CACHE_STEP_TOKENS
