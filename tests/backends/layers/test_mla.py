"""What is particular to MLA: prefills that expand their context in passes, and LoRA on absorbed weights."""

import random

import pytest
from peft import PeftModel

from backends.protocol.requests import Request
from loaders.checkpoint.config_file import parse_model_spec, read_model_spec
from loaders.checkpoint.lora_folder import read_loras
from loaders.planner import mla_memory
from loaders.settings.model import LoraSettings
from tests.support.adapters import save_adapter
from tests.support.engine import GREEDY, generate, load, scored
from tests.support.families import FAMILIES, SIZES, save_model
from tests.support.oracle import Oracle

STEM = random.Random(0).choices(range(1024), k=90)
PROMPTS = [STEM[:5], STEM[10:19], STEM[:70], [*STEM[:48], *STEM[:30]], STEM[20:40], STEM]
MLA_MODULES = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]


def assert_equal_transformers(oracle, prompt, outputs):
    tokens, logprobs = oracle.greedy(prompt, len(outputs))
    assert [output.token_id for output in outputs] == tokens
    assert [output.logprobs.chosen for output in outputs] == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parametrize(
    ("model_type", "changes", "expanded_bytes"),
    [
        ("deepseek_v3", {"q_lora_rank": None, "attention_bias": False}, 1),
        ("glm4_moe_lite", {}, 200_000),
        ("mistral4", {}, mla_memory.EXPANDED_BYTES),
    ],
    ids=["one head at a time", "some heads or sequences", "all at once"],
)
def test_passes_with_prefix_reuse_and_preemption(tmp_path, monkeypatch, model_type, changes, expanded_bytes):
    monkeypatch.setattr(mla_memory, "EXPANDED_BYTES", expanded_bytes)
    folder = save_model(tmp_path, model_type, **FAMILIES[model_type] | changes)
    requests = [Request(prompt, 20, GREEDY, top_logprobs=0) for prompt in PROMPTS]
    outputs, stats = generate(load(folder)[0], requests, num_blocks=11, chunk_size=50, graph_sizes=(4,))
    assert stats.reused_tokens and stats.preemptions
    oracle = Oracle(folder)
    for prompt, row in zip(PROMPTS, outputs, strict=True):
        assert_equal_transformers(oracle, prompt, row)


def test_a_quantized_cache_reads_the_same_in_pieces(tmp_path, monkeypatch):
    model = load(save_model(tmp_path, "mistral4", **FAMILIES["mistral4"]), cache_mode="Q8")[0]
    expected = scored(model, STEM, 1)[1]
    monkeypatch.setattr(mla_memory, "DEQUANTIZED_TOKENS", 64)
    assert scored(model, STEM, 1)[1] == pytest.approx(expected, abs=1e-3)


def test_each_request_of_a_batch_has_its_own_adapter(tmp_path):
    folder, names = save_model(tmp_path / "model", "deepseek_v3", **FAMILIES["deepseek_v3"]), ("a", "b")
    oracles = {"none": Oracle(folder)}
    for seed, name in enumerate(names):
        save_adapter(folder, tmp_path / name, seed, target_modules=MLA_MODULES)
        oracles[name] = oracle = Oracle(folder)
        oracle.model = PeftModel.from_pretrained(oracle.model, tmp_path / name)
    settings = LoraSettings(lora_dir=tmp_path, loras=[{"name": name} for name in names])
    adapters = read_loras(settings, read_model_spec(folder))
    jobs = list(zip(PROMPTS, [*oracles] * 2, strict=True))
    requests = [Request(prompt, 4, GREEDY, top_logprobs=0, lora_name=name) for prompt, name in jobs]
    outputs, _ = generate(load(folder, adapters=adapters)[0], requests, chunk_size=50, adapters=adapters)
    for (prompt, name), row in zip(jobs, outputs, strict=True):
        assert_equal_transformers(oracles[name], prompt, row)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"kv_lora_rank": 1024}, "kv_lora_rank"),
        ({"qk_rope_head_dim": 7}, "must be even"),
        ({"q_lora_rank": None, "attention_bias": True}, "only with a q_lora_rank"),
        ({"mlp_layer_types": ["dense"]}, "each of 3 layers"),
    ],
)
def test_a_config_that_cannot_run_is_refused(changes, cause):
    with pytest.raises(ValueError, match=cause):
        parse_model_spec(SIZES | FAMILIES["glm4_moe_lite"] | changes | {"model_type": "glm4_moe_lite"})
