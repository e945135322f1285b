import json

import pytest

from loaders.checkpoint.config_file import parse_model_spec, read_model_spec
from loaders.errors import ModelFolderError
from loaders.models.quantization_config import quantized_on_load, weight_kinds
from loaders.models.tensors import model_tensors
from loaders.models.weight_format import WeightFormat
from scripts.random_model import read_shape
from tests.support.families import FAMILIES, SIZES
from tests.support.packers import FORMATS, GPT_OSS, SPELLINGS, auto_round, compressed, gptq, modelopt

AWQ, FP8, W4 = FORMATS["awq"], FORMATS["fp8-blocks"], FORMATS["ct-w4"]
GROUP = W4["config_groups"]["group_0"]


@pytest.fixture
def read_spec(tmp_path):
    def read_spec(stated, **changes):
        config = read_shape("tiny") | {"quantization_config": stated} | changes
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_model_spec(tmp_path)

    return read_spec


@pytest.fixture
def read(read_spec):
    """Returns the one format of all matrices in the layers."""

    def read(stated, **changes):
        (weight_format,) = set(formats_of(read_spec(stated, **changes), "model.layers.").values())
        return weight_format

    return read


def formats_of(spec, prefix=""):
    """Returns the format of each matrix that may stay packed, with the first expert standing for all."""
    return {
        name.removeprefix(prefix).removesuffix(".weight"): tensor.weight_format
        for name, tensor in model_tensors(spec).items()
        if tensor.linear
        and tensor.linear.stays_packed
        and not tensor.linear.is_table
        and name.startswith(prefix)
        if ".experts." not in name or ".experts.0." in name
    }


def in_both_layers(*modules):
    return {f"{layer}.{module}" for layer in (0, 1) for module in modules}


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        (gptq(desc_act=True, static_groups=True), WeightFormat("int4", 32, "gptq")),
        (gptq(8, -1, desc_act=True, format="gptq_v2"), WeightFormat("int8", 0, "gptq_v2")),
        (FORMATS["fbgemm"], WeightFormat("fp8", 0, "unpacked")),
        (compressed("int", 8, "channel", group_size=None), WeightFormat("int8", 0, "unpacked")),
        (W4 | {"format": "dense"}, None),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}, None),
        (modelopt(None, kv_cache_quant_algo="FP8"), None),
        ({"quant_algo": "nvfp4", "group_size": "16"}, WeightFormat("nvfp4", 16, "nibbles")),
        (
            {"quant_method": "modelopt_fp4", "quantization": {"quant_algo": "NVFP4"}},
            WeightFormat("nvfp4", 16, "nibbles"),
        ),
        (W4 | {"format": "mixed-precision"}, WeightFormat("int4", 32, "pack-quantized")),
        (FORMATS["ct-fp8"] | {"format": "mixed-precision"}, WeightFormat("fp8", 0, "unpacked")),
    ],
)
def test_settings(read, stated, expected):
    assert read(stated) == expected


def test_settings_of_older_folders(read, tmp_path):
    assert read(None, compression_config=W4) == read(W4)
    (tmp_path / "quant_config.json").write_text('{"zero_point": true, "q_group_size": 64, "w_bit": 4}')
    assert read(None) == WeightFormat("int4", 64, "awq", has_zeros=True)
    (tmp_path / "quantize_config.json").write_text(
        '{"bits": 8, "group_size": 128, "desc_act": true}', "utf-16"
    )
    assert read(None) == WeightFormat("int8", 128, "gptq", has_zeros=True, act_order=True)
    assert read(gptq()) == WeightFormat("int4", 32, "gptq")


