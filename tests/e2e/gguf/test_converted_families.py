"""A random model of each family, converted by llama.cpp's converter, against transformers on its folder."""

import json
import random
import shutil
from unittest.mock import patch

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentencepiece import SentencePieceTrainer
from tokenizers import Tokenizer, decoders, models

from backends.layers.mtp import MtpModel
from backends.protocol.requests import Request
from backends.quantization.checkpoint import CheckpointReader
from backends.quantization.ggml import GgmlMatrix
from loaders.checkpoint.lora_folder import read_loras
from loaders.models import families
from loaders.planner.memory import weights_bytes
from loaders.settings.model import LoraSettings
from loaders.sources.model_source import open_source
from tests.support import llama_cpp
from tests.support.adapters import save_adapter
from tests.support.daemon import running_daemon
from tests.support.engine import GREEDY, generate, load, scored
from tests.support.families import FAMILIES, NEWER_FAMILIES, save_model
from tests.support.gguf_files import finish
from tests.support.live import load as load_in_daemon
from tests.support.mtp import MtpOracle
from tests.support.oracle import Oracle
from tests.support.serving import greedy, model_status, virtual_cpus
from tests.support.vision import save_vision_model

pytestmark = pytest.mark.slow

PROMPT = random.Random(0).choices(range(3, 1024), k=150)
_FACTORS = [1 + index / 2 for index in range(6)]
_LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
_MLA_YARN = FAMILIES["deepseek_v3"]["rope_parameters"] | {"mscale": 0.8, "mscale_all_dim": 0.8}
# These set aside what a GGUF file cannot say, and what llama.cpp would therefore compute differently too.
_CHANGES = {
    "llama": {"rope_parameters": _LLAMA_3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "qwen2_moe": {"use_sliding_window": False, "mlp_only_layers": []},
    "cohere2": {"sliding_window_pattern": 4, "num_hidden_layers": 4, "rotary_pct": 1.0},
    "smollm3": {"use_sliding_window": False, "no_rope_layer_interval": 4, "num_hidden_layers": 4},
    "minimax_m2": {"rotary_dim": 16},
    "laguna": {"moe_router_logit_softcapping": 0.0},
    "muse_glimmer_text": {"post_norm_eps": 1e-8},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_next": {"mlp_only_layers": []},
    "qwen4_exp_text": {"ple_layer_ids": [3], "seed": 5, "hc_lowrank": 32, "moe_intermediate_size": 64},
    "nemotron_h": {
        "layers_block_type": ["mamba", "moe", "attention", "moe"],
        "mamba_head_dim": 32,
        "norm_eps": 1e-5,  # The published configs have it, and llama.cpp reads it.
        "moe_intermediate_size": 64,
        "moe_shared_expert_intermediate_size": 96,
    },
    "gemma4_text": {"moe_intermediate_size": 64, "hidden_size_per_layer_input": 32},  # whole blocks
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3_text": {"query_pre_attn_scalar": 32, "sliding_window_pattern": 6, "num_hidden_layers": 7},
    "ministral3": {
        "rope_parameters": FAMILIES["ministral3"]["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 0.5}
    },
    "deepseek_v3": {"attention_bias": False, "rope_interleave": True, "rope_parameters": _MLA_YARN}
    | {"qk_nope_head_dim": 32, "moe_intermediate_size": 64},  # whole blocks
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "mistral4": {"rope_parameters": _MLA_YARN | {"llama_4_scaling_beta": 0.0}},
    "phi3": {
        "original_max_position_embeddings": 64,
        "rope_parameters": {"rope_type": "longrope", "short_factor": _FACTORS, "long_factor": _FACTORS[::-1]},
    },
}
# As in the published Qwen3.5, a block of 256 columns of out_proj spans two heads.
_WIDE_DELTA_NET = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "linear_num_key_heads": 6,
    "linear_num_value_heads": 18,
    "linear_value_head_dim": 128,
}
# A case is a family, more changes to its config, and the converter's flags.
CASES = {name: (name, {}, []) for name in FAMILIES} | {
    "joined-qkv": ("llama", {}, ["--fuse-qkv"]),
    "joined-experts": (
        "qwen3_5_moe_text",
        {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96, "linear_value_head_dim": 32},
        ["--fuse-gate-up-exps"],
    ),
    "dense-nemotron": ("nemotron_h", {"layers_block_type": ["mamba", "mlp", "attention", "mlp"]}, []),
    "wide": ("qwen3_5_text", _WIDE_DELTA_NET, []),
}
QWEN_VL = "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"


def save_tokenizer(folder, model_type, tiny_folder):
    """The converter wants a certain kind of tokenizer for each family."""
    config = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    if model_type.startswith("gemma4"):
        tokens = ["<unk>", "<s>", "</s>", "a", "b", "ab", *(f"word{index}" for index in range(1018))]
        vocabulary = {token: index for index, token in enumerate(tokens)}
        tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b")], byte_fallback=True))
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback()])
        tokenizer.save(str(folder / "tokenizer.json"))
    elif model_type in ("mistral", "gemma2", "gemma3_text", "phi3"):
        with (folder / "tokenizer.model").open("wb") as file:
            options = {"model_type": "bpe", "vocab_size": 300, "byte_fallback": True, "minloglevel": 2}
            SentencePieceTrainer.train(sentence_iterator=iter([__doc__]), model_writer=file, **options)
    elif model_type.startswith("glm4"):
        tokenizer = Tokenizer.from_file(str(tiny_folder / "tokenizer.json"))
        tokenizer.add_special_tokens(["[gMASK]", "<|user|>", "<|observation|>", "<|endoftext|>"])
        tokenizer.save(str(folder / "tokenizer.json"))
    else:
        for path in tiny_folder.glob("tokenizer*"):
            shutil.copy(path, folder)
        return
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def converted(tmp_path_factory, tiny_folder):
    """Holds the folder NAME and the file NAME.gguf of each case."""
    root, jobs = tmp_path_factory.mktemp("converted"), []
    llama_cpp.source_folder()
    for name, (model_type, changes, flags) in CASES.items():
        changes = FAMILIES[model_type] | _CHANGES.get(model_type, {}) | changes
        if model_type.startswith(("qwen", "glm4")):  # Their tokenizers have added tokens.
            changes["vocab_size"] = 1056
        save_tokenizer(folder := save_model(root / name, model_type, **changes), model_type, tiny_folder)
        if name in ("qwen3_5_text", "glm4_moe", "qwen4_exp_text", "nemotron_h"):
            MtpOracle(folder)
        elif "linear_key_head_dim" in changes:
            flags = [*flags, "--no-mtp"]
        elif name == "dense-nemotron":  # The converter expects the published keys, and none for experts.
            config = json.loads((folder / "config.json").read_text()) | {"hybrid_override_pattern": "M-*-"}
            del config["layers_block_type"], config["num_experts_per_tok"]
            (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 4}))
        elif model_type == "gemma4_unified_text":  # The converter knows only the multimodal class.
            config = json.loads((folder / "config.json").read_text())
            config["architectures"] = ["Gemma4UnifiedForConditionalGeneration"]
            (folder / "config.json").write_text(json.dumps(config))
        elif model_type == "mistral4":  # The same holds here.
            text_config = json.loads((folder / "config.json").read_text()) | {"architectures": None}
            config = {"architectures": ["Mistral3ForConditionalGeneration"], "text_config": text_config}
            folder = shutil.copytree(folder, root / "mistral3")
            (folder / "config.json").write_text(json.dumps(config))
        jobs.append((folder, root / f"{name}.gguf", "--outtype=f32", *flags))
    for name in QWEN_VL:
        save_tokenizer(save_vision_model(root / name, name, vocab_size=1056), name, tiny_folder)
        # The converter expects the experts transposed, as they were published.
        tensors = load_file(root / name / "model.safetensors")
        tensors |= {key: each.mT.contiguous() for key, each in tensors.items() if ".experts." in key}
        published = shutil.copytree(root / name, root / f"published-{name}")
        save_file(tensors, published / "model.safetensors")
        jobs.append((published, root / f"{name}.gguf", "--outtype=f32"))
    llama_cpp.convert(*jobs, pre_tokenizer="gpt-2")
    return root


