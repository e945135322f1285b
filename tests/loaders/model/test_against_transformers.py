"""Folders that say less, or more, than usual. transformers is the oracle for what they mean."""

import json
import random

import pytest
import torch

from loaders.model.config_file import read_architecture
from loaders.model.tensors import EMBEDDING, HEAD
from loaders.planning.planner import ModelToPlan
from loaders.settings import ModelSettings
from tests.support.engine import load, scored
from tests.support.families import FAMILIES, save_model
from tests.support.oracle import Oracle
from tests.support.packers import copy_with, read_tensors
from tests.support.planning import placed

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


def plan_of(folder):
    return placed("80", ModelToPlan(ModelSettings(model_name="m"), read_architecture(folder)))


@pytest.mark.parametrize("changed_rows", [slice(None), slice(-1, None)], ids=["all rows", "the last row"])
def test_a_different_lm_head_is_used_and_planned_despite_tie_word_embeddings(tmp_path, changed_rows):
    untied = save_model(tmp_path / "untied")
    tensors = read_tensors(untied)
    head = tensors[EMBEDDING].clone()
    head[changed_rows] = tensors[HEAD][changed_rows]
    folder = copy_with(untied, tmp_path / "tied", tensors | {HEAD: head}, tie_word_embeddings=True)
    assert_as_transformers(folder)
    assert (
        plan_of(folder).replicas[0].shards[0].weights_bytes
        == plan_of(untied).replicas[0].shards[0].weights_bytes
    )
    assert any("different lm_head" in note for note in plan_of(folder).notes)


@pytest.mark.parametrize("stored", ["bfloat16", "float16", "float32", "once"])
def test_a_copy_of_the_embedding_stays_tied(tiny_folder, tmp_path, stored):
    tensors = read_tensors(tiny_folder)
    table = tensors[EMBEDDING].bfloat16().half().bfloat16()
    head = table if stored == "once" else table.to(getattr(torch, stored), copy=True)
    folder = copy_with(tiny_folder, tmp_path / "model", None, tie_word_embeddings=True)
    torch.save(tensors | {EMBEDDING: table, HEAD: head}, folder / "pytorch_model.bin")
    assert read_architecture(folder).tied_embeddings
    assert not any("lm_head" in note for note in plan_of(folder).notes)
