"""GGUF and EXL3 models, served on a GPU, against the same files on a CPU."""

import pytest
import torch

from scripts.random_model import make_random_model, read_shape
from tests.gpu.test_logits import SMALL_PROMPTS, assert_as_near, token_ids_by_name
from tests.support.daemon import running_daemon
from tests.support.engine import load, scored
from tests.support.gpu_checks import assert_peaks_match_the_plan, scored_answers
from tests.support.serving import model_status

DENSE = read_shape("tiny") | {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2}
DENSE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "torch_dtype": "bfloat16"}
MOE = {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
SHAPES = {"dense": DENSE, "moe": DENSE | MOE | {"norm_topk_prob": True}}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("quantized", ["Q4_K_M", "exl3"])
def test_logprobs_and_the_size_of_the_weights(tmp_path, on_cards, quantized, shape):
    folder, config = make_random_model(SHAPES[shape], tmp_path / "model", quantized=quantized), on_cards(1, 2)
    path = next(folder.glob("*.gguf"), folder)
    config["model"] |= {"model_name": path, "max_seq_len": 1024, "cache_size": 4096}
    with running_daemon(tmp_path, config) as daemon:
        answers, status = scored_answers(daemon, SMALL_PROMPTS, 20), model_status(daemon)
        assert_peaks_match_the_plan(daemon)

    loaded_bytes = status["workers"][0]["measured_weights_bytes"]
    planned_bytes = status["plan"]["replicas"][0]["shards"][0]["weights_bytes"]
    file_bytes = sum(file.stat().st_size for file in folder.iterdir() if file.suffix != ".json")
    print(f"{quantized}, {shape}: {loaded_bytes:,} bytes, {planned_bytes:,} planned, {file_bytes:,} stored")
    assert loaded_bytes == pytest.approx(planned_bytes, abs=4096)  # RoPE's tables count as overhead.
    assert loaded_bytes <= 1.05 * file_bytes

    ids = token_ids_by_name(path, DENSE["vocab_size"])
    sequences = [[ids[name] for name in answer["tokens"]] for answer in answers]
    ours = torch.tensor([value for answer in answers for value in answer["token_logprobs"][1:]])
    decoded = [torch.arange(1, len(s)) >= len(p) for s, p in zip(sequences, SMALL_PROMPTS, strict=True)]
    theirs, exact = (
        torch.tensor([value for tokens in sequences for value in scored(model, tokens, 1)[1][:-1]])
        for model, _ in (load(path, dtype=dtype) for dtype in ("bfloat16", "float32"))
    )
    assert_as_near(f"{quantized}, {shape}", ours, theirs, exact, torch.cat(decoded))
