"""Residual lanes in plain torch. It tests the Triton kernels, and serves on CPUs and older GPUs."""

from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

from backends.kernels.interface import LaneUpdate, Norm


class ReferenceLanes:
    def add_and_norm_lanes(self, lanes: Tensor, update: LaneUpdate | None, norm: Norm) -> Tensor:
        if update:
            add_to_lanes(lanes, update)
        return norm_lanes(lanes, norm).to(lanes.dtype)

    def mix_lanes(self, normed: Tensor, low_rank: Tensor, up: Tensor) -> Tensor:
        gates = linear(silu(low_rank / normed.shape[1]), up.to(normed.dtype)).sigmoid_()
        return gates.view_as(normed).mul_(normed).mean(1)


def add_to_lanes(lanes: Tensor, update: LaneUpdate) -> None:
    weights = update.logits.float().div(lanes.shape[1]).sigmoid_().to(lanes.dtype)
    lanes.addcmul_(update.values[:, None], weights[:, :, None], value=2)


def norm_lanes(lanes: Tensor, norm: Norm) -> Tensor:
    """Normalizes each lane of [tokens, lanes, hidden] by itself. The result is float32."""
    return rms_norm(lanes.float(), lanes.shape[2:], eps=norm.epsilon).mul_(norm.weight.view(lanes.shape[1:]))
