"""Pre-quantized checkpoints in every format. tests/support/packers.py names the source of each packer."""

import json
import random
from itertools import groupby

import pytest
import torch

from backends.quantization.checkpoint import CheckpointReader, dequantize
from loaders.checkpoint import find_checkpoint
from loaders.checkpoint.config_file import read_model_spec
from loaders.errors import ModelFolderError
from loaders.models.quantization_config import weight_kinds
from loaders.models.shard import Span
from scripts.random_model import make_random_model, read_shape
from tests.support.engine import load, scored
from tests.support.packers import (
    FORMATS,
    SPELLINGS,
    auto_round,
    copy_with,
    gptq,
    modelopt,
    quantize_folder,
    read_tensors,
)
from tests.support.quantized_models import CASES, PROMPT, quantized_folders, quantized_model

DOWN = "model.layers.0.mlp.down_proj"
# 288 columns end inside a block of 128.
SHAPE = read_shape("tiny") | {"intermediate_size": 288, "num_hidden_layers": 1}
NVFP4_ROUNDING = (
    4e-7  # compressed-tensors divides by the global scale, and gpuloom multiplies by its inverse.
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_random_model(SHAPE, tmp_path_factory.mktemp("source"))


def open_folder(folder):
    return CheckpointReader(find_checkpoint(folder, read_model_spec(folder)), torch.device("cpu"))


def packed_kinds(folder):
    """Returns the kind of each packed matrix of the first layer, and of the head."""
    spec = read_model_spec(folder)
    return {module.rpartition(".")[2]: each.kind for module, each in spec.layers[0].formats + spec.formats}


def assert_holds(folder, floats):
    reader, expected = open_folder(folder), open_folder(floats)
    for name in expected.checkpoint:
        torch.testing.assert_close(reader.read(name), expected.read(name), rtol=NVFP4_ROUNDING, atol=0)


def values_of(weight, kind):
    """Dequantizes by the formula in the docstring of `QuantizedWeight`."""
    assert (weight.codes.dtype, weight.scales.dtype) == (torch.uint8, torch.float32)
    assert weight.g_idx.dtype == torch.int32
    codes = weight.codes.view(torch.float8_e4m3fn) if kind == "fp8" else weight.codes
    midpoint = {"fp8": 0, "int4": 8, "int8": 128}[kind]
    zeros = midpoint if weight.zeros is None else weight.zeros[:, weight.g_idx]
    return (codes.float() - zeros) * weight.scales[:, weight.g_idx]


@pytest.mark.parametrize("name", FORMATS | SPELLINGS)
def test_any_slice_equals_the_packers_values(source, tmp_path, name):
    packed, floats = quantize_folder(source, tmp_path, (FORMATS | SPELLINGS)[name])
    reader, generator, originals = open_folder(packed), random.Random(0), read_tensors(source)
    matrices = {key: value for key, value in read_tensors(floats).items() if "_proj" in key}
    assert len(matrices) == 7
    for key, expected in matrices.items():
        assert 0 < (expected - originals[key]).norm() / expected.norm() < 0.2
        ranges = [[Span(0, size) for size in expected.shape], [Span(9, 10), Span(13, 14)]]
        ranges += [
            [Span(*sorted(generator.sample(range(size + 1), 2))) for size in expected.shape] for _ in range(8)
        ]
        for rows, columns in ranges:
            weight = reader.read_codes([key], rows, columns)
            weight_format = reader.checkpoint[key].weight_format
            assert (weight.zeros is not None) == weight_format.has_zeros
            assert weight_format.act_order or weight.g_idx.diff().ge(0).all()
            kind = weight_format.kind
            values = dequantize(weight, weight_format) if "fp4" in kind else values_of(weight, kind)
            expected_slice = expected[rows.start : rows.stop, columns.start : columns.stop]
            torch.testing.assert_close(
                values, expected_slice, rtol=NVFP4_ROUNDING * (kind == "nvfp4"), atol=0
            )


@pytest.mark.parametrize("name", ["awq", "gptq-act-order", "fp8-blocks", "ct-w8", "ct-mxfp4"])
def test_only_embeddings_and_routers_are_dequantized(tmp_path, name):
    source = make_random_model(SHAPE | {"model_type": "mixtral"}, tmp_path / "source")
    config = FORMATS[name] | {"modules_to_not_convert": ["k_proj"]}
    packed, floats = quantize_folder(
        source, tmp_path, config, lambda module: not module.endswith(("norm", "k_proj"))
    )
    reader, expected = open_folder(packed), read_tensors(floats)
    for module in ("model.embed_tokens", "model.layers.0.block_sparse_moe.gate"):
        key = f"{module}.weight"
        assert torch.equal(reader.read(key), expected[key])
        assert torch.equal(reader.read_slice(key, Span(3, 7), Span(5, 99)), expected[key][3:7, 5:99])
    assert packed_kinds(packed).keys() == {"q_proj", "v_proj", "o_proj", "w1", "w2", "w3", "lm_head"}
    for module in ("lm_head", "model.layers.0.self_attn.q_proj"):
        assert torch.equal(reader.read(f"{module}.weight"), expected[f"{module}.weight"])


@pytest.mark.parametrize("name", FORMATS)
def test_experts_that_are_read_together_equal_the_packers_values(tmp_path, name):
    source = make_random_model(SHAPE | {"model_type": "mixtral"}, tmp_path / "source")
    packed, floats = quantize_folder(source, tmp_path, FORMATS[name])
    tensors, module = read_tensors(packed), "model.layers.0.block_sparse_moe.experts.{}.w2".format
    if (scales := f"{module(2)}.scales") in tensors:  # This expert cannot join its neighbours.
        tensors[scales] = tensors[scales].float()
    reader, expected = open_folder(copy_with(packed, tmp_path / "model", tensors)), read_tensors(floats)
    spec, rows, columns = read_model_spec(packed), Span(3, 21), Span(5, 99)
    names = [f"{module(expert)}.weight" for expert in range(spec.moe.num_experts)]
    weight_format, groups = reader.checkpoint[names[0]].weight_format, groupby(names, reader.stored_form)
    joined = [dequantize(reader.read_codes(list(alike), rows, columns), weight_format) for _, alike in groups]
    assert len(joined) < len(names) or weight_format.act_order
    slices = [expected[key][rows.start : rows.stop, columns.start : columns.stop] for key in names]
    torch.testing.assert_close(torch.cat(joined), torch.cat(slices), rtol=NVFP4_ROUNDING, atol=0)


W4, W8 = FORMATS["ct-w4"], FORMATS["ct-w8"]
W8_GROUP = W8["config_groups"]["group_0"] | {"targets": ["re:.*gate$", "lm_head", "Embedding"]}


@pytest.mark.parametrize(
    ("shared", "own", "stated"),
    [
        (gptq(), gptq(8, 64), {"dynamic": {"+:.*(gate|head|tokens)": {"bits": 8, "group_size": 64}}}),
        (W4, W8, {"config_groups": W4["config_groups"] | {"group_1": W8_GROUP}, "ignore": []}),
    ],
    ids=["gptq", "compressed-tensors"],
)
def test_routers_and_embeddings_may_have_their_own_scheme(tmp_path, shared, own, stated):
    source = make_random_model(SHAPE | {"model_type": "mixtral"}, tmp_path / "source")
    first, _ = quantize_folder(source, tmp_path / "first", shared)
    modules = ("model.layers.0.block_sparse_moe.gate", "lm_head", "model.embed_tokens")
    packed, floats = quantize_folder(first, tmp_path, own, lambda module: module in modules)
    folder = copy_with(source, tmp_path / "both", read_tensors(packed), quantization_config=shared | stated)
    reader, expected = open_folder(folder), read_tensors(floats)
    in_layer = ("q_proj", "k_proj", "v_proj", "o_proj", "w1", "w2", "w3")
    assert packed_kinds(folder) == dict.fromkeys(in_layer, "int4") | {"lm_head": "int8"}
    for module in modules:
        assert torch.equal(reader.read(f"{module}.weight"), expected[f"{module}.weight"])


@pytest.mark.parametrize(
    ("bits", "word", "expected"), [(4, 0x7654320F, [0, 2, 3, 4, 5, 6, 7, 8]), (8, 0x7F03FEFF, [0, 0, 5, 128])]
)
def test_a_gptq_v1_zero_point_of_0_leaves_its_neighbour_intact(source, tmp_path, bits, word, expected):
    tensors = read_tensors(quantize_folder(source, tmp_path, config := gptq(bits, sym=False))[0])
    tensors[f"{DOWN}.qzeros"][0, 0] = word
    reader = open_folder(copy_with(source, tmp_path / "edited", tensors, quantization_config=config))
    for first in (0, 1):  # a shard may begin after the field that borrowed
        zeros = reader.read_codes([f"{DOWN}.weight"], Span(first, len(expected)), Span(0, 8)).zeros
        assert (zeros.dtype, zeros[:, 0].tolist()) == (torch.int16, expected[first:])


@pytest.mark.parametrize(
    ("truth", "stated", "reason"),
    [
        (gptq(sym=False), gptq(), "symmetric, but .*qzeros is not"),
        (gptq(checkpoint_format="gptq_v2"), gptq(), "checkpoint_format"),
        (gptq(desc_act=True), gptq(), "g_idx is in act-order"),
        (gptq(group_size=32), gptq(group_size=64), r"qzeros|scales is F16 \[4, 128\].*\[2, 128\]"),
        (gptq(bits=8), gptq(), r"qweight is I32 \[32, 128\].*\[16, 128\]"),
        (FORMATS["awq"], gptq(), r"qweight is I32 \[128, 16\]"),
        (FORMATS["fp8-blocks"], FORMATS["ct-int8"], "is F8_E4M3 .* calls for I8"),
        (FORMATS["fbgemm"], FORMATS["fp8-blocks"], r"weight_scale is F32 \[128, 1\].*\[1, 1\]"),
        (FORMATS["ct-w4"], FORMATS["ct-w4-act-order"], "holds .*weight_zero_point"),
        (FORMATS["ct-nvfp4"], SPELLINGS["modelopt-nvfp4"], "holds .*weight_scale_2"),
        (FORMATS["ct-nvfp4"], FORMATS["ct-mxfp4"], r"weight_scale is F8_E4M3 \[128, 8\].*U8 \[128, 4\]"),
        (SPELLINGS["modelopt-nvfp4"], None, "is quantized, .* hf_quant_config.json"),
        (gptq(), None, "is quantized, but config.json has no quantization_config"),
        (FORMATS["fbgemm"], None, "is quantized, but config.json has no quantization_config"),
    ],
)
def test_settings_that_the_tensors_contradict_are_refused(source, tmp_path, truth, stated, reason):
    tensors = read_tensors(quantize_folder(source, tmp_path, truth)[0])
    folder = copy_with(source, tmp_path / "edited", tensors, quantization_config=stated)
    with pytest.raises(ModelFolderError, match=reason):
        open_folder(folder).read_slice(f"{DOWN}.weight", Span(0, 128), Span(0, 288))


def test_a_group_that_does_not_exist_never_reaches_a_kernel(source, tmp_path):
    tensors = read_tensors(quantize_folder(source, tmp_path, config := gptq(desc_act=True))[0])
    tensors[f"{DOWN}.g_idx"][200] = 9
    reader = open_folder(copy_with(source, tmp_path / "edited", tensors, quantization_config=config))
    with pytest.raises(ModelFolderError, match="does not make groups of 32"):
        reader.read_slice(f"{DOWN}.weight", Span(0, 8), Span(0, 8))


def test_floats_under_quantization_settings_load_unless_they_have_scales(source, tmp_path):
    folder = copy_with(source, tmp_path / "model", read_tensors(source), quantization_config=gptq())
    assert not weight_kinds(read_model_spec(folder))
    assert_holds(folder, source)

    tensors = read_tensors(quantize_folder(source, tmp_path, config := FORMATS["fp8-blocks"])[0])
    tensors[f"{DOWN}.weight"] = tensors[f"{DOWN}.weight"].bfloat16()  # the codes, which are not the weights
    with pytest.raises(ModelFolderError, match=r"down_proj is not quantized.*modules_to_not_convert"):
        open_folder(copy_with(source, tmp_path / "cast", tensors, quantization_config=config))


def test_a_float_head_may_keep_the_scales_of_its_calibration(source, tmp_path):
    packed, floats = quantize_folder(source, tmp_path, FORMATS["ct-fp8"] | {"ignore": []})
    tensors = read_tensors(packed) | {"lm_head.weight_scale": torch.ones(SHAPE["vocab_size"], 1)}
    assert_holds(copy_with(packed, tmp_path / "calibrated", tensors), floats)


EIGHT_BITS = auto_round("auto_round:auto_gptq", bits=8, group_size=64)
NVFP4, FP8 = SPELLINGS["modelopt-nvfp4"], SPELLINGS["modelopt-fp8"]


@pytest.mark.parametrize(
    ("stated", "stored", "kinds"),
    [
        (
            FORMATS["awq"] | {"modules_to_not_convert": ["gate"]},
            {"gate_proj": True, "k_proj": True},
            {"gate_proj": "int4", "k_proj": "int4"},
        ),
        (
            SPELLINGS["auto-round"] | {"extra_config": {"thinker.layers.0.mlp.up_proj": EIGHT_BITS}},
            {"gate_proj": True, "up_proj": EIGHT_BITS, "lm_head": True},
            {"gate_proj": "int4", "up_proj": "int8", "lm_head": "int4"},
        ),
        (
            modelopt("MIXED_PRECISION", quantized_layers={"q_proj": NVFP4, "llm.layers.0.self_attn": FP8}),
            {"q_proj": FP8, "k_proj": NVFP4},
            {"q_proj": "fp8", "k_proj": "nvfp4"},
        ),
    ],
    ids=["awq", "auto-round", "modelopt"],
)
def test_the_tensors_decide_which_scheme_each_matrix_has(source, tmp_path, stated, stored, kinds):
    packed, floats = quantize_folder(
        source, tmp_path, stated, lambda module: stored.get(module.split(".")[-1])
    )
    assert packed_kinds(packed) == kinds
    assert_holds(packed, floats)


@pytest.mark.parametrize("odd_one", [False, gptq(8)], ids=["floats", "other bits"])
def test_experts_whose_formats_differ_are_held_as_floats(tmp_path, odd_one):
    source = make_random_model(SHAPE | {"model_type": "mixtral", "num_local_experts": 3}, tmp_path / "source")
    stated = gptq(dynamic={"+:none": {"bits": 8}})
    packed, floats = quantize_folder(
        source, tmp_path, stated, lambda module: odd_one if module.endswith("1.w2") else "experts" in module
    )
    assert packed_kinds(packed) == {"w1": "int4", "w3": "int4"}
    assert_holds(packed, floats)


def test_modelopts_own_file_is_read_where_config_json_says_nothing(source, tmp_path):
    packed, floats = quantize_folder(source, tmp_path, FP8)
    folder = copy_with(source, tmp_path / "older", read_tensors(packed))
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"producer": {}, "quantization": settings}))
    assert_holds(folder, floats)
    with_weights = read_model_spec(folder)
    (folder / "model.safetensors").unlink()
    assert read_model_spec(folder) == with_weights and weight_kinds(with_weights) == {"fp8"}


