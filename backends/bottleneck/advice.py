"""The change to make for each cause. Settings are written as `key: value`, ready for the config."""

from collections.abc import Sequence

from backends.bottleneck.window import WINDOW_S, Advice, ReplicaConfig, Window

# Up to about these batch sizes, decoding is memory-bound, so a further request adds little time.
_SATURATING_BATCH_ON_GPU, _SATURATING_BATCH_ON_CPU = 128, 16
_EFFICIENT_CHUNK_TOKENS = 2048
_OFFLOAD_CHUNK_TOKENS = 8192
_CACHE_STEP_TOKENS = 256
_CACHE_HEADROOM = 1.1
_SMALLER_CACHE_MODES = {"FP16": "FP8", "FP8": "Q4", "Q8": "Q4"}
_SMALLER_CACHE_GAIN = 1.7  # less than 2, since the quantized values come with scales
_FALLBACK_TRANSPORTS = ("nccl-shared-memory", "nccl-sockets", "host")

FOR_NO_EVIDENCE = Advice(f"A verdict needs {WINDOW_S:g} s of load.")
FOR_API = Advice("Divide the devices between two daemons with `gpus`, and put a load balancer in front.")


def saturating_batch(config: ReplicaConfig) -> int:
    per_stage = _SATURATING_BATCH_ON_GPU if config.on_gpu else _SATURATING_BATCH_ON_CPU
    return _within_memory(config, per_stage * len(config.stage_devices))


def max_useful_batch(config: ReplicaConfig) -> int:
    return _within_memory(config, 4 * saturating_batch(config))


def for_few_requests(config: ReplicaConfig) -> Advice:
    batch = saturating_batch(config)
    send = f"Send more requests at once, up to about {batch * config.replicas:,}"
    if config.max_batch_size < batch:
        return _advise(f"{send}, and set {{}} to run them together.", max_batch_size=batch)
    return Advice(f"{send}; no setting holds them back.")


def for_full_batch(window: Window) -> Advice:
    # A request with guidance runs two sequences, so fewer than max_batch_size can fill the batch.
    wanted = max(window.peak_requests, window.config.max_batch_size + 1)
    batch = min(1 << (wanted - 1).bit_length(), max_useful_batch(window.config))
    return _advise("Set {}.", max_batch_size=batch)


def for_full_cache(window: Window) -> Advice:
    config = window.config
    mode = _SMALLER_CACHE_MODES.get(config.cache_mode)
    if window.lacks_windows:  # The planner has given that pool all the memory that it could.
        no_room = "The memory budget has no room for more sliding windows, so"
        return _advise(f"{no_room} set {{}}.", cache_mode=mode) if mode else _add_replica(no_room, config)
    needed = min(window.peak_requests, config.max_batch_size) * window.request_tokens
    tokens = _round_down(_CACHE_HEADROOM * max(needed, config.cache_tokens) + _CACHE_STEP_TOKENS - 1)
    if tokens <= config.max_cache_tokens:
        return _advise("Set {}.", cache_size=tokens)
    if (fitting := _round_down(config.max_cache_tokens)) >= 1.5 * config.cache_tokens:
        return _advise("Set {}, which is all that the memory budget has room for.", cache_size=fitting)
    no_room = f"memory budget has no room for {tokens:,} tokens"
    if mode:
        fitting = min(tokens, _round_down(_SMALLER_CACHE_GAIN * config.max_cache_tokens))
        size = {"cache_size": fitting} if config.cache_size_is_set else {}
        return _advise(f"Set {{}}, since the {no_room}.", cache_mode=mode, **size)
    return _add_replica(f"The {no_room}, so", config)


def for_prefill(window: Window) -> Advice:
    if window.config.chunk_size < _EFFICIENT_CHUNK_TOKENS:
        return _advise("Set {}, so that prefill takes fewer steps.", chunk_size=_EFFICIENT_CHUNK_TOKENS)
    return _or_add_replica("Put what prompts have in common first, where the prefix cache finds it", window)


