import json
import random
import re
from ast import literal_eval
from pathlib import Path
from textwrap import dedent

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._pytree import tree_leaves

from backends.layers.mtp import MtpModel
from backends.protocol.requests import Request
from loaders.checkpoint.config_file import read_model_spec
from loaders.models import families
from loaders.models.shard import Shard, Span
from loaders.planner.memory import cache_bytes, weights_bytes
from loaders.planner.plan import EngineLimits
from tests.support.engine import GREEDY, generate, load, scored
from tests.support.families import FAMILIES, NEWER_FAMILIES, save_model
from tests.support.mtp import MtpOracle
from tests.support.oracle import Oracle
from tests.support.vision import VISION_FAMILIES

PROMPT = random.Random(0).choices(range(1024), k=150)


def test_every_family_is_tested():
    with_images = {config["text_config"]["model_type"] for config in VISION_FAMILIES.values()}
    assert FAMILIES.keys() | NEWER_FAMILIES | with_images == families.FAMILIES.keys()


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        *FAMILIES.items(),
        *((name, {}) for name in ("llama", "qwen2", "cohere", "gemma3_text", "phi3")),
        ("llama", {"head_dim": 20, "tie_word_embeddings": True}),
        ("qwen3_moe", FAMILIES["qwen3_moe"] | {"norm_topk_prob": True, "decoder_sparse_step": 2}),
        ("nemotron_h", FAMILIES["nemotron_h"] | {"moe_latent_size": None, "use_conv_bias": False}),
        ("laguna", FAMILIES["laguna"] | {"gating": "per-element"}),
        ("glm4_moe", FAMILIES["glm4_moe"] | {"n_group": 1, "topk_group": 1, "norm_topk_prob": False}),
        # Gemma 4 does not read these keys of Gemma 3.
        (
            "gemma4_unified_text",
            {"query_pre_attn_scalar": 24, "attn_logit_softcapping": 3.0} | FAMILIES["gemma4_unified_text"],
        ),
        ("gemma4_text", FAMILIES["gemma4_text"] | {"attention_k_eq_v": False, "enable_moe_block": False}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value)[:30] or "plain",
)
def test_logprobs_equal_transformers(tmp_path, model_type, changes):
    folder = save_model(tmp_path, model_type, **changes)
    tokens, logprobs = scored(load(folder)[0], PROMPT, 8, chunk_size=37)
    assert logprobs == pytest.approx(Oracle(folder).chosen_logprobs(tokens), abs=1e-3)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_logprobs_equal_transformers_with_prefix_reuse_and_preemption(tmp_path, model_type):
    folder = save_model(tmp_path, model_type, **FAMILIES[model_type])
    prompts = [PROMPT[:48] + PROMPT[start : start + 28] for start in (50, 60, 70, 80)]
    requests = [Request(prompt, 8, GREEDY, top_logprobs=0) for prompt in prompts]
    outputs, stats = generate(load(folder)[0], requests, num_blocks=9, chunk_size=40, max_batch_size=3)
    assert stats.reused_tokens and stats.preemptions
    oracle = Oracle(folder)
    for prompt, row in zip(prompts, outputs, strict=True):
        expected = oracle.chosen_logprobs(prompt + [output.token_id for output in row])[-len(row) :]
        assert [output.logprobs.chosen for output in row] == pytest.approx(expected, abs=1e-3)


