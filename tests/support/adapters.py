"""Random LoRA adapters, saved by peft."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

USUAL_CONFIG = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
WEIGHT_SPREAD = 0.05


def save_adapter(model_folder, target_folder, seed, **lora_config):
    """Randomizes both matrices, because peft initializes lora_B to zero, which would change nothing."""
    base = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    adapted = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **{**USUAL_CONFIG, **lora_config}))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weights in adapted.named_parameters():
            if "lora_" in name and "magnitude" not in name:
                weights.normal_(0, WEIGHT_SPREAD, generator=generator)
    adapted.save_pretrained(target_folder)
    return target_folder
