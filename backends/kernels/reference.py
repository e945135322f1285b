"""The kernels in plain torch: the oracle for the Triton ones, and the path for CPUs and older cards."""

import torch
from torch import Tensor
from torch.nn.functional import gelu, scaled_dot_product_attention, silu

from backends.kernels import cpu as few_rows
from backends.kernels.batch import Batch
from backends.kernels.interface import FP8_MAX, Q4_STEP_PER_RMS, AttentionParams, KVCache, Norm, RopeTable
from loaders.models.spec import Activation, CacheFormat
from loaders.planner.memory import REFERENCE_SCORE_ELEMENTS, SAMPLER_CHUNK_ELEMENTS
from loaders.planner.plan import BLOCK_TOKENS, blocks_for


class ReferenceKernels:
    def add_and_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if few_rows.suits(hidden):
            return few_rows.add_and_norm(hidden, update, norm)
        if update is not None:
            hidden += update
        return _normed(hidden, norm).to(hidden.dtype)

    def rope_and_cache(
        self, heads: Tensor, norm: Norm | None, rotation: RopeTable, slots: Tensor, cache: KVCache
    ) -> None:
        if few_rows.suits(heads):
            few_rows.rope_and_cache(heads, norm, rotation, slots, cache)
            return
        kv_heads, pairs = cache.keys.shape[1], rotation.rotary_dim // 2
        turned = heads[:, :-kv_heads]
        if norm:
            turned.copy_(_normed(turned, norm))
        cosines, sines = (half[..., :pairs] for half in rotation.cos_sin[:, None].chunk(2, dim=2))
        first, second = turned[..., :pairs], turned[..., pairs : 2 * pairs]
        if rotation.interleaved:
            first, second = turned[..., 0 : 2 * pairs : 2], turned[..., 1 : 2 * pairs : 2]
        rotated_first = first * cosines - second * sines
        second.copy_(second * cosines + first * sines)
        first.copy_(rotated_first)
        if cache.format == "FP16":
            _store(heads[:, -2 * kv_heads :], slots, cache.keys, cache.values)

    def quantize_and_cache(self, heads: Tensor, slots: Tensor, cache: KVCache) -> None:
        assert cache.key_scales is not None and cache.value_scales is not None
        codes, scales = encode(heads[:, -2 * cache.keys.shape[1] :].float(), cache.format)
        _store(codes, slots, cache.keys, cache.values)
        _store(scales, slots, cache.key_scales, cache.value_scales)

    def paged_attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, attention: AttentionParams
    ) -> Tensor:
        if few_rows.suits_attention(queries, cache, batch, attention):
            return few_rows.paged_attention(queries, cache, batch, attention)
        output = torch.zeros_like(queries, memory_format=torch.contiguous_format)
        host = batch.host
        row_starts, page_starts = host.query_start_loc.tolist(), host.block_table_starts.tolist()
        for sequence, length in enumerate(host.seq_lens.tolist()):
            if length == 0:
                continue
            first_row, last_row = row_starts[sequence], row_starts[sequence + 1]
            pages = batch.device.block_tables[
                page_starts[sequence] : page_starts[sequence] + blocks_for(length)
            ]
            if attention.sliding_window:
                unseen = (
                    max(0, length - (last_row - first_row) + 1 - attention.sliding_window) // BLOCK_TOKENS
                )
                pages, length = pages[unseen:], length - unseen * BLOCK_TOKENS
            keys = _gather(cache.keys, cache.key_scales, cache.format, pages).to(queries.dtype)
            values = _gather(cache.values, cache.value_scales, cache.format, pages).to(queries.dtype)
            block_rows = max(1, REFERENCE_SCORE_ELEMENTS // (length * queries.shape[1]))
            for start in range(first_row, last_row, block_rows):
                stop = min(start + block_rows, last_row)
                seen = length - (last_row - stop)
                output[start:stop] = _attend_last(
                    queries[start:stop], keys[:, :seen], values[:, :seen], attention
                )
        return output

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return (silu(gate) if activation == "silu" else gelu(gate, approximate="tanh")).mul_(up)

    def sample(self, logits: Tensor, best: Tensor, settings: Tensor) -> Tensor:
        block_rows = max(1, SAMPLER_CHUNK_ELEMENTS // logits.shape[1])
        blocks = zip(*(torch.split(part, block_rows) for part in (logits, best, settings)), strict=True)
        return torch.cat([sample_by_sorting(*block) for block in blocks])


def encode(vectors: Tensor, cache_format: CacheFormat) -> tuple[Tensor, Tensor]:
    """Codes, and a scale for each vector along the last dimension."""
    largest = vectors.abs().amax(-1, keepdim=True).clamp(min=1e-18)
    if cache_format == "FP8":
        scales = largest / FP8_MAX
        return (vectors / scales).to(torch.float8_e4m3fn).view(torch.uint8), scales[..., 0]
    if cache_format == "Q8":
        scales = largest / 127
        return (vectors / scales + 128.5).floor().to(torch.uint8), scales[..., 0]
    energy = vectors.square().sum(-1, keepdim=True)
    step = torch.minimum(largest / 7.5, Q4_STEP_PER_RMS * (energy / vectors.shape[-1]).sqrt()).clamp(
        min=1e-20
    )
    codes = (vectors / step + 8).floor().clamp(0, 15)
    # The scale that keeps a vector's product with itself, where least squares would shrink every score.
    scales = energy[..., 0] / (vectors * (codes - 7.5)).sum(-1).clamp(min=1e-18)
    low, high = codes.to(torch.uint8).chunk(2, dim=-1)
    return low | high << 4, scales


def decode(codes: Tensor, scales: Tensor, cache_format: CacheFormat) -> Tensor:
    if cache_format == "FP8":
        levels = codes.view(torch.float8_e4m3fn).float()
    elif cache_format == "Q8":
        levels = codes.float().sub_(128)
    else:
        levels = torch.cat([codes & 15, codes >> 4], dim=-1).float().sub_(7.5)
    return levels.mul_(scales[..., None])


def _normed(values: Tensor, norm: Norm) -> Tensor:
    wide = values.float()
    if norm.centered:
        wide = wide - wide.mean(-1, keepdim=True)
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.epsilon)).mul_(norm.weight)


