"""Mamba2 in plain torch. It tests the Triton kernels, and serves on CPUs and older GPUs.

In the terms of `recurrent.py`, its C is the query, B the key and x the value, and a group is a key head. With
the time step dt, a token's update is dt * v, and its log_decay is dt * A.
"""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import silu, softplus

from backends.kernels.batch import Batch
from backends.kernels.interface import Mamba2Params, RecurrentCache
from backends.kernels.recurrent import Recurrence, RuleInputs, per_value_head


def mamba2(projected: Tensor, params: Mamba2Params, cache: RecurrentCache, batch: Batch) -> Tensor:
    return _Mamba2(cache, params.conv_weight, params.conv_bias, params).run(projected, batch)


@dataclass(frozen=True)
class _Mamba2(Recurrence):
    params: Mamba2Params

    def rule_inputs(self, query_key: Tensor, values: Tensor, rest: Tensor) -> RuleInputs:
        queries, keys = per_value_head(query_key, len(values))
        dt = softplus(rest[:, : len(values)].float() + self.params.dt_bias)
        log_decay = -self.params.a_log.exp() * dt
        return RuleInputs(queries, keys, values, dt.T[..., None], log_decay.T[..., None])

    def token_update(self, inputs: RuleInputs, state: Tensor) -> Tensor:
        return inputs.strength * inputs.values

    def chunk_updates(self, inputs: RuleInputs, state: Tensor, decay: Tensor, from_start: Tensor) -> Tensor:
        return inputs.strength * inputs.values

    def gated_norm(self, results: Tensor, values: Tensor, gates: Tensor) -> Tensor:
        """The gate comes before the norm, which spans the heads of a group."""
        (num_heads, num_tokens, value_dim), norm = results.shape, self.params.norm
        results.addcmul_(self.params.skip[:, None, None], values).mul_(silu(gates, inplace=True))
        groups = results.view(len(norm.weight), -1, num_tokens, value_dim)
        groups *= groups.square().mean((1, 3), keepdim=True).add_(norm.epsilon).rsqrt_()
        return results.mul_(norm.weight.view(num_heads, 1, value_dim))