def test_the_manuals_one_file_adds_an_architecture(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/models.md").read_text()
    source, row = re.findall(r"(?s)```python\n(.*?)```", page.partition("## Adding an architecture")[2])
    exec(dedent(source), module := {})
    ((model_type, changes),) = literal_eval(f"{{{row}}}").items()
    monkeypatch.setitem(families.FAMILIES, model_type, module["SeedOssConfig"])
    folder = save_model(tmp_path, model_type, **changes)
    tokens, logprobs = scored(load(folder)[0], PROMPT, 2)
    assert logprobs == pytest.approx(Oracle(folder).chosen_logprobs(tokens), abs=1e-3)


@pytest.mark.parametrize("model_type", sorted(NEWER_FAMILIES))
def test_qwen4_is_its_preview_under_new_names(tmp_path, model_type):
    """The dense model has an MLP in place of the experts, and no n-grams."""
    is_dense = model_type == "qwen4_text"
    changes = FAMILIES["qwen4_exp_text"] | ({"ple_layer_ids": []} if is_dense else {})
    oracle = Oracle(save_model(tmp_path / "preview", "qwen4_exp_text", **changes))
    for layer in oracle.model.model.layers if is_dense else ():
        layer.mlp = layer.mlp.shared_expert
    oracle.model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text().replace("qwen_sparse", "indexed"))
    config |= {"model_type": model_type, "intermediate_size": config["shared_expert_intermediate_size"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokens, logprobs = scored(load(tmp_path)[0], PROMPT[:60], 2)
    assert logprobs == pytest.approx(oracle.chosen_logprobs(tokens), abs=1e-3)


def test_gemma_3_with_its_published_config(tmp_path):
    folder = save_model(tmp_path, "gemma3_text", **FAMILIES["gemma3_text"])
    config = json.loads((folder / "config.json").read_text())
    as_saved = load(folder)[0].spec
    for key in ("rope_parameters", "layer_types", "hidden_activation", "rms_norm_eps", "tie_word_embeddings"):
        del config[key]
    config |= {
        "rope_theta": 1e5,
        "rope_local_base_freq": 100,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    }
    (folder / "config.json").write_text(
        json.dumps({"model_type": "gemma3", "dtype": "float32", "text_config": config})
    )
    assert load(folder)[0].spec == as_saved


def test_num_experts_per_token_is_the_routers_top_k(tmp_path):
    folder = save_model(tmp_path / "two", "mixtral", num_local_experts=4)
    tokens, logprobs = scored(load(folder, num_experts_per_token=3)[0], PROMPT, 1)
    three = save_model(tmp_path / "three", "mixtral", num_local_experts=4, num_experts_per_tok=3)
    assert logprobs == pytest.approx(Oracle(three).chosen_logprobs(tokens), abs=1e-3)
    assert logprobs != pytest.approx(Oracle(folder).chosen_logprobs(tokens), abs=1e-2)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_shard_takes_the_bytes_that_were_planned(tmp_path, model_type):
    folder = save_model(tmp_path, model_type, **FAMILIES[model_type])
    if has_mtp := model_type == "glm4_moe" or "linear_num_key_heads" in FAMILIES[model_type]:
        MtpOracle(folder)
    spec, limits = read_model_spec(folder), EngineLimits(200, 2, 16, 3, window_tokens=96, state_slots=5)
    for layers, heads, experts, quantization, cache_mode in [
        (Span(0, spec.num_layers), Span(0, 2), "expert_intermediate", "none", "FP16"),
        (Span(0, 1), Span(3, 4), "experts", "int4", "Q4"),
        (Span(1, spec.num_layers), Span(2, 4), "expert_intermediate", "fp8", "FP8"),
    ]:
        spans = {"heads": heads, "linear_heads": Span(1, 2), "intermediate": Span(8, 40)}
        spans[experts] = Span(1, 3) if experts == "experts" else Span(8, 40)
        splits = tuple((axis, spans[axis.name]) for axis in spec.axes if axis.name in spans)
        shard = Shard(layers, Span(50, 200), splits)
        model, read_bytes = load(
            folder, shard, with_mtp=has_mtp, quantization=quantization, cache_mode=cache_mode
        )
        assert read_bytes == weights_bytes(model.spec, shard, "float32")

        cache = model.allocate_cache(limits, 20)
        parts = [cache.layers, cache.ngram_states]
        if model.weights.mtp:
            cache = MtpModel(model).allocate_cache(limits, 20)
            parts += [cache.layers, cache.hidden[: limits.state_slots]]  # The other rows are overhead.
        held = {part.data_ptr(): part.nbytes for part in tree_leaves(parts) if isinstance(part, torch.Tensor)}
        token_ids = 4 * 20 * 16 * spec.is_leader(shard)  # The engine holds these.
        assert sum(held.values()) + token_ids == cache_bytes(model.spec, shard, "float32", limits, 20)


@pytest.mark.parametrize(
    ("outer_type", "model_type"),
    [
        ("mistral3", "mistral"),
        ("mistral3", "ministral3"),
        *(
            (name, f"{name}_text")
            for name in ("qwen3_5", "qwen3_5_moe", "qwen4_exp", "gemma4", "gemma4_unified")
        ),
    ],
)
def test_the_text_side_of_a_model_with_vision(tmp_path, outer_type, model_type):
    """The config is nested, and the tensors have the prefix that the multimodal class gives them."""
    folder = save_model(tmp_path, model_type, **FAMILIES[model_type])
    expected = scored(load(folder)[0], PROMPT[:20], 2)
    text_config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": outer_type, "text_config": text_config}))
    tensors = {"model.vision_tower.encoder.layers.0.self_attn.o_proj.weight": torch.ones(4, 4)}
    for path in folder.glob("*.safetensors"):
        tensors |= {
            name.replace("model.", "model.language_model.", 1): each for name, each in load_file(path).items()
        }
    save_file(tensors, folder / "model.safetensors")
    assert scored(load(folder)[0], PROMPT[:20], 2) == expected
