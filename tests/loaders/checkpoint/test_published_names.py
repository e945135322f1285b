"""The tensors of each family as it was published, and as transformers saves it with its wrapper.

The names are written out here, so that they do not follow from gpuloom's statements. Their sources are:

- gpt-oss: a copy of gpt-oss-20b's model.safetensors.index.json.
- Dense Qwen3.5: a copy of the index of a Qwen3.6-27B fine-tune, for the DeltaNet layers, and vLLM 0.26's
  qwen3_5.py for the rest.
- All others: vLLM 0.26's loaders (qwen3_next.py, qwen3_5_mtp.py, deepseek_v2.py, glm4_moe_lite.py,
  gemma4.py, gemma4_mm.py, mistral3.py, nemotron_h.py and nemotron_h_mtp.py). vLLM has no `mistral4`, whose
  names are those of transformers.
- Those in WITHOUT_A_WRAPPER: its qwen2_moe.py, commandr.py, glm4.py, glm4_moe.py, minimax_m2.py and
  laguna.py. It reads SmolLM3 through transformers.

The shapes are those of transformers' modules.
"""

import json
import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from backends.quantization.checkpoint import CheckpointReader
from loaders.checkpoint import find_checkpoint
from loaders.checkpoint.config_file import read_model_spec
from loaders.errors import ModelFolderError
from tests.support.engine import load, scored
from tests.support.families import FAMILIES, SIZES, random_model, save_model
from tests.support.mtp import MtpOracle, separate_experts
from tests.support.oracle import Oracle
from tests.support.packers import FORMATS, copy_with, quantize_folder, read_tensors


def weights(parent, modules):
    return {f"{parent}{module}.weight" for module in modules.split()}


