"""EXL3 checkpoints, against ExLlamaV3's own reconstruction and transformers on the reconstructed weights."""

import random

import pytest
import torch

from backends.kernels.linear import ReferenceLinearOps
from backends.quantization.checkpoint import CheckpointReader
from backends.quantization.exl3 import decode, pack_trellis, reconstruct, unpack_scales
from loaders.checkpoint import find_checkpoint
from loaders.checkpoint.config_file import read_model_spec
from loaders.errors import ModelFolderError
from loaders.models.shard import Span
from loaders.models.weights import Linear, Part
from loaders.planner.matrix_memory import linear_bytes
from scripts.random_model import make_random_model, read_shape
from tests.support import families
from tests.support.engine import load, scored
from tests.support.exl3 import CODEBOOKS, CONFIG, exl3_folders, load_random, random_module, vectors
from tests.support.oracle import Oracle
from tests.support.packers import copy_with, read_tensors
from tests.support.quantized_models import PROMPT

DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    parent = tmp_path_factory.mktemp("exl3")
    sizes = {"num_hidden_layers": 1, "vocab_size": 1000}
    return exl3_folders(families.save_model(parent / "source", **sizes), parent)


def open_folder(folder):
    return CheckpointReader(find_checkpoint(folder, read_model_spec(folder)), torch.device("cpu"))


@pytest.mark.parametrize("codebook", CODEBOOKS)
def test_tiles_equal_exllamas_at_every_width(codebook):
    stored = vectors()
    for bits in range(1, 9):
        values = decode(pack_trellis(stored[f"{codebook}.{bits}.trellis"].repeat(4, 1, 1)), codebook)
        assert values.T.equal(stored[f"{codebook}.{bits}.values"].repeat(4, 1))


def test_a_matrix_equals_exllamas():
    """ExLlamaV3 rounds to float16 after each of its four steps."""
    trellis, suh, svh, su, sv, expected = (
        vectors()[f"matrix.{name}"] for name in ("trellis", "suh", "svh", "su", "sv", "values")
    )
    values = reconstruct(pack_trellis(trellis), suh, svh, "mul1").T[::5, ::5]
    assert (values - expected).norm() < 6e-4 * expected.float().norm()
    assert unpack_scales(su).equal(suh.sign()) and unpack_scales(sv).equal(svh.sign())


def test_any_shard_has_its_values_and_takes_the_planned_bytes(monkeypatch, tmp_path):
    monkeypatch.setattr("loaders.planner.exl3_packing.REFERENCE_CHUNK_ELEMENTS", 2**15)
    monkeypatch.setattr("backends.quantization.loader._CHUNK_ELEMENTS", 2**15)
    rng = random.Random(0)

    def span(size):
        return Span(*sorted(rng.sample(range(size + 1), 2)))

    for trial in range(12):
        parts = (
            Part("a", 500, (span(500), span(500))),
            Part("b", 130, (span(130),)),
            Part("a", 500, (span(500),)),
        )
        linear, own = Linear(parts, span(300), 300), (1 + trial % 8, CODEBOOKS[trial % 3])
        matrix, values, formats = load_random(tmp_path, linear, [own, own if trial % 2 else (4, "mcg")])
        result = ReferenceLinearOps().linear(torch.eye(linear.columns.size), matrix).T
        torch.testing.assert_close(result, values[0])
        assert matrix.nbytes == linear_bytes(linear, formats, 2)


def test_the_weights_take_the_size_of_the_file(tmp_path):
    _, _, formats = load_random(tmp_path, linear := Linear.of(512, Part.whole("a", 256)), [(3, "mul1")])
    (file,) = tmp_path.iterdir()
    assert linear_bytes(linear, formats, 2) == pytest.approx(file.stat().st_size, rel=0.01)


@pytest.mark.parametrize(
    "model_type",
    [
        "llama",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("phi3", "qwen3_next", "gemma4_text")),
    ],
)
def test_logprobs_equal_transformers(tmp_path, tiny_folder, model_type):
    source = families.save_model(
        tmp_path / "source", model_type, tiny_folder, **families.FAMILIES[model_type]
    )
    packed, floats = exl3_folders(source, tmp_path)
    tokens, logprobs = scored(load(packed)[0], PROMPT, 3)
    assert logprobs == pytest.approx(Oracle(floats).chosen_logprobs(tokens), abs=1e-3)


