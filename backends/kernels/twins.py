"""The kernels in plain torch: the oracle for the Triton ones, and the path for CPUs and older cards."""

import torch
from torch import Tensor
from torch.nn.functional import gelu, scaled_dot_product_attention, silu

from backends.kernels import few_rows
from backends.kernels.interface import FP8_MAX, Q4_STEP_PER_RMS, Attention, Norm, Rotation
from backends.kernels.sorting_sampler import sample_by_sorting
from backends.model.batch import Batch
from backends.model.cache import LayerCache
from loaders.model.architecture import Activation, CacheFormat
from loaders.planning.memory import SAMPLER_BLOCK_ELEMENTS, TWIN_SCORE_ELEMENTS
from loaders.planning.plan import PAGE_TOKENS, pages_for


class TorchKernels:
    def add_and_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if few_rows.suits(hidden):
            return few_rows.add_and_norm(hidden, update, norm)
        if update is not None:
            hidden += update
        return _normed(hidden, norm).to(hidden.dtype)

    def rope_and_cache(
        self, heads: Tensor, norm: Norm | None, rotation: Rotation, slots: Tensor, cache: LayerCache
    ) -> None:
        if few_rows.suits(heads):
            few_rows.rope_and_cache(heads, norm, rotation, slots, cache)
            return
        kv_heads, pairs = cache.keys.shape[1], rotation.channels // 2
        turned = heads[:, :-kv_heads]
        if norm:
            turned.copy_(_normed(turned, norm))
        cosines, sines = (half[..., :pairs] for half in rotation.table[:, None].chunk(2, dim=2))
        first, second = turned[..., :pairs], turned[..., pairs : 2 * pairs]
        if rotation.interleaved:
            first, second = turned[..., 0 : 2 * pairs : 2], turned[..., 1 : 2 * pairs : 2]
        rotated_first = first * cosines - second * sines
        second.copy_(second * cosines + first * sines)
        first.copy_(rotated_first)
        if cache.format == "FP16":
            _store(heads[:, -2 * kv_heads :], slots, cache.keys, cache.values)

    def quantize_and_cache(self, heads: Tensor, slots: Tensor, cache: LayerCache) -> None:
        assert cache.key_scales is not None and cache.value_scales is not None
        codes, scales = encode(heads[:, -2 * cache.keys.shape[1] :].float(), cache.format)
        _store(codes, slots, cache.keys, cache.values)
        _store(scales, slots, cache.key_scales, cache.value_scales)

    def attend(self, queries: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> Tensor:
        if few_rows.suits_attention(queries, cache, batch, attention):
            return few_rows.attend(queries, cache, batch, attention)
        output = torch.zeros_like(queries, memory_format=torch.contiguous_format)
        host = batch.host
        row_starts, page_starts = host.row_starts.tolist(), host.page_starts.tolist()
        for sequence, length in enumerate(host.context_lengths.tolist()):
            if length == 0:
                continue
            first_row, last_row = row_starts[sequence], row_starts[sequence + 1]
            pages = batch.device.pages[page_starts[sequence] : page_starts[sequence] + pages_for(length)]
            if attention.window_tokens:
                unseen = max(0, length - (last_row - first_row) + 1 - attention.window_tokens) // PAGE_TOKENS
                pages, length = pages[unseen:], length - unseen * PAGE_TOKENS
            keys = _gather(cache.keys, cache.key_scales, cache.format, pages).to(queries.dtype)
            values = _gather(cache.values, cache.value_scales, cache.format, pages).to(queries.dtype)
            block_rows = max(1, TWIN_SCORE_ELEMENTS // (length * queries.shape[1]))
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
        block_rows = max(1, SAMPLER_BLOCK_ELEMENTS // logits.shape[1])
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
    pages, offsets = slots[real] // PAGE_TOKENS, slots[real] % PAGE_TOKENS
    keys[pages, :, offsets], values[pages, :, offsets] = keys_then_values[real].chunk(2, dim=1)


def _gather(cache: Tensor, scales: Tensor | None, cache_format: CacheFormat, pages: Tensor) -> Tensor:
    """[KV head, token, channel]"""

    def own(tensor: Tensor) -> Tensor:
        # Pages first: on a CPU, selecting from a transposed view copies the whole cache.
        return tensor.index_select(0, pages).transpose(0, 1).flatten(1, 2)

    return own(cache) if scales is None else decode(own(cache), own(scales), cache_format)


def _attend_last(queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
    """Attention for the last rows of a context."""
    rows, (kv_heads, length, _) = queries.shape[0], keys.shape
    # The heads that share a KV head pose as further rows of it, so keys and values are never repeated.
    grouped = torch.unflatten(queries, 1, (kv_heads, -1)).permute(1, 2, 0, 3)
    mask, window, cap = None, attention.window_tokens, attention.score_cap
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
