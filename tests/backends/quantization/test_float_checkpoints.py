"""Unquantized checkpoints, in each of the layouts in which they are saved."""

import json
import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from backends.quantization.checkpoint import CheckpointReader
from loaders.checkpoint import find_checkpoint
from loaders.checkpoint.config_file import read_model_spec
from loaders.errors import ModelFolderError
from loaders.models.shard import Span
from scripts.random_model import make_random_model, read_shape
from tests.support.packers import copy_with, read_tensors


def open_folder(folder):
    return CheckpointReader(find_checkpoint(folder, read_model_spec(folder)), torch.device("cpu"))


def assert_holds(folder, expected):
    reader = open_folder(folder)
    assert reader.checkpoint.keys() == expected.keys()
    for name, value in expected.items():
        torch.testing.assert_close(reader.read(name), value, rtol=0, atol=0)
        if value.ndim == 2:
            assert torch.equal(reader.read_slice(name, Span(1, 3), Span(5, 77)), value[1:3, 5:77])


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("shards", [1, 3])
def test_bin_files_read_as_in_torchs_weights_only_mode(tiny_folder, tmp_path, shards, is_zip):
    tensors, folder = read_tensors(tiny_folder), copy_with(tiny_folder, tmp_path / "model", None)
    embedding = tensors["model.embed_tokens.weight"]
    # A parameter, a transposed view, a view into a larger storage, and other types.
    tensors["model.norm.weight"] = torch.nn.Parameter(tensors["model.norm.weight"].bfloat16())
    tensors["lm_head.weight"] = tensors["lm_head.weight"].half().T.contiguous().T
    tensors["model.embed_tokens.weight"] = torch.cat([embedding * 2, embedding], 1)[:, 128:]
    names = [f"pytorch_model-{n}-of-3.bin" for n in range(3)] if shards > 1 else ["pytorch_model.bin"]
    weight_map = {key: names[number % shards] for number, key in enumerate(tensors)}
    expected = {}
    for name in names:
        part = {key: value for key, value in tensors.items() if weight_map[key] == name}
        leftovers = {"step": 3, "mask": torch.ones(3, dtype=torch.bool), "empty": torch.ones(0)}
        if is_zip:
            leftovers["eight"] = torch.ones(2).to(torch.float8_e4m3fn)
        torch.save(part | leftovers, folder / name, _use_new_zipfile_serialization=is_zip)
        loaded = torch.load(folder / name, weights_only=True)
        expected |= {key: loaded[key].detach() for key in part}
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_holds(folder, expected)


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_experts_that_transformers_saved_fused(tmp_path, model_type):
    shape = read_shape("tiny") | {"model_type": model_type, "num_local_experts": 3, "num_experts_per_tok": 2}
    source = make_random_model(shape | {"moe_intermediate_size": 256}, tmp_path / "source")
    AutoModelForCausalLM.from_pretrained(source).save_pretrained(
        tmp_path / "fused", save_original_format=False
    )
    assert {"model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.gate.weight"} < set(
        read_tensors(tmp_path / "fused")
    )
    assert_holds(tmp_path / "fused", read_tensors(source))


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_3_beside_its_image_encoder(tmp_path, prefix):
    shape = read_shape("tiny") | {"model_type": "gemma3_text", "tie_word_embeddings": True}
    expected = read_tensors(source := make_random_model(shape, tmp_path / "source"))
    tensors = {name.replace("model.", prefix, 1): value for name, value in expected.items()}
    tensors["vision_tower.vision_model.encoder.layers.0.self_attn.q_proj.weight"] = torch.ones(4, 4)
    assert_holds(
        copy_with(source, tmp_path / "model", tensors, model_type="gemma3", text_config=shape), expected
    )


@pytest.mark.parametrize("same_size", [False, True], ids=["another size", "the same size"])
def test_a_file_that_changed_after_the_check_is_not_read(tiny_folder, tmp_path, same_size):
    reader = open_folder(folder := copy_with(tiny_folder, tmp_path / "model", read_tensors(tiny_folder)))
    path = folder / "model.safetensors"
    modified_s = path.stat().st_mtime
    path.write_bytes(path.read_bytes()[:-4] + b"\0" * 4 if same_size else b"a new download")
    os.utime(path, (modified_s + 1, modified_s + 1))
    with pytest.raises(ModelFolderError, match=r"model\.safetensors has changed"):
        reader.read("model.norm.weight")
