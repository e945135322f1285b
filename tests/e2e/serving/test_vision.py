"""Images in a real daemon, against transformers in float32."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.idefics3.processing_idefics3 import Idefics3Processor

from loaders.checkpoint.vision import read_preprocessor_config
from tests.support.daemon import checkout_environment, running_daemon
from tests.support.fork_server import FOLDER_VARIABLE, fork_servers
from tests.support.live import load
from tests.support.serving import greedy, model_status, virtual_cpus
from tests.support.vision import (
    VISION_FAMILIES,
    VisionOracle,
    as_content,
    draw,
    image_processor,
    pictures_of,
    read_vision,
    save_vision_model,
    score_chats,
)

CHATS = [[" a b c d e f g", draw(0, 150, 90), " h", draw(1, 70, 130), " i"], [" j k l"]]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    model = {"chunk_size": 37, "max_seq_len": 512, "max_image_tokens": 160}
    config = {"hardware": virtual_cpus(1, 1, 2, 1, link_route="host"), "model": model}
    with (
        fork_servers(
            checkout_environment(),
            ["transformers.models.llama.modeling_llama", "transformers.processing_utils"],
        ) as servers,
        running_daemon(
            tmp_path_factory.mktemp("vision"), config, environment={FOLDER_VARIABLE: servers}
        ) as daemon,
    ):
        yield daemon


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[] if name == "qwen3_vl" else pytest.mark.slow) for name in VISION_FAMILIES],
)
def test_each_family_in_a_pipeline_of_tensor_splits(daemon, family):
    """tests/backends/engine/test_images.py runs them on one device."""
    folder = save_vision_model(daemon.log_file.with_name("models") / family, family)
    assert load(daemon, family, vision=True, tensor_parallel_size=2, pipeline_parallel_size=2) is None
    assert len(model_status(daemon)["workers"]) == 4
    oracle = VisionOracle(folder)
    for answer in score_chats(daemon, folder, CHATS, count=6):
        oracle.assert_greedy(answer)


def test_a_model_without_vision_is_served_without_transformers(tmp_path):
    """The folder has an image encoder, and any import of transformers raises an error."""
    (tmp_path / "transformers.py").write_text("raise ImportError")
    config = {"model": {"model_name": save_vision_model(tmp_path / "model", "qwen2_5_vl")}}
    environment = {"PYTHONPATH": os.pathsep.join([str(tmp_path), checkout_environment()["PYTHONPATH"]])}
    with running_daemon(tmp_path, config, environment=environment, fork_workers=False) as daemon:
        assert greedy(daemon, [7, 8, 9], 2)["finish_reason"] == "length"


def shape(kind, colour, size):
    picture = Image.new("RGB", size, "white")
    getattr(ImageDraw.Draw(picture), kind)((60, 40, 240, 220), colour)
    return picture


@pytest.mark.slow
def test_smolvlm_gives_the_greedy_tokens_of_transformers(tmp_path):
    """The encoder takes seconds for each tile on a CPU, so only the first picture is cut into some."""
    patterns = ["*.json", "*.safetensors", "merges.txt"]
    folder = Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=patterns))
    question = "What is in this picture?"
    chats = [
        [shape("ellipse", "red", (600, 260)), question],
        ["Name a colour."],
        [shape("rectangle", "blue", (600, 260)), question],
        [question, shape("ellipse", "green", (280, 700))],
    ]
    processor = Idefics3Processor(
        image_processor(read_vision(folder), read_preprocessor_config(folder)),
        AutoTokenizer.from_pretrained(folder),
        image_seq_len=64,
        chat_template=json.loads((folder / "chat_template.json").read_text())["chat_template"],
    )
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    def expect(chat):
        parts = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in chat
        ]
        text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        inputs = processor(
            text=text,
            images=pictures_of(chat) or None,
            return_tensors="pt",
            size={"longest_edge": 1024 if chat is chats[0] else 512},
        )
        prompt_tokens = inputs["input_ids"].shape[1]
        output = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, prompt_tokens:]
        return prompt_tokens, processor.decode(output, skip_special_tokens=True).strip()

    def ask(chat, salt):
        body = {
            "messages": [
                {"role": "user", "content": as_content(chat, "high" if chat is chats[0] else "low")}
            ],
            "cache_salt": salt,
        }
        reply = daemon.request("/v1/chat/completions", body | {"max_tokens": 8, "temperature": 0})
        return reply["usage"]["prompt_tokens"], reply["choices"][0]["message"]["content"].strip()

    expected = list(map(expect, chats))
    assert "red circle" in expected[0][1]
    assert len(set(expected)) == len(chats)
    settings = {"model_name": folder, "vision": True, "max_image_tokens": 5 * 64, "chunk_size": 100}
    with running_daemon(tmp_path, {"model": settings}) as daemon, ThreadPoolExecutor(len(chats)) as pool:
        assert ask(chats[2], "alone") == expected[2]
        assert list(pool.map(ask, chats, ["batched"] * len(chats))) == expected
