"""The scan of raw JSON must agree with the decoded value, wherever the slice boundaries fall."""

import json
import random

import pytest

from endpoints.http import limits
from endpoints.http.errors import ApiError
from loaders.settings.limits import LimitSettings


def random_text(rng):
    return "".join(rng.choices('\\\\""[]{},:é\n1', k=rng.randrange(8)))


def random_value(rng, levels):
    kind = rng.choice(["text", "number", "list", "object"] if levels else ["text"])
    if kind == "list":
        return [random_value(rng, levels - 1) for _ in range(rng.randrange(4))]
    if kind == "object":
        return {random_text(rng): random_value(rng, levels - 1) for _ in range(rng.randrange(4))}
    return random_text(rng) if kind == "text" else rng.random()


def depth_and_count(value):
    if not isinstance(value, list | dict):
        return 0, 1
    children = [*value, *value.values()] if isinstance(value, dict) else value
    depths, counts = zip(*map(depth_and_count, children), strict=True) if children else ([0], [1])
    return 1 + max(depths), 1 + sum(counts)


@pytest.mark.parametrize("slice_bytes", [1, 2, 3, 7, 2**16])
def test_the_limits_are_exact(monkeypatch, slice_bytes):
    monkeypatch.setattr(limits, "_SLICE_BYTES", slice_bytes)
    rng = random.Random(slice_bytes)
    for _ in range(200):
        value = [[random_value(rng, 5)]]
        content = json.dumps(value, ensure_ascii=rng.random() < 0.5).encode()
        exact = dict(zip(["max_json_depth", "max_json_values"], depth_and_count(value), strict=True))
        limits.check_json_size(content, LimitSettings(**exact))
        for key, size in exact.items():
            with pytest.raises(ApiError, match=key):
                limits.check_json_size(content, LimitSettings(**exact | {key: size - 1}))


def test_digits_count_only_in_numbers():
    limits.check_json_size(b'["%b", %b]' % (b"1" * 600, b"1" * 500), LimitSettings())
    with pytest.raises(ApiError, match="500 digits"):
        limits.check_json_size(b" " * (2**16 - 250) + b"1" * 501, LimitSettings())
