import json

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from backends.quantization.checkpoint import CheckpointReader
from loaders.checkpoint import find_checkpoint
from loaders.checkpoint.config_file import read_model_spec
from loaders.models.families import FAMILIES
from scripts.random_model import RandomModelError, make_random_model, read_shape
from tests.support import families

SHAPE = read_shape("tiny") | {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
NEWER_FAMILIES = [
    name for name, config in FAMILIES.items() if config.family.end_tokens or hasattr(config, "kv_lora_rank")
]
CAUSAL_LMS = [name for name in FAMILIES if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]


def shape_of(model_type):
    """The newer families' default sizes are too large, so they take those of the engine's tests."""
    sizes = families.FAMILIES[model_type] if model_type in NEWER_FAMILIES else {}
    if "n_routed_experts" in sizes:  # To transformers, these two keys are one.
        sizes = sizes | {"num_local_experts": sizes["n_routed_experts"]}
    if "num_attention_heads_per_layer" in sizes:
        sizes = sizes | {"num_hidden_layers": 3, "num_attention_heads": 6, "num_key_value_heads": 3}
    return SHAPE | sizes | {"model_type": model_type}


def read_weights(folder, with_mtp=False):
    checkpoint = find_checkpoint(folder, read_model_spec(folder, with_mtp))
    return checkpoint, CheckpointReader(checkpoint, torch.device("cpu"))


def assert_the_index_has_the_size(folder):
    total_size = json.loads((folder / "model.safetensors.index.json").read_text())["metadata"]["total_size"]
    assert total_size == sum(
        each.nbytes for path in folder.glob("*.safetensors") for each in load_file(path).values()
    )


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": True, "head_dim": 16, "eos_token_id": [1000, 1023]},
        {"attention_bias": True},
        {"model_type": "cohere", "use_qk_norm": True},
        *(pytest.param(shape_of(name), id=name) for name in CAUSAL_LMS),
    ],
)
def test_transformers_finds_exactly_the_tensors_it_expects(tmp_path, changes):
    folder = make_random_model(SHAPE | changes, tmp_path / "model", shard_bytes=600_000)
    _, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert len(list(folder.glob("*.safetensors"))) > 1
    find_checkpoint(folder, read_model_spec(folder))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", CAUSAL_LMS)
def test_a_deep_float16_model_gives_finite_and_varied_logits(tmp_path, model_type):
    is_tied = model_type not in ("mistral", "nemotron_h")  # transformers cannot tie Nemotron's head.
    shape = shape_of(model_type) | {"tie_word_embeddings": is_tied}
    model = AutoModelForCausalLM.from_pretrained(
        make_random_model(shape, tmp_path, layers=40, dtype="float16")
    )
    assert (model.dtype, model.config.num_hidden_layers) == (torch.float16, 40)
    with torch.inference_mode():
        logits = model(torch.arange(300, 364)[None]).logits[0].float()
    assert logits.isfinite().all()
    assert 1.5 < logits.std() < 2.5
    # A collapsed model picks one or two tokens. The count varies with the seed and the CPU's rounding.
    assert len(logits.argmax(-1).unique()) > 20


@pytest.mark.parametrize("quantized", ["gptq", "awq"])
def test_packed_weights_are_centred_and_as_large_as_floats_would_be(tmp_path, quantized):
    folder = make_random_model(SHAPE | {"model_type": "mixtral"}, tmp_path, quantized=quantized)
    _, stored = read_weights(folder)
    values = stored.read("model.layers.1.block_sparse_moe.experts.3.w2.weight") * 256**0.5
    assert abs(values.mean()) < 0.02
    assert 0.97 < values.std() < 1.05
    assert_the_index_has_the_size(folder)


def test_gpt_oss_is_written_in_its_published_layout(tmp_path):
    published = {"quantization_config": read_shape("gpt-oss-20b")["quantization_config"]}
    folder = make_random_model(shape_of("gpt_oss") | published, tmp_path, dtype="bfloat16")
    (path,) = folder.glob("*.safetensors")
    experts = {
        name.rpartition(".")[2]: (tensor.dtype, tuple(tensor.shape))
        for name, tensor in load_file(path).items()
        if name.startswith("model.layers.1.mlp.experts.")
    }
    assert experts == {
        "gate_up_proj_blocks": (torch.uint8, (6, 512, 4, 16)),
        "gate_up_proj_scales": (torch.uint8, (6, 512, 4)),
        "gate_up_proj_bias": (torch.bfloat16, (6, 512)),
        "down_proj_blocks": (torch.uint8, (6, 128, 8, 16)),
        "down_proj_scales": (torch.uint8, (6, 128, 8)),
        "down_proj_bias": (torch.bfloat16, (6, 128)),
    }
    values = read_weights(folder)[1].read("model.layers.1.mlp.experts.5.down_proj.weight") * 256**0.5
    assert abs(values.mean()) < 0.02
    assert 0.95 < values.std() < 1.05
    assert_the_index_has_the_size(folder)