def test_every_family_is_converted():
    assert CASES.keys() | NEWER_FAMILIES | {f"{name}_text" for name in QWEN_VL} >= families.FAMILIES.keys()


@pytest.mark.parametrize("name", QWEN_VL)
def test_the_language_model_of_qwen_vl_equals_that_of_its_folder(converted, name):
    file, folder = (load(path)[0] for path in (converted / f"{name}.gguf", converted / name))
    assert scored(file, PROMPT, 1)[1] == pytest.approx(scored(folder, PROMPT, 1)[1], abs=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_logprobs_equal_those_of_the_folder(converted, name):
    tokens, logprobs = scored(load(converted / f"{name}.gguf")[0], PROMPT, 4, chunk_size=37)
    assert logprobs == pytest.approx(Oracle(converted / name).chosen_logprobs(tokens), abs=1e-3)


def test_an_early_file_of_qwen3_next_has_the_folders_joined_projection(converted, tmp_path):
    folder, reader = converted / "qwen3_next", gguf.GGUFReader(converted / "qwen3_next.gguf")
    writer, oracle = gguf.GGUFWriter(tmp_path / "early.gguf", "qwen3next"), Oracle(folder)
    for key, field in reader.fields.items():
        if key.startswith(("qwen3next.", "tokenizer.")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        if tensor.name.endswith(".attn_qkv.weight"):
            mixer = oracle.model.model.layers[int(tensor.name.split(".")[1])].linear_attn
            writer.add_tensor(
                tensor.name.replace("attn_qkv", "ssm_in"), mixer.in_proj_qkvz.weight.detach().numpy()
            )
        elif not tensor.name.endswith(".attn_gate.weight"):
            writer.add_tensor(tensor.name, tensor.data)
    finish(writer)
    tokens, logprobs = scored(load(tmp_path / "early.gguf")[0], PROMPT, 1)
    assert logprobs == pytest.approx(oracle.chosen_logprobs(tokens), abs=1e-3)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe_text"])
def test_a_file_of_floats_is_quantized_while_loading_as_its_folder_is(converted, name):
    file, folder = (
        load(path, quantization="int4")[0] for path in (converted / f"{name}.gguf", converted / name)
    )
    assert scored(file, PROMPT, 1)[1] == pytest.approx(scored(folder, PROMPT, 1)[1], abs=1e-3)


@pytest.mark.parametrize(("family", "norm_offset"), [("qwen3_5_text", 1), ("glm4_moe", 0)])
def test_the_mtp_head_has_the_weights_of_the_folder(converted, family, norm_offset):
    def read_head(path):
        source = open_source(path)
        reader = CheckpointReader(source.find_checkpoint(source.read_spec(True)), torch.device("cpu"))
        return {name: reader.read(name) for name in reader.checkpoint if name.startswith("mtp.")}

    expected = read_head(converted / family)
    assert "mtp.fc.weight" in expected
    shifted = {name: weight + norm_offset * ("norm" in name) for name, weight in expected.items()}
    torch.testing.assert_close(read_head(converted / f"{family}.gguf"), shifted)
    assert open_source(converted / "wide.gguf").read_spec(with_mtp=True).mtp is None


def test_qwen4s_mtp_head_drafts_as_the_folders_does(converted):
    """The file joins the head's two projections, and splits the indexer's."""
    states = []
    for path in (converted / "qwen4_exp_text", converted / "qwen4_exp_text.gguf"):
        model = load(path, with_mtp=True)[0]
        with patch.object(MtpModel, "final_norm", autospec=True, side_effect=MtpModel.final_norm) as spy:
            generate(model, [Request(PROMPT, 4, GREEDY)], draft="mtp")
        states.append([head.final_norm(hidden) for (head, hidden), _ in spy.call_args_list])
    assert states[0]
    torch.testing.assert_close(*states, atol=1e-3, rtol=0)


def test_a_quantized_ngram_table_stays_packed_on_the_host(converted, tmp_path):
    folder, path = converted / "qwen4_exp_text", tmp_path / "packed.gguf"
    # Without the MTP head, the file states no compress ratio.
    llama_cpp.convert((folder, path, "--outtype=q8_0", "--no-mtp"), pre_tokenizer="gpt-2")
    model, read_bytes = load(path)
    assert isinstance(model.weights.layers[2].ngram.table.table.table, GgmlMatrix)
    assert read_bytes == weights_bytes(model.spec, model.shard, "float32")
    tokens, logprobs = scored(model, PROMPT[:40], 1)
    assert (
        torch.tensor(logprobs) - torch.tensor(Oracle(folder).chosen_logprobs(tokens))
    ).abs().median() < 0.03


def test_nemotrons_file_has_the_tensors_of_its_folder_in_their_order(converted):
    """Logprobs would not show it: without RoPE, the order of a head's channels matters only to adapters."""
    found = []
    for source in map(open_source, (converted / "nemotron_h.gguf", converted / "nemotron_h")):
        reader = CheckpointReader(source.find_checkpoint(source.read_spec(True)), torch.device("cpu"))
        found.append({name: reader.read(name) for name in reader.checkpoint})
    assert "mtp.fc.weight" in found[0]
    torch.testing.assert_close(*found)


def quantize(path, quantization):
    """Returns a packed file, and one with the same values as floats, as llama.cpp unpacks them."""
    packed = llama_cpp.quantize(path, path.with_suffix(".packed.gguf"), quantization)
    return packed, llama_cpp.quantize(packed, path.with_suffix(".floats.gguf"), "F32", "--allow-requantize")


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        ("joined-experts", "Q4_0"),
        ("gemma4_text", "Q8_0"),
        ("nemotron_h", "Q4_K_M"),
        ("mixtral", "MXFP4_MOE"),
        ("deepseek_v3", "Q8_0"),
    ],
)
def test_stacked_experts_stay_packed(converted, name, quantization):
    packed, floats = (load(path)[0] for path in quantize(converted / f"{name}.gguf", quantization))
    assert any("experts" in module for layer in packed.spec.layers for module, _ in layer.formats)
    assert scored(packed, PROMPT, 1)[1] == pytest.approx(scored(floats, PROMPT, 1)[1], abs=2e-3)