@pytest.mark.parametrize(
    ("model_type", "name", "kinds"),
    [
        ("gpt_oss", "mxfp4", {"mxfp4"}),
        ("qwen3_5_moe_text", "modelopt-mixed", {"fp8", "nvfp4"}),
        ("nemotron_h", "modelopt-mixed", {"fp8", "nvfp4"}),
    ],
)
def test_published_mixes_are_planned_alike_before_and_after_the_download(tmp_path, model_type, name, kinds):
    packed, floats = quantized_folders(tmp_path, None, model_type, name)
    assert_holds(packed, floats)
    with_weights = read_model_spec(packed)
    (packed / "model.safetensors").unlink()
    assert read_model_spec(packed) == with_weights and weight_kinds(with_weights) == kinds


def test_only_a_bias_of_zeros_may_be_left_out(source, tmp_path):
    tensors = read_tensors(quantize_folder(source, tmp_path, gptq())[0])
    tensors[f"{DOWN}.bias"] = bias = torch.zeros(128, dtype=torch.float16)
    reader = open_folder(copy_with(source, tmp_path / "zero", tensors, quantization_config=gptq()))
    assert f"{DOWN}.bias" not in reader.checkpoint
    bias[77] = 0.5
    with pytest.raises(ModelFolderError, match=r"down_proj\.bias is not zero"):
        open_folder(copy_with(source, tmp_path / "other", tensors, quantization_config=gptq()))


