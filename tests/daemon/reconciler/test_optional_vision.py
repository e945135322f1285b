"""`vision: true` only warned in earlier releases, so a model that cannot have it is still served."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from daemon.reconciler.resolve import resolve_model
from loaders.planner.explain.report import draw_plan
from loaders.settings.model import ModelSettings
from scripts.random_model import SHAPES_FOLDER, make_random_model
from tests.support.planning import plan_change, plan_on
from tests.support.vision import save_vision_model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("vision"), "qwen3_vl")


def resolve(path, **settings):
    return resolve_model(ModelSettings(model_name=str(path), **{"vision": True, **settings}), "config")


def change_tower(change):
    def apply(folder):
        tensors = load_file(path := folder / "model.safetensors")
        changed = {name: change(values) if "visual" in name else values for name, values in tensors.items()}
        save_file({name: values for name, values in changed.items() if values is not None}, path)

    return apply


def write_preprocessor(content):
    return lambda folder: (folder / "preprocessor_config.json").write_text(content)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (change_tower(lambda _: None), "lack its image encoder"),
        (change_tower(lambda values: values.to(torch.float8_e4m3fn)), "its image encoder is quantized"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "has no preprocessor_config.json"),
        (write_preprocessor('{"max_pixels": "many"}'), "max_pixels"),
        (write_preprocessor('{"patch'), "preprocessor_config.json"),
    ],
)
def test_a_folder_whose_encoder_cannot_run_gets_a_warning(saved, tmp_path, damage, reason):
    damage(folder := shutil.copytree(saved, tmp_path / "m"))
    model = resolve(folder)
    (warning,) = model.warnings
    assert not model.spec.vision and warning.startswith("Serving m without vision: ") and reason in warning


def test_a_text_model_and_a_gguf_file_get_a_warning(tiny_folder, tmp_path):
    assert "the model has no image encoder" in resolve(tiny_folder).warnings[0]
    (path,) = make_random_model("tiny", tmp_path / "gguf", quantized="Q8_0").iterdir()
    assert "cannot read a GGUF model's mmproj file" in resolve(path).warnings[0]


def test_the_settings_switch_it_on_and_limit_it(saved, tmp_path):
    assert resolve(saved, vision=False).spec.vision is None
    assert resolve(saved, max_image_tokens=100).spec.vision.max_tokens == 100
    folder = shutil.copytree(saved, tmp_path / "m")  # transformers 5 nests the image processor's config.
    (folder / "preprocessor_config.json").unlink()
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": {"max_pixels": 256 * 77}}))
    assert resolve(folder).spec.vision.max_tokens == 77


def test_a_limit_on_images_that_cannot_hold_is_noted(saved, tmp_path):
    def notes(folder, **settings):
        (model,) = plan_on("1xH100", resolve(folder, max_image_tokens=1, **settings)).models
        return " ".join(note for note in model.notes if "max_image_tokens" in note)

    assert notes(saved) == ""
    assert notes(saved, vision=False) == "max_image_tokens has no effect without vision: true."
    gemma = save_vision_model(tmp_path, "gemma3")  # All its images have one size.
    assert notes(gemma).startswith(f"max_image_tokens is raised to {resolve(gemma).spec.vision.max_tokens},")


@pytest.mark.parametrize(("machine", "settings"), [("1xH100", {}), ("4x3090", {"gpu_strategy": "layers"})])
def test_the_leader_is_planned_with_the_encoder(machine, settings):
    plan = plan_on(machine, resolve(SHAPES_FOLDER / "Qwen3.8-27B-vision", **settings))
    assert plan.models[0].spec.vision.max_tokens == 4096
    assert "The image encoder takes 879 MiB of the weights" in " ".join(draw_plan(plan).split())


def test_an_encoder_that_does_not_fit_is_left_out_with_a_warning():
    (model,) = plan_on("1xH100", resolve(SHAPES_FOLDER / "Qwen3.8-27B-vision", gpu_split=[53])).models
    assert model.spec.vision is None and "image encoder does not fit" in model.warnings[0]


def test_an_encoder_that_does_not_fit_costs_no_mtp_head():
    settings = {"gpu_split": [56], "max_image_tokens": 32768, "draft_model": {"draft_mode": "mtp"}}
    (model,) = plan_on("1xH100", resolve(SHAPES_FOLDER / "Qwen3.8-27B-vision", **settings)).models
    assert model.spec.mtp and model.spec.vision is None and len(model.warnings) == 1


def plan_int4(machine, **settings):
    return plan_on(machine, resolve(SHAPES_FOLDER / "Qwen3.8-27B-vision", quantization="int4", **settings))


@pytest.mark.parametrize(
    ("context", "image_tokens", "batch"), [(8192, 4096, 4), (20480, 2048, 4), (32768, 1024, 1)]
)
def test_unset_sizes_give_way_before_the_encoder(context, image_tokens, batch):
    (model,) = plan_int4("1xA10G", max_seq_len=context).models
    assert model.spec.vision.max_tokens == image_tokens and not model.warnings
    assert model.limits.max_seq_len == context and model.limits.max_batch_size >= batch


def test_sizes_that_are_set_are_kept_and_named():
    (model,) = plan_int4("1xA10G", max_seq_len=32768, max_image_tokens=4096).models
    assert model.spec.vision is None and "lower max_image_tokens or max_seq_len" in model.warnings[0]
    assert model.limits == plan_int4("1xA10G", max_seq_len=32768, vision=False).models[0].limits


def test_the_advice_for_a_longer_context_keeps_the_encoder():
    advice = re.search(r"set max_seq_len: (\d+)\. (.*?)\.", " ".join(draw_plan(plan_int4("1xA10G")).split()))
    vision = plan_int4("1xA10G", max_seq_len=int(advice[1])).models[0].spec.vision
    assert advice[2].endswith(f"images of up to {vision.max_tokens:,} tokens")


@pytest.mark.parametrize("vision", [False, True])
def test_a_model_that_is_short_of_memory_costs_another_no_vision(vision):
    shape = SHAPES_FOLDER / "Qwen3.8-27B-vision"
    tight = resolve(shape, id="tight", vision=vision, gpu_split=[52.5, 0])
    first, second = plan_on("2xH100", tight, resolve(shape, id="roomy", gpus=[1])).models
    assert first.spec.vision is None and second.spec.vision.max_tokens == 4096


def test_a_running_model_keeps_its_lowered_images():
    model = resolve(SHAPES_FOLDER / "Qwen3.8-27B-vision", quantization="int4", max_seq_len=32768)
    before = plan_on("1xA10G", model)
    assert "max_image_tokens is lowered from 4,096 to 1,024 to fit." in before.models[0].notes
    assert plan_change("1xA10G", before, model).models[0].spec == before.models[0].spec
