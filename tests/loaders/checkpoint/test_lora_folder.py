"""LoRA folders, with peft as the oracle."""

import json
import os
import shutil

import pytest
import torch
from msgspec.structs import replace
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from backends.quantization.checkpoint import read_tensor
from loaders.checkpoint.config_file import read_model_spec
from loaders.checkpoint.lora_folder import read_lora, read_loras
from loaders.errors import ModelFolderError
from loaders.models.lora import MAX_LORAS
from loaders.models.shard import Axis, Shard, Span
from loaders.planner.memory import Footprint
from loaders.settings.model import LoraChoice, LoraSettings
from tests.support.adapters import save_adapter
from tests.support.engine import load, scored
from tests.support.families import FAMILIES, save_model
from tests.support.oracle import Oracle

# peft warns about the unusual configs that these tests save.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

WEIGHTS = "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"), attention_bias=True)


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    return save_adapter(base, tmp_path_factory.mktemp("saved"), 0)


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "loras" / "a")


def read(folder, base, **choice):
    return read_lora(folder, LoraChoice(name="a", **choice), read_model_spec(base))


def deltas(adapter):
    def floats(info):
        return read_tensor(info, torch.device("cpu")).float()

    return {pair.target: pair.scale * floats(pair.lora_b) @ floats(pair.lora_a) for pair in adapter.pairs}


def assert_as_peft(folder, base):
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder).base_model.model
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}
    expected = {f"{name}.weight": layer.get_delta_weight("default") for name, layer in layers.items()}
    torch.testing.assert_close(deltas(read(folder, base)), expected)


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    save_file(
        edit({name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}), folder / WEIGHTS
    )


@pytest.mark.parametrize(
    "config",
    [
        {"use_rslora": True, "r": 6, "lora_alpha": 5},
        {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [0, 2]},
        {"target_modules": r"^(?!.*mlp).*\.[12]\..*_proj", "exclude_modules": ["k_proj"]},
        {
            "rank_pattern": {"layers.1.self_attn.q_proj": 2, "q_proj": 12, r"^model\.layers\.[02]\.mlp.*": 3},
            "alpha_pattern": {"proj": 99, "(gate|up)_proj": 1, "up_proj": 50, "v.proj": 3},
        },
    ],
)
def test_each_matrix_gets_what_peft_adds_to_it(base, tmp_path, config):
    assert_as_peft(save_adapter(base, tmp_path, 1, **config), base)


@pytest.mark.parametrize(
    ("family", "targets"), [("phi3", "all-linear"), ("gemma3_text", "all-linear"), ("mixtral", ["q_proj"])]
)
def test_other_families_match_peft(tmp_path, family, targets):
    base = save_model(tmp_path / "base", family, **FAMILIES[family])
    assert_as_peft(save_adapter(base, tmp_path / "a", 1, target_modules=targets), base)


PROJECTIONS = r".*(_attn|mlp|shared_expert)\.\w*proj\w*"


@pytest.mark.parametrize(
    ("family", "targets", "count"),
    [
        ("qwen3_5_moe_text", PROJECTIONS, 12),
        ("qwen3_next", r".*_attn\.\w*proj\w*", 7),  # peft would extend its MLPs' names to the experts.
        ("gemma4_text", PROJECTIONS + r"|.*\d\.per_layer_(input_gate|projection)", 9),
        ("nemotron_h", r".*\.(in|q|k|v|o|fc._latent|shared_experts\.\w+)_proj", 9),
        ("laguna", r".*_attn\.\w_proj", 5),
        ("glm4", "all-linear", 6),
    ],
    ids=["qwen3_5_moe", "qwen3_next", "gemma4", "nemotron_h", "laguna", "glm4"],
)
def test_every_projection_of_the_newer_layers_computes_what_peft_does(tmp_path, family, targets, count):
    base = save_model(tmp_path / "base", family, **FAMILIES[family])
    adapter = read(save_adapter(base, tmp_path / "a", 1, target_modules=targets), base)
    assert len(adapter.ranks) == count
    merged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "a")
    merged.merge_and_unload().save_pretrained(tmp_path / "merged")
    model = load(base, adapters=(adapter,))[0]
    tokens, logprobs = scored(model, list(range(3, 30)), 2, adapters=(adapter,))
    assert logprobs == pytest.approx(Oracle(tmp_path / "merged").chosen_logprobs(tokens), abs=1e-3)


def test_keys_and_values_that_gemma_4_never_computes_need_no_adapter(tmp_path):
    base = save_model(tmp_path / "base", "gemma4_text", **FAMILIES["gemma4_text"])
    folder = save_adapter(base, tmp_path / "a", 1, target_modules=["q_proj", "k_proj"])
    leftover = "base_model.model.model.layers.5.self_attn.k_proj.lora_A.weight"
    edit_tensors(folder, lambda tensors: tensors | {leftover: torch.ones(4, 96)})
    assert read(folder, base).ranks == {"self_attn.q_proj": [4] * 6, "self_attn.k_proj": [4] * 4 + [0] * 2}


