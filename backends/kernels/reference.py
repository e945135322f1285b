"""The reference kernels in plain torch. They test the Triton kernels, and serve on CPUs and older GPUs."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad, scaled_dot_product_attention, silu, softplus

from backends.kernels import cpu, delta_net, mamba2
from backends.kernels.batch import Batch
from backends.kernels.indexer import ReferenceIndexer
from backends.kernels.interface import (
    FP8_MAX,
    FP8_MIN_AMAX,
    Q4_STEP_PER_RMS,
    AttentionParams,
    DeltaNetParams,
    Fp8Activations,
    KVCache,
    Mamba2Params,
    Norm,
    RecurrentCache,
    RopeTable,
    Selection,
)
from backends.kernels.ngrams import ReferenceNgrams
from backends.kernels.residual_lanes import ReferenceLanes
from backends.kernels.sampling import ReferenceSampling
from loaders.models.ffn import Activation
from loaders.models.mixers import GateFunction
from loaders.models.spec import CacheFormat
from loaders.planner.matrix_memory import TILE_COLUMNS
from loaders.planner.memory import REFERENCE_SCORE_ELEMENTS
from loaders.planner.plan import BLOCK_TOKENS, blocks_for


class ReferenceKernels(ReferenceSampling, ReferenceLanes, ReferenceNgrams, ReferenceIndexer):
    def add_and_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if cpu.applies(hidden):
            return cpu.add_and_norm(hidden, update, norm)
        if update is not None:
            hidden += update
        return _normalize(hidden, norm).to(hidden.dtype)

    def add_and_norm_fp8(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Fp8Activations:
        return quantize_activations(self.add_and_norm(hidden, update, norm))

    def rope_and_cache(
        self, qkv: Tensor, norm: Norm | None, rope: RopeTable, slot_mapping: Tensor, cache: KVCache | None
    ) -> None:
        if cpu.applies(qkv) and not (norm and norm.mean_squares is not None):
            cpu.rope_and_cache(qkv, norm, rope, slot_mapping, cache)
            return
        num_kv_heads, pairs = cache.keys.shape[1] if cache else 0, rope.rotary_dim // 2
        num_heads = qkv.shape[1] - 2 * num_kv_heads
        query_key, values = qkv[:, : num_heads + num_kv_heads], qkv[:, num_heads + num_kv_heads :]
        if norm and norm.mean_squares is not None:
            is_key = torch.arange(query_key.shape[1], device=qkv.device) >= num_heads
            inv_rms = torch.rsqrt(norm.mean_squares + norm.epsilon)[:, is_key.long(), None]
            query_key.copy_(query_key * inv_rms * norm.weight)
        elif norm:
            query_key.copy_(_normalize(query_key, norm))
            if norm.includes_values:
                values.mul_(torch.rsqrt(values.float().square().mean(-1, keepdim=True) + norm.epsilon))
        cos, sin = (half[..., :pairs] for half in rope.cos_sin[:, None].chunk(2, dim=2))
        first, second = query_key[..., :pairs], query_key[..., pairs : 2 * pairs]
        if rope.interleaved:
            first, second = query_key[..., 0 : 2 * pairs : 2], query_key[..., 1 : 2 * pairs : 2]
        rotated_first = first * cos - second * sin
        second.copy_(second * cos + first * sin)
        first.copy_(rotated_first)
        if rope.query_scales is not None:
            qkv[:, :num_heads].mul_(rope.query_scales[:, None, None])
        if cache and cache.format == "FP16":
            _store(qkv[:, num_heads:].chunk(2, dim=1), slot_mapping, cache.keys, cache.values)

    def quantize_and_cache(self, qkv: Tensor, slot_mapping: Tensor, cache: KVCache) -> None:
        assert cache.key_scales is not None and cache.value_scales is not None
        codes, scales = quantize_kv(qkv[:, -2 * cache.keys.shape[1] :].float(), cache.format)
        _store(codes.chunk(2, dim=1), slot_mapping, cache.keys, cache.values)
        _store(scales.chunk(2, dim=1), slot_mapping, cache.key_scales, cache.value_scales)

    def paged_attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, params: AttentionParams
    ) -> Tensor:
        assert not (params.first_position and batch.step.max_prefill_len)
        if cpu.applies_to_attention(queries, cache, batch, params):
            return cpu.paged_attention(queries, cache, batch, params)
        output = torch.zeros_like(queries, memory_format=torch.contiguous_format)
        host = batch.host
        query_start_loc, table_starts = host.query_start_loc.tolist(), host.block_table_starts.tolist()
        for seq, seq_len in enumerate(host.seq_lens.tolist()):
            first, end, table = query_start_loc[seq], query_start_loc[seq + 1], table_starts[seq]
            first_key = cpu.first_visible(seq_len - (end - first), params)
            if first_key >= seq_len:
                continue
            skipped = first_key // BLOCK_TOKENS
            blocks = batch.device.block_tables[table + skipped : table + blocks_for(seq_len)]
            keys, values = gather_kv(cache, blocks, queries.dtype)
            chunk_size = max(1, REFERENCE_SCORE_ELEMENTS // ((seq_len - first_key) * queries.shape[1]))
            for start in range(first, end, chunk_size):
                chunk = slice(start, min(start + chunk_size, end))
                lookahead = None if params.lookahead is None else params.lookahead[chunk]
                stop = seq_len - (end - chunk.stop) + (0 if lookahead is None else int(lookahead[-1]))
                bounds = cpu.first_visible(seq_len - (end - start), params), stop
                visible = slice(*(position - skipped * BLOCK_TOKENS for position in bounds))
                own_params = params._replace(lookahead=lookahead)
                output[chunk] = _attend(queries[chunk], keys[:, visible], values[:, visible], own_params)
        return output

    def norm_and_cache_latent(
        self,
        projected: Tensor,
        latent_norm: Norm,
        query_norm: Norm | None,
        rope: RopeTable,
        slot_mapping: Tensor,
        cache: KVCache,
    ) -> Tensor:
        size = len(latent_norm.weight)
        latents, keys, queries = projected.tensor_split((size, size + rope.rotary_dim), 1)
        latents.copy_(_normalize(latents, latent_norm))
        self.rope_and_cache(keys[:, None], None, rope._replace(query_scales=None), slot_mapping, None)
        if cache.format == "FP16":
            _store((keys[:, None], latents[:, None]), slot_mapping, cache.keys, cache.values)
        return _normalize(queries, query_norm).to(queries.dtype) if query_norm else queries

    def quantize_and_cache_latent(
        self, keys: Tensor, latents: Tensor, slot_mapping: Tensor, cache: KVCache
    ) -> None:
        assert cache.key_scales is not None and cache.value_scales is not None
        codes, scales = zip(
            *(quantize_kv(each[:, None].float(), cache.format) for each in (keys, latents)), strict=True
        )
        _store(codes, slot_mapping, cache.keys, cache.values)
        _store(scales, slot_mapping, cache.key_scales, cache.value_scales)

    def latent_attention(
        self,
        rope_queries: Tensor,
        latent_queries: Tensor,
        cache: KVCache,
        batch: Batch,
        params: AttentionParams,
    ) -> Tensor:
        output, host = latent_queries.new_zeros(latent_queries.shape), batch.host
        for seq, seq_len in enumerate(host.seq_lens[: len(output)].tolist()):
            blocks = batch.device.block_tables[host.block_table_starts[seq] :][: blocks_for(seq_len)]
            keys, latents = (
                half[0, params.first_position : seq_len] for half in gather_kv(cache, blocks, output.dtype)
            )
            scores = (rope_queries[seq] @ keys.T).float() + latent_queries[seq] @ latents.T
            output[seq] = scores.mul_(params.scale).softmax(1).to(output.dtype) @ latents
        return output

    def weighted_squares(self, qkv: Tensor, head_weights: Tensor) -> Tensor:
        return qkv.float().square().sum(2) @ head_weights

    def gate_output(self, values: Tensor, gates: Tensor, function: GateFunction) -> Tensor:
        factors = gates.sigmoid() if function == "sigmoid" else softplus(gates)
        torch.unflatten(values, 1, (gates.shape[1], -1)).mul_(factors[..., None])
        return values

    def gated_delta_net(
        self, projected: Tensor, params: DeltaNetParams, cache: RecurrentCache, batch: Batch
    ) -> Tensor:
        return delta_net.gated_delta_net(projected, params, cache, batch)

    def mamba2(self, projected: Tensor, params: Mamba2Params, cache: RecurrentCache, batch: Batch) -> Tensor:
        return mamba2.mamba2(projected, params, cache, batch)

    def sparse_attention(self, queries: Tensor, cache: KVCache, selection: Selection, scale: float) -> Tensor:
        output, (tables, ranges, size) = queries.new_zeros(queries.shape), selection
        heads = torch.arange(cache.keys.shape[1], device=tables.device)[:, None]
        positions = torch.arange(tables.shape[1] * size, device=tables.device)
        for token, (start, stop) in enumerate(ranges.tolist()):
            if start < stop:
                own = positions[start:stop]
                rows = tables[token, own // size] * size + own % size + heads * BLOCK_TOKENS
                keys = _rows(cache.keys, cache.key_scales, cache.format, rows).to(queries.dtype)
                values = _rows(cache.values, cache.value_scales, cache.format, rows).to(queries.dtype)
                output[token] = _attend(queries[token, None], keys, values, AttentionParams(scale))[0]
        return output

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        if activation == "relu2":
            return gate_up.relu().square_()
        gate, up = gate_up.chunk(2, dim=1)
        if activation == "clamped_swiglu":
            gate = gate.clamp(max=7)
            return gate.mul_((1.702 * gate).sigmoid_()).mul_(up.clamp(-7, 7).add_(1))
        return (silu(gate) if activation == "silu" else gelu(gate, approximate="tanh")).mul_(up)

    def act_and_mul_fp8(self, gate_up: Tensor, activation: Activation) -> Fp8Activations:
        return quantize_activations(self.act_and_mul(gate_up, activation))


def quantize_activations(inputs: Tensor) -> Fp8Activations:
    values = pad(inputs.float(), (0, -inputs.shape[1] % TILE_COLUMNS))
    amax = values.abs().amax(1).clamp_(min=FP8_MIN_AMAX)
    codes = (values * (amax.new_tensor(FP8_MAX) / amax[:, None])).to(torch.float8_e4m3fn)
    return Fp8Activations(codes, amax / FP8_MAX, inputs.dtype)


def quantize_kv(vectors: Tensor, cache_format: CacheFormat) -> tuple[Tensor, Tensor]:
    """Returns codes, and one scale for each vector along the last dimension."""
    amax = vectors.abs().amax(-1, keepdim=True).clamp(min=1e-18)
    if cache_format == "FP8":
        scales = amax / FP8_MAX
        return (vectors / scales).to(torch.float8_e4m3fn).view(torch.uint8), scales[..., 0]
    if cache_format == "Q8":
        scales = amax / 127
        return (vectors / scales + 128.5).floor().to(torch.uint8), scales[..., 0]
    sum_squares = vectors.square().sum(-1, keepdim=True)
    rms = (sum_squares / vectors.shape[-1]).sqrt()
    step = torch.minimum(amax / 7.5, Q4_STEP_PER_RMS * rms).clamp(min=1e-20)
    codes = (vectors / step + 8).floor().clamp(0, 15)
    # This scale preserves a vector's dot product with itself. Least squares would shrink every score.
    scales = sum_squares[..., 0] / (vectors * (codes - 7.5)).sum(-1).clamp(min=1e-18)
    low, high = codes.to(torch.uint8).chunk(2, dim=-1)
    return low | high << 4, scales


def dequantize_kv(codes: Tensor, scales: Tensor, cache_format: CacheFormat) -> Tensor:
    if cache_format == "FP8":
        unscaled = codes.view(torch.float8_e4m3fn).float()
    elif cache_format == "Q8":
        unscaled = codes.float().sub_(128)
    else:
        unscaled = torch.cat([codes & 15, codes >> 4], dim=-1).float().sub_(7.5)
    return unscaled.mul_(scales[..., None])


def _normalize(values: Tensor, norm: Norm) -> Tensor:
    x = values.float()
    if norm.centered:
        x = x - x.mean(-1, keepdim=True)
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon)).mul_(norm.weight)


def _store(kv: Sequence[Tensor], slot_mapping: Tensor, keys: Tensor, values: Tensor) -> None:
    is_real = slot_mapping >= 0
    blocks, offsets = slot_mapping[is_real] // BLOCK_TOKENS, slot_mapping[is_real] % BLOCK_TOKENS
    keys[blocks, :, offsets], values[blocks, :, offsets] = (half[is_real] for half in kv)


def gather_kv(cache: KVCache, blocks: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the keys and values in these blocks, each as [KV head, token, head_dim]."""
    keys = _gather(cache.keys, cache.key_scales, cache.format, blocks).to(dtype)
    return keys, _gather(cache.values, cache.value_scales, cache.format, blocks).to(dtype)


