"""Gated DeltaNet in plain torch. It tests the Triton kernels, and serves on CPUs and older GPUs.

In the terms of `recurrent.py`, queries and keys have unit length, and a token's update is beta * (v - k @ S).
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from backends.kernels.batch import Batch
from backends.kernels.interface import DeltaNetParams, RecurrentCache
from backends.kernels.recurrent import Recurrence, RuleInputs, per_value_head

L2_NORM_EPSILON = 1e-6


def gated_delta_net(projected: Tensor, params: DeltaNetParams, cache: RecurrentCache, batch: Batch) -> Tensor:
    return _DeltaRule(cache, params.conv_weight, None, params).run(projected, batch)


@dataclass(frozen=True)
class _DeltaRule(Recurrence):
    params: DeltaNetParams

    def rule_inputs(self, query_key: Tensor, values: Tensor, rest: Tensor) -> RuleInputs:
        query_key *= query_key.square().sum(2, keepdim=True).add_(L2_NORM_EPSILON).rsqrt_()
        queries, keys = per_value_head(query_key, len(values))
        b, a = rest[:, : 2 * len(values)].float().chunk(2, 1)
        log_decay = -self.params.a_log.exp() * softplus(a + self.params.dt_bias)
        return RuleInputs(queries, keys, values, b.sigmoid().T[..., None], log_decay.T[..., None])

    def token_update(self, inputs: RuleInputs, state: Tensor) -> Tensor:
        return inputs.strength * (inputs.values - inputs.keys @ state)

    def chunk_updates(self, inputs: RuleInputs, state: Tensor, decay: Tensor, from_start: Tensor) -> Tensor:
        """An update depends on the earlier ones, so they form a triangular system."""
        _, keys, values, beta, _ = inputs
        residuals = values.addcmul(from_start, keys @ state, value=-1).mul_(beta)
        system = (keys @ keys.mT).mul_(decay).mul_(beta)
        updates: Tensor = torch.linalg.solve_triangular(system, residuals, upper=False, unitriangular=True)
        return updates

    def gated_norm(self, results: Tensor, values: Tensor, gates: Tensor) -> Tensor:
        norm, key_dim = self.params.norm, self.cache.state.shape[2]
        results *= key_dim**-0.5
        results *= results.square().mean(2, keepdim=True).add_(norm.epsilon).rsqrt_()
        gates = gates.sigmoid_() if self.params.sigmoid_gate else silu(gates, inplace=True)
        return results.mul_(norm.weight).mul_(gates)
