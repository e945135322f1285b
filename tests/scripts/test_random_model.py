import json

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from backends.quantization.checkpoint import CheckpointReader, dequantize
from loaders.checkpoint import find_checkpoint
from loaders.checkpoint.config_file import read_model_spec
from loaders.models.families import FAMILIES
from loaders.models.shard import Span
from scripts.random_model import RandomModelError, make_random_model, read_shape

SHAPE = read_shape("tiny") | {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": True, "head_dim": 16, "eos_token_id": [1000, 1023]},
        {"attention_bias": True},
        {"model_type": "cohere", "use_qk_norm": True},
        *({"model_type": model_type} for model_type in FAMILIES),
    ],
)
def test_transformers_finds_exactly_the_tensors_it_expects(tmp_path, changes):
    folder = make_random_model(SHAPE | changes, tmp_path / "model", shard_bytes=600_000)
    _, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert len(list(folder.glob("*.safetensors"))) > 1


@pytest.mark.slow
@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_deep_float16_model_gives_finite_and_varied_logits(tmp_path, model_type):
    shape = SHAPE | {"model_type": model_type, "tie_word_embeddings": model_type != "mistral"}
    model = AutoModelForCausalLM.from_pretrained(
        make_random_model(shape, tmp_path, layers=40, dtype="float16")
    )
    assert (model.dtype, model.config.num_hidden_layers) == (torch.float16, 40)
    with torch.inference_mode():
        logits = model(torch.arange(300, 364)[None]).logits[0].float()
    assert logits.isfinite().all()
    assert 1.5 < logits.std() < 2.5
    assert len(logits.argmax(-1).unique()) > 32


@pytest.mark.parametrize("quantized", ["gptq", "awq"])
def test_packed_weights_are_centred_and_as_large_as_floats_would_be(tmp_path, quantized):
    folder = make_random_model(SHAPE | {"model_type": "mixtral"}, tmp_path, quantized=quantized)
    spec = read_model_spec(folder)
    stored = CheckpointReader(find_checkpoint(folder, spec), spec.weight_format, torch.device("cpu"))
    block = stored.read_slice(
        "model.layers.1.block_sparse_moe.experts.3.w2.weight", Span(0, 128), Span(0, 256)
    )
    values = dequantize(block, spec.weight_format) * 256**0.5
    assert abs(values.mean()) < 0.02
    assert 0.97 < values.std() < 1.05
    total_size = json.loads((folder / "model.safetensors.index.json").read_text())["metadata"]["total_size"]
    assert total_size == sum(
        each.nbytes for path in folder.glob("*.safetensors") for each in load_file(path).values()
    )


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
        (SHAPE | {"model_type": "gpt2"}, "model_type is 'gpt2'"),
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
