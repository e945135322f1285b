"""Each family's resizing, tokens and size, against transformers' processors and models."""

import copy
import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from backends.worker.image_processor import ImageProcessor
from loaders.checkpoint.vision import IN_THE_ENCODER
from loaders.models.vision import vision_from_config
from loaders.models.vision.base import Size
from tests.support.vision import NEEDS_TORCHVISION, VISION_FAMILIES, image_processor, resized

_RANDOM = random.Random(0)
SIZES = [Size(1, 1), Size(3, 500), Size(900, 7), Size(256, 256), Size(1281, 720)]
SIZES += [Size(_RANDOM.randint(10, 700), _RANDOM.randint(10, 700)) for _ in range(25)]

QWEN_BOUNDS = {"patch_size": 8, "size": {"shortest_edge": 4096, "longest_edge": 90_000}}
GEMMA_4_TOKENS = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
IDEFICS_TOKENS = {"fake_image_token": "<fake_token_around_image>", "global_image_tag": "<global-img>"}
IDEFICS_TOKENS |= {"image_token": "<image>", "image_seq_len": 9}
IDEFICS_BOUNDS = {"size": {"longest_edge": 90}, "max_image_size": {"longest_edge": 24}}
PIXTRAL_TOKENS = {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}
# A family, its image processor's config, its processor, and what that takes from the tokenizer and config.
PROCESSORS = [
    ("qwen3_vl", QWEN_BOUNDS, "qwen3_vl.Qwen3VL", {"image_token": "<|image_pad|>"}),
    ("qwen3_vl", QWEN_BOUNDS | {"max_pixels": 50_000}, "qwen3_vl.Qwen3VL", {"image_token": "<|image_pad|>"}),
    ("gemma4", {"patch_size": 4, "max_soft_tokens": 140}, "gemma4.Gemma4", GEMMA_4_TOKENS),
    ("idefics3", IDEFICS_BOUNDS, "idefics3.Idefics3", IDEFICS_TOKENS),
    ("idefics3", IDEFICS_BOUNDS | {"do_image_splitting": False}, "idefics3.Idefics3", IDEFICS_TOKENS),
    (
        "mistral3",
        {"patch_size": 8, "size": {"longest_edge": 300}},
        "pixtral.Pixtral",
        PIXTRAL_TOKENS | {"patch_size": 4, "spatial_merge_size": 2},
    ),
]


def vision_of(family, preprocessor=None):
    return vision_from_config(VISION_FAMILIES[family] | {"model_type": family}, preprocessor or {}, 96)


@pytest.mark.parametrize(("family", "preprocessor"), [case[:2] for case in PROCESSORS])
def test_resizing_first_gives_the_pixels_of_transformers(family, preprocessor):
    vision = vision_of(family, preprocessor)
    theirs = partial(image_processor(vision, copy.deepcopy(preprocessor)), return_tensors="pt")
    for size in SIZES:
        picture = Image.frombytes("RGB", size, _RANDOM.randbytes(3 * size.width * size.height))
        ours = theirs(picture.resize(vision.resized(size), vision.resample), do_resize=False)
        assert ours["pixel_values"].equal(theirs(picture)["pixel_values"]), size


@pytest.mark.parametrize(("family", "preprocessor", "name", "attributes"), PROCESSORS)
def test_an_image_has_the_tokens_that_transformers_gives_it(family, preprocessor, name, attributes):
    vision, (folder, prefix) = vision_of(family, preprocessor), name.split(".")
    theirs = image_processor(vision, copy.deepcopy(preprocessor))
    # Some of these modules import torchvision.
    module = pytest.importorskip(f"transformers.models.{folder}.processing_{folder}")
    replace_image_token = getattr(module, f"{prefix}Processor").replace_image_token
    options = {"return_tensors": "pt"} | ({"return_row_col_info": True} if family == "idefics3" else {})
    for size in SIZES:
        inputs, new_size = theirs(Image.new("RGB", size), **options), vision.resized(size)
        text = replace_image_token(SimpleNamespace(image_processor=theirs, **attributes), inputs, 0)
        assert vision.expansion(new_size) == text, size
        assert vision.num_tokens(new_size) == text.count(attributes["image_token"])


@pytest.mark.parametrize("family", NEEDS_TORCHVISION)
def test_a_borrowed_processor_gives_the_inputs_of_the_familys_own(family):
    pytest.importorskip("torchvision")
    preprocessor = (
        {"patch_size": 8, "max_image_tokens": 300} if family == "muse_glimmer" else {"patch_size": 4}
    )
    vision, theirs = (
        vision_of(family, preprocessor),
        getattr(transformers, NEEDS_TORCHVISION[family])(**preprocessor),
    )
    for size in SIZES:
        picture = Image.frombytes("RGB", size, _RANDOM.randbytes(3 * size.width * size.height))
        image = resized(picture, vision)
        ours, after_their_resize = (
            ImageProcessor(vision, preprocessor)(image),
            theirs(picture, return_tensors="pt"),
        )
        expected = theirs(picture.resize(image.size, vision.resample), do_resize=False, return_tensors="pt")
        torch.testing.assert_close(ours.pop("pixel_values"), expected["pixel_values"])
        ((name, positions),) = ours.items()
        assert positions.equal(after_their_resize[name]), size


@pytest.mark.parametrize("family", VISION_FAMILIES)
@pytest.mark.parametrize("limit", [1, 50, 300, 4096])
def test_no_image_takes_more_than_the_planned_tokens(family, limit):
    vision = vision_of(family).with_max_tokens(limit)
    assert vision.max_tokens <= max(limit, vision.min_tokens)
    for size in (*SIZES, Size(100_000, 1), Size(2, 65_000), Size(12_000, 9000)):
        high, low = (vision.num_tokens(vision.resized(size, low_detail)) for low_detail in (False, True))
        assert 0 < high <= vision.max_tokens and 0 < low <= min(256, vision.max_tokens), size


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_the_count_of_parameters_is_a_tight_upper_bound(family):
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(
            AutoConfig.for_model(family, **copy.deepcopy(VISION_FAMILIES[family]))
        )
    count = sum(values.numel() for name, values in model.state_dict().items() if IN_THE_ENCODER.search(name))
    assert count <= vision_of(family).num_parameters <= 1.05 * count
