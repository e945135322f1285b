"""The values of loaded matrices, read back through the reference product, and their planned sizes."""

import random

import pytest
import torch

from backends.kernels import linear
from backends.kernels.linear import ReferenceLinearOps
from backends.quantization import loader
from loaders.errors import ModelFolderError
from loaders.models.shard import Span
from loaders.models.weights import Linear, Part
from loaders.planner.matrix_memory import linear_bytes
from tests.support.matrix_cases import (
    FLOAT_FORMATS,
    STORED_FORMATS,
    MatrixCase,
    stored_format,
)

REFERENCE = ReferenceLinearOps()


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(loader, "_CHUNK_ELEMENTS", 3000)
    monkeypatch.setattr(loader, "_PACKED_CHUNK_ELEMENTS", 3000)
    monkeypatch.setattr(linear, "REFERENCE_DEQUANT_ELEMENTS", 5000)


def dequantized(matrix, dtype):
    return REFERENCE.linear(torch.eye(matrix.shape[-1], dtype=dtype), matrix).T


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
@pytest.mark.parametrize("group_size", [0, 16, 32, 48, 64, 128, 256])
def test_stored_codes_keep_their_values_and_take_the_planned_bytes(kind, group_size):
    rng = random.Random(f"{kind} {group_size}")
    for trial in range(12):
        has_zeros, act_order = (kind != "fp8" and bool(trial & bit) for bit in (1, 2))
        weight_format = stored_format(kind, group_size, has_zeros=has_zeros, act_order=act_order)
        stored_columns = rng.choice([7, 80, 128, 331, 576])
        columns = Span(*sorted(rng.sample(range(stored_columns + 1), 2)))
        columns = Span(0, stored_columns) if trial < 4 else columns
        part_rows = [rng.randint(1, 12) for _ in range(rng.randint(1, 3))]
        dtype = rng.choice([torch.float32, torch.bfloat16])
        case = MatrixCase(weight_format, part_rows, stored_columns, experts=3)

        matrices = case.read(dtype, columns)
        for expert, values in enumerate(case.values()):
            assert dequantized(matrices[expert], dtype).equal(
                values[:, columns.start : columns.stop].to(dtype)
            )
        planned = linear_bytes(case.linear(columns), case.formats, dtype.itemsize)
        assert matrices.nbytes == sum(case.reported_bytes) == planned


def test_a_float32_model_keeps_every_bit_of_float32_scales():
    case = MatrixCase(STORED_FORMATS["int4"], [5], 256)
    case.reader.tensors["0.0.weight"].scales.uniform_()
    assert dequantized(case.read(torch.float32)[0], torch.float32).equal(case.values()[0])


@pytest.mark.parametrize("weight_format", [None, *FLOAT_FORMATS.values()], ids=["dense", *FLOAT_FORMATS])
@pytest.mark.parametrize("edges", [(0, 192, 384, 576), (0, 128, 133, 133, 500, 576)], ids=str)
def test_shards_of_floats_hold_the_values_of_the_unsplit_matrix(weight_format, edges):
    case = MatrixCase(weight_format, [9, 4], 576)
    whole, shards = dequantized(case.read(torch.float32)[0], torch.float32), []
    for columns in map(Span, edges, edges[1:]):
        case.reported_bytes.clear()
        matrix = case.read(torch.float32, columns)[0]
        assert (
            matrix.nbytes == sum(case.reported_bytes) == linear_bytes(case.linear(columns), case.formats, 4)
        )
        shards.append(dequantized(matrix, torch.float32))
    assert torch.cat(shards, dim=1).equal(whole)


@pytest.mark.parametrize(("name", "bits"), [("int4", 4.25), ("int8", 8.01), ("fp8", 8.01)])
def test_bits_per_weight(name, bits):
    matrix = Linear.of(4096, Part.whole("m", 4096))
    assert 8 * linear_bytes(matrix, (("m", FLOAT_FORMATS[name]),), 2) <= bits * 4096**2


def test_parts_with_the_same_act_order_form_one_section():
    case = MatrixCase(STORED_FORMATS["int4 by 64, act-order"], [4, 4], 256)
    assert case.read(torch.float16).sections == (Span(0, 4), Span(4, 8))
    case.reader.tensors["0.1.weight"].g_idx.copy_(case.reader.tensors["0.0.weight"].g_idx)
    assert case.read(torch.float16).sections == (Span(0, 8),)


def test_groups_larger_than_the_format_says_are_refused():
    case = MatrixCase(STORED_FORMATS["int4 by 64, act-order"], [4], 256)
    case.reader.tensors["0.0.weight"].g_idx.clamp_(max=2)
    with pytest.raises(ModelFolderError, match=r"0\.0\.weight do not fall into groups of 64"):
        case.read(torch.float16)
