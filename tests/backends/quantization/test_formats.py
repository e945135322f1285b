"""Pre-quantized checkpoints in every format. tests/support/packers.py names the source of each packer."""

import random

import pytest
import torch

from backends.quantization.checkpoint import CheckpointReader, QuantizedWeight
from loaders.checkpoint import find_checkpoint
from loaders.checkpoint.config_file import read_model_spec
from loaders.errors import ModelFolderError
from loaders.models.shard import Span
from scripts.random_model import make_random_model, read_shape
from tests.support.engine import load, scored
from tests.support.packers import FORMATS, copy_with, gptq, quantize_folder, read_tensors
from tests.support.quantized_models import CASES, PROMPT, quantized_model

DOWN = "model.layers.0.mlp.down_proj"
# 288 columns end inside a block of 128.
SHAPE = read_shape("tiny") | {"intermediate_size": 288, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_random_model(SHAPE, tmp_path_factory.mktemp("source"))


def open_folder(folder):
    spec = read_model_spec(folder)
    return CheckpointReader(find_checkpoint(folder, spec), spec.weight_format, torch.device("cpu"))


def values_of(weight, kind):
    """Dequantizes by the formula in the docstring of `QuantizedWeight`."""
    assert (weight.codes.dtype, weight.scales.dtype) == (torch.uint8, torch.float32)
    assert weight.g_idx.dtype == torch.int32
    codes = weight.codes.view(torch.float8_e4m3fn) if kind == "fp8" else weight.codes
    midpoint = {"fp8": 0, "int4": 8, "int8": 128}[kind]
    zeros = midpoint if weight.zeros is None else weight.zeros[:, weight.g_idx]
    return (codes.float() - zeros) * weight.scales[:, weight.g_idx]


@pytest.mark.parametrize("name", FORMATS)
def test_any_slice_equals_the_packers_values(source, tmp_path, name):
    packed, floats = quantize_folder(source, tmp_path, FORMATS[name])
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
            weight = reader.read_slice(key, rows, columns)
            assert (weight.zeros is not None) == reader.weight_format.has_zeros
            assert reader.weight_format.act_order or weight.g_idx.diff().ge(0).all()
            expected_slice = expected[rows.start : rows.stop, columns.start : columns.stop]
            assert torch.equal(values_of(weight, reader.weight_format.kind), expected_slice)


@pytest.mark.parametrize("name", ["awq", "gptq-act-order", "fp8-blocks", "ct-w8"])
def test_tensors_held_as_floats_are_dequantized(tmp_path, name):
    source = make_random_model(SHAPE | {"model_type": "mixtral"}, tmp_path / "source")
    config = FORMATS[name] | {"modules_to_not_convert": ["k_proj"]}
    packed, floats = quantize_folder(
        source, tmp_path, config, lambda module: not module.endswith(("norm", "k_proj"))
    )
    reader, expected = open_folder(packed), read_tensors(floats)
    layer = "model.layers.0"
    for module in (
        "lm_head",
        "model.embed_tokens",
        f"{layer}.block_sparse_moe.gate",
        f"{layer}.self_attn.q_proj",
    ):
        key = f"{module}.weight"
        assert torch.equal(reader.read(key), expected[key])
        assert torch.equal(reader.read_slice(key, Span(3, 7), Span(5, 99)), expected[key][3:7, 5:99])
    assert isinstance(
        reader.read_slice(f"{layer}.self_attn.o_proj.weight", Span(0, 1), Span(0, 1)), QuantizedWeight
    )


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
    assert reader.weight_format.kind == "int4" and not reader.weight_format.dense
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
        zeros = reader.read_slice(f"{DOWN}.weight", Span(first, len(expected)), Span(0, 8)).zeros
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


def test_floats_under_quantization_settings_are_refused(source, tmp_path):
    folder = copy_with(source, tmp_path / "model", read_tensors(source), quantization_config=gptq())
    with pytest.raises(ModelFolderError, match=r"q_proj is not quantized.*modules_to_not_convert"):
        open_folder(folder)


def test_only_a_bias_of_zeros_may_be_left_out(source, tmp_path):
    tensors = read_tensors(quantize_folder(source, tmp_path, gptq())[0])
    tensors[f"{DOWN}.bias"] = bias = torch.zeros(128, dtype=torch.float16)
    reader = open_folder(copy_with(source, tmp_path / "zero", tensors, quantization_config=gptq()))
    assert f"{DOWN}.bias" not in reader.checkpoint
    bias[77] = 0.5
    with pytest.raises(ModelFolderError, match=r"down_proj\.bias is not zero"):
        open_folder(copy_with(source, tmp_path / "other", tensors, quantization_config=gptq()))


def test_fused_fp8_experts_keep_their_own_scales(tmp_path):
    shape = SHAPE | {"model_type": "mixtral", "intermediate_size": 256, "num_local_experts": 3}
    source = make_random_model(shape, tmp_path / "source")
    packed, floats = quantize_folder(source, tmp_path, config := FORMATS["fp8-blocks"])
    tensors, experts = read_tensors(packed), "model.layers.0.block_sparse_moe.experts"
    for suffix in ("", "_scale_inv"):
        for fused, parts in (("gate_up_proj", ("w1", "w3")), ("down_proj", ("w2",))):
            stacked = [
                [tensors.pop(f"{experts}.{expert}.{part}.weight{suffix}") for part in parts]
                for expert in range(3)
            ]
            tensors[f"model.layers.0.mlp.experts.{fused}{suffix}"] = torch.stack([*map(torch.cat, stacked)])
    reader = open_folder(copy_with(source, tmp_path / "fused", tensors, quantization_config=config))
    for key, expected in read_tensors(floats).items():
        if key.startswith(experts):
            assert torch.equal(
                values_of(reader.read_slice(key, *(Span(0, size) for size in expected.shape)), "fp8"),
                expected,
            )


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
    assert {role for _, role in stored.weight_format.dense} == {"gate_up_proj"}
    gate = "model.layers.0.block_sparse_moe.experts.0.w1.weight"
    assert torch.equal(stored.read(gate), read_tensors(source)[gate])
