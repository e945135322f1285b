import json
import random

import pytest

from backends.layers.attention import allocate_kv_cache
from loaders.models import families
from loaders.models.shard import Shard, Span
from loaders.planner.memory import cache_bytes_per_token, weights_bytes
from loaders.planner.plan import BLOCK_TOKENS
from tests.support.engine import load, scored
from tests.support.families import FAMILIES, save_model
from tests.support.oracle import Oracle

PROMPT = random.Random(0).choices(range(1024), k=150)


def test_every_family_is_tested():
    assert FAMILIES.keys() == families.FAMILIES.keys()


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        *FAMILIES.items(),
        *((name, {}) for name in ("llama", "qwen2", "cohere", "gemma3_text", "phi3")),
        ("llama", {"head_dim": 20, "tie_word_embeddings": True}),
        ("qwen3_moe", FAMILIES["qwen3_moe"] | {"norm_topk_prob": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value)[:30] or "plain",
)
def test_logprobs_equal_transformers(tmp_path, model_type, changes):
    folder = save_model(tmp_path, model_type, **changes)
    tokens, logprobs = scored(load(folder)[0], PROMPT, 8, chunk_size=37)
    assert logprobs == pytest.approx(Oracle(folder).chosen_logprobs(tokens), abs=1e-3)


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
    for layers, heads, quantization, cache_mode in [
        (Span(0, 3), Span(0, 2), "none", "FP16"),
        (Span(0, 1), Span(3, 4), "int4", "Q4"),
        (Span(1, 3), Span(2, 4), "fp8", "FP8"),
    ]:
        kv_heads = Span(heads.start // 2, heads.start // 2 + 1)
        shard = Shard(layers, heads, kv_heads, intermediate=Span(8, 40), vocab=Span(50, 200))
        model, read_bytes = load(folder, shard, quantization=quantization, cache_mode=cache_mode)
        assert read_bytes == weights_bytes(model.spec, shard, "float32")
        cache = allocate_kv_cache(model.spec, shard, 3, model.dtype, model.device)
        cache_bytes = sum(part.nbytes for layer in cache for part in layer[1:] if part is not None)
        assert cache_bytes == 3 * BLOCK_TOKENS * cache_bytes_per_token(model.spec, shard, "float32")
