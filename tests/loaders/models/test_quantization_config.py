import json

import pytest

from loaders.checkpoint.config_file import read_model_spec
from loaders.errors import ModelFolderError
from loaders.models.weight_format import WeightFormat
from scripts.random_model import read_shape
from tests.support.packers import FORMATS, compressed, gptq

AWQ, FP8, W4 = FORMATS["awq"], FORMATS["fp8-blocks"], FORMATS["ct-w4"]
GROUP = W4["config_groups"]["group_0"]


@pytest.fixture
def read(tmp_path):
    def read(stated, **changes):
        config = read_shape("tiny") | {"quantization_config": stated} | changes
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_model_spec(tmp_path).weight_format

    return read


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        (gptq(desc_act=True, static_groups=True), WeightFormat("int4", 32, "gptq")),
        (gptq(8, -1, desc_act=True, format="gptq_v2"), WeightFormat("int8", 0, "gptq_v2")),
        (FORMATS["fbgemm"], WeightFormat("fp8", 0, "unpacked")),
        (compressed("int", 8, "channel", group_size=None), WeightFormat("int8", 0, "unpacked")),
        (W4 | {"format": "dense"}, None),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}, None),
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
        (AWQ | {"modules_to_not_convert": ["gate"]}, "llama", {(0, "gate_up_proj"), (1, "gate_up_proj")}),
        (FP8 | {"modules_to_not_convert": ["lm_head", "model.layers.0.mlp.gate"]}, "llama", set()),
        (
            FP8 | {"ignored_layers": ["model.layers.1.self_attn"]},
            "llama",
            {(1, "qkv_proj"), (1, "o_proj")},
        ),
        (FP8 | {"modules_to_not_convert": ["*.1.mlp.down_proj"]}, "llama", {(1, "down_proj")}),
        (W4 | {"ignore": ["re:.*mlp.gate$", "re:.*0.mlp.experts.5.w2"]}, "mixtral", {(0, "down_proj")}),
        (
            W4 | {"ignore": ["model.language_model.layers.1.mlp.up_proj"]},
            "gemma3_text",
            {(1, "gate_up_proj")},
        ),
        (
            W4 | {"config_groups": {"a": GROUP | {"targets": ["re:.*_attn", "re:.*(gate|up)_"]}}},
            "llama",
            {(0, "down_proj"), (1, "down_proj")},
        ),
        *(
            (
                stated | {"dynamic": {r"+:.*\.0\.": {"bits": 4}, "-:.*down_proj": {}}},
                "llama",
                {(0, "down_proj"), (1, "down_proj")},
            )
            for stated in (gptq(), AWQ, FORMATS["fp8-inverse"])
        ),
        (W4 | {"ignore": ["re:.*gate"]}, "mixtral", set()),
        (
            W4
            | {
                "config_groups": {
                    "0": W4["config_groups"]["group_0"] | {"targets": ["re:.*(attn|gate|up|down)"]}
                }
            },
            "mixtral",
            set(),
        ),
        (FP8 | {"format": "fp8e4m3"}, "llama", set()),
        (W4 | {"ignore": ["re:.*gate.*"]}, "mixtral", set()),
        (gptq(dynamic={"-:.*gate": {}}), "mixtral", set()),
        (W4 | {"ignore": ["re:.*1.mlp.experts.0.gate_proj"]}, "mixtral", {(1, "gate_up_proj")}),
        (W4 | {"ignore": ["re:.*gate"]}, "llama", {(0, "gate_up_proj"), (1, "gate_up_proj")}),
        (
            gptq(modules_in_block_to_quantize=[["self_attn.qkv_proj"], ["o_proj", "mlp.gate_up_proj"]]),
            "phi3",
            {(0, "down_proj"), (1, "down_proj")},
        ),
    ],
)
def test_excluded_modules_are_held_as_floats(read, stated, model_type, dense):
    assert read(stated, model_type=model_type).dense == dense


@pytest.mark.parametrize(
    ("stated", "name"),
    [
        ({"quant_method": "exl2", "bits": 4.65}, "EXL2"),
        ({"quant_method": "exl3"}, "EXL3"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"group_size": 64, "bits": 4}, "MLX"),
        (AWQ | {"version": "GEMV"}, "AWQ in the GEMV layout"),
        (gptq(3), "3-bit GPTQ"),
        (gptq(checkpoint_format="marlin"), "marlin"),
        (gptq(is_marlin_format=True), "marlin"),
        (gptq(dynamic={".*down_proj": {"bits": 8}}), "mixed schemes"),
        (AWQ | {"dynamic": {"+:.*down_proj": {"group_size": 64}}}, "mixed schemes .*down_proj"),
        (FP8 | {"dynamic": {"+:.*down_proj": {"weight_block_size": None}}}, "mixed schemes"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FORMATS["fp8-inverse"] | {"format": "float8_e4m3fnuz"}, "e4m3fnuz"),
        (FORMATS["fp8-inverse"] | {"weight_scale_semantics": "squared"}, "squared scales"),
        (W4 | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (compressed("pack", 2, "channel"), "2-bit int"),
        (W4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
        (W4 | {"transform_config": {"config_groups": {}}}, "transforms"),
        (W4 | {"config_groups": {"a": GROUP, **FORMATS["ct-w8"]["config_groups"]}}, "mixed schemes"),
    ],
)
def test_other_formats_are_refused_by_name(read, stated, name):
    with pytest.raises(ModelFolderError, match=f"{name}.*Download the original model"):
        read(stated)


@pytest.mark.parametrize(
    ("stated", "reason"),
    [
        ("awq", "Expected `object`"),
        (gptq(group_size="x"), "group_size"),
        (W4 | {"ignore": ["re:("]}, "bad pattern"),
    ],
)
def test_broken_settings_are_named(read, stated, reason):
    with pytest.raises(ModelFolderError, match=reason):
        read(stated)