@pytest.mark.parametrize(
    "changes",
    [
        {"layers_to_transform": 0},
        {"target_modules": ["v_proj", "model.layers.2.mlp.up_proj"], "layers_to_transform": [1]},
        {"exclude_modules": ".*mlp.*", "lora_alpha": 0.5},
    ],
)
def test_a_config_that_was_edited_narrows_the_adapter_as_in_peft(folder, base, changes):
    edit_config(folder, **{"target_modules": ["q_proj", "up_proj"]} | changes)
    assert_as_peft(folder, base)


def test_a_pickled_adapter_with_an_old_config_reads_the_same(folder, saved, base):
    torch.save(load_file(saved / WEIGHTS), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
    old = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "enable_lora": None, "merge_weights": False}
    (folder / "adapter_config.json").write_text(json.dumps(old), encoding="utf-8-sig")
    torch.testing.assert_close(deltas(read(folder, base)), deltas(read(saved, base)))


@pytest.mark.parametrize(
    "prefix",
    ["model.", "base_model.model.", "base_model.model.language_model.model.", "model.language_model."],
)
def test_the_path_to_the_layers_may_be_that_of_another_class(folder, saved, base, prefix):
    towers = (
        "vision_tower.encoder.layers.0",
        "model.visual.blocks.0",
        "model.audio_tower.layers.0",
        "mtp.layers.0",
    )
    image = {f"base_model.model.{tower}.q_proj.lora_A.weight": torch.ones(4, 8) for tower in towers}
    edit_config(folder, target_modules="all-linear")
    edit_tensors(
        folder,
        lambda tensors: (
            image | {name.replace("base_model.model.model.", prefix): tensors[name] for name in tensors}
        ),
    )
    torch.testing.assert_close(deltas(read(folder, base)), deltas(read(saved, base)))


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_a_shard_holds_the_bytes_that_are_planned(tmp_path, family):
    base = save_model(tmp_path / "base", family)
    configs = ({"r": 5}, {"r": 6, "target_modules": ["o_proj"], "layers_to_transform": [1]})
    adapters = tuple(
        read(save_adapter(base, tmp_path / "a" / str(config["r"]), 1, **config), base) for config in configs
    )
    spec = replace(read_model_spec(base), loras=adapters)
    shard = Shard(
        Span(1, 3),
        Span(512, 1024),
        ((Axis("heads", 6, 2), Span(2, 6)), (Axis("intermediate", 160), Span(64, 160))),
    )
    layers = load(base, shard, "bfloat16", adapters)[0].loras.layers
    held_bytes = sum(tensor.nbytes for layer in layers for matrix in layer.values() for tensor in matrix)
    assert held_bytes == Footprint(spec, "bfloat16").lora_bytes(shard)


def test_a_retrained_adapter_is_a_different_adapter(folder, base):
    before = read(folder, base)
    assert before == read(folder, base) != read(folder, base, scaling=0.5)
    os.utime(folder / WEIGHTS, ns=(1, 1))
    assert before != read(folder, base)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"bias": "all"}, "biases"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, r"embedding \(embed_tokens\)"),
        ({"target_modules": ["q_proj", "lm_head"]}, r"head \(lm_head\)"),
        ({"init_lora_weights": "pissa"}, "altered base weights"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
    ],
)
def test_what_peft_saves_and_gpuloom_does_not_apply_is_refused(base, tmp_path, config, message):
    with pytest.raises(ModelFolderError, match=f"{message}.*merge_and_unload"):
        read(save_adapter(base, tmp_path, 1, **config), base)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"alora_invocation_tokens": [5]}, "Activated LoRA"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "experts"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({"future_config": {"on": True}}, "future_config"),
        ({"lora_alpha": float("nan")}, "lora_alpha is not a finite"),
        ({"alpha_pattern": {"q_proj": float("inf")}}, "alpha_pattern is not a finite"),
        ({"lora_alpha": 1e300}, "the limit is 65504"),
        ({"lora_alpha": 10**400}, "lora_alpha"),
        ({"r": 0}, r"\$\.r"),
        ({"r": 8}, "give it rank 8"),
        ({"rank_pattern": {"(": 2}}, "cannot be matched"),
        ({"target_modules": "(x{999}){999}"}, "it is too long"),
        ({"target_modules": ["c_attn"]}, "no LoRA matrix"),
    ],
)
def test_bad_configs_are_refused_by_name(folder, base, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ModelFolderError, match=message):
        read(folder, base)