def test_the_benchmarks_random_model_keeps_the_variance_of_its_inputs(tmp_path):
    reader = open_folder(make_random_model(read_shape("tiny"), tmp_path / "model", quantized="exl3"))
    values = reader.read(f"{DOWN}.weight")
    assert reader.checkpoint[f"{DOWN}.weight"].weight_format.trellis_bits == 4
    assert values.var().item() * values.shape[1] == pytest.approx(1, rel=0.1)


def test_a_tied_model_uses_its_quantized_head_without_a_warning(folders, tmp_path):
    folder = copy_with(folders[0], tmp_path / "tied", read_tensors(folders[0]), tie_word_embeddings=True)
    spec = read_model_spec(folder)
    assert not (spec.tie_word_embeddings or spec.untied_by_checkpoint)
    assert dict(spec.formats)["lm_head"].kind == "exl3"


def test_an_unquantized_head_loses_its_padding(folders, tmp_path):
    tensors = {name: each for name, each in read_tensors(folders[0]).items() if "lm_head" not in name}
    tensors["lm_head.weight"] = head = torch.randn(1024, 128).half()
    folder = copy_with(
        folders[0], tmp_path / "model", tensors, quantization_config=CONFIG | {"head_bits": 16}
    )
    assert open_folder(folder).read("lm_head.weight").equal(head[:1000, :96])


def test_old_files_with_signs_for_scales(folders, tmp_path):
    tensors = {name: each for name, each in read_tensors(folders[0]).items() if DOWN not in name}
    parts, _ = random_module(96, 160, 3, "3inst", 1.0)
    su, sv = vectors()["matrix.su"], vectors()["matrix.sv"][:8]
    tensors |= {f"{DOWN}.trellis": parts["trellis"], f"{DOWN}.su": su, f"{DOWN}.sv": sv}
    values = open_folder(copy_with(folders[0], tmp_path / "model", tensors)).read(f"{DOWN}.weight")
    expected = reconstruct(pack_trellis(parts["trellis"]), unpack_scales(su), unpack_scales(sv), "3inst")
    assert values.equal(expected[:96, :160])


def test_experts_with_different_codebooks_keep_their_values(tmp_path):
    source = families.save_model(tmp_path / "source", "qwen3_moe", **families.FAMILIES["qwen3_moe"])
    packed, _ = exl3_folders(source, tmp_path)
    module, tensors = "model.layers.0.mlp.experts.1.up_proj", read_tensors(packed)
    was_mcg = any(
        tensors.pop(f"{module}.{name}", None) is not None and name == "mcg" for name in CODEBOOKS[::-1]
    )
    tensors[f"{module}.{(codebook := 'mul1' if was_mcg else 'mcg')}"] = torch.tensor(1, dtype=torch.int32)
    model, _ = load(copy_with(source, tmp_path / "model", tensors, quantization_config=CONFIG))
    trellis, suh, svh = (tensors[f"{module}.{name}"] for name in ("trellis", "suh", "svh"))
    expected = reconstruct(pack_trellis(trellis), suh, svh, codebook)[:48, :96]
    assert model.weights.layers[0].ffn.experts.experts.weights.gate_up.segments[1][1].equal(expected)


def test_a_plan_before_the_download_rounds_the_bits_up(folders, tmp_path):
    spec = read_model_spec(copy_with(folders[0], tmp_path / "model", None))
    assert {own.trellis_bits for _, own in spec.layers[0].formats} == {5}
    assert dict(spec.formats)["lm_head"].trellis_bits == 6


@pytest.mark.parametrize(
    ("part", "replacement", "reason"),
    [
        ("trellis", torch.zeros(16, 8, 144, dtype=torch.int16), "not that of an EXL3 matrix of 1 to 8 bits"),
        ("trellis", torch.zeros(8, 8, 64, dtype=torch.int16), r"calls for I16 \[16, 8, 64\]"),
        ("svh", torch.zeros(96).half(), r"calls for F16 \[128\]"),
        ("suh", None, "holds model.layers.0.mlp.down_proj.suh"),
    ],
)
def test_a_damaged_matrix_is_refused_by_name(folders, tmp_path, part, replacement, reason):
    tensors = read_tensors(folders[0]) | {f"{DOWN}.{part}": replacement}
    folder = copy_with(folders[0], tmp_path / "model", {k: v for k, v in tensors.items() if v is not None})
    with pytest.raises(ModelFolderError, match=reason) as error:
        open_folder(folder)
    assert DOWN in str(error.value)


def test_a_missing_quantization_config_is_named(folders, tmp_path):
    folder = copy_with(folders[0], tmp_path / "model", read_tensors(folders[0]), quantization_config=None)
    with pytest.raises(ModelFolderError, match=r"config\.json has no quantization_config"):
        open_folder(folder)
