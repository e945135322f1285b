"""What Qwen4 adds to the tests of every family: its n-gram table, and drafts past the indexer's budget."""

import json
import random

import pytest
import torch

from backends.protocol.requests import Request
from loaders.checkpoint import find_checkpoint
from loaders.checkpoint.config_file import read_model_spec
from loaders.errors import ModelFolderError
from loaders.models.families import spec_from_config
from loaders.models.tensors import model_tensors
from loaders.planner.memory import weights_bytes
from scripts.random_model import read_shape
from tests.support.engine import GREEDY, generate, load, scored
from tests.support.families import FAMILIES, save_model
from tests.support.mtp import MtpOracle
from tests.support.oracle import Oracle
from tests.support.packers import FORMATS, copy_with, quantize_folder, read_tensors

FAMILY = "qwen4_exp_text"
PROMPT = random.Random(0).choices(range(1024), k=60)
NGRAMS = "model.layers.0.ple.ple_embedding"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("qwen4"), FAMILY, **FAMILIES[FAMILY])


def test_the_shape_has_the_published_tensors_and_hash():
    """The figures are from a census of the published checkpoint's headers, and from its GGUF's metadata."""
    spec = spec_from_config(read_shape("Qwen3.8-Flash-Next"), with_mtp=True)
    shapes = {name: tensor.shape for name, tensor in model_tensors(spec).items()}
    published = {
        "model.hyper_connection_mixer.hc_norm": (10240,),
        "model.layers.0.attn_hyper_connection.input_mix_weight_down": (320, 10240),
        "model.layers.0.mlp_hyper_connection.input_mix_weight_up": (10240, 320),
        "model.layers.0.mlp_hyper_connection.block_inject_weight": (4, 10240),
        "model.layers.1.ple.ple_embedding.ngram_embedding": (128 * 2_500_012, 160),
        "model.layers.1.ple.key_proj": (10240, 2560),
        "model.layers.1.ple.conv1d": (10240, 1, 4),
        "model.layers.3.self_attn.indexer.index_qk_proj": (640, 2560),
        "model.layers.3.self_attn.indexer.k_layernorm": (128,),
        "mtp.pre_fc_norm_hidden": (10240,),
        "mtp.fc_embedding": (2560, 2560),
        "mtp.fc_hidden": (2560, 2560),
        "mtp.hyper_connection_mixer.input_mix_weight_up": (10240, 320),
    }
    assert {module: shapes[f"{module}.weight"] for module in published} == published
    text = (shape for name, shape in shapes.items() if not ("mtp." in name or "ngram_embedding" in name))
    assert round(sum(torch.Size(shape).numel() for shape in text) / 1e9, 2) == 125.74
    ngram = spec.layers[1].ngram
    assert ngram.multipliers == (23703573157769, 20109073645365, 8052911324071)
    assert (ngram.head_rows[0], ngram.head_starts[-1]) == (20_000_003, 300_001_275)


@pytest.mark.parametrize("chunk_size", [1, 5])
def test_the_end_token_cuts_ngrams_across_steps(folder, chunk_size):
    prompt = [2, 7, 8, 9, 2, 2, 7, 8, 2, 9, 7, 8]
    tokens, logprobs = scored(load(folder)[0], prompt, 2, chunk_size=chunk_size)
    assert logprobs == pytest.approx(Oracle(folder).chosen_logprobs(tokens), abs=1e-3)