NORMS = weights("", "input_layernorm post_attention_layernorm")
ATTENTION = weights("self_attn.", "q_proj k_proj v_proj o_proj")
QK_NORMS = weights("self_attn.", "q_norm k_norm")
MLP = weights("mlp.", "gate_proj up_proj down_proj")
DELTA_NET = weights("linear_attn.", "conv1d norm out_proj") | {"linear_attn.A_log", "linear_attn.dt_bias"}
QWEN_3_5 = NORMS | ATTENTION | QK_NORMS | DELTA_NET
QWEN_3_5_INPUTS = weights("linear_attn.", "in_proj_qkv in_proj_z in_proj_b in_proj_a")
QWEN_MOE = (
    weights("mlp.", "gate shared_expert_gate")
    | weights("mlp.shared_expert.", "gate_proj up_proj down_proj")
    | {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
)
MLA = NORMS | weights(
    "self_attn.", "q_a_proj q_a_layernorm q_b_proj kv_a_proj_with_mqa kv_a_layernorm kv_b_proj o_proj"
)
MLA_MOE = MLA | weights("mlp.shared_experts.", "gate_proj up_proj down_proj")
MLA_MOE |= {"mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
DEEPSEEK = MLA_MOE | MLP | {"mlp.gate.e_score_correction_bias"}
MLA_BIASES = {f"self_attn.{module}.bias" for module in ("q_a_proj", "kv_a_proj_with_mqa", "o_proj")}
GEMMA_4 = NORMS | ATTENTION | QK_NORMS | MLP | {"layer_scalar"}
GEMMA_4 |= weights("", "pre_feedforward_layernorm post_feedforward_layernorm")

# For each family: its wrapper's model_type, the prefix of its decoder, and the names in its layers.
PUBLISHED = {
    "qwen3_5_text": ("qwen3_5", "model.language_model.", QWEN_3_5 | QWEN_3_5_INPUTS | MLP),
    "qwen3_5_moe_text": ("qwen3_5_moe", "model.language_model.", QWEN_3_5 | QWEN_3_5_INPUTS | QWEN_MOE),
    "qwen3_next": (
        None,
        "model.",
        QWEN_3_5 | QWEN_MOE | MLP | weights("linear_attn.", "in_proj_qkvz in_proj_ba"),
    ),
    "gemma4_unified_text": ("gemma4_unified", "model.language_model.", GEMMA_4),
    "gemma4_text": (
        "gemma4",
        "model.language_model.",
        GEMMA_4
        | weights("", "per_layer_input_gate per_layer_projection post_per_layer_input_norm router.proj")
        | weights("", "pre_feedforward_layernorm_2 post_feedforward_layernorm_1 post_feedforward_layernorm_2")
        | {"router.scale", "router.per_expert_scale", "experts.gate_up_proj", "experts.down_proj"},
    ),
    "deepseek_v3": (None, "model.", DEEPSEEK | MLA_BIASES),
    "glm4_moe_lite": (None, "model.", DEEPSEEK),
    "mistral4": ("mistral3", "language_model.model.", MLA_MOE),
    "ministral3": ("mistral3", "language_model.model.", NORMS | ATTENTION | MLP),
    "gpt_oss": (
        None,
        "model.",
        NORMS
        | ATTENTION
        | {name.replace("weight", "bias") for name in ATTENTION}
        | {"self_attn.sinks", "mlp.router.weight", "mlp.router.bias"}
        | {f"mlp.experts.{name}_proj{suffix}" for name in ("gate_up", "down") for suffix in ("", "_bias")},
    ),
}
PROJECTIONS = "gate_proj up_proj down_proj"
# The names in the layers of the families that have no image encoder. A star stands for an expert's index.
PLAIN_MOE = NORMS | ATTENTION | MLP | weights("mlp.", "gate") | weights("mlp.experts.*.", PROJECTIONS)
QKV_BIASES = {f"self_attn.{name}_proj.bias" for name in "qkv"}
WITHOUT_A_WRAPPER = {
    "qwen2_moe": PLAIN_MOE
    | QKV_BIASES
    | weights("mlp.shared_expert.", PROJECTIONS)
    | weights("mlp.", "shared_expert_gate"),
    "cohere2": ATTENTION | MLP | weights("", "input_layernorm"),
    "smollm3": NORMS | ATTENTION | MLP,
    "glm4": NORMS
    | ATTENTION
    | QKV_BIASES
    | weights("", "post_self_attn_layernorm post_mlp_layernorm mlp.gate_up_proj mlp.down_proj"),
    "glm4_moe": PLAIN_MOE
    | QKV_BIASES
    | QK_NORMS
    | weights("mlp.shared_experts.", PROJECTIONS)
    | {"mlp.gate.e_score_correction_bias"},
    "minimax_m2": NORMS
    | ATTENTION
    | QK_NORMS
    | weights("block_sparse_moe.", "gate experts.*.w1 experts.*.w2 experts.*.w3")
    | {"block_sparse_moe.e_score_correction_bias"},
    "laguna": PLAIN_MOE
    | QK_NORMS
    | weights("mlp.shared_expert.", PROJECTIONS)
    | {"self_attn.g_proj.weight", "mlp.experts.e_score_correction_bias"},
}
BESIDE_THE_DECODER = [
    "model.visual.blocks.0.attn.proj.weight",
    "model.vision_tower.encoder.layers.0.self_attn.o_proj.weight",
    "model.audio_tower.layers.0.self_attn.o_proj.weight",
    "model.embed_vision.embedding_projection.weight",
    "vision_tower.transformer.layers.0.attention.o_proj.weight",
    "multi_modal_projector.linear_1.weight",
    "mtp.layers.0.self_attn.o_proj.weight",
]


def save_text_model(parent, family):
    """Returns the folder that transformers saves by default, and the tensors as its modules hold them."""
    model = random_model(family, **FAMILIES[family])
    model.save_pretrained(parent / "text")
    tensors = model.state_dict()
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    return parent / "text", tensors


def publish(source, folder, family, tensors, **changes):
    wrapper, prefix, _ = PUBLISHED[family]
    head = "language_model.lm_head" if prefix.startswith("language_model") else "lm_head"
    renamed = {
        (
            prefix + name.removeprefix("model.")
            if name.startswith("model.")
            else name.replace("lm_head", head)
        ): tensor
        for name, tensor in tensors.items()
    }
    copy_with(source, folder, dict.fromkeys(BESIDE_THE_DECODER, torch.ones(4, 4)) | renamed)
    config = json.loads((source / "config.json").read_text())
    outer = {"model_type": wrapper, "text_config": config} if wrapper else config
    (folder / "config.json").write_text(json.dumps(outer | changes))
    return folder


def contents(folder, with_mtp=False):
    checkpoint = find_checkpoint(folder, read_model_spec(folder, with_mtp))
    return {name: CheckpointReader(checkpoint, torch.device("cpu")).read(name) for name in checkpoint}


@pytest.mark.parametrize("family", PUBLISHED)
def test_the_published_layout_reads_as_what_transformers_saves(tmp_path, family):
    source, tensors = save_text_model(tmp_path, family)
    in_layers = {name.split(".", 3)[3] for name in tensors if name.startswith("model.layers.")}
    assert in_layers == PUBLISHED[family][2]
    published = publish(source, tmp_path / "published", family, tensors)
    torch.testing.assert_close(contents(published), contents(source), rtol=0, atol=0)


@pytest.mark.parametrize("family", WITHOUT_A_WRAPPER)
def test_both_the_published_names_and_those_of_transformers_modules_are_read(tmp_path, family):
    source, tensors = save_text_model(tmp_path, family)
    published = [re.sub(r"experts\.\d+", "experts.*", name) for name in read_tensors(source)]
    assert {name.split(".", 3)[3] for name in published if ".layers." in name} == WITHOUT_A_WRAPPER[family]
    as_modules = copy_with(source, tmp_path / "modules", tensors)
    torch.testing.assert_close(contents(as_modules), contents(source), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "module", "format_name"),
    [
        ("minimax_m2", "block_sparse_moe.experts.*.w1", "fp8-blocks"),
        ("glm4_moe", "mlp.experts.*.up_proj", "awq"),
        ("laguna", "self_attn.g_proj", "ct-nvfp4"),
    ],
)
def test_quantized_matrices_beside_a_router_of_floats(tmp_path, family, module, format_name):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "head_dim": 64}
    source = save_model(tmp_path / "source", family, **FAMILIES[family] | sizes)
    packed, floats = quantize_folder(source, tmp_path, FORMATS[format_name])
    model, prompt = load(packed)[0], list(range(40))
    assert module in dict(model.spec.layers[-1].formats)
    tokens, logprobs = scored(model, prompt, 1)
    assert logprobs == pytest.approx(Oracle(floats).chosen_logprobs(tokens), abs=2e-3)