@pytest.mark.parametrize("quantized", [None, "gptq"])
def test_a_nested_config_keeps_its_form_and_its_mtp_head(tmp_path, quantized):
    text = shape_of("qwen3_5_moe_text") | {"mtp_num_hidden_layers": 1, "linear_value_head_dim": 64}
    text |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    shape = {"model_type": "qwen3_5_moe", "text_config": text}
    folder = make_random_model(shape, tmp_path, layers=2, quantized=quantized)
    written = json.loads((folder / "config.json").read_text())["text_config"]
    assert written["layer_types"] == ["linear_attention", "full_attention"]
    assert len(text["layer_types"]) == 4
    checkpoint, _ = read_weights(folder, with_mtp=True)
    assert checkpoint["model.norm.weight"].values.name == "model.language_model.norm.weight"
    assert bool(checkpoint["mtp.layers.0.mlp.experts.11.up_proj.weight"].weight_format) == bool(quantized)
    assert bool(checkpoint["model.layers.0.linear_attn.in_proj_z.weight"].weight_format) == bool(quantized)
    assert checkpoint["model.layers.0.linear_attn.in_proj_a.weight"].weight_format is None


@pytest.mark.parametrize("model_type", ["gemma4_text", "gpt_oss", "qwen3_5_text"])
def test_the_tokenizer_has_the_end_tokens_of_the_family(tmp_path, model_type):
    folder = make_random_model(shape_of(model_type), tmp_path)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    special = {token.content: token_id for token_id, token in tokenizer.get_added_tokens_decoder().items()}
    first, *others = FAMILIES[model_type].family.end_tokens
    assert special == {"<|begin|>": 1, first: 2} | dict(zip(others, (1023, 1022), strict=False))
    assert tokenizer.get_vocab_size() == 1024


def test_the_tokenizer_covers_the_vocabulary_and_any_text(tiny_folder):
    tokenizer = Tokenizer.from_file(str(tiny_folder / "tokenizer.json"))
    assert sorted(tokenizer.get_vocab().values()) == list(range(1024))
    assert all(tokenizer.decode([token_id]).strip().isalpha() for token_id in range(258, 1024))
    text = "naïve ab 🙂\n"
    assert tokenizer.decode(tokenizer.encode(text).ids) == text

    oracle = AutoTokenizer.from_pretrained(tiny_folder)
    assert oracle.encode(text) == tokenizer.encode(text).ids
    assert (oracle.bos_token_id, oracle.eos_token_id) == (1, 2)
    chat = oracle.apply_chat_template(
        [{"role": "user", "content": "hi"}], tokenize=False, add_generation_prompt=True
    )
    assert chat == "<|begin|>user: hi<|end|>assistant:"


def test_the_seed_alone_decides_the_weights(tmp_path):
    def head(name, **options):
        folder = make_random_model("tiny", tmp_path / name, **options)
        weight_map = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        return load_file(folder / weight_map["lm_head.weight"])["lm_head.weight"]

    first = head("first", seed=1)
    assert torch.equal(first, head("resharded", seed=1, shard_bytes=600_000))
    assert not torch.equal(first, head("other", seed=2))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("no-such-shape", "Llama-3.1-8B"),
        (SHAPE | {"model_type": "gpt2"}, "model_type 'gpt2'"),
        (SHAPE | {"quantization_config": {"quant_method": "fp8"}}, "use --quantized"),
        (SHAPE | {"mlp_bias": True}, "mlp_bias"),
        (read_shape("tiny") | {"vocab_size": 100}, "at least 258"),
        (read_shape("tiny") | {"eos_token_id": 5000}, "below vocab_size"),
        (read_shape("tiny") | {"hidden_size": None}, "hidden_size"),
        (read_shape("tiny") | {"intermediate_size": 2**30, "num_hidden_layers": 1000}, "GB free"),
    ],
)
def test_a_bad_shape_is_named_and_leaves_nothing_behind(tmp_path, shape, message):
    with pytest.raises(RandomModelError, match=message):
        make_random_model(shape, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(RandomModelError, match="not an empty folder"):
        make_random_model("tiny", tmp_path)
    assert (tmp_path / "config.json").read_text() == "mine"
