"""Small models in every quantized format, each with transformers' answers on the dequantized weights."""

import random

from tests.support import families
from tests.support.exl3 import exl3_folders
from tests.support.oracle import Oracle
from tests.support.packers import FORMATS, GPT_OSS, modelopt, quantize_folder, read_tensors

PROMPT = random.Random(0).choices(range(3, 1024), k=60)
# 4 heads end inside a group of 128 columns, and their keys inside a block of 128 rows.
SIZES = {"num_hidden_layers": 2, "intermediate_size": 288, "hidden_size": 192, "head_dim": 48}
_HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_experts": 4}
FAMILIES = {
    "llama": {"attention_bias": True},
    "phi3": {},
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    "gpt_oss": families.FAMILIES["gpt_oss"] | {"num_local_experts": 5},
    "qwen3_5_moe_text": families.FAMILIES["qwen3_5_moe_text"] | _HYBRID,
    "deepseek_v3": families.FAMILIES["deepseek_v3"] | {"head_dim": 8, "n_routed_experts": 8},
    "qwen3_next": families.FAMILIES["qwen3_next"] | _HYBRID,
    "nemotron_h": families.FAMILIES["nemotron_h"] | {"layers_block_type": ["mamba", "attention", "moe"]},
}
CASES = [
    *(("llama", name) for name in FORMATS),
    ("phi3", "awq"),
    ("phi3", "fp8-blocks"),
    ("mixtral", "gptq-act-order"),
    ("qwen3_moe", "ct-w4"),
    ("qwen3_next", "fp8-blocks"),
    *(("deepseek_v3", name) for name in ("fp8-blocks", "awq", "gptq-act-order", "exl3")),
    ("gpt_oss", "mxfp4"),
    ("qwen3_5_moe_text", "modelopt-mixed"),
    ("nemotron_h", "modelopt-mixed"),
    ("nemotron_h", "exl3"),
    ("gpt_oss", "exl3"),
    ("qwen3_5_moe_text", "exl3"),
]


def modelopt_mix(module):
    """As in NVIDIA's Qwen3.6, but with two formats in each mixer's fused projection."""
    if module.endswith(("lm_head", "gate_proj", "up_proj", "down_proj", "in_proj_z", "v_proj")):
        return modelopt("W4A16_NVFP4", group_size=16)
    return module.endswith(("_proj", "in_proj_qkv")) and modelopt("FP8")


def quantized_folders(parent, tokenizer_folder, model_type, format_name):
    source = families.save_model(
        parent / "source", model_type, tokenizer_folder, **SIZES | FAMILIES[model_type]
    )
    if format_name == "exl3":
        return exl3_folders(source, parent)
    if format_name == "mxfp4":
        return quantize_folder(source, parent, GPT_OSS, lambda module: False)
    if format_name == "modelopt-mixed":
        modules = [name.removesuffix(".weight") for name in read_tensors(source)]
        listing = {module: modelopt_mix(module) for module in modules if modelopt_mix(module)}
        return quantize_folder(
            source, parent, modelopt("MIXED_PRECISION", quantized_layers=listing), modelopt_mix
        )
    # One matrix stays as floats, although it is fused with quantized ones.
    excluded = "model.layers.1.self_attn.k_proj"
    return quantize_folder(
        source,
        parent,
        FORMATS[format_name] | {"modules_to_not_convert": [excluded]},
        lambda module: (
            module.endswith(("_proj", "_qkvz", "w1", "w2", "w3", "lm_head")) and module != excluded
        ),
    )


def quantized_model(parent, tokenizer_folder, model_type, format_name):
    packed, floats = quantized_folders(parent, tokenizer_folder, model_type, format_name)
    return packed, Oracle(floats)
