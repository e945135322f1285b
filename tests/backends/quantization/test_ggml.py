"""GGUF's block types, from a file's bytes to the reference products, against the `gguf` package."""

import random

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM

from backends.kernels.linear import ReferenceLinearOps
from backends.quantization.checkpoint import CheckpointReader
from backends.quantization.ggml import GgmlMatrix
from backends.quantization.loader import MatrixLoader
from loaders.models.ggml_types import GGML_TYPES
from loaders.models.shard import Span
from loaders.models.tensor_info import FileVersion, StoredTensor, TensorInfo
from loaders.models.weight_format import ggml_format
from loaders.models.weights import Linear, Part, Routing
from loaders.planner.matrix_memory import linear_bytes
from loaders.planner.memory import Footprint
from scripts.random_gguf import random_blocks
from scripts.random_model import RandomModelError, make_random_model, read_shape
from tests.support.engine import load as load_model
from tests.support.engine import scored
from tests.support.ggml_cases import oracle

REFERENCE = ReferenceLinearOps()


def store(path, kind, rows, columns):
    """Writes random blocks after one stray byte. Returns where they are, and their values."""
    blocks = random_blocks(kind, rows, columns, 0.02, torch.Generator().manual_seed(rows + columns))
    path.write_bytes(b"\0" + blocks.numpy().tobytes())
    with path.open("rb") as file:
        info = TensorInfo(str(path), FileVersion.of(file), path.name, "U8", 1, blocks.shape, blocks.stride())
    return StoredTensor((rows, columns), info, ggml_format(kind)), oracle(kind, blocks)


def load(checkpoint, linear, formats):
    """Also checks that the plan and the progress reports give the size of what is loaded."""
    reported = []
    loader = MatrixLoader(CheckpointReader(checkpoint, torch.device("cpu")), torch.float32, reported.append)
    matrix = loader.linear(linear, formats, "")
    assert matrix.nbytes == sum(reported) == linear_bytes(linear, formats, 4)
    return matrix


def values_of(matrix):
    return REFERENCE.linear(torch.eye(matrix.shape[-1]), matrix).T


@pytest.mark.parametrize("kind", GGML_TYPES)
def test_any_slice_dequantizes_as_the_gguf_package_does(tmp_path, kind):
    own, rng = GGML_TYPES[kind], random.Random(kind)
    assert own[:2] == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    tensor, values = store(tmp_path / "m", kind, 24, 768)
    checkpoint, formats = {"m.weight": tensor}, (("m", tensor.weight_format),)
    assert CheckpointReader(checkpoint, torch.device("cpu")).read("m.weight").equal(values)
    cuts = (Span(*sorted(rng.sample(range(0, 769, unit), 2))) for unit in (256, 128, 64, 32, 32, 32))
    for columns in (Span(0, 768), *cuts):
        matrix = load(checkpoint, Linear((Part("m", 24, (Span(13, 24), Span(2, 9))),), columns, 768), formats)
        expected = torch.cat([values[13:], values[2:9]])[:, columns.start : columns.stop]
        assert isinstance(matrix, GgmlMatrix) and values_of(matrix).equal(expected)
        assert REFERENCE.embedding(torch.tensor([17, 0, 17]), matrix, torch.float32).equal(
            expected[[17, 0, 17]]
        )


def test_a_shard_that_cuts_32_columns_holds_floats(tmp_path):
    tensor, values = store(tmp_path / "m", "Q4_K", 4, 512)
    linear = Linear((Part.whole("m", 4),), Span(80, 400), 512)
    assert load({"m.weight": tensor}, linear, (("m", tensor.weight_format),)).equal(values[:, 80:400])


def test_each_part_of_stacked_experts_keeps_its_own_type(tmp_path):
    kinds, checkpoint, values = {"a": "Q4_K", "b": "Q4_K", "c": "IQ3_S", "d": "Q8_0"}, {}, {}
    for expert in range(3):
        for rows, (module, kind) in enumerate(kinds.items(), 2):
            name = f"{expert}.{module}.weight"
            checkpoint[name], values[expert, module] = store(tmp_path / name, kind, rows + 8 * expert, 256)
    parts = tuple(Part.whole(f"*.{module}", rows) for rows, module in enumerate(kinds, 2))
    formats = tuple((f"*.{module}", ggml_format(kind)) for module, kind in kinds.items())
    stack = load(checkpoint, Linear(parts, Span(0, 256), 256, routing=Routing(Span(1, 3), 3, 1)), formats)
    assert [segment.shape for segment in stack.segments] == [(2, 5, 256), (2, 4, 256), (2, 5, 256)]
    for expert in (1, 2):
        expected = torch.cat([values[expert, module][:rows] for rows, module in enumerate(kinds, 2)])
        assert values_of(stack[expert - 1]).equal(expected)


@pytest.mark.parametrize("kind", GGML_TYPES)
def test_a_matrix_takes_at_most_5_percent_more_than_in_the_file(kind):
    own = GGML_TYPES[kind]
    for columns in (576, 768, 960, 2880, 4096, 14336):
        if columns % own.block_columns == 0:
            size = linear_bytes(Linear.of(columns, Part.whole("m", 4096)), (("m", ggml_format(kind)),), 2)
            assert 1 <= size / (4096 * columns // own.block_columns * own.block_bytes) <= 1.05


@pytest.mark.parametrize(("quantized", "tied"), [("Q4_K_M", False), ("IQ3_S", True)])
def test_a_model_stays_the_size_of_its_file_and_equals_transformers(tmp_path, quantized, tied):
    shape = read_shape("tiny") | {"hidden_size": 512, "intermediate_size": 1024, "tie_word_embeddings": tied}
    (path,) = make_random_model(shape, tmp_path, quantized=quantized).iterdir()
    model, loaded_bytes = load_model(path)
    assert isinstance(model.weights.embed_tokens.table, GgmlMatrix) and isinstance(
        model.weights.lm_head, GgmlMatrix
    )
    assert loaded_bytes == Footprint(model.spec, "float32").weights_bytes(model.shard)
    assert loaded_bytes <= 1.05 * path.stat().st_size
    tokens, logprobs = scored(model, list(range(3, 40)), 2)
    logits = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name)(
        torch.tensor([tokens])
    ).logits
    expected = logits[0, :-1].log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
    assert logprobs == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"), [({}, "needs a multiple of 256"), ({"model_type": "phi3"}, "only for Llama")]
)
def test_a_shape_that_cannot_be_a_random_gguf_file_is_refused(tmp_path, changes, message):
    with pytest.raises(RandomModelError, match=message):
        make_random_model(read_shape("tiny") | changes, tmp_path / "model", quantized="Q4_K_M")
    assert not list(tmp_path.iterdir())
