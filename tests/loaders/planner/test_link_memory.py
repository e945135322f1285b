"""NCCL's memory, which depends on the transport."""

import pytest
from msgspec.structs import replace

from loaders.devices.device import MIB
from loaders.planner.memory import outside_torch_bytes
from loaders.planner.planner import make_plan
from tests.support.planning import model, placed, request_for

LIBRARY_MIB = 288


@pytest.mark.parametrize(
    ("machine", "strategy", "route", "buffers_mib"),
    [
        ("4xA10G", "tensor", "auto", 64),
        ("4xV100", "tensor", "auto", 144),
        ("8xA100", "tensor", "auto", 288),
        ("2xH100", "tensor", "auto", 288),
        ("8xH100", "tensor", "auto", 288 + 256),
        ("8xB200", "tensor", "auto", 384 + 384),
        ("3xH100", "layers", "auto", 2 * 288),
        ("8xH100", "tensor", "nccl-shared-memory", 64),
        ("8xH100", "tensor", "nccl-sockets", 64),
    ],
)
def test_buffers_follow_the_transport(machine, strategy, route, buffers_mib):
    plan = placed(machine, model("8B", gpu_strategy=strategy))
    (replica,) = plan.replicas
    second = replica.shards[1]
    with_nccl, without = (
        outside_torch_bytes(plan.spec, second.shard, second.device, replica.tp_size, own)
        for own in (route, "host")
    )
    assert with_nccl - without == (LIBRARY_MIB + buffers_mib) * MIB


def test_the_plan_uses_the_configured_route():
    request = request_for("8xH100", model("104B", gpu_strategy="tensor"))
    direct, sockets = (
        make_plan(replace(request, link_route=route)).replicas[0].shards[0]
        for route in ("auto", "nccl-sockets")
    )
    assert direct.overhead_bytes - sockets.overhead_bytes == (544 - 64) * MIB
