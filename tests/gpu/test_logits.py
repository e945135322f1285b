"""The whole GPU path, through HTTP, against transformers."""

import pytest
import torch

from backends.kernels.fp8 import SimulatedFp8LinearOps
from loaders.settings.model import ModelSettings
from loaders.sources.model_source import open_source
from loaders.tokenization.model_text import load_model_text
from tests.support.daemon import running_daemon
from tests.support.engine import load, scored
from tests.support.families import FAMILIES, save_model
from tests.support.gpu_checks import random_prompt, scored_answers
from tests.support.oracle import Oracle
from tests.support.serving import model_status


def token_ids_by_name(folder, vocab_size):
    tokenizer = load_model_text(open_source(folder), ModelSettings(), folder).tokenizer
    names = {}
    for token_id in range(vocab_size):
        piece = tokenizer.piece(token_id)
        names[piece.decode(errors="replace")] = names["bytes:" + "".join(f"\\x{b:02x}" for b in piece)] = (
            token_id
        )
    return names


def chosen_logprobs(folder, dtype, sequences):
    torch.cuda.empty_cache()
    oracle = Oracle(folder, dtype, "cuda")
    return torch.tensor([value for tokens in sequences for value in oracle.chosen_logprobs(tokens)])


def serve_and_score(folder, config, prompts, scratch):
    """Each prompt with its greedy tokens, all their logprobs, and which of those came from decoding."""
    config["model"] |= {"model_name": folder, "dtype": "bfloat16", "max_seq_len": 4096, "cache_size": 8192}
    with running_daemon(scratch, config) as daemon:
        answers = scored_answers(daemon, prompts, 40)
        graphs = model_status(daemon)["replicas"][0]["cuda_graphs"]
        assert graphs > 0 or torch.cuda.get_device_capability() < (8, 0)
    ids = token_ids_by_name(folder, open_source(folder).read_spec().vocab_size)
    sequences = [[ids[name] for name in answer["tokens"]] for answer in answers]
    assert [tokens[: len(prompt)] for tokens, prompt in zip(sequences, prompts, strict=True)] == prompts
    ours = torch.tensor([value for answer in answers for value in answer["token_logprobs"][1:]])
    decoded = torch.cat([torch.arange(1, len(s)) >= len(p) for s, p in zip(sequences, prompts, strict=True)])
    return sequences, ours, decoded


def assert_as_near(name, ours, theirs, exact, decoded):
    for phase, rows in (("prefill", ~decoded), ("decode", decoded)):
        our_error, their_error = ((values - exact)[rows].abs().mean() for values in (ours, theirs))
        print(f"{name}, {phase}: mean logprob error {our_error:.4f}, beside {their_error:.4f}")
        assert our_error <= 1.5 * their_error


@pytest.mark.parametrize(
    ("shape", "layers", "devices", "memory_gib"),
    [
        ("Llama-3.2-3B", 4, 1, 5),
        ("Llama-3.2-3B", 4, 2, 4),
        pytest.param("Llama-3.1-8B", 32, 1, 40, marks=pytest.mark.slow),
    ],
)
def test_bfloat16_is_as_near_to_float32_as_in_transformers(
    tmp_path, random_model, on_cards, shape, layers, devices, memory_gib
):
    config, folder = on_cards(devices, memory_gib), random_model(shape, layers=layers)
    config["model"]["tensor_parallel_size"] = devices
    prompts = [random_prompt(length, length) for length in (2500, 1, 17, 300, 64)]
    sequences, ours, decoded = serve_and_score(folder, config, prompts, tmp_path)
    theirs, exact = (chosen_logprobs(folder, dtype, sequences) for dtype in (torch.bfloat16, torch.float32))
    assert_as_near(f"{shape} x {layers}", ours, theirs, exact, decoded)


def small_model(folder, model_type, tiny_folder):
    """With the head size of the family's real models."""
    head_dim = {"phi3": 96, "qwen2": 64, "gpt_oss": 64}.get(model_type, 128)
    head_dim = 256 if model_type.startswith(("gemma", "qwen3_5", "qwen3_next", "qwen4")) else head_dim
    real_sizes = {"indexer_head_dim": 128} | {
        "global_head_dim": 512,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    }
    real_sizes |= {"mamba_head_dim": 64, "ssm_state_size": 128}
    real_sizes |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    if model_type == "glm4_moe_lite":
        real_sizes |= {"qk_nope_head_dim": 192, "v_head_dim": 256}
    changes = FAMILIES[model_type] | {"hidden_size": 6 * head_dim, "intermediate_size": 1024}
    changes |= {key: size for key, size in real_sizes.items() if key in changes}
    if "gemma" in model_type:  # or it would repeat its input with certainty, and decoding would show nothing
        changes["tie_word_embeddings"] = False
    changes |= {"max_position_embeddings": 4096} | ({"head_dim": head_dim} if "head_dim" in changes else {})
    return save_model(folder / "model", model_type, tiny_folder, **changes)


SMALL_PROMPTS = [random_prompt(length, length, 1024) for length in (350, 1, 17, 300, 64, 100, 5, 200)]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_architecture(tmp_path, tiny_folder, on_cards, model_type):
    folder = small_model(tmp_path, model_type, tiny_folder)
    sequences, ours, decoded = serve_and_score(folder, on_cards(1, 2), SMALL_PROMPTS, tmp_path)
    theirs, exact = (chosen_logprobs(folder, dtype, sequences) for dtype in (torch.bfloat16, torch.float32))
    assert_as_near(model_type, ours, theirs, exact, decoded)


@pytest.mark.parametrize(
    ("model_type", "quantization", "cache_mode"),
    [
        ("llama", "fp8", "FP8"),
        ("gemma3_text", "none", "Q4"),
        ("mixtral", "int4", "FP16"),
        ("qwen3_moe", "int8", "Q8"),
        ("qwen3_5_moe_text", "int4", "FP8"),
        ("gemma4_text", "int8", "Q8"),
        ("qwen4_exp_text", "int4", "Q8"),
    ],
)
def test_quantized_modes_lose_no_more_than_on_a_cpu(
    tmp_path, tiny_folder, on_cards, model_type, quantization, cache_mode
):
    folder, config = small_model(tmp_path, model_type, tiny_folder), on_cards(1, 2)
    config["model"] |= (settings := {"quantization": quantization, "cache_mode": cache_mode})
    sequences, ours, decoded = serve_and_score(folder, config, SMALL_PROMPTS, tmp_path)
    reference, _ = load(folder, dtype="bfloat16", **settings)
    if torch.cuda.get_device_capability() >= (8, 9):
        reference.ops = SimulatedFp8LinearOps()
    theirs = torch.tensor([value for tokens in sequences for value in scored(reference, tokens, 1)[1][:-1]])
    assert_as_near(
        f"{model_type} {settings}", ours, theirs, chosen_logprobs(folder, torch.float32, sequences), decoded
    )