@pytest.mark.parametrize(
    ("family", "vision_config"),
    [
        ("qwen3_5_moe_text", {"depth": 1, "num_heads": 2, "out_hidden_size": 96}),
        ("gemma4_text", {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}),
        ("ministral3", {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}),
    ],
)
def test_a_model_that_transformers_saved_with_its_image_encoder(tmp_path, family, vision_config):
    text_config = SIZES | FAMILIES[family] | {"model_type": family}
    vision_config = vision_config | {"hidden_size": 32, "intermediate_size": 32}
    config = AutoConfig.for_model(PUBLISHED[family][0], text_config=text_config, vision_config=vision_config)
    (model := AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path)
    found, decoder = contents(tmp_path), model.model.language_model
    assert torch.equal(
        found["model.layers.1.self_attn.o_proj.weight"], decoder.layers[1].self_attn.o_proj.weight
    )
    assert torch.equal(found.get("lm_head.weight", found["model.embed_tokens.weight"]), model.lm_head.weight)


def test_nemotron_h_calls_every_sublayer_mixer(tmp_path):
    source, tensors = save_text_model(tmp_path, "nemotron_h")
    as_in_memory = copy_with(source, tmp_path / "stacked", tensors)
    torch.testing.assert_close(contents(as_in_memory), contents(source), rtol=0, atol=0)

    MtpOracle(source)
    checkpoint = find_checkpoint(source, read_model_spec(source, with_mtp=True))
    attention = weights("mixer.", "q_proj k_proj v_proj o_proj") | {"norm.weight"}
    moe = weights("mixer.", "gate fc1_latent_proj fc2_latent_proj") | {"mixer.gate.e_score_correction_bias"}
    moe |= weights("mixer.experts.N.", "up_proj down_proj") | weights(
        "mixer.shared_experts.", "up_proj down_proj"
    )
    others = weights("mixer.", "in_proj conv1d norm out_proj up_proj down_proj")
    others |= {"mixer.conv1d.bias", "mixer.A_log", "mixer.D", "mixer.dt_bias"}
    expected = weights("", "backbone.embeddings backbone.norm_f lm_head")
    expected |= {f"backbone.layers.N.{name}" for name in attention | moe | others}
    expected |= {f"mtp.layers.0.{name}" for name in attention | weights("", "enorm hnorm eh_proj")}
    expected |= {f"mtp.layers.1.{name}" for name in moe | weights("", "norm final_layernorm")}
    stored = (tensor.values.name for tensor in checkpoint.values())
    assert {re.sub(r"(backbone\.layers|experts)\.\d+", r"\1.N", name) for name in stored} == expected


