"""The reference Gated DeltaNet against transformers' layer."""

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import (
    Qwen3_5GatedDeltaNet,
    Qwen3_5TextConfig,
    torch_recurrent_gated_delta_rule,
)

from backends.kernels.delta_net import gated_delta_net
from backends.protocol.packed_step import NO_SLOT
from loaders.models.mixers import GatedDeltaNet
from tests.support.delta_net_cases import PADDING, Seq, make_batch, make_cache, make_params

HIDDEN = 24


class Layer:
    """transformers' layer, without its output projection, and our own with the same weights."""

    def __init__(self, mixer, num_slots=80):
        torch.manual_seed(0)
        config = Qwen3_5TextConfig(
            hidden_size=HIDDEN,
            num_hidden_layers=4,
            linear_num_key_heads=mixer.num_key_heads,
            linear_num_value_heads=mixer.num_value_heads,
            linear_key_head_dim=mixer.key_dim,
            linear_value_head_dim=mixer.value_dim,
            linear_conv_kernel_dim=mixer.conv_width,
        )
        self.params, self.cache = make_params(mixer), make_cache(mixer, num_slots)
        self.oracle = oracle = Qwen3_5GatedDeltaNet(config, 0).requires_grad_(False)
        oracle.out_proj = torch.nn.Identity()
        oracle.conv1d.weight.copy_(self.params.conv_weight[:, None])
        oracle.A_log.copy_(self.params.a_log)
        oracle.dt_bias.copy_(self.params.dt_bias)
        oracle.norm.weight.copy_(self.params.norm.weight)

    def check_step(self, *steps):
        """Each of `steps` is a `Seq`, and the hidden states of its whole text up to the step's end."""
        hidden = torch.cat([text[-seq.num_tokens :] for seq, text in steps])
        parts = (getattr(self.oracle, f"in_proj_{name}")(hidden) for name in ("qkv", "z", "b", "a"))
        batch = make_batch([seq for seq, _ in steps])
        output = gated_delta_net(torch.cat(list(parts), 1), self.params, self.cache, batch)
        expected = [
            self.oracle(text[None])[0, -seq.num_tokens :] * (not seq.is_padding) for seq, text in steps
        ]
        torch.testing.assert_close(output, torch.cat(expected), atol=5e-5, rtol=1e-4)


@pytest.fixture(params=[(2, 6, 16, 16, 4), (1, 1, 12, 20, 2), (3, 6, 8, 6, 8)], ids=str)
def layer(request):
    return Layer(GatedDeltaNet(*request.param))


def test_a_text_gives_the_same_outputs_however_it_is_cut_into_steps(layer):
    text, stop = torch.randn(220, HIDDEN), 0
    for count in (1, 2, 1, 150, 1, 1, 64):
        layer.check_step((Seq(count, 3 if stop else NO_SLOT, 3), text[: stop + count]))
        stop += count


def test_sequences_continue_from_snapshots_and_leave_them_intact(layer):
    text, other = torch.randn(2, 140, HIDDEN)
    snapshots = ((1, 2), (64, 3), (77, 4), (139, 5))
    layer.check_step((Seq(5, NO_SLOT, 0), other[:5]), (Seq(140, NO_SLOT, 1, snapshots), text))
    for count, slot in snapshots * 2:
        layer.check_step(
            (Seq(1, slot, 6), torch.cat([text[:count], other[:1]])),
            (Seq(1, slot, NO_SLOT), text[: count + 1]),
            (Seq(9, slot, 7), torch.cat([text[:count], other[:9]])),
        )
    assert all(pool[8:].isnan().all() for pool in layer.cache)


def test_a_chain_of_drafts_saves_the_state_after_each_token(layer):
    text, other = torch.randn(2, 80, HIDDEN)
    layer.check_step((Seq(10, NO_SLOT, 0), text[:10]))
    chain = [(Seq(1, max(0, row - 1), row), text[: 11 + row]) for row in range(70)]
    layer.check_step(*chain, (PADDING, other))
    for row in (0, 1, 64, 69):
        layer.check_step((PADDING, other), (Seq(1, row, row), torch.cat([text[: 11 + row], other[:1]])))


def test_repeated_keys_and_strong_decay_give_what_the_recurrence_gives(monkeypatch):
    """transformers' chunked form loses precision here, so its token-by-token form is the oracle."""
    monkeypatch.setattr(
        f"{Qwen3_5GatedDeltaNet.__module__}.torch_chunk_gated_delta_rule", torch_recurrent_gated_delta_rule
    )
    layer = Layer(GatedDeltaNet(2, 6, 16, 16, 4))
    text = torch.randn(HIDDEN).repeat(130, 1)
    text[:, 0], text[[5, 70], 0] = 0.0, 1.0
    layer.oracle.in_proj_a.weight[:, 0] = 1e5
    layer.oracle.in_proj_b.weight.copy_(text[0].sign())  # Each token overwrites what its key held.
    layer.check_step((Seq(130, NO_SLOT, 0), text))
