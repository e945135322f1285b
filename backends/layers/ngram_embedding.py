"""The n-gram embedding, which adds rows of a table in host memory to the residual lanes.

The device hashes the tokens and fetches the rows itself, so a decode step does not wait for the host.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from backends.kernels.interface import NgramHash, NgramParams, RecurrentCache
from backends.layers.context import ForwardContext
from backends.layers.embedding import Embedding
from backends.quantization.packed import Matrix


@dataclass(frozen=True, kw_only=True)
class NgramEmbedding:
    hash: NgramHash
    table: Embedding
    projection: Matrix  # a key for each lane, and then one value
    params: NgramParams

    def forward(self, hidden: Tensor, cache: RecurrentCache, context: ForwardContext) -> None:
        """Adds to `hidden`, [tokens, lanes * hidden_size], in place."""
        kernels, ops, batch = context.kernels, context.ops, context.batch
        row_ids = kernels.hash_ngrams(self.hash, cache.state.flatten(1).view(torch.int32), batch)
        rows = self.table.forward(row_ids.flatten(), ops, context.tp_group)
        projected = ops.linear(rows.view(len(hidden), -1), self.projection)
        del rows
        lanes = hidden.view(len(hidden), -1, projected.shape[1] - hidden.shape[1])
        kernels.add_ngram_values(lanes, projected, self.params, cache.conv, batch)
