"""For each cause, the change to make. A setting is written as `key: value`, ready for the config."""

from collections.abc import Sequence

from backends.bottleneck.window import Setup, Window

# Up to about these batches, a further request adds little to the time that the weights take to read.
_SATURATING_BATCH_ON_GPU, _SATURATING_BATCH_ON_CPU = 128, 16
_EFFICIENT_CHUNK_TOKENS = 2048
_CACHE_STEP_TOKENS = 256
_CACHE_HEADROOM = 1.1
_SMALLER_CACHE_MODES = {"FP16": "FP8", "FP8": "Q4", "Q8": "Q4"}
_SMALLER_CACHE_GAIN = 1.7  # short of twice, since codes come with scales
_FALLBACK_ROUTES = ("nccl-shared-memory", "nccl-sockets", "host")

FOR_API = "Divide the devices between two daemons with `gpus`, and put a load balancer in front."


def saturating_batch(setup: Setup) -> int:
    return (_SATURATING_BATCH_ON_GPU if setup.on_gpu else _SATURATING_BATCH_ON_CPU) * len(setup.stage_devices)


def largest_useful_batch(setup: Setup) -> int:
    return 4 * saturating_batch(setup)


def for_few_requests(setup: Setup) -> str:
    batch = saturating_batch(setup)
    advice = f"Send more requests at once, up to about {batch * setup.replicas:,}"
    if setup.max_batch_size < batch:
        return f"{advice}, and set `max_batch_size: {batch}` to run them together."
    return f"{advice}; no setting holds them back."


def for_full_batch(window: Window) -> str:
    # A request with guidance takes two rows, so fewer than max_batch_size can fill the batch.
    wanted = max(window.most_requests, window.setup.max_batch_size + 1)
    batch = min(1 << (wanted - 1).bit_length(), largest_useful_batch(window.setup))
    return f"Set `max_batch_size: {batch}`."


def for_full_cache(window: Window) -> str:
    setup = window.setup
    needed = min(window.most_requests, setup.max_batch_size) * window.request_tokens
    tokens = _whole_steps(_CACHE_HEADROOM * max(needed, setup.cache_tokens) + _CACHE_STEP_TOKENS - 1)
    if tokens <= setup.most_cache_tokens:
        return f"Set `cache_size: {tokens}`."
    if (fitting := _whole_steps(setup.most_cache_tokens)) >= 1.5 * setup.cache_tokens:
        return f"Set `cache_size: {fitting}`, which is all that the memory budget has room for."
    if mode := _SMALLER_CACHE_MODES.get(setup.cache_mode):
        fitting = min(tokens, _whole_steps(_SMALLER_CACHE_GAIN * setup.most_cache_tokens))
        size = f" and `cache_size: {fitting}`" if setup.cache_size_is_set else ""
        return f"Set `cache_mode: {mode}`{size}, since the memory budget has no room for {tokens:,} tokens."
    return f"The memory budget has no room for {tokens:,} tokens, so {_add_replica(setup)}."


def for_prefill(setup: Setup) -> str:
    if setup.chunk_size < _EFFICIENT_CHUNK_TOKENS:
        return f"Set `chunk_size: {_EFFICIENT_CHUNK_TOKENS}`, so that prompts are read in fewer steps."
    return (
        f"Put what prompts have in common first, where the prefix cache finds it, or {_add_replica(setup)}."
    )


def for_host(setup: Setup) -> str:
    return f"Leave each worker a free core, ask for fewer logprobs and grammars, or {_add_replica(setup)}."


def for_links(setup: Setup) -> str:
    if setup.tp_size > 1:
        change = "`gpu_strategy: layers` and no tensor_parallel_size, which sends far less"
    else:
        change = "`gpu_strategy: compact` and no pipeline_parallel_size, which takes the fewest devices"
    if setup.route in _FALLBACK_ROUTES:
        return f"Set {change}, or see what `gpuloom doctor` says of the direct route."
    return f"Set {change}."


def for_uneven_stage(setup: Setup, device: int) -> str:
    return (
        f"See whether other work shares device {device}; else lower its entry in gpu_split until it takes "
        f"fewer layers, or set `tensor_parallel_size: {setup.tp_size * len(setup.stage_devices)}` and "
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
    setup = window.setup
    mode = _SMALLER_CACHE_MODES.get(setup.cache_mode)
    if mode and setup.on_gpu and window.cache_read_share >= 0.5:
        return f"Set `cache_mode: {mode}`, since most of what is read is cache, or {_add_replica(setup)}."
    return f"For more throughput, {_add_replica(setup)}."


def _add_replica(setup: Setup) -> str:
    return f"add devices and set `replicas: {setup.replicas + 1}`"


def _whole_steps(tokens: float) -> int:
    return int(tokens) // _CACHE_STEP_TOKENS * _CACHE_STEP_TOKENS
