"""Each family's config class, with transformers' config classes as the oracle."""

import pytest
from transformers import AutoConfig

from loaders.models.families import FAMILIES, spec_from_config
from tests.support.families import NEWER_FAMILIES

SIZES = {"hidden_size": 512, "intermediate_size": 64, "num_hidden_layers": 32, "vocab_size": 64}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size_per_layer_input": 64}
SIZES |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
SIZES |= {"indexer_budget": 64, "indexer_compress_ratio": 4}


@pytest.mark.parametrize("changes", [{}, {"use_sliding_window": True}, {"sliding_window": None}], ids=str)
@pytest.mark.parametrize("model_type", sorted(FAMILIES.keys() - NEWER_FAMILIES))
def test_absent_keys_take_transformers_defaults(model_type, changes):
    if ("gemma" in model_type or model_type == "laguna") and "sliding_window" in changes:
        changes = {"final_logit_softcapping": None}  # They must have a window.
    given = {"model_type": model_type} | SIZES | changes
    assert spec_from_config(given) == spec_from_config(AutoConfig.for_model(**given).to_dict())


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": ["llama"]}, "cannot run model_type"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "9, of only 8 experts"),
        ({"model_type": "qwen3_5_text", "layer_types": ["linear_attention"] * 32}, "no attention layer"),
        ({"model_type": "qwen3_5_text", "output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M*X"}, "'X' is not a type of layer"),
        ({"model_type": "nemotron_h", "layers_block_type": ["mamba", "mlp"]}, "must include attention"),
        ({"model_type": "nemotron_h", "time_step_limit": [0.001, 0.1]}, "time_step_limit"),
        ({"model_type": "gpt_oss", "swiglu_limit": 5}, "swiglu_limit"),
        ({"model_type": "gemma4_text", "vocab_size_per_layer_input": 32}, "must equal vocab_size"),
        ({"model_type": "gemma4_text", "sliding_window": None}, "needs a sliding_window"),
        ({"model_type": "gemma4_unified_text", "num_kv_shared_layers": 30}, "no full_attention layer"),
        ({"model_type": "gemma4_unified_text", "use_bidirectional_attention": "all"}, "an encoder"),
        ({"model_type": "mistral3", "text_config": {"model_type": "qwen2"}}, "'qwen2'"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "for each of 32 layers"),
        ({"model_type": "gemma2", "hidden_activation": "relu"}, "'relu'"),
        ({"model_type": "glm4_moe", "n_group": 3}, "do not form 3 equal groups"),
        ({"model_type": "glm4_moe", "n_group": 32}, "fewer than 8 experts"),
        ({"model_type": "glm4_moe", "topk_group": 2}, "n_group is only 1"),
        ({"model_type": "glm4_moe", "scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers must have an entry for each"),
        ({"model_type": "laguna", "gating": False}, "only with gating"),
        ({"model_type": "muse_glimmer_text", "layer_rope_theta": [5.0] * 32}, "0 or rope_theta"),
    ],
)
def test_what_a_family_cannot_run_is_refused(changes, reason):
    with pytest.raises(ValueError, match=reason):
        spec_from_config(SIZES | changes)


def test_minimax_rotates_the_rotary_dim_of_its_published_config():
    spec = spec_from_config(SIZES | {"model_type": "minimax_m2", "rotary_dim": 64})
    assert spec.rope.rotary_dim(spec.attention.head_dim) == 64 < spec.attention.head_dim
