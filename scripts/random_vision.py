"""The image encoder of a random model: its tensors, its image processor's config, and its special tokens."""

import re
from collections import Counter
from math import prod
from typing import Any

import torch

from loaders.checkpoint.vision import IN_THE_ENCODER
from loaders.models.vision import Vision, vision_from_config
from scripts.random_weights import RandomModelError, RandomTensor

_SPECIAL_TOKEN = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")


def describe_vision(config: dict[str, Any], text_size: int) -> tuple[Vision, dict[str, Any]]:
    """Returns the shape's vision, and the preprocessor_config.json that suits its tower."""
    try:
        vision = vision_from_config(config, {}, text_size)
    except ValueError as error:
        raise RandomModelError(str(error)) from error
    patch_size, side = vision.tower.patch_size, vision.largest_size.width
    tile_side = config["vision_config"].get("image_size")
    own: dict[str, Any] = {
        "Gemma3ImageProcessorPil": {"size": {"height": side, "width": side}},
        "Idefics3ImageProcessorPil": {
            "size": {"longest_edge": side},
            "max_image_size": {"longest_edge": tile_side},
        },
        "PixtralImageProcessorPil": {"size": {"longest_edge": tile_side}},
        "Qwen2VLImageProcessorPil": {"size": {"shortest_edge": 56**2, "longest_edge": 4096**2}},
    }.get(vision.image_processor.rpartition(".")[2], {})
    return vision, {"patch_size": patch_size, "resample": vision.resample, **own}


def special_tokens(vision: Vision) -> tuple[str, list[str]]:
    """Returns the image token, and the other tokens that the text for an image has."""
    counts = Counter(_SPECIAL_TOKEN.findall(vision.expansion(vision.largest_size)))
    image_token, *others = (token for token, _ in counts.most_common())
    return image_token, others


def list_encoder_tensors(config: dict[str, Any]) -> list[RandomTensor]:
    """transformers defines the tower, so this needs the `vision` extra."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    unquantized = {key: value for key, value in config.items() if key != "quantization_config"}
    model_config = AutoConfig.for_model(**unquantized)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(model_config)  # type: ignore[no-untyped-call]
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    return [_describe(name, shape) for name, shape in shapes.items() if IN_THE_ENCODER.search(name)]


def _describe(name: str, shape: tuple[int, ...]) -> RandomTensor:
    if len(shape) > 1:
        return RandomTensor(name, shape, prod(shape[1:]) ** -0.5)
    return RandomTensor(name, shape, 0.1, mean=0.0 if name.endswith("bias") else 1.0)
