"""Whole models on the Triton kernels, in Triton's interpreter, against the reference kernels.

The kernels' own tests choose their inputs. Here the layers do, with their views, strides and padding.
"""

import random

import pytest
import torch

from backends.kernels.triton.launch import TritonKernels
from backends.kernels.triton.linear import TritonLinearOps
from backends.layers.decoder import Transformer
from backends.protocol.requests import Request
from tests.support.engine import GREEDY, generate, load
from tests.support.families import FAMILIES, save_model
from tests.support.interpreter import INTERPRETED, run_interpreted
from tests.support.mtp import MtpOracle
from tests.support.packers import GPT_OSS, quantize_folder

GPU = 1, 99 * 1024  # With one multiprocessor, few products are split, and the interpreter runs few programs.
VOCAB_SIZE = 4
SMALL = {"vocab_size": VOCAB_SIZE, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}


@pytest.mark.slow
def test_in_the_interpreter():
    run_interpreted(f"{__file__}::TestModels")


class TestModels:
    __test__ = INTERPRETED

    @pytest.fixture(autouse=True)
    def fill_new_tensors_with_nan(self):
        torch.use_deterministic_algorithms(True)
        yield
        torch.use_deterministic_algorithms(False)

    @pytest.fixture
    def compare(self, monkeypatch):
        """Compares all logits, an MTP head's too. A prefill runs beside a decode, and decodes are padded."""
        logits, compute_logits = [], Transformer.compute_logits

        def spy(self, hidden):
            logits.append(compute_logits(self, hidden))
            return logits[-1].clone()

        def run(model, draft):
            logits.clear()
            prompts = [random.Random(length).choices(range(VOCAB_SIZE), k=length) for length in (2, 7)]
            count = 4 if draft else 3
            requests = [Request(each, count, GREEDY, top_logprobs=0, score_prompt=True) for each in prompts]
            _, stats = generate(model, requests, chunk_size=6, graph_sizes=(3,), draft=draft)
            assert bool(stats.drafted_tokens) == bool(draft)
            return torch.cat(logits)

        def compare(model, draft=None, atol=2e-4):
            expected = run(model, draft)
            model.kernels, model.ops = TritonKernels(*GPU), TritonLinearOps(*GPU)
            torch.testing.assert_close(run(model, draft), expected, atol=atol, rtol=0)

        monkeypatch.setattr(Transformer, "compute_logits", spy)
        return compare

    def test_gemma_4(self, tmp_path, compare):
        changes = {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "sliding_window": 4, "num_experts": 2}
        changes |= {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}
        changes |= {"vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size": 32, "moe_intermediate_size": 16}
        compare(load(save_model(tmp_path, "gemma4_text", **FAMILIES["gemma4_text"] | SMALL | changes))[0])

    def test_gpt_oss_in_mxfp4(self, tmp_path, compare):
        changes = {"sliding_window": 4, "num_local_experts": 3, "num_experts_per_tok": 2}
        changes |= {"hidden_size": 32, "intermediate_size": 32}
        source = save_model(tmp_path / "source", "gpt_oss", **FAMILIES["gpt_oss"] | SMALL | changes)
        compare(load(quantize_folder(source, tmp_path, GPT_OSS, lambda module: False)[0])[0])

    def test_qwen_with_mtp_and_a_quantized_cache(self, tmp_path, compare):
        changes = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
        changes |= {"linear_num_value_heads": 2, "num_experts": 2, "num_experts_per_tok": 1}
        changes |= {"hidden_size": 32, "moe_intermediate_size": 16}
        family = FAMILIES["qwen3_5_moe_text"] | SMALL | changes
        MtpOracle(folder := save_model(tmp_path, "qwen3_5_moe_text", **family))
        compare(load(folder, with_mtp=True, cache_mode="Q8")[0], draft="mtp", atol=1e-2)

    def test_nemotron_h_with_mtp(self, tmp_path, compare):
        changes = {"layers_block_type": ["mamba", "attention", "moe"], "mamba_num_heads": 2, "n_groups": 1}
        changes |= {"n_routed_experts": 2, "num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}
        changes |= {"hidden_size": 32, "moe_intermediate_size": 16, "moe_latent_size": 16}
        MtpOracle(folder := save_model(tmp_path, "nemotron_h", **FAMILIES["nemotron_h"] | SMALL | changes))
        compare(load(folder, with_mtp=True)[0], draft="mtp")

    def test_mla_with_mtp_and_a_quantized_cache(self, tmp_path, compare):
        changes = {"num_key_value_heads": 2, "num_hidden_layers": 1, "mlp_layer_types": ["sparse"]}
        changes |= {"n_routed_experts": 2, "num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}
        changes |= {"hidden_size": 32, "moe_intermediate_size": 16}
        MtpOracle(
            folder := save_model(tmp_path, "glm4_moe_lite", **FAMILIES["glm4_moe_lite"] | SMALL | changes)
        )
        compare(load(folder, with_mtp=True, cache_mode="Q8")[0], draft="mtp", atol=1e-2)

    def test_qwen4_with_mtp_past_the_budget(self, tmp_path, compare):
        changes = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
        changes |= {
            "linear_num_value_heads": 2,
            "num_experts": 2,
            "num_experts_per_tok": 1,
            "hidden_size": 32,
        }
        changes |= {"ple_layer_ids": [1], "indexer_budget": 4, "indexer_compress_ratio": 2, "hc_count": 2}
        family = FAMILIES["qwen4_exp_text"] | SMALL | changes
        MtpOracle(folder := save_model(tmp_path, "qwen4_exp_text", **family))
        compare(load(folder, with_mtp=True)[0], draft="mtp")

    @pytest.mark.parametrize(
        ("model_type", "changes"),
        [
            ("minimax_m2", {"num_hidden_layers": 1, "intermediate_size": 16}),
            (
                "laguna",
                {
                    "num_attention_heads_per_layer": [2, 3],
                    "layer_types": ["full_attention", "sliding_attention"],
                },
            ),
        ],
    )
    def test_sigmoid_routing_and_other_kinds_of_attention(self, tmp_path, compare, model_type, changes):
        family = FAMILIES[model_type] | SMALL | {"hidden_size": 32} | changes
        compare(load(save_model(tmp_path, model_type, **family))[0])

    def test_ministral_3(self, tmp_path, compare):
        rope = FAMILIES["ministral3"]["rope_parameters"] | {"original_max_position_embeddings": 4}
        family = FAMILIES["ministral3"] | SMALL | {"rope_parameters": rope, "num_hidden_layers": 1}
        compare(load(save_model(tmp_path, "ministral3", **family))[0])