@pytest.mark.parametrize(
    ("stated", "model_type", "dense"),
    [
        (AWQ | {"modules_to_not_convert": ["gate"]}, "mixtral", set()),
        (AWQ | {"modules_to_not_convert": ["gate"]}, "llama", in_both_layers("mlp.gate_proj")),
        (
            AWQ | {"modules_to_not_convert": ["language_model.layers.1.mlp.up"]},
            "gemma3_text",
            {"1.mlp.up_proj"},
        ),
        (FP8 | {"modules_to_not_convert": ["lm_head", "model.layers.0.mlp.gate"]}, "llama", set()),
        (
            FP8 | {"ignored_layers": ["model.layers.1.self_attn"]},
            "llama",
            {f"1.self_attn.{name}_proj" for name in "qkvo"},
        ),
        (FP8 | {"modules_to_not_convert": ["*.1.mlp.down_proj"]}, "llama", {"1.mlp.down_proj"}),
        (
            W4 | {"ignore": ["re:.*mlp.gate$", "re:.*0.mlp.experts.5.w2"]},
            "mixtral",
            {"0.block_sparse_moe.experts.0.w2"},
        ),
        (W4 | {"ignore": ["model.language_model.layers.1.mlp.up_proj"]}, "gemma3_text", {"1.mlp.up_proj"}),
        (
            W4 | {"config_groups": {"a": GROUP | {"targets": ["re:.*_attn", "re:.*(gate|up)_"]}}},
            "llama",
            in_both_layers("mlp.down_proj"),
        ),
        *(
            (
                stated | {"dynamic": {r"+:.*\.0\.": {"bits": 4}, "-:.*down_proj": {}}},
                "llama",
                in_both_layers("mlp.down_proj"),
            )
            for stated in (gptq(), AWQ, FORMATS["fp8-inverse"])
        ),
        (W4 | {"ignore": ["re:.*gate"]}, "mixtral", set()),
        (W4 | {"config_groups": {"0": GROUP | {"targets": ["re:.*(attn|gate|up|down)"]}}}, "mixtral", set()),
        (FP8 | {"format": "fp8e4m3"}, "llama", set()),
        (W4 | {"ignore": ["re:.*gate.*"]}, "mixtral", set()),
        (gptq(dynamic={"-:.*gate": {}}), "mixtral", set()),
        (W4 | {"ignore": ["re:.*1.mlp.experts.0.gate_proj"]}, "mixtral", {"1.block_sparse_moe.experts.0.w1"}),
        (W4 | {"ignore": ["re:.*gate"]}, "llama", in_both_layers("mlp.gate_proj")),
        (
            gptq(modules_in_block_to_quantize=[["self_attn.qkv_proj"], ["o_proj", "mlp.gate_up_proj"]]),
            "phi3",
            in_both_layers("mlp.down_proj"),
        ),
        (GPT_OSS, "gpt_oss", in_both_layers(*(f"self_attn.{name}_proj" for name in "qkvo"))),
        (
            modelopt("NVFP4", exclude_modules=["model.language_model.layers.1.mlp*", "*.0.*.o_proj"]),
            "gemma3_text",
            {"0.self_attn.o_proj", "1.mlp.gate_proj", "1.mlp.up_proj", "1.mlp.down_proj"},
        ),
        (
            SPELLINGS["auto-round"] | {"extra_config": {r"1\.mlp\.up": {"bits": 16, "data_type": "float"}}},
            "llama",
            {"1.mlp.up_proj"},
        ),
    ],
)
def test_excluded_modules_are_held_as_floats(read_spec, stated, model_type, dense):
    formats = formats_of(read_spec(stated, model_type=model_type), "model.layers.")
    assert {module for module, weight_format in formats.items() if not weight_format} == dense


@pytest.mark.parametrize(
    ("stated", "usual", "own"),
    [
        (gptq(dynamic={".*1.mlp.down_proj": {"bits": 8}}), ("int4", 32), ("int8", 32)),
        (AWQ | {"dynamic": {"+:.*1.mlp.down_proj": {"group_size": 64}}}, ("int4", 32), ("int4", 64)),
        (FP8 | {"dynamic": {"+:.*1.mlp.down_proj": {"weight_block_size": None}}}, ("fp8", 128), ("fp8", 0)),
        (
            SPELLINGS["auto-round"]
            | {"extra_config": {"model.layers.1.mlp.down_proj": {"bits": 8, "sym": None}}},
            ("int4", 32),
            ("int8", 32),
        ),
        (
            W4
            | {
                "config_groups": {
                    "a": FORMATS["ct-nvfp4"]["config_groups"]["group_0"] | {"targets": ["re:.*_proj"]},
                    "b": GROUP | {"targets": ["model.layers.1.mlp.down_proj"]},
                }
            },
            ("nvfp4", 16),
            ("int4", 32),
        ),
    ],
)
def test_each_matrix_may_have_its_own_scheme(read_spec, stated, usual, own):
    formats = formats_of(read_spec(stated), "model.layers.")
    found = {module: (each.kind, each.group_size) for module, each in formats.items()}
    assert found == dict.fromkeys(formats, usual) | {"1.mlp.down_proj": own}


