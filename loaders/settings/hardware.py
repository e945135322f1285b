"""The settings of the machine: virtual GPUs, worker timeouts and the transport between devices."""

import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from loaders.settings.values import AnyCase, Gibibytes, Seconds, Settings, Text

LinkRoute = Literal["auto", "nccl-shared-memory", "nccl-sockets", "host"]


class VirtualGpu(Settings):
    device: Text = Field(description="Where it runs: `cpu` or `cuda:N`.")
    memory_gib: Gibibytes = Field(gt=0, description="The memory that its worker may use.")

    @field_validator("device")
    @classmethod
    def _read_device(cls, device: str) -> str:
        match = re.fullmatch(r"cpu|cuda(?::\s*(\d{1,4}))?", device.lower())
        if match is None:
            raise ValueError("write cpu, or cuda:N with the number of a visible GPU")
        return "cpu" if match[0] == "cpu" else f"cuda:{int(match[1] or 0)}"


class HardwareSettings(Settings):
    virtual_gpus: tuple[VirtualGpu, ...] = Field(
        default=(),
        description="Devices that replace the real ones, to try out a multi-GPU plan. Each has a `device` "
        "(`cpu` or `cuda:N`) and a budget, `memory_gib`.",
    )
    load_timeout_s: Seconds = Field(
        default=300.0, gt=0, description="Seconds that a phase of loading may go without progress."
    )
    step_timeout_s: Seconds = Field(
        default=60.0, gt=0, description="Seconds that an engine step may go without progress."
    )
    link_route: Annotated[LinkRoute, AnyCase] = Field(
        default="auto",
        description="The first transport to try between GPUs: `auto`, `nccl-shared-memory`, `nccl-sockets` "
        "or `host`.",
    )