def with_stacked_experts(parent, config, intermediate_size, suffixes):
    shape = SHAPE | {"model_type": "mixtral", "intermediate_size": intermediate_size, "num_local_experts": 3}
    source = make_random_model(shape, parent / "source")
    packed, floats = quantize_folder(source, parent, config)
    tensors, experts = read_tensors(packed), "model.layers.0.block_sparse_moe.experts"
    for suffix in suffixes:
        for fused, parts in (("gate_up_proj", ("w1", "w3")), ("down_proj", ("w2",))):
            stacked = [
                [tensors.pop(f"{experts}.{expert}.{part}.weight{suffix}") for part in parts]
                for expert in range(3)
            ]
            tensors[f"model.layers.0.mlp.experts.{fused}{suffix}"] = torch.stack([*map(torch.cat, stacked)])
    return copy_with(source, parent / "fused", tensors, quantization_config=config), floats


@pytest.mark.parametrize(
    ("name", "suffixes"),
    [
        ("fp8-blocks", ["", "_scale_inv"]),
        ("ct-w4", ["_packed", "_scale", "_shape"]),
        ("ct-nvfp4", ["_packed", "_scale", "_global_scale"]),
    ],
)
def test_stacked_experts_keep_their_own_scales(tmp_path, name, suffixes):
    folder, floats = with_stacked_experts(tmp_path, FORMATS[name], 256, suffixes)
    assert {"w1", "w2", "w3"} < packed_kinds(folder).keys()
    assert_holds(folder, floats)