@pytest.fixture(scope="module")
def quantized(converted):
    return quantize(converted / "wide.gguf", "Q4_K_M")


@pytest.fixture(scope="module")
def daemon(converted):
    config = {"hardware": virtual_cpus(2, 1, link_route="host"), "model": {"model_dir": converted}}
    with running_daemon(converted / "daemon", config) as daemon:
        yield daemon


def test_blocks_that_span_two_heads_stay_packed_on_a_tensor_split(daemon, quantized):
    packed, floats = quantized
    assert dict(open_source(packed).read_spec().layers[0].formats)["linear_attn.out_proj"].group_size == 256
    assert load_in_daemon(daemon, packed.name, gpu_strategy="tensor", dtype="float32") is None
    shards = model_status(daemon)["plan"]["replicas"][0]["shards"]
    assert [shard["linear_heads"] for shard in shards] == [[0, 4], [4, 6]]
    answer = greedy(daemon, PROMPT, 4, echo=True, logprobs=0)
    expected = scored(load(floats)[0], PROMPT, 4)[1]
    assert answer["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("name", ["joined-qkv", "qwen3_next"])
def test_reordered_rows_on_a_tensor_split(daemon, converted, name):
    assert load_in_daemon(daemon, f"{name}.gguf", gpu_strategy="tensor", dtype="float32") is None
    answer = greedy(daemon, PROMPT, 1, echo=True, logprobs=0)
    expected = Oracle(converted / name).chosen_logprobs(PROMPT)
    assert answer["logprobs"]["token_logprobs"][1:-1] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["llama", "wide"])
def test_an_adapter_of_the_folder_applies_to_the_file(converted, quantized, tmp_path, name):
    save_adapter(converted / name, tmp_path / "adapter", seed=0)
    settings = LoraSettings(lora_dir=tmp_path, loras=[{"name": "adapter"}])

    def logprobs(path):
        adapters = read_loras(settings, open_source(path).read_spec())
        return scored(load(path, adapters=adapters)[0], PROMPT, 1, adapters=adapters)[1][:-1]

    first, second = quantized if name == "wide" else (converted / "llama.gguf", converted / "llama")
    assert logprobs(first) == pytest.approx(logprobs(second), abs=2e-3)
    assert logprobs(first) != pytest.approx(scored(load(first)[0], PROMPT, 1)[1][:-1], abs=0.1)
