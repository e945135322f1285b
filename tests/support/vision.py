"""A small random model of each family with vision, drawn pictures, and transformers' answers about them."""

import base64
import copy
import io
import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from PIL import Image as Pillow
from PIL import ImageDraw
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText

from backends.protocol.images import Image
from backends.worker.image_encoder import ImageEncoder
from backends.worker.image_processor import ImageProcessor
from loaders.checkpoint.vision import read_preprocessor_config
from loaders.models.vision.base import Size
from loaders.settings.model import ModelSettings
from loaders.sources.model_source import open_source
from loaders.tokenization.model_text import load_model_text
from scripts.random_model import make_random_model
from tests.support.daemon import Daemon
from tests.support.families import FAMILIES, SIZES, randomize

IMAGE_TOKEN_ID = 5
NEEDS_TORCHVISION = {
    "gemma4_unified": "Gemma4UnifiedImageProcessor",
    "muse_glimmer": "MuseGlimmerImageProcessor",
}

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
        _GEMMA4_TOWER | {"position_embedding_size": 256, "use_clipped_linears": True},
    ),
    "gemma4_unified": _config(
        "gemma4_unified_text",
        FAMILIES["gemma4_unified_text"] | {"pad_token_id": 0},
        {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70},
    ),
    "muse_glimmer": _config(
        "muse_glimmer_text",
        FAMILIES["muse_glimmer_text"],
        _TOWER | {"patch_size": 8, "pos_emb_height": 4, "pos_emb_width": 4},
        out_hidden_size=128,
        projector_hidden_size=48,
    ),
    "qwen4_exp": _config("qwen4_exp_text", FAMILIES["qwen4_exp_text"] | _mrope(2, 1, 1), _QWEN3_TOWER),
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
    if model_type.startswith("gemma4"):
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
            elif name.endswith(("put_min", "put_max")):
                values.fill_(2.0 if name.endswith("max") else -2.0)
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


def load_encoder(folder: Path, dtype=torch.float32, device="cpu", max_tokens=4096):
    """Returns the model's spec with its vision, and its encoder."""
    source, vision = open_source(folder), read_vision(folder).with_max_tokens(max_tokens)
    spec = replace(source.read_spec(), vision=vision)
    heartbeat = SimpleNamespace(advance=lambda _: None, tick=lambda: None)
    return spec, ImageEncoder(
        vision, folder, source.find_checkpoint(spec), dtype, torch.device(device), heartbeat
    )


def resized(picture: Pillow.Image, vision) -> Image:
    size = vision.resized(Size(*picture.size))
    return Image.of(size, picture.resize(size, vision.resample).tobytes())


def image_processor(vision, config: dict[str, Any]):
    return ImageProcessor(vision, config).processor


class Answer(NamedTuple):
    prompt: list[int]
    pictures: list[Pillow.Image]
    output: list[int]
    logprobs: list[float]


def as_content(chat: list[str | Pillow.Image], detail: str = "auto") -> list[dict[str, Any]]:
    def part(value):
        if isinstance(value, str):
            return {"type": "text", "text": value}
        value.save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url, "detail": detail}}

    return list(map(part, chat))


def score_chats(daemon: Daemon, folder: Path, chats: list[list[Any]], count: int) -> list[Answer]:
    """Asks a random model for greedy tokens after each list of texts and pictures, all at once."""
    vision, tokenizer = read_vision(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    ours = load_model_text(open_source(folder), ModelSettings(), folder).tokenizer
    ids = {tuple(ours.piece(token_id)): token_id for token_id in range(tokenizer.get_vocab_size())}
    end_token = json.loads((folder / "tokenizer_config.json").read_text())["eos_token"]

    def ask(chat):
        body = {"messages": [{"role": "user", "content": as_content(chat)}], "max_tokens": count}
        body |= {"temperature": 0, "logprobs": True, "ignore_eos": True}
        reply = daemon.request("/v1/chat/completions", body, timeout_s=500)
        prompt = tokenizer.encode(f"user: {expanded(chat, vision)}{end_token}assistant:").ids
        assert reply["usage"]["prompt_tokens"] == len(prompt)
        rows = reply["choices"][0]["logprobs"]["content"]
        output = [ids[tuple(row["bytes"])] for row in rows]
        return Answer(prompt, pictures_of(chat), output, [row["logprob"] for row in rows])

    with ThreadPoolExecutor(len(chats)) as pool:
        return list(pool.map(ask, chats))


def pictures_of(chat: list[Any]) -> list[Pillow.Image]:
    return [part for part in chat if not isinstance(part, str)]


def expanded(chat: list[Any], vision) -> str:
    parts = (
        part if isinstance(part, str) else vision.expansion(vision.resized(Size(*part.size))) for part in chat
    )
    return "".join(parts)


class VisionOracle:
    """transformers resizes the pictures itself, and refuses a prompt with another number of image tokens.

    Where its processor needs torchvision, it gets our pixels, which another test compares with its own.
    """

    def __init__(self, folder: Path, dtype: torch.dtype = torch.float32, device: str = "cpu") -> None:
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).to(device).eval()
        self._vision, self._family = read_vision(folder), self.model.config.model_type
        self._ours = ImageProcessor(self._vision, read_preprocessor_config(folder))

    @torch.inference_mode()
    def logprobs(self, tokens: list[int], prompt_length: int, pictures: list[Pillow.Image]) -> torch.Tensor:
        """Returns [position, vocabulary]: row i is for the token after `tokens[i]`."""
        model, inputs = self.model, {"input_ids": torch.tensor([tokens])}
        is_image = (inputs["input_ids"] == self._vision.image_token_id).int()
        if pictures:
            assert not is_image[0, prompt_length:].any(), "transformers cannot go on after this output"
            inputs |= self._process(pictures)
            inputs["token_type_ids" if self._family == "gemma3" else "mm_token_type_ids"] = is_image
        inputs = {name: values.to(model.device) for name, values in inputs.items()}
        if self._family == "gemma4_unified":  # Left to itself, `forward` makes other masks than `generate`.
            like = torch.empty(1, len(tokens), 1, dtype=model.dtype, device=model.device)
            masks = model.create_masks_for_generate(
                model.config, like, None, None, None, is_image.to(model.device)
            )
            inputs["attention_mask"] = masks
        return model(**inputs).logits[0].float().log_softmax(1).cpu()

    def _process(self, pictures: list[Pillow.Image]) -> dict[str, torch.Tensor]:
        if self._family in NEEDS_TORCHVISION:
            each = [self._ours(resized(picture, self._vision)) for picture in pictures]
            return {name: torch.cat([inputs[name] for inputs in each]) for name in each[0]}
        # Mistral's processor passes this to the image processor.
        options = {"patch_size": self._vision.token_side} if self._family == "mistral3" else {}
        return dict(self._ours.processor(pictures, return_tensors="pt", **options))

    def chosen_logprobs(self, answer: Answer) -> torch.Tensor:
        return self._rows(answer)[range(len(answer.output)), answer.output]

    def assert_greedy(self, answer: Answer) -> None:
        rows = self._rows(answer)
        assert rows.argmax(1).tolist() == answer.output
        torch.testing.assert_close(torch.tensor(answer.logprobs), rows.amax(1), atol=1e-3, rtol=0)

    def _rows(self, answer: Answer) -> torch.Tensor:
        prompt, pictures, output, _ = answer
        return self.logprobs(prompt + output[:-1], len(prompt), pictures)[len(prompt) - 1 :]
