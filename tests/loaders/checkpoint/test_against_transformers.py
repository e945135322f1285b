"""Unusual configs and checkpoints, with transformers as the oracle for what they mean."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from backends.protocol.requests import Request
from loaders.checkpoint import find_checkpoint
from loaders.checkpoint.config_file import read_model_spec
from loaders.errors import GpuloomError, ModelFolderError
from scripts.random_model import make_random_model, read_shape
from tests.support.engine import generate, load, scored
from tests.support.families import FAMILIES, save_model
from tests.support.oracle import Oracle
from tests.support.packers import copy_with, read_tensors
from tests.support.planning import model, model_of, placed, with_draft

EMBEDDING, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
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
    return placed("80", model_of(read_model_spec(folder)))


@pytest.mark.parametrize("changed_rows", [slice(None), slice(-1, None)], ids=["all rows", "the last row"])
def test_a_different_lm_head_is_used_and_planned_despite_tie_word_embeddings(tmp_path, changed_rows):
    untied = save_model(tmp_path / "untied")
    tensors = read_tensors(untied)
    head = tensors[EMBEDDING].clone()
    head[changed_rows] = tensors[LM_HEAD][changed_rows]
    folder = copy_with(untied, tmp_path / "tied", tensors | {LM_HEAD: head}, tie_word_embeddings=True)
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
    torch.save(tensors | {EMBEDDING: table, LM_HEAD: head}, folder / "pytorch_model.bin")
    assert read_model_spec(folder).tie_word_embeddings
    assert not any("lm_head" in note for note in plan_of(folder).notes)


@pytest.mark.parametrize("model_type", ["mistral", "qwen2", "mixtral"])
def test_a_bare_decoder_pools_and_has_a_head_only_if_it_is_tied(tmp_path, model_type):
    folder = save_model(tmp_path, model_type, bare=True, **FAMILIES[model_type])
    [[output]], _ = generate(load(folder)[0], [Request(PROMPT, 0, pooling="last")])
    state = AutoModel.from_pretrained(folder)(torch.tensor([PROMPT])).last_hidden_state[0, -1].detach()
    pooled = torch.frombuffer(bytearray(output.embedding), dtype=torch.float32)
    torch.testing.assert_close(pooled, state / state.norm())
    is_tied = model_type == "qwen2"
    assert read_model_spec(folder).has_lm_head == is_tied
    assert any("no lm_head" in note for note in plan_of(folder).notes) != is_tied


@pytest.mark.parametrize(
    ("prefix", "head_prefix"),
    [
        ("", ""),
        ("transformer.", ""),
        ("model.language_model.", ""),
        ("base_model.model.model.", "base_model.model."),
    ],
)
def test_the_decoder_is_found_under_any_prefix(tiny_folder, tmp_path, prefix, head_prefix):
    tensors = {
        name.replace("model.", prefix).replace("lm_head", f"{head_prefix}lm_head"): tensor
        for name, tensor in read_tensors(tiny_folder).items()
    }
    folder = copy_with(tiny_folder, tmp_path / "renamed", tensors)
    assert scored(load(folder)[0], PROMPT, 1) == scored(load(tiny_folder)[0], PROMPT, 1)
    with pytest.raises(ModelFolderError, match="sinks"):
        load(
            copy_with(
                folder, tmp_path / "more", tensors | {f"{prefix}layers.0.self_attn.sinks": torch.ones(4)}
            )
        )


def test_a_missing_head_is_a_lost_shard_unless_the_config_names_a_base_model(tiny_folder, tmp_path):
    tensors = {name: tensor for name, tensor in read_tensors(tiny_folder).items() if name != LM_HEAD}
    folder = copy_with(tiny_folder, tmp_path / "model", tensors)
    with pytest.raises(ModelFolderError, match=r"holds lm_head\.weight\. A shard is missing"):
        find_checkpoint(folder, read_model_spec(folder))
    edit_config(folder, architectures=["LlamaModel"])
    assert not load(folder)[0].spec.has_lm_head
    with pytest.raises(GpuloomError, match="no lm_head, so it cannot draft"):
        placed("80", with_draft(model("7B"), read_model_spec(folder)))


def test_a_tied_model_ignores_a_head_of_another_size(tmp_path):
    folder = make_random_model(read_shape("tiny") | {"tie_word_embeddings": True}, tmp_path / "model")
    (path,) = folder.glob("*.safetensors")
    save_file(load_file(path) | {"lm_head.weight": torch.ones(3, 4)}, path)
    spec = read_model_spec(folder)
    assert spec.tie_word_embeddings and "lm_head.weight" not in find_checkpoint(folder, spec)
