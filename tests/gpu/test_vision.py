"""Images through the whole GPU path, against transformers."""

import pytest
import torch

from loaders.devices.device import MIB
from loaders.devices.inventory import read_inventory
from loaders.planner.vision_memory import vision_scratch_bytes
from loaders.settings.hardware import HardwareSettings
from scripts.random_model import make_random_model
from tests.support.daemon import running_daemon
from tests.support.vision import (
    VISION_FAMILIES,
    VisionOracle,
    draw,
    load_encoder,
    save_vision_model,
    score_chats,
)

_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
# The published towers' widths. Their depth does not change the peak, except in Pixtral.
TOWERS = {
    "qwen3_5": {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16},
    "qwen2_5_vl": {
        "hidden_size": 1280,
        "intermediate_size": 3420,
        "num_heads": 16,
        "patch_size": 14,
        "window_size": 112,
    },
    "gemma3": _SIGLIP | {"image_size": 896, "patch_size": 14},
    "gemma4": _SIGLIP
    | {"num_key_value_heads": 16, "head_dim": 72, "patch_size": 16, "position_embedding_size": 10240},
    "mistral3": {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "head_dim": 64}
    | {"patch_size": 14, "image_size": 1540, "num_hidden_layers": 8},
    "muse_glimmer": {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 16}
    | {"patch_size": 14, "pos_emb_height": 32, "pos_emb_width": 32},
    "idefics3": {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    | {"patch_size": 16, "image_size": 512},
}


@pytest.mark.parametrize("family", TOWERS)
def test_the_largest_image_takes_no_more_scratch_than_planned(tmp_path, family):
    config = VISION_FAMILIES[family] | {"model_type": family, "mm_tokens_per_image": 256, "scale_factor": 4}
    config["out_hidden_size"] = 4 * TOWERS[family]["hidden_size"]
    config["vision_config"] = config["vision_config"] | TOWERS[family]
    folder = make_random_model(config, tmp_path / "model", with_vision=True)
    spec, encoder = load_encoder(folder, torch.bfloat16, "cuda")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    encoder.encode_largest()
    peak = torch.cuda.max_memory_reserved() - before
    planned = vision_scratch_bytes(spec, 2, read_inventory(HardwareSettings())[0])
    print(f"{family}: {planned // MIB} MiB planned, {peak // MIB} at the peak")
    assert peak <= planned


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_bfloat16_is_as_near_to_float32_as_in_transformers(tmp_path, on_cards, family):
    folder, config = save_vision_model(tmp_path / "model", family), on_cards(1, 2)
    config["model"] |= {"model_name": folder, "vision": True, "dtype": "bfloat16", "chunk_size": 37}
    config["model"] |= {"max_seq_len": 512, "max_batch_size": 2, "max_image_tokens": 128}
    chats = [[" a b c", draw(0, 150, 90), " d", draw(1, 70, 130), " e"], [" f g"], [draw(2, 150, 90), " h"]]
    with running_daemon(tmp_path, config) as daemon:
        answers = score_chats(daemon, folder, chats, count=24)
    exact, theirs = (
        torch.cat([oracle.chosen_logprobs(answer) for answer in answers])
        for oracle in (VisionOracle(folder, dtype, "cuda") for dtype in (torch.float32, torch.bfloat16))
    )
    ours = torch.tensor([value for answer in answers for value in answer.logprobs])
    our_error, their_error = ((values - exact).abs().mean() for values in (ours, theirs))
    print(f"{family}: mean logprob error {our_error:.4f}, beside {their_error:.4f}")
    assert our_error <= 2 * their_error
