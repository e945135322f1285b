"""Launches the kernels of multi-head latent attention (MLA)."""

import math

from torch import Tensor

from backends.kernels.batch import Batch
from backends.kernels.interface import FP8_MAX, Q4_STEP_PER_RMS, AttentionParams, KVCache, Norm, RopeTable
from backends.kernels.triton import mla, rope_and_cache
from backends.kernels.triton.attention_launch import PagedAttention, cache_pointers
from backends.kernels.triton.attention_tiles import latent_tiles
from backends.kernels.triton.hardware import next_power_of_two
from loaders.planner.plan import BLOCK_TOKENS


class TritonMla:
    num_sms: int
    shared_memory_bytes: int
    hopper: bool

    def norm_and_cache_latent(
        self,
        projected: Tensor,
        latent_norm: Norm,
        query_norm: Norm | None,
        rope: RopeTable,
        slot_mapping: Tensor,
        cache: KVCache,
    ) -> Tensor:
        latent_dim = len(latent_norm.weight)
        queries = projected[:, latent_dim + rope.rotary_dim :]
        if query_norm:
            queries = queries.new_empty(queries.shape)
        mla.norm_and_cache_latent[(len(projected),)](
            projected, projected.stride(0), latent_norm.weight, query_norm and query_norm.weight,
            rope.cos_sin, slot_mapping, cache.keys, cache.values, queries, latent_norm.epsilon, latent_dim,
            rope.rotary_dim, queries.shape[1], rope.cos_sin.shape[1], rope.interleaved,
            cache.format == "FP16", launch_pdl=self.hopper,
        )  # fmt: skip
        return queries

    def quantize_and_cache_latent(
        self, keys: Tensor, latents: Tensor, slot_mapping: Tensor, cache: KVCache
    ) -> None:
        """The two differ in size, so each takes a launch as the key of a single head."""
        halves = (keys, cache.keys, cache.key_scales), (latents, cache.values, cache.value_scales)
        for vectors, codes, scales in halves:
            size = vectors.shape[1]
            rope_and_cache.quantize_and_cache[(len(vectors), 1, 1)](
                vectors, vectors.stride(0), slot_mapping, codes, codes, scales, scales, 0, 1, size,
                BLOCK_TOKENS, 1, next_power_of_two(size // 2), cache.format, FP8_MAX, Q4_STEP_PER_RMS,
            )  # fmt: skip

    def latent_attention(
        self,
        rope_queries: Tensor,
        latent_queries: Tensor,
        cache: KVCache,
        batch: Batch,
        params: AttentionParams,
    ) -> Tensor:
        _, num_heads, latent_dim = latent_queries.shape
        output = latent_queries.new_empty(latent_queries.shape)
        tiles = latent_tiles(latent_queries, cache)
        head_tiles = math.ceil(num_heads / tiles.rows)
        attention = PagedAttention(self.num_sms, self.shared_memory_bytes, self.hopper)
        split = attention.split_decodes(output, batch, params, head_tiles, 1, tiles.tokens)
        with split as (plan, partials, lse):
            mla.latent_decode[(len(plan.items) * head_tiles,)](
                _strided(latent_queries), _strided(rope_queries), cache_pointers(cache), plan.items,
                plan.members, batch.device.block_tables, output, partials, lse, params.scale,
                num_heads, latent_dim, rope_queries.shape[2], BLOCK_TOKENS, tiles.rows, tiles.tokens,
                cache.format, num_warps=tiles.warps, num_stages=tiles.stages, launch_pdl=self.hopper,
            )  # fmt: skip
        return output


def _strided(queries: Tensor) -> tuple[Tensor, int, int]:
    return queries, queries.stride(0), queries.stride(1)
