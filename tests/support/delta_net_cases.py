"""Inputs for Gated DeltaNet and Mamba2: a layer, a cache whose unwritten slots are NaN, and steps.

Random numbers are drawn on the CPU, so that a GPU gets the same inputs as the interpreter.
"""

from array import array
from typing import NamedTuple

import torch
from msgspec.structs import astuple, replace

from backends.kernels.batch import Batch
from backends.kernels.interface import DeltaNetParams, Mamba2Params, Norm, RecurrentCache
from backends.protocol.packed_step import StepInputs, pack_inputs
from loaders.models.mixers import GatedDeltaNet, LinearAttention, Mamba2

QWEN_27B = GatedDeltaNet(16, 48, 128, 128, 4)
NEMOTRON_30B = Mamba2(8, 64, 128, 64, 4)


class Seq(NamedTuple):
    num_tokens: int
    source: int
    target: int
    snapshots: tuple[tuple[int, int], ...] = ()  # a number of its own tokens, and a slot
    is_padding: bool = False


PADDING = Seq(1, 0, 0, is_padding=True)  # Its slots must be ignored.


def describe(value):
    """Returns a short name for a test's parameter."""
    if isinstance(value, LinearAttention):
        return "x".join(map(str, (type(value).__name__, *astuple(value)[:5])))
    return str(value)


def run_layer(kernels, projected, params, cache, batch):
    layer = kernels.mamba2 if isinstance(params, Mamba2Params) else kernels.gated_delta_net
    return layer(projected, params, cache, batch)


def conv_channels(mixer):
    return 2 * mixer.num_key_heads * mixer.key_dim + mixer.num_value_heads * mixer.value_dim


def make_batch(sequences, device="cpu"):
    inputs, snapshots = StepInputs(*(array("i") for _ in StepInputs._fields)), []
    for seq in sequences:
        start = len(inputs.token_ids)
        snapshots += [(start + count, slot) for count, slot in seq.snapshots]
        inputs.query_start_loc.append(start)
        inputs.seq_lens.append(0 if seq.is_padding else seq.num_tokens)
        inputs.state_sources.append(seq.source)
        inputs.state_targets.append(seq.target)
        inputs.token_ids.extend([0] * seq.num_tokens)
        inputs.prev_sample_indices.extend([-1] * seq.num_tokens)
    inputs.query_start_loc.append(len(inputs.token_ids))
    step = pack_inputs(inputs, num_decodes=sum(seq.num_tokens == 1 for seq in sequences))
    step = replace(step, snapshots=tuple(snapshots))
    return Batch.view(step, torch.frombuffer(bytearray(step.data), dtype=torch.int32).to(device))


def make_params(mixer, device="cpu"):
    """The first head remembers for hundreds of tokens, and the last for about one."""
    heads, channels = mixer.num_value_heads, conv_channels(mixer)
    conv_weight = torch.randn(channels, mixer.conv_width).to(device) / 2
    decay = torch.linspace(-6, 0, heads, device=device), torch.randn(heads).to(device) / 2
    if isinstance(mixer, GatedDeltaNet):
        return DeltaNetParams(
            conv_weight, *decay, Norm(1 + torch.randn(mixer.value_dim).to(device) / 4, 1e-6)
        )
    conv_bias = torch.randn(channels).to(device) / 2 if mixer.conv_bias else None
    norm = Norm(1 + torch.randn(heads * mixer.value_dim).view(mixer.num_key_heads, -1).to(device) / 4, 1e-5)
    return Mamba2Params(conv_weight, conv_bias, *decay, torch.randn(heads).to(device), norm)


def make_cache(mixer, num_slots, written=(), dtype=torch.float32, device="cpu"):
    conv_shape = num_slots, mixer.conv_width - 1, conv_channels(mixer)
    state_shape = num_slots, mixer.num_value_heads, mixer.key_dim, mixer.value_dim
    cache = RecurrentCache(
        torch.full(conv_shape, torch.nan, dtype=dtype, device=device),
        torch.full(state_shape, torch.nan, device=device),
    )
    for slot in written:
        cache.conv[slot] = torch.randn(conv_shape[1:])
        cache.state[slot] = 0.3 * torch.randn(state_shape[1:])
    return cache


def make_projected(mixer, num_tokens, dtype=torch.float32, device="cpu", row_padding=0):
    width = conv_channels(mixer) + mixer.num_value_heads * (
        mixer.value_dim + 1 + isinstance(mixer, GatedDeltaNet)
    )
    rows = torch.full((num_tokens, width + row_padding), torch.nan, dtype=dtype, device=device)
    return rows[:, :width].copy_(torch.randn(num_tokens, width))