def test_an_fp8_table_stays_fp8(folder, tmp_path):
    tensors, scale = read_tensors(folder), torch.tensor([2**-7])
    codes = {
        name: (own / scale).to(torch.float8_e4m3fn) for name, own in tensors.items() if ".shard_" in name
    }
    scales = {name.partition("shard_")[0] + "weight_scale": scale.clone() for name in codes}
    packed = copy_with(folder, tmp_path / "fp8", tensors | codes | scales)
    floats = {name: own.float() * scale for name, own in codes.items()}
    oracle = Oracle(copy_with(folder, tmp_path / "floats", tensors | floats))
    model, read_bytes = load(packed)
    saved_bytes = 3 * sum(own.numel() for own in codes.values())
    assert read_bytes == weights_bytes(model.spec, model.shard, "float32") == load(folder)[1] - saved_bytes
    tokens, logprobs = scored(model, PROMPT, 1)
    assert logprobs == pytest.approx(oracle.chosen_logprobs(tokens), abs=1e-3)


@pytest.mark.parametrize("format_name", ["awq", "ct-nvfp4", "fp8-blocks"])
def test_quantized_checkpoints(tmp_path, format_name):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    sizes |= {"num_experts": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "hc_lowrank": 128}
    sizes |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_value_head_dim": 16}
    source = save_model(tmp_path / "source", FAMILY, **FAMILIES[FAMILY] | sizes)

    def is_quantized(module):
        return module.endswith(("_proj", "in_proj_qkv", "input_mix_weight_up"))

    packed, floats = quantize_folder(source, tmp_path, FORMATS[format_name], is_quantized)
    model = load(packed)[0]
    assert "mlp.experts.*.up_proj" in dict(model.spec.layers[0].formats)
    tokens, logprobs = scored(model, PROMPT[:40], 1)
    assert logprobs == pytest.approx(Oracle(floats).chosen_logprobs(tokens), abs=2e-3)


@pytest.mark.parametrize(
    ("changes", "dropped", "reason"),
    [
        ({"seed": 1}, None, "layer_multipliers is not what config.json implies"),
        ({}, f"{NGRAMS}.ngram_embedding.shard_2.weight", "has 256 rows, but config.json calls for 512"),
        ({"indexer_budget": 42}, None, "multiple of indexer_compress_ratio"),
        ({"indexer_compress_ratio": 5}, None, "indexer_compress_ratio"),
        ({"ple_layer_ids": [0]}, None, "ple_layer_ids must be from 1 to 4"),
        ({"ple_layer_ids": [2]}, None, "only layers of linear attention"),
        ({"eos_token_id": None}, None, "need eos_token_id"),
    ],
)
def test_a_folder_that_cannot_be_computed_is_refused(folder, tmp_path, changes, dropped, reason):
    tensors = {name: tensor for name, tensor in read_tensors(folder).items() if name != dropped}
    path = copy_with(folder, tmp_path / "changed", tensors) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ModelFolderError, match=reason):
        find_checkpoint(path.parent, read_model_spec(path.parent))


def test_a_table_in_4_bits_is_refused(folder, tmp_path):
    packed, _ = quantize_folder(folder, tmp_path, FORMATS["ct-nvfp4"], lambda module: ".shard_" in module)
    with pytest.raises(ModelFolderError, match="ngram_embedding is quantized in a way"):
        load(packed)


@pytest.mark.parametrize("draft", ["mtp", "ngram"])
def test_rejected_drafts_leave_no_trace_past_the_budget(tmp_path, draft):
    folder = save_model(tmp_path, FAMILY, **FAMILIES[FAMILY] | {"vocab_size": 4, "indexer_budget": 16})
    MtpOracle(folder)
    prompts = [random.Random(length).choices(range(4), k=length) for length in (30, 45)]
    requests = [Request(prompt, 24, GREEDY, top_logprobs=0) for prompt in prompts]
    model, oracle = load(folder, with_mtp=draft == "mtp")[0], Oracle(folder)
    outputs, stats = generate(model, requests, draft=draft, overlap=True, graph_sizes=(4, 16))
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    for prompt, row in zip(prompts, outputs, strict=True):
        expected = oracle.chosen_logprobs(prompt + [output.token_id for output in row])[-len(row) :]
        assert [output.logprobs.chosen for output in row] == pytest.approx(expected, abs=1e-3)