def _gather(cache: Tensor, scales: Tensor | None, cache_format: CacheFormat, blocks: Tensor) -> Tensor:
    def select(tensor: Tensor) -> Tensor:
        # Select before transposing: on a CPU, selecting from a transposed view copies the whole cache.
        return tensor.index_select(0, blocks).transpose(0, 1).flatten(1, 2)

    return select(cache) if scales is None else dequantize_kv(select(cache), select(scales), cache_format)


def _rows(cache: Tensor, scales: Tensor | None, cache_format: CacheFormat, rows: Tensor) -> Tensor:
    """Returns keys or values by their indices among those of all blocks and KV heads."""
    codes = cache.flatten(0, 2)[rows]
    return codes if scales is None else dequantize_kv(codes, scales.flatten()[rows], cache_format)


def _visible_keys(query_len: int, num_keys: int, params: AttentionParams, device: torch.device) -> Tensor:
    keys = torch.arange(num_keys, device=device)
    positions = last_visible = keys[num_keys - query_len :, None]
    if params.lookahead is not None:
        positions = positions - params.lookahead[-1]
        last_visible = positions + params.lookahead[:, None]
    mask = keys <= last_visible
    return mask & (keys > positions - params.sliding_window) if params.sliding_window else mask


def _attend(queries: Tensor, keys: Tensor, values: Tensor, params: AttentionParams) -> Tensor:
    """Causal attention for queries that are the last tokens of the context, but for the last one's lookahead.

    The keys must begin inside the first query's window.
    """
    query_len, (num_kv_heads, seq_len, _) = queries.shape[0], keys.shape
    # Query heads that share a KV head are treated as more queries, so keys and values are never repeated.
    grouped = torch.unflatten(queries, 1, (num_kv_heads, -1)).permute(1, 2, 0, 3)
    mask, cap = None, params.soft_cap
    if query_len > 1:
        mask = _visible_keys(query_len, seq_len, params, keys.device).repeat(grouped.shape[1], 1)
    grouped = grouped.flatten(1, 2)
    if cap or params.sinks is not None:
        scores = (grouped @ keys.mT).float().mul_(params.scale)
        if cap:
            scores.div_(cap).tanh_().mul_(cap)
        if mask is not None:
            scores.masked_fill_(~mask, -torch.inf)
        output = scores.softmax(2).to(values.dtype) @ values
        if params.sinks is not None:
            sinks = params.sinks.repeat_interleave(query_len).view(num_kv_heads, -1, 1)
            output *= (scores.logsumexp(2, keepdim=True) - sinks).sigmoid_()  # the keys' share of the softmax
    else:
        output = scaled_dot_product_attention(
            grouped[None], keys[None], values[None], mask, scale=params.scale
        )[0]
    return torch.unflatten(output, 1, (-1, query_len)).permute(2, 0, 1, 3).flatten(1, 2)