def test_a_block_of_scales_that_spans_gate_and_up_is_refused(tmp_path):
    folder, _ = with_stacked_experts(tmp_path, FORMATS["fp8-blocks"], 96, ["", "_scale_inv"])
    with pytest.raises(ModelFolderError, match="covers rows of both the gate and the up projection"):
        open_folder(folder)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "name"), CASES)
def test_logprobs_equal_transformers(tmp_path, tiny_folder, model_type, name):
    packed, oracle = quantized_model(tmp_path, tiny_folder, model_type, name)
    tokens, logprobs = scored(load(packed)[0], PROMPT, 3)
    assert logprobs == pytest.approx(oracle.chosen_logprobs(tokens), abs=1e-3)


NEWER_NAMES = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


@pytest.mark.parametrize("names", [NEWER_NAMES, {}], ids=["saved as gate_proj", "saved as w1"])
def test_experts_that_the_routers_pattern_left_as_floats_still_load(tmp_path, names):
    source = make_random_model(SHAPE | {"model_type": "mixtral"}, tmp_path / "source")
    tensors = {
        ".".join(names.get(part, part) for part in name.split(".")): value
        for name, value in read_tensors(source).items()
    }
    packed, _ = quantize_folder(
        copy_with(source, tmp_path / "renamed", tensors),
        tmp_path,
        W4 | {"ignore": ["lm_head", "re:.*gate"]},
        lambda module: module.endswith(("_proj", "w2", "w3")) and "gate" not in module,
    )
    stored = open_folder(packed)
    assert packed_kinds(packed).keys() == {"q_proj", "k_proj", "v_proj", "o_proj", "w2", "w3"}
    gate = "model.layers.0.block_sparse_moe.experts.0.w1.weight"
    assert torch.equal(stored.read(gate), read_tensors(source)[gate])
