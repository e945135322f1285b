"""A small random model of each family with vision, drawn pictures, and transformers' answers about them."""

import copy
import random
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from PIL import Image as Pillow
from PIL import ImageDraw
from transformers import AutoConfig, AutoModelForImageTextToText

from backends.protocol.images import Image
from loaders.checkpoint.vision import read_preprocessor_config
from loaders.models.vision.base import Size
from loaders.sources.model_source import open_source
from scripts.random_model import make_random_model
from tests.support.families import FAMILIES, SIZES, randomize

IMAGE_TOKEN_ID = 5

_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 48, "depth": 3, "num_heads": 2, "out_hidden_size": 96}
_QWEN3_TOWER = _QWEN_TOWER | {"patch_size": 8, "num_position_embeddings": 36}
_DEEPSTACK = _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "standardize": True}


def _mrope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}}


def _config(text_type, text, vision, **outer):
    text_config = SIZES | {"model_type": text_type} | text
    return {"text_config": text_config, "vision_config": vision, "image_token_id": IMAGE_TOKEN_ID, **outer}


VISION_FAMILIES: dict[str, dict[str, Any]] = {
    "idefics3": _config("llama", {}, _TOWER | {"image_size": 24, "patch_size": 4}, pad_token_id=0),
    "qwen3_5": _config("qwen3_5_text", FAMILIES["qwen3_5_text"] | _mrope(2, 1, 1), _QWEN3_TOWER),
    "qwen3_5_moe": _config("qwen3_5_moe_text", FAMILIES["qwen3_5_moe_text"] | _mrope(2, 1, 1), _QWEN3_TOWER),
    "qwen2_5_vl": _config(
        "qwen2_5_vl_text",
        _mrope(2, 3, 3),
        _QWEN_TOWER | {"patch_size": 8, "window_size": 32, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": _config("qwen3_vl_text", FAMILIES["qwen3"] | _mrope(6, 5, 5), _DEEPSTACK),
    "qwen3_vl_moe": _config("qwen3_vl_moe_text", FAMILIES["qwen3_moe"] | _mrope(4, 2, 2), _DEEPSTACK),
    "gemma3": _config(
        "gemma3_text",
        FAMILIES["gemma3_text"],
        _TOWER | {"image_size": 56, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=49,
        image_token_index=IMAGE_TOKEN_ID,
    ),
    "gemma4": _config(
        "gemma4_text",
        FAMILIES["gemma4_text"] | {"use_bidirectional_attention": "vision", "pad_token_id": 0},
        _GEMMA4_TOWER | {"position_embedding_size": 256},
    ),
    "mistral3": _config(
        "ministral3",
        FAMILIES["ministral3"],
        _TOWER | {"model_type": "pixtral", "image_size": 64, "patch_size": 4, "head_dim": 16},
        image_token_index=IMAGE_TOKEN_ID,
    ),
}


def save_vision_model(folder: Path, model_type: str, **changes: Any) -> Path:
    """The tokenizer and the processor's config are the script's, and transformers saves the rest."""
    config = copy.deepcopy(VISION_FAMILIES[model_type]) | {"model_type": model_type}
    config["text_config"] |= changes
    make_random_model(config, folder, with_vision=True)
    if model_type == "gemma4":
        (folder / "preprocessor_config.json").write_text('{"patch_size": 4, "max_soft_tokens": 70}')
    for path in folder.glob("model*"):
        path.unlink()
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**config))
    randomize(model)
    with torch.no_grad():
        for name, values in [*model.named_parameters(), *model.named_buffers()]:
            if values.dim() > 3:  # a convolution
                values.normal_(std=values[0].numel() ** -0.5)
            elif ".std_" in name:
                values.normal_(0.2, 0.05)
    model.save_pretrained(folder)
    return folder


def draw(seed: int, width: int, height: int) -> Pillow.Image:
    rng, picture = random.Random(seed), Pillow.new("RGB", (width, height), "white")
    for _ in range(8):
        (left, right), (top, bottom) = (sorted(rng.choices(range(side), k=2)) for side in (width, height))
        ImageDraw.Draw(picture).ellipse((left, top, right, bottom), tuple(rng.choices(range(256), k=3)))
    return picture


def read_vision(folder: Path):
    source = open_source(folder)
    return source.read_vision(source.read_spec())


def resized(picture: Pillow.Image, vision) -> Image:
    size = vision.resized(Size(*picture.size))
    return Image.of(size, picture.resize(size, vision.resample).tobytes())


class VisionOracle:
    """transformers resizes the pictures itself, and refuses a prompt with another number of image tokens."""

    def __init__(self, folder: Path, dtype: torch.dtype = torch.float32, device: str = "cpu") -> None:
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).to(device).eval()
        vision = read_vision(folder)
        self._image_token_id = vision.image_token_id
        module, _, name = vision.image_processor.rpartition(".")
        processor_class = getattr(import_module(f"transformers.models.{module}"), name)
        self._processor = processor_class.from_dict(read_preprocessor_config(folder))
        # Mistral's processor passes this to the image processor.
        self._options = {"patch_size": vision.token_side} if "Pixtral" in name else {}

    @torch.inference_mode()
    def logprobs(self, tokens: list[int], prompt_length: int, pictures: list[Pillow.Image]) -> torch.Tensor:
        """Returns [position, vocabulary]: row i is for the token after `tokens[i]`."""
        inputs = {"input_ids": torch.tensor([tokens])}
        if pictures:
            inputs |= self._processor(pictures, return_tensors="pt", **self._options)
            is_image = (inputs["input_ids"] == self._image_token_id).int()
            assert not is_image[0, prompt_length:].any(), "transformers cannot go on after this output"
            inputs["token_type_ids" if self.model.config.model_type == "gemma3" else "mm_token_type_ids"] = (
                is_image
            )
        inputs = {name: values.to(self.model.device) for name, values in inputs.items()}
        return self.model(**inputs).logits[0].float().log_softmax(1).cpu()

    def assert_greedy(self, prompt, pictures, output, logprobs, tolerance=1e-3) -> None:
        rows = self.logprobs(prompt + output[:-1], len(prompt), pictures)[len(prompt) - 1 :]
        assert rows.argmax(1).tolist() == output
        torch.testing.assert_close(torch.tensor(logprobs), rows.amax(1), atol=tolerance, rtol=0)
