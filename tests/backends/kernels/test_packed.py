"""FP4, mixed formats and experts in the reference products, against the formats' definitions."""

import random

import pytest
import torch

from backends.kernels.linear import ReferenceLinearOps
from backends.quantization.packed import MixedMatrix
from loaders.models.shard import Span
from loaders.models.weights import Linear, Part, Routing
from loaders.planner.matrix_memory import linear_bytes, segments
from tests.support.matrix_cases import STORED_FORMATS, MatrixCase

REFERENCE = ReferenceLinearOps()
INT4, FP8, ACT_ORDER = (STORED_FORMATS[name] for name in ("int4", "fp8", "int4 by 64, act-order"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_loads_exactly(case, columns):
    stack = case.read(torch.float32, columns)
    for expert, values in enumerate(case.values()):
        result = REFERENCE.linear(torch.eye(columns.size), stack[expert]).T
        assert result.equal(values[:, columns.start : columns.stop])
    assert stack.nbytes == linear_bytes(case.linear(columns), case.formats, 4)
    return stack


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_any_columns_of_fp4_keep_their_values_and_take_the_planned_bytes(name):
    rng = random.Random(name)
    for trial in range(24):
        stored_columns, unit = rng.choice([32, 64, 96, 352, 704]), (1, 16, 32)[trial % 3]
        columns = Span(*sorted(rng.sample(range(0, stored_columns + 1, unit), 2)))
        case = MatrixCase(STORED_FORMATS[name], [rng.randint(1, 9), 2], stored_columns, experts=2)
        assert_loads_exactly(case, columns)


@pytest.mark.parametrize(
    ("name", "scale_bytes"),
    [("mxfp4", range(100)), ("mxfp4", range(150, 250)), ("nvfp4", [*range(127), *range(128, 255)])],
    ids=["tiny", "huge", "every e4m3 number"],
)
def test_extreme_fp4_scales(name, scale_bytes):
    weight_format = STORED_FORMATS[name]
    columns = len(scale_bytes) * weight_format.group_size
    case = MatrixCase(weight_format, [2], columns)
    case.reader.tensors["0.0.weight"].scales[:] = torch.tensor(scale_bytes)
    inputs = torch.eye(columns)[::7]
    assert REFERENCE.linear(inputs, case.read(torch.float32)[0]).T.equal(case.values()[0, :, ::7])


@pytest.mark.parametrize(("name", "bits"), [("mxfp4", 4.27), ("nvfp4", 4.52)])
def test_fp4_takes_the_bits_of_its_checkpoint_at_the_width_of_gpt_oss(name, bits):
    linear = Linear.of(2880, Part.whole("up", 2880))
    assert 8 * linear_bytes(linear, (("up", STORED_FORMATS[name]),), 2) <= bits * 2880**2


def test_each_part_keeps_its_own_format():
    formats = [FP8, FP8, None, STORED_FORMATS["nvfp4"], ACT_ORDER, ACT_ORDER, FP8]
    case = MatrixCase(formats, [5, 3, 2, 7, 4, 1, 6], 256, experts=2)
    stack = assert_loads_exactly(case, Span(64, 240))
    assert isinstance(stack, MixedMatrix) and stack.shape == (2, 28, 176)
    assert [segment.shape[1] for segment in stack.segments] == [8, 2, 7, 5, 6]


def test_six_parts_keep_six_orders_of_columns():
    assert len(assert_loads_exactly(MatrixCase(ACT_ORDER, [2] * 6, 256), Span(0, 256)).sections) == 6


def test_empty_parts_and_matrices_are_not_packed():
    first, empty, last = Part.whole("a", 4), Part("b", 4, ()), Part.whole("c", 4)
    linear, formats = Linear.of(128, first, empty, last), (("a", INT4), ("b", FP8), ("c", INT4))
    assert segments(linear, formats) == [(Linear.of(128, first, last), INT4)]
    for changes in ({"columns": Span(9, 9)}, {"routing": Routing(Span(3, 3), 3, 1)}, {"stays_packed": False}):
        assert segments(linear._replace(**changes), formats) == [(linear._replace(**changes), None)]


def test_only_the_first_column_shard_counts_the_bias():
    linear = Linear((Part.whole("down", 10),), Span(0, 4), 8, bias=True, routing=Routing(Span(2, 5), 8, 2))
    assert linear_bytes(linear, (), 2) == 3 * (10 * 4 + 10) * 2
    assert linear_bytes(linear._replace(columns=Span(4, 8)), (), 2) == 3 * 10 * 4 * 2