def test_gemma_4_may_keep_keys_and_values_only_in_layers_that_share_a_cache(tmp_path):
    source, tensors = save_text_model(tmp_path, "gemma4_text")
    leftovers = dict.fromkeys(weights("model.layers.4.self_attn.", "k_proj v_proj k_norm"), torch.ones(4))
    assert not leftovers.keys() & tensors.keys()
    published = publish(source, tmp_path / "shared", "gemma4_text", tensors | leftovers)
    assert contents(published).keys() == contents(source).keys()
    own_values = {"model.layers.1.self_attn.v_proj.weight": torch.ones(4)}  # Its config says that K = V.
    with pytest.raises(ModelFolderError, match=r"layers\.1\.self_attn\.v_proj\.weight', which a gemma4_text"):
        contents(publish(source, tmp_path / "own", "gemma4_text", tensors | own_values))


@pytest.mark.parametrize("module", ["experts", "moe.experts"])
def test_gemma_4s_experts_as_quantizers_separate_them(tmp_path, module):
    source, tensors = save_text_model(tmp_path, "gemma4_text")
    for name in [name for name in tensors if ".experts." in name]:
        tensors |= separate_experts(name.replace("experts", module), tensors.pop(name))
    published = publish(source, tmp_path / "published", "gemma4_text", tensors)
    torch.testing.assert_close(contents(published), contents(source), rtol=0, atol=0)


def test_the_mtp_head_is_found_beside_the_wrapper_in_the_format_of_its_tensors(tmp_path):
    source, tensors = save_text_model(tmp_path, "qwen3_5_moe_text")
    assert read_model_spec(source, with_mtp=True).mtp is None
    head = {
        name.replace("model.layers.1.", "mtp.layers.0."): tensors[name] for name in tensors if ".1." in name
    }
    head |= dict.fromkeys(weights("mtp.", "norm pre_fc_norm_embedding pre_fc_norm_hidden"), torch.ones(96))
    head["mtp.fc.weight"] = torch.randn(96, 192)
    published = publish(source, tmp_path / "published", "qwen3_5_moe_text", tensors | head)
    # The settings do not say that most of the head was left as floats.
    packed, floats = quantize_folder(
        published, tmp_path, FORMATS["fp8-blocks"], lambda module: module.endswith("q_proj")
    )
    assert [module for module, _ in read_model_spec(packed, True).formats] == [
        "mtp.layers.0.self_attn.q_proj"
    ]
    found = contents(packed, with_mtp=True)
    assert torch.equal(
        found["mtp.layers.0.mlp.experts.7.down_proj.weight"], head["mtp.layers.0.mlp.experts.down_proj"][7]
    )
    assert torch.equal(found[key := "mtp.layers.0.self_attn.q_proj.weight"], read_tensors(floats)[key])
