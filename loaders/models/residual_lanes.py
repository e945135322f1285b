"""Qwen4's gated residual, a kind of hyper-connection: the residual stream has several lanes.

Each lane begins as the token's embedding. A sublayer reads a gated mean of the normalized lanes, in place of
a norm, and its output is added to every lane with a weight of that lane's own.
"""

from math import lcm

import msgspec

from loaders.models.shard import Span
from loaders.models.weights import Linear, Part, Vector, Weights

_ROW_ALIGNMENT = 8  # The fast matrix products need outputs that are a multiple of 16 bytes wide.


class ResidualLanes(msgspec.Struct, frozen=True):
    """Every shard of a stage holds all lanes and their weights, so they add no all-reduce."""

    count: int
    rank: int  # of the two matrices that compute the gates
    fused_on_disk: bool = False  # an MTP head's two projections are the halves of one fc

    def layer_weights(self, hidden_size: int) -> Weights:
        mixer = self._weights("pre_mixer_norm", "attn_hyper_connection", hidden_size, injects=True)
        return mixer | self._weights("pre_ffn_norm", "mlp_hyper_connection", hidden_size, injects=True)

    def final_weights(self, prefix: str, hidden_size: int) -> Weights:
        return self._weights("norm", f"{prefix}hyper_connection_mixer", hidden_size, injects=False)

    def mtp_weights(self, hidden_size: int) -> Weights:
        """One matrix projects the embedding, and another each lane of the hidden state."""
        weights: Weights = {"hidden_norm": Vector.norm("pre_fc_norm_hidden", self.count * hidden_size)}
        for half, (role, module) in enumerate((("embedding_fc", "fc_embedding"), ("fc", "fc_hidden"))):
            part = Part.whole("fc" if self.fused_on_disk else module, hidden_size)._replace(sensitive=True)
            weights[role] = Linear.of(hidden_size, part)
            if self.fused_on_disk:
                weights[role] = Linear((part,), Span(half, half + 1).times(hidden_size), 2 * hidden_size)
        return weights

    def scratch_width(self, hidden_size: int) -> int:
        """The activations of a token beside its lanes: their normalized copy, and their gates."""
        return 2 * (self.count * hidden_size + self.rank)

    def _weights(self, role: str, module: str, hidden_size: int, injects: bool) -> Weights:
        """The rows that weigh the output follow those of the first matrix, and repeat as padding."""
        width, parts = self.count * hidden_size, [Part.whole(f"{module}.input_mix_weight_down", self.rank)]
        if injects:
            copies = lcm(self.count, _ROW_ALIGNMENT) // self.count
            parts.append(Part(f"{module}.block_inject_weight", self.count, (Span(0, self.count),) * copies))
        up = Part.whole(f"{module}.input_mix_weight_up", width)
        return {
            role: Vector.norm(f"{module}.hc_norm", width),
            f"{role}_down": Linear.of(width, *parts, stays_packed=False),
            f"{role}_up": Linear.of(self.rank, up, stays_packed=False),
        }
