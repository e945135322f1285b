"""Shows a target in the registry, where requests and the status read it."""

import time
from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from backends.serving.entry import PendingChange
from backends.serving.registry import ModelRegistry
from daemon.reconciler.target import TargetState
from loaders.devices.device import DeviceError
from loaders.planner.budget import DeviceBudget, device_budgets
from loaders.planner.plan import DevicePlan


def publish(target: TargetState, claimed: Collection[str], registry: ModelRegistry) -> None:
    """The `claimed` keys keep their entries while they leave, and their transitions set their state."""
    desired, models = target.desired, target.desired.all_models
    tasks = {key: desired.task_of(key) for key in models}
    if leaving := [entry for key, entry in registry.all_entries().items() if key in {*claimed} - {*models}]:
        # The first encoder of a task is its default, so the target's encoders go before those that leave.
        in_order = (entry for entry in registry.entries() if entry.key in models or entry in leaving)
        models = {entry.key: entry.settings for entry in in_order} | models
        models |= {entry.key: entry.settings for entry in leaving}
    registry.set_models(models, tasks)
    registry.devices, registry.host = _with_idle_budgets(target), target.plan.host
    for key, entry in registry.all_entries().items():
        entry.loaded_by_call = desired.is_loaded_by_call(key)
        if key in claimed:
            continue
        entry.versions = [version for version in entry.versions if version.replicas]
        if launch_spec := target.launch_specs.get(key):
            for version in entry.versions:
                version.launch_spec = launch_spec
            if entry.deferred:
                entry.last_used_s = time.monotonic()
        entry.change = PendingChange.LOADING if key in desired.awaited else PendingChange.NONE
        entry.deferred, entry.load_error = key in desired.deferred, desired.failures.get(key)


def _with_idle_budgets(target: TargetState) -> tuple[DevicePlan, ...]:
    """A plan has no budget for a device that no running model may use. This adds what a load would get."""
    devices = [entry.device for entry in target.plan.devices]
    budgets: list[DeviceBudget] = []
    for settings in target.desired.models.values() or [target.desired.loaded.config.model]:
        with suppress(DeviceError):  # Its load reports that.
            budgets += device_budgets(settings, devices)
    return tuple(
        replace(
            entry, budget_bytes=max((own.bytes for own in budgets if own.device == entry.device), default=0)
        )
        if not entry.budget_bytes
        else entry
        for entry in target.plan.devices
    )
