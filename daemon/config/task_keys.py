"""Which of a model's keys apply to its task.

Every model inherits from `model:`, whose keys are mostly written for language models. So a value counts as
the model's own only if it differs from that section's, and only an own value that has no effect is a warning.
"""

from typing import NamedTuple

from daemon.config.models import NAME_KEYS, given_values, value_of
from daemon.config.schema import Config
from loaders.planner.explain.phrases import format_list
from loaders.settings.model import SERVER_WIDE_KEYS, TASK_NOUNS, ModelSettings, Task

_KEYS_OF_EVERY_TASK = {
    *(*NAME_KEYS, *SERVER_WIDE_KEYS, "model_dir", "draft_model_dir", "lora_dir", "load", "idle_unload_s"),
    *("gpus", "gpu_split", "autosplit_reserve", "gpu_memory_utilization"),
}
_DEVICE_KEY = "encoder_device"
_OWN_ENCODER_KEYS = ("dtype", "max_seq_len")  # They change an encoder's results, so it does not inherit them.


class TaskSettings(NamedTuple):
    settings: ModelSettings  # without the keys that have no effect
    warnings: tuple[str, ...] = ()  # about the model's own keys
    notes: tuple[str, ...] = ()  # about inherited keys, for the plan


def settings_for_task(settings: ModelSettings, task: Task, config: Config) -> TaskSettings:
    defaults = ModelSettings()
    parent = defaults if config.model.served_id == settings.served_id else config.model
    values = {key: value for key, value in given_values(settings).items() if value != value_of(defaults, key)}
    own = {key for key, value in values.items() if value != value_of(parent, key)}
    if task == "generate":
        # The `model:` section may hold the key for the entries of `models:`.
        is_unused = _DEVICE_KEY in own and not (parent is defaults and config.has_models_list)
        return TaskSettings(settings, _warnings(settings, task, [_DEVICE_KEY] if is_unused else []))
    used = {*_KEYS_OF_EVERY_TASK, _DEVICE_KEY, *own.intersection(_OWN_ENCODER_KEYS)}
    unused = [key for key in values if key not in used]
    inherited = [key for key in unused if key not in own]
    return TaskSettings(
        defaults.model_copy(update={key: value for key, value in settings if key in used}),
        _warnings(settings, task, [key for key in unused if key in own]),
        (f"It does not inherit {format_list(inherited)} from the model section.",) if inherited else (),
    )


def _warnings(settings: ModelSettings, task: Task, ignored: list[str]) -> tuple[str, ...]:
    return tuple(
        f"{key} is ignored for {settings.served_id}, which is {TASK_NOUNS[task]}." for key in ignored
    )
