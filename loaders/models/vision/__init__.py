"""Reads the vision part of a config.json, by the class for its `model_type`."""

from collections.abc import Mapping
from typing import Any

from loaders.models.vision.gemma import Gemma3Vision, Gemma4UnifiedVision, Gemma4Vision
from loaders.models.vision.idefics3 import Idefics3Vision
from loaders.models.vision.muse_glimmer import MuseGlimmerVision
from loaders.models.vision.pixtral import PixtralVision
from loaders.models.vision.qwen import Qwen3VlVision, Qwen25VlVision, QwenVision

Vision = (
    Gemma3Vision
    | Gemma4Vision
    | Gemma4UnifiedVision
    | Idefics3Vision
    | MuseGlimmerVision
    | PixtralVision
    | Qwen25VlVision
    | Qwen3VlVision
    | QwenVision
)

VISION_FAMILIES: Mapping[str, type[Vision]] = {
    "gemma3": Gemma3Vision,
    "gemma4": Gemma4Vision,
    "gemma4_unified": Gemma4UnifiedVision,
    "idefics3": Idefics3Vision,
    "mistral3": PixtralVision,
    "muse_glimmer": MuseGlimmerVision,
    "qwen2_5_vl": Qwen25VlVision,
    "qwen3_5": QwenVision,
    "qwen3_5_moe": QwenVision,
    "qwen3_vl": Qwen3VlVision,
    "qwen3_vl_moe": Qwen3VlVision,
    "qwen4_exp": QwenVision,
}


def vision_from_config(config: dict[str, Any], preprocessor: dict[str, Any], text_size: int) -> Vision:
    """Raises ValueError if the model has no image encoder that gpuloom runs."""
    model_type = config["model_type"]
    if not config.get("vision_config") or config.get("language_model_only"):
        raise ValueError("the model has no image encoder")
    if model_type not in VISION_FAMILIES:
        raise ValueError(f"gpuloom reads images only with {', '.join(VISION_FAMILIES)}, not {model_type}")
    return VISION_FAMILIES[model_type].read(config, preprocessor, text_size)
