"""Placing the embedding model, which takes its bytes before the language models take theirs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from loaders.devices.device import Device
from loaders.planner.budget import default_reserve_bytes
from loaders.planner.explain.phrases import format_bytes
from loaders.planner.plan import HOST_INDEX, EmbeddingPlan, device_identity
from loaders.settings.model import EmbeddingSettings

# The planner is not told how much memory the host has beside its GPUs.
_HOST = Device(index=HOST_INDEX, kind="cpu", name="CPU", total_bytes=0, free_bytes=0)


class Embedding(Protocol):
    """What the planner needs to know of an embedding model."""

    @property
    def id(self) -> str: ...

    @property
    def settings(self) -> EmbeddingSettings: ...

    @property
    def weights_bytes(self) -> int: ...

    def planned_bytes(self, device: Device) -> int: ...


class EmbeddingToPlan(NamedTuple):
    model: Embedding
    wanted: str  # as embeddings_device
    standing: EmbeddingPlan | None  # how it runs now, if it is to stay on that device


class Seat(NamedTuple):
    """Where the embedding model goes, or why it goes nowhere."""

    plan: EmbeddingPlan | None = None
    is_new: bool = False  # the language models on its device have yet to make room
    problem: str | None = None

    def bytes_on(self, device: Device) -> int:
        return self.plan.bytes_on(device) if self.plan else 0

    @property
    def newly_taken(self) -> set[int]:
        return {self.plan.device.index} if self.plan and self.is_new else set()


NO_SEAT = Seat()


def seat_embedding(
    embedding: EmbeddingToPlan | None, devices: Sequence[Device], claimed_bytes: Mapping[int, int]
) -> Seat:
    """On the device that has the most room beside `claimed_bytes`, which goes by device index."""
    if embedding is None:
        return NO_SEAT
    model, wanted, standing = embedding
    gpus = [device for device in devices if device.kind == "cuda" or device.virtual]
    if wanted == "cuda" and not gpus:
        return Seat(problem=f"{model.id} cannot be placed: embeddings_device is cuda, and no GPU is visible.")
    choices = gpus if gpus and wanted != "cpu" else [each for each in devices if each not in gpus] or [_HOST]
    kept = [
        device
        for device in choices
        if standing and device_identity(device) == device_identity(standing.device)
    ]
    # Of equals it takes the last, since language models begin with the first.
    device = max(
        reversed(kept or choices), key=lambda each: _room_bytes(each) - claimed_bytes.get(each.index, 0)
    )
    plan = EmbeddingPlan(model.id, device, model.planned_bytes(device), model.weights_bytes)
    is_new = not (kept and standing and plan.planned_bytes <= standing.planned_bytes)
    missing_bytes = plan.planned_bytes - _room_bytes(device)
    if is_new and device is not _HOST and missing_bytes > 0:
        return Seat(
            problem=f"{model.id} is {format_bytes(missing_bytes)} short. It takes {format_bytes(plan.planned_bytes)}, "
            f"and {device.label} has {format_bytes(_room_bytes(device))} to give."
        )
    return Seat(plan, is_new)


def _room_bytes(device: Device) -> int:
    return max(0, device.free_bytes - default_reserve_bytes(device))