@pytest.mark.parametrize(
    ("stated", "kind"),
    [
        *((stated, None) for stated in (AWQ, FP8, W4, gptq(), modelopt("FP8"), SPELLINGS["auto-round"])),
        (gptq(lm_head=True), "int4"),
        (W4 | {"ignore": []}, "int4"),
        (SPELLINGS["auto-round"] | {"extra_config": {"lm_head": {"bits": 8}}}, "int8"),
        (modelopt("MIXED_PRECISION", quantized_layers={"lm_head": {"quant_algo": "NVFP4"}}), "nvfp4"),
    ],
)
def test_the_head_is_planned_as_floats_unless_the_settings_include_it(read_spec, stated, kind):
    weight_format = formats_of(read_spec(stated))["lm_head"]
    assert (weight_format and weight_format.kind) == kind


def test_equal_layers_stay_equal_under_a_listing_of_each_module(read_spec):
    listing = {f"model.layers.{layer}.mlp.experts": {"quant_algo": "NVFP4"} for layer in range(48)}
    stated = modelopt("MIXED_PRECISION", quantized_layers=listing)
    spec = read_spec(stated, model_type="qwen3_next", num_hidden_layers=48)
    assert len(set(spec.layers)) == 2 and weight_kinds(spec) == {"nvfp4"}


def test_quantizing_while_loading_spares_the_sensitive_matrices():
    config = SIZES | FAMILIES["qwen3_5_moe_text"] | {"model_type": "qwen3_5_moe_text"}
    spec = quantized_on_load(parse_model_spec(config, with_mtp=True), WeightFormat("int8", 0))
    floats = {module for module, weight_format in formats_of(spec).items() if not weight_format}
    gates = {f"model.layers.{layer}.linear_attn.in_proj_{name}" for layer in (0, 2) for name in "ab"}
    assert floats == gates | {"lm_head", "mtp.fc"}
    assert formats_of(spec)["mtp.layers.0.mlp.experts.0.up_proj"].kind == "int8"


@pytest.mark.parametrize(
    ("stated", "name"),
    [
        ({"quant_method": "exl2", "bits": 4.65}, "EXL2"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "quark"}, "quark"),
        (modelopt("W4A8_AWQ"), "ModelOpt's W4A8_AWQ"),
        (modelopt("NVFP4", group_size=32), "NVFP4 in groups of 32"),
        (modelopt("MIXED_PRECISION", quantized_layers={"q_proj": {"quant_algo": "MXFP8"}}), "MXFP8"),
        (
            auto_round("auto_round:auto_gptq", extra_config={"q_proj": {"bits": 2}}),
            "AutoRound with 2-bit int",
        ),
        (auto_round("auto_round:llm_compressor", data_type="mx_fp"), "4-bit mx_fp"),
        ({"group_size": 64, "bits": 4}, "MLX"),
        (AWQ | {"version": "GEMV"}, "AWQ in the GEMV layout"),
        (gptq(3), "3-bit GPTQ"),
        (gptq(checkpoint_format="marlin"), "marlin"),
        (gptq(is_marlin_format=True), "marlin"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FORMATS["fp8-inverse"] | {"format": "float8_e4m3fnuz"}, "e4m3fnuz"),
        (FORMATS["fp8-inverse"] | {"weight_scale_semantics": "squared"}, "squared scales"),
        (W4 | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (compressed("pack", 2, "channel"), "2-bit int"),
        (W4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
        (W4 | {"transform_config": {"config_groups": {}}}, "transforms"),
        (W4 | {"config_groups": {"a": GROUP, **FORMATS["ct-w8"]["config_groups"]}}, "two schemes"),
    ],
)
def test_other_formats_are_refused_by_name(read, stated, name):
    with pytest.raises(ModelFolderError, match=f"{name}.*Download the original model"):
        read(stated)


def test_mlxs_own_key_may_be_left_over_in_a_float_model(read):
    assert read(None, quantization={"group_size": 64, "bits": 4}) is None


@pytest.mark.parametrize(
    ("stated", "reason"),
    [
        ("awq", "Expected `object`"),
        (gptq(group_size="x"), "group_size"),
        (W4 | {"ignore": ["re:("]}, "bad pattern"),
        (SPELLINGS["auto-round"] | {"extra_config": {"(": {}}}, "bad pattern"),
        (modelopt("MIXED_PRECISION"), "quantized_layers"),
    ],
)
def test_broken_settings_are_named(read, stated, reason):
    with pytest.raises(ModelFolderError, match=reason):
        read(stated)
