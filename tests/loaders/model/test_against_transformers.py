"""Folders that say less, or more, than usual. transformers is the oracle for what they mean."""

import json
import random

import pytest

from tests.support.engine import load, scored
from tests.support.families import FAMILIES, save_model
from tests.support.oracle import Oracle

PROMPT = random.Random(0).choices(range(1024), k=90)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_as_transformers(folder):
    tokens, logprobs = scored(load(folder)[0], PROMPT, 1)
    assert logprobs == pytest.approx(Oracle(folder).chosen_logprobs(tokens), abs=1e-3)


@pytest.mark.parametrize("model_type", ["mistral", "mixtral", "phi3", "qwen2", "qwen3", "gemma2"])
def test_layer_types_count_where_transformers_reads_them(tmp_path, model_type):
    folder = save_model(tmp_path, model_type, **FAMILIES[model_type])
    layer_types = ["full_attention", "sliding_attention", "full_attention"]
    edit_config(folder, layer_types=layer_types, sliding_window=40, use_sliding_window=True)
    assert_as_transformers(folder)
