"""Small models in every quantized format, each with transformers' answers on the dequantized weights."""

import random

from tests.support.families import save_model
from tests.support.oracle import Oracle
from tests.support.packers import FORMATS, quantize_folder

PROMPT = random.Random(0).choices(range(3, 1024), k=60)
# 4 heads end inside a group of 128 columns, and their keys inside a block of 128 rows.
SIZES = {"num_hidden_layers": 2, "intermediate_size": 288, "hidden_size": 192, "head_dim": 48}
FAMILIES = {
    "llama": {"attention_bias": True},
    "phi3": {},
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
}
CASES = [
    *(("llama", name) for name in FORMATS),
    ("phi3", "awq"),
    ("phi3", "fp8-blocks"),
    ("mixtral", "gptq-act-order"),
    ("qwen3_moe", "ct-w4"),
]


def quantized_model(parent, tokenizer_folder, model_type, format_name):
    source = save_model(parent / "source", model_type, tokenizer_folder, **SIZES | FAMILIES[model_type])
    # One matrix stays as floats, although it is fused with quantized ones.
    excluded = "model.layers.1.self_attn.k_proj"
    packed, floats = quantize_folder(
        source,
        parent,
        FORMATS[format_name] | {"modules_to_not_convert": [excluded]},
        lambda module: module.endswith(("_proj", "w1", "w2", "w3", "lm_head")) and module != excluded,
    )
    return packed, Oracle(floats)