@pytest.mark.slow
def test_a_pattern_that_backtracks_without_end_times_out(folder, base):
    edit_config(folder, alpha_pattern={r"(.|..|.*)*(.*)\3\4\d\d\d": 1})
    with pytest.raises(ModelFolderError, match="timed out"):
        read(folder, base)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{QUERY}.lora_B.weight", None, "lacks .*lora_B"),
        (f"{QUERY}.lora_A.weight", torch.ones(4, 64), "96 x 64, and the model's is 96 x 96"),
        (f"{QUERY}.lora_A.weight", torch.ones(0), "weights gathered"),
        (f"{QUERY}.lora_A.weight", torch.ones(4, 96, dtype=torch.int8), "is I8"),
        (f"{QUERY}.lora_A.default.weight", torch.ones(4, 96), "two names"),
        ("base_model.model.model.layers.3.mlp.up_proj.lora_A.weight", torch.ones(4, 96), "another model"),
        ("base_model.model.model.layers.0.mlp.experts.0.w1.lora_A.weight", torch.ones(4, 96), "on experts"),
        ("model.layers.0.mlp.router.lora_A.weight", torch.ones(4, 96), "the router of experts"),
        (
            "model.layers.0.mlp.shared_expert_gate.lora_A.weight",
            torch.ones(4, 96),
            "the shared expert's gate",
        ),
        ("model.per_layer_model_projection.lora_A.weight", torch.ones(4, 96), "LoRA on per_layer_model_proj"),
        ("model.layers.0.linear_attn.conv1d.lora_A.weight", torch.ones(4, 96, 4), "a convolution"),
        ("model.layers.0.mlp_hyper_connection.input_mix_weight_up.lora_A.weight", torch.ones(4, 96), "lanes"),
        ("model.layers.0.self_attn.indexer.index_qk_proj.lora_A.weight", torch.ones(4, 96), "the indexer"),
        ("model.layers.0.ple.key_proj.lora_A.weight", torch.ones(4, 96), "the n-gram embedding"),
        ("base_model.model.model.norm.weight", torch.ones(96), "anything but LoRA"),
    ],
)
def test_bad_tensors_are_refused_by_name(folder, base, name, tensor, message):
    edit_tensors(
        folder, lambda tensors: {k: v for k, v in (tensors | {name: tensor}).items() if v is not None}
    )
    with pytest.raises(ModelFolderError, match=message):
        read(folder, base)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (WEIGHTS, lambda content: content[:-9], "truncated"),
        (WEIGHTS, lambda _: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (WEIGHTS, None, "has no adapter_model.safetensors or"),
        ("adapter_config.json", lambda content: content[:40], "not valid JSON"),
        ("adapter_config.json", lambda content: content + b" " * 2**20, "larger than 1 MiB"),
        ("adapter_config.json", None, "has no adapter_config.json"),
    ],
)
def test_a_damaged_file_is_named(folder, base, name, damage, message):
    content = (folder / name).read_bytes()
    (folder / name).unlink()
    if damage:
        (folder / name).write_bytes(damage(content))
    with pytest.raises(ModelFolderError, match=message):
        read(folder, base)


def read_named(folder, base, *names):
    choices = tuple(LoraChoice.model_construct(name=name) for name in names)
    return read_loras(
        LoraSettings.model_construct(lora_dir=folder.parent, loras=choices), read_model_spec(base)
    )


def test_names_stay_inside_lora_dir(folder, saved, base):
    for name in ("../loras/a", str(saved), ".", "a\0"):
        with pytest.raises(ModelFolderError, match="not a name inside lora_dir"):
            read_named(folder, base, name)
    with pytest.raises(ModelFolderError, match=r"no adapter folder .* holds: a\."):
        read_named(folder, base, "b" * 300)
    with pytest.raises(ModelFolderError, match="lists 'a' 2 times"):
        read_named(folder, base, "a", "a")


def test_the_number_of_adapters_and_their_total_rank_are_limited(folder, base):
    names = [f"copy{number}" for number in range(MAX_LORAS + 1)]
    for name in names:
        (folder.parent / name).symlink_to(folder)
    assert len(read_named(folder, base, *names[1:])) == MAX_LORAS
    with pytest.raises(ModelFolderError, match="33 adapters, and the limit is 32"):
        read_named(folder, base, *names)

    edit_config(folder, r=1024)
    matrices = {
        f"{QUERY}.lora_A.weight": torch.ones(1024, 96),
        f"{QUERY}.lora_B.weight": torch.ones(96, 1024),
    }
    save_file(matrices, folder / WEIGHTS)
    assert len(read_named(folder, base, *names[:2])) == 2
    with pytest.raises(ModelFolderError, match=r"add up to 3,072 .* the limit is 2,048"):
        read_named(folder, base, *names[:3])
