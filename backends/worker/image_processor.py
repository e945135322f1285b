"""Turns a resized image into a vision tower's inputs, with one of transformers' Pillow processors."""

from importlib import import_module
from typing import Any

import numpy
from torch import Tensor

from backends.protocol.images import Image
from loaders.models.vision.base import VisionSpec

_TOWER_INPUTS = (
    "pixel_values",
    "pixel_attention_mask",
    "image_grid_thw",
    "image_position_ids",
    "image_sizes",
)


class ImageProcessor:
    def __init__(self, vision: VisionSpec, config: dict[str, Any]) -> None:
        # transformers' top level would refuse some of these classes, whose comments mention torchvision.
        module, _, name = vision.image_processor.rpartition(".")
        processor_class = getattr(import_module(f"transformers.models.{module}"), name)
        self.processor = processor_class.from_dict(vision.processor_config(config))
        self._vision = vision

    def __call__(self, image: Image) -> dict[str, Tensor]:
        pixels = numpy.frombuffer(image.pixels, numpy.uint8).reshape(image.size.height, image.size.width, 3)
        inputs = self.processor(
            pixels, do_resize=False, input_data_format="channels_last", return_tensors="pt"
        )
        if self._vision.has_frames_first:
            patches = inputs["pixel_values"].unflatten(1, (3, -1, self._vision.tower.patch_size**2))
            inputs["pixel_values"] = patches.transpose(1, 2).flatten(1)
        return {name: inputs[name] for name in _TOWER_INPUTS if name in inputs}