def _store(keys_then_values: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    real = slots >= 0
    pages, offsets = slots[real] // BLOCK_TOKENS, slots[real] % BLOCK_TOKENS
    keys[pages, :, offsets], values[pages, :, offsets] = keys_then_values[real].chunk(2, dim=1)


def _gather(cache: Tensor, scales: Tensor | None, cache_format: CacheFormat, pages: Tensor) -> Tensor:
    """[KV head, token, channel]"""

    def own(tensor: Tensor) -> Tensor:
        # Pages first: on a CPU, selecting from a transposed view copies the whole cache.
        return tensor.index_select(0, pages).transpose(0, 1).flatten(1, 2)

    return own(cache) if scales is None else decode(own(cache), own(scales), cache_format)


def _attend_last(queries: Tensor, keys: Tensor, values: Tensor, attention: AttentionParams) -> Tensor:
    """Attention for the last rows of a context."""
    rows, (kv_heads, length, _) = queries.shape[0], keys.shape
    # The heads that share a KV head pose as further rows of it, so keys and values are never repeated.
    grouped = torch.unflatten(queries, 1, (kv_heads, -1)).permute(1, 2, 0, 3)
    mask, window, cap = None, attention.sliding_window, attention.soft_cap
    if rows > 1 or window:
        mask = torch.ones(rows, length, dtype=torch.bool, device=keys.device).tril(length - rows)
        mask = (mask.triu(length - rows + 1 - window) if window else mask).repeat(grouped.shape[1], 1)
    grouped = grouped.flatten(1, 2)
    if cap:
        scores = (grouped @ keys.mT).float().mul_(attention.scale / cap).tanh_().mul_(cap)
        if mask is not None:
            scores.masked_fill_(~mask, -torch.inf)
        output = scores.softmax(2).to(values.dtype) @ values
    else:
        output = scaled_dot_product_attention(
            grouped[None], keys[None], values[None], mask, scale=attention.scale
        )[0]
    return torch.unflatten(output, 1, (-1, rows)).permute(2, 0, 1, 3).flatten(1, 2)


# The twin of the sampling kernel, on integer weights.
#
# Integer sums are exact in any order, so a seed gives the same token in any batch, and a token that was
# filtered out can never be reached by rounding.

_WEIGHT_SCALE = 2.0**40  # times 2**23 tokens still fits int64


def sample_by_sorting(logits: Tensor, best: Tensor, settings: Tensor) -> Tensor:
    temperature, top_k, top_p, min_p, uniform = settings.T[:, :, None]
    # Relative to the likeliest token, whose weight is exactly 1.
    weights = logits.to(torch.float32, copy=True)
    weights.sub_(weights.gather(1, best[:, None])).div_(temperature.clamp(min=1e-30)).exp_()
    floor = min_p
    if ((top_k < logits.shape[1]) | (top_p < 1)).any():
        floor = torch.maximum(floor, _filter_floor(weights, top_k.long(), top_p.double()))
    sums = _integer_sums(weights.masked_fill_(weights < floor, 0))
    totals = sums[:, -1:]
    targets = torch.minimum((uniform.double() * totals).long(), totals - 1)
    drawn = torch.searchsorted(sums, targets, right=True)
    return torch.where(temperature > 0, drawn, best[:, None])[:, 0]


def _filter_floor(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The least weight that top-k, and then top-p, let through."""
    ranked = weights.sort(dim=1, descending=True).values
    least = ranked.gather(1, top_k - 1)
    sums = _integer_sums(ranked.masked_fill_(ranked < least, 0))
    last_rank = torch.searchsorted(sums, (top_p * sums[:, -1:]).ceil().long())
    return torch.where(top_p < 1, ranked.gather(1, torch.minimum(last_rank, top_k - 1)), least)


def _integer_sums(weights: Tensor) -> Tensor:
    return (weights * _WEIGHT_SCALE).long().cumsum_(dim=1)
