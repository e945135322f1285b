"""Reading config.json and weight files, above all damaged and unusual ones."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from loaders.checkpoint import find_checkpoint
from loaders.checkpoint.config_file import read_model_spec
from loaders.errors import ModelFolderError
from loaders.models.rope import Rope
from loaders.models.tensors import model_tensors
from tests.support.daemon import GPULOOM, checkout_environment
from tests.support.packers import copy_with, read_tensors

EMBEDDING, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture
def folder(tmp_path, tiny_folder):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def edit_config(folder, encoding="utf-8", **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding=encoding)


def convert_to_bin(folder, is_zip=True):
    """The index of the safetensors files stays, as after a download of *.json and *.bin."""
    index = (folder / "model.safetensors.index.json").read_text()
    (folder / "pytorch_model.bin.index.json").write_text(index.replace(".safetensors", ".bin"))
    for path in folder.glob("*.safetensors"):
        torch.save(load_file(path), path.with_suffix(".bin"), _use_new_zipfile_serialization=is_zip)
        path.unlink()


def check(folder):
    return find_checkpoint(folder, read_model_spec(folder))


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_theta": 500, "rope_scaling": {"type": "llama3", **LLAMA3}},
        {"rope_theta": 500, "rope_scaling": {"rope_type": "llama3", **LLAMA3}, "encoding": "utf-8-sig"},
        {"rope_scaling": None, "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    ],
)
def test_each_spelling_of_rope_reads_the_same(folder, changes):
    edit_config(folder, **changes)
    assert read_model_spec(folder).rope == Rope("llama3", 500.0, **LLAMA3)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'. It runs: .*llama"),
        ({"rope_scaling": {"type": "spiral"}}, "'spiral' is not supported. Known: default, linear, .*llama3"),
        ({"attention_bias": True}, "holds model.layers.0.self_attn.q_proj.bias"),
        ({"is_causal": False}, "is_causal: false makes this an encoder"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "4 attention heads cannot share 3"),
        ({"intermediate_size": 512}, r"gate_proj.weight is F32 \[256, 128\].*\[512, 128\]"),
        ({"num_hidden_layers": 3}, "holds model.layers.2"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(folder, changes, reason):
    edit_config(folder, **changes)
    with pytest.raises(ModelFolderError, match=reason):
        check(folder)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda path: path.unlink(), "Cannot read"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: (path.unlink(), path.symlink_to("../../blobs/1f")), "link to ../../blobs/1f"),
    ],
)
@pytest.mark.parametrize("kind", ["safetensors", "zip", "old"])
def test_a_damaged_shard_is_named(folder, damage, reason, kind):
    if kind != "safetensors":
        convert_to_bin(folder, is_zip=kind == "zip")
    damage(shard := max(folder.glob("*-of-*")))
    with pytest.raises(ModelFolderError, match=reason) as error:
        check(folder)
    assert shard.name in str(error.value)


def test_with_no_index_the_models_own_tensors_are_found_among_unrelated_files(folder):
    (folder / "model.safetensors.index.json").unlink()
    save_file(
        {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}, folder / "leftover.safetensors"
    )
    (folder / "consolidated.safetensors").write_bytes(b"half a download")
    assert check(folder).keys() == model_tensors(read_model_spec(folder)).keys()

    shutil.copy(max(folder.glob("model-*.safetensors")), folder / "old.safetensors")
    with pytest.raises(ModelFolderError, match=r"old.safetensors both hold"):
        check(folder)


def test_a_tied_table_is_found_under_either_name(folder):
    tensors = {
        name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()
    }
    del tensors[EMBEDDING]
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, tie_word_embeddings=True)
    assert check(folder)[EMBEDDING].values.name == LM_HEAD


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_that_names_code_is_refused_and_not_run(tiny_folder, tmp_path, is_zip):
    class MakesAFile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    folder = copy_with(tiny_folder, tmp_path / "model", None)
    content = read_tensors(tiny_folder) | {"extra": MakesAFile()}
    torch.save(content, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(ModelFolderError, match=r"pytorch_model\.bin holds more than weights: it names"):
        check(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_garbled_pickle_is_refused_or_stays_inside_its_file(folder, is_zip):
    convert_to_bin(folder, is_zip)
    data, generator, refusals = (shard := min(folder.glob("*.bin"))).read_bytes(), random.Random(0), 0
    for _ in range(100):
        at = generator.randrange(1000)
        shard.write_bytes(data[:at] + generator.randbytes(1) + data[at + 1 :])
        try:
            tensors = [tensor.values for tensor in check(folder).values()]
        except ModelFolderError:
            refusals += 1
        else:
            for tensor in tensors:
                assert tensor.offset_bytes + tensor.extent_bytes <= tensor.file_version.size_bytes
    assert refusals > 50


def test_bin_files_are_checked_among_unrelated_files_and_without_torch(folder):
    convert_to_bin(folder)
    save_file({"base_model.model.lm_head.lora_A.weight": torch.ones(4)}, folder / "adapter.safetensors")
    program = (
        "import sys, pathlib\n"
        "from loaders.checkpoint import find_checkpoint\n"
        "from loaders.checkpoint.config_file import read_model_spec\n"
        "folder = pathlib.Path(sys.argv[1])\n"
        "print(len(find_checkpoint(folder, read_model_spec(folder))), 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, folder], env=checkout_environment())
    assert output.split() == [b"21", b"False"]


@pytest.mark.parametrize(
    ("file", "mark", "name"),
    [("output.safetensors", "q_invperm", "EXL2"), ("model.safetensors", "W_q", "HQQ")],
)
def test_formats_that_config_json_does_not_declare(tiny_folder, tmp_path, file, mark, name):
    folder = copy_with(tiny_folder, tmp_path / "model", None)
    tensors = {
        key.replace("proj.weight", f"proj.{mark}"): value for key, value in read_tensors(tiny_folder).items()
    }
    save_file(tensors, folder / file)
    with pytest.raises(ModelFolderError, match=f"{name} weights.*Download the original"):
        check(folder)


@pytest.mark.parametrize("model_name", ["gguf", "gguf/m.Q4_K_M.gguf", "exl2"])
def test_plan_refuses_unreadable_weights(tiny_folder, tmp_path, model_name):
    (tmp_path / "gguf").mkdir()
    (tmp_path / "gguf/m.Q4_K_M.gguf").write_bytes(b"GGUF")
    exl2 = copy_with(tiny_folder, tmp_path / "exl2", None)
    save_file({"lm_head.q_invperm": torch.ones(1)}, exl2 / "output-00001-of-00002.safetensors")
    (tmp_path / "config.yml").write_text(json.dumps({"model": {"model_dir": ".", "model_name": model_name}}))
    command = [*GPULOOM, "plan", "--gpus", "24"]
    result = subprocess.run(command, cwd=tmp_path, env=checkout_environment(), capture_output=True, text=True)
    assert result.returncode == 1
    reason = "holds EXL2 weights" if model_name == "exl2" else "m.Q4_K_M.gguf is cut short"
    assert reason in " ".join(result.stderr.split())


@pytest.mark.parametrize("has_config", [False, True])
def test_mistrals_native_format_is_refused_unless_the_usual_files_lie_beside_it(folder, has_config):
    (folder / "params.json").write_text('{"dim": 128}')
    native = dict.fromkeys(["layers.0.attention.wq.weight", "norm.weight", "output.weight"])
    save_file({name: torch.ones(4) for name in native}, folder / "consolidated.safetensors")
    assert EMBEDDING in check(folder)
    for path in (*folder.glob("model*"), *(() if has_config else [folder / "config.json"])):
        path.unlink()
    with pytest.raises(ModelFolderError, match=r"only in Mistral's .* Download its Hugging Face version"):
        check(folder)


def test_a_gguf_file_beside_the_weights_is_ignored(folder):
    (folder / "converted.gguf").write_bytes(b"GGUF")
    assert EMBEDDING in check(folder)


def with_tensor(source, folder, name):
    return copy_with(source, folder, read_tensors(source) | {name: torch.ones(4)})


@pytest.mark.parametrize(
    "part",
    [
        *("self_attn.sinks", "self_attn.q_norm.weight", "pre_feedforward_layernorm.weight", "mlp.act.scales"),
        *("mlp.shared_expert.up_proj.weight", "mlp.up_proj.lora_A.weight", "mlp.up_proj.pre_quant_scale"),
    ],
)
def test_a_tensor_that_its_layer_does_not_use_is_refused_by_name(tiny_folder, tmp_path, part):
    with pytest.raises(ModelFolderError, match=f"holds 'model.layers.1.{part}', which a llama layer"):
        check(with_tensor(tiny_folder, tmp_path / "model", f"model.layers.1.{part}"))


@pytest.mark.parametrize(
    "name",
    [
        *(f"model.layers.0.self_attn.{part}" for part in ("rotary_emb.cos_cached", "k_scale", "kv_scale")),
        *(f"model.layers.0.mlp.up_proj.{part}" for part in ("input_scale", "weight_scale", "_extra_state")),
        *("model.layers.2.eh_proj.weight", "mtp.layers.0.norm.weight", "v_head.summary.weight"),
    ],
)
def test_harmless_tensors_and_those_outside_the_served_layers_are_ignored(tiny_folder, tmp_path, name):
    assert check(with_tensor(tiny_folder, tmp_path / "model", name)).keys() == check(tiny_folder).keys()