def for_host(window: Window) -> Advice:
    return _or_add_replica("Leave each worker a free core, and ask for fewer logprobs and grammars", window)


def for_links(config: ReplicaConfig) -> Advice:
    ending = "."
    if config.transport in _FALLBACK_TRANSPORTS:
        ending = ", or see what `gpuloom doctor` says about direct transfers."
    if config.tp_size > 1:
        text = f"Set {{}}, which sends far less{ending}"
        return _advise(text, gpu_strategy="layers", tensor_parallel_size="auto")
    text = f"Set {{}}, which takes the fewest devices{ending}"
    return _advise(text, gpu_strategy="compact", pipeline_parallel_size="auto")


def for_host_link(window: Window, device: int) -> Advice:
    config = window.config
    if window.prefill_fraction >= 0.5 and config.chunk_size < _OFFLOAD_CHUNK_TOKENS:
        text = "Set {}, since each chunk of a prompt fetches the experts again."
        return _advise(text, chunk_size=_OFFLOAD_CHUNK_TOKENS)
    return Advice(
        "Make room for more experts on the devices: lower `max_seq_len`, use a smaller quantization, or add "
        f"a device. Also check that device {device} is in a PCIe slot with all its lanes."
    )


def for_uneven_stage(config: ReplicaConfig, device: int) -> Advice:
    return _advise(
        f"See whether other work shares device {device}; else lower its entry in gpu_split until it takes "
        "fewer layers, or set {} if the links are fast.",
        tensor_parallel_size=config.tp_size * len(config.stage_devices),
        pipeline_parallel_size=1,
    )


def for_throttling(device: int, reasons: Sequence[str]) -> Advice:
    if "thermal" in reasons:
        remedy = "Improve the cooling of"
    elif "hardware" in reasons:
        remedy = "Check the power supply and the cooling of"
    else:
        remedy = "Raise the power limit (`nvidia-smi -pl`) of"
    return Advice(f"{remedy} device {device}, or leave it out of `gpus`.")


def for_hardware_limit(window: Window) -> Advice:
    config = window.config
    mode = _SMALLER_CACHE_MODES.get(config.cache_mode)
    if mode and config.on_gpu and window.cache_read_fraction >= 0.5:
        return _advise("Set {}, since most of what is read is cache, or add devices.", cache_mode=mode)
    return _add_replica("For more throughput,", config)


def with_place(advice: Advice, loaded_by_call: bool) -> Advice:
    """Adds where the settings go. An edit of the file can unload a model that a call loaded."""
    if not advice.settings:
        return advice
    place = "Make the change in this model's entry of the config."
    if loaded_by_call:
        place = (
            "This model's settings come from a load call, not from the config, so make the change on the "
            "status page, or in a load with `keep_settings`."
        )
    return Advice(f"{advice.text} {place}", advice.settings)


def _advise(text: str, **settings: int | str) -> Advice:
    """The settings take the place of `{}` in the text."""
    written = " and ".join(f"`{key}: {value}`" for key, value in settings.items())
    return Advice(text.format(written), settings)


def _within_memory(config: ReplicaConfig, batch: int) -> int:
    return min(batch, config.max_fitting_batch or batch)


def _add_replica(opening: str, config: ReplicaConfig) -> Advice:
    return _advise(f"{opening} add devices and set {{}}.", replicas=config.replicas + 1)


def _or_add_replica(remedy: str, window: Window) -> Advice:
    """Another replica helps only requests that overlap."""
    if max(window.peak_requests, window.requests) < 2:
        return Advice(f"{remedy}.")
    return _add_replica(f"{remedy}, or", window.config)


def _round_down(tokens: float) -> int:
    return int(tokens) // _CACHE_STEP_TOKENS * _CACHE_STEP_TOKENS
