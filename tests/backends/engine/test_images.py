"""Prompts with images in the engine, against transformers."""

import json
from concurrent.futures import wait
from functools import cache

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from backends.protocol.images import locate_images
from backends.protocol.requests import Request
from backends.scheduler.images import EncoderCache
from backends.scheduler.sequence import Sequence
from loaders.planner.plan import EngineLimits, HostCache
from loaders.planner.vision_memory import embedding_width
from scripts.random_model import make_random_model
from tests.support.engine import GREEDY, load, new_engine
from tests.support.vision import (
    VISION_FAMILIES,
    Answer,
    VisionOracle,
    draw,
    expanded,
    load_encoder,
    pictures_of,
    resized,
    save_vision_model,
)

WIDE, TALL, OTHER_WIDE = draw(0, 150, 90), draw(1, 70, 130), draw(2, 150, 90)
WORDS = " a b c d e f g h i j k l m n o p q r s t"


class VisionModel:
    def __init__(self, folder, with_mtp=False):
        self.folder, (self.model, _) = folder, load(folder, with_mtp=with_mtp)
        self.oracle, (_, self.encoder) = VisionOracle(folder), load_encoder(folder)
        self.vision = self.encoder.vision
        self.model.spec = replace(self.model.spec, vision=self.vision)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def start(self, chunk_size=37, num_blocks=256, cache_bytes=2**20, **options):
        def encode(caller, image):
            self.encoded.append(image)
            wait([job := self.encoder.submit(caller, image)])
            return job

        self.encoded, self.sequences = [], 0
        image_tokens = self.vision.max_tokens if self.vision.bidirectional else 0
        limits = EngineLimits(2048, 4, chunk_size, 3 * ("draft" in options), image_tokens=image_tokens)
        encoder_cache = EncoderCache(self.vision, encode, lambda _: None, cache_bytes)
        self.engine = new_engine(
            self.model, limits, num_blocks, [1, 2, 4], encoder_cache=encoder_cache, **options
        )
        return self

    @torch.inference_mode()
    def check(self, *chats, count=6, **fields):
        """Runs lists of texts and pictures at once. Returns how many tokens of each were cached."""
        cases, outputs = {}, {}
        for chat in chats:
            pictures, prompt = pictures_of(chat), self.tokenizer.encode(expanded(chat, self.vision)).ids
            images = [resized(picture, self.vision) for picture in pictures]
            request = Request(prompt, count, GREEDY, top_logprobs=0, **fields)
            self.sequences += 1
            cases[self.sequences], outputs[self.sequences] = (prompt, pictures), []
            spans = locate_images(prompt, images, self.vision)
            self.engine.scheduler.add(Sequence(self.sequences, replace(request, images=spans)))
        while self.engine.busy:
            for output in self.engine.advance().outputs:
                outputs[output.sequence_id].append(output)
            for sequence in self.engine.scheduler.running.values():
                if sequence.images and sequence.images.error:
                    raise sequence.images.error
        for number, own in outputs.items():
            tokens, logprobs = [each.token_id for each in own], [each.logprobs.chosen for each in own]
            self.oracle.assert_greedy(Answer(*cases[number], tokens, logprobs))
        return [own[0].cached_tokens for own in outputs.values()]


def with_mtp(family, tmp_path):
    config = VISION_FAMILIES[family] | {"model_type": family, "dtype": "float32"}
    config["text_config"] = config["text_config"] | {"mtp_num_hidden_layers": 1}
    return VisionModel(make_random_model(config, tmp_path / "model", with_vision=True), with_mtp=True)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda name: VisionModel(save_vision_model(tmp_path_factory.mktemp(name), name)))


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_images_that_straddle_chunks_beside_text(model_of, family):
    model = model_of(family).start(overlap=True)
    model.check([WORDS, WIDE, " u", TALL, " v w"], [WORDS * 2], [OTHER_WIDE, WORDS])
    assert len(model.encoded) == 3


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_the_smallest_and_thinnest_images_are_encoded(model_of, family):
    model = model_of(family)
    for size in ((1, 1), (1, 3000), (5000, 2)):
        image = resized(draw(0, *size), model.vision)
        embeddings = torch.frombuffer(model.encoder.submit("", image).result(), dtype=torch.float32)
        assert len(embeddings) == model.vision.num_tokens(image.size) * embedding_width(model.model.spec)
        assert embeddings.isfinite().all()


def test_qwen2_5_vl_with_the_flat_config_that_it_was_published_with(tmp_path):
    config = json.loads((path := save_vision_model(tmp_path, "qwen2_5_vl") / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    text |= {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": [4, 1, 3]}}
    path.write_text(json.dumps(text | config))
    VisionModel(tmp_path).start().check([WORDS, WIDE, " u"])


def test_qwen3_vl_with_the_transposed_experts_that_it_was_published_with(tmp_path):
    save_vision_model(tmp_path, "qwen3_vl_moe", moe_intermediate_size=40)
    tensors = load_file(path := tmp_path / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        is_published = tensors[name].shape[2 if name.endswith("down_proj") else 1] == 96
        tensors[name] = tensors[name] if is_published else tensors[name].mT.contiguous()
    save_file(tensors, path)
    VisionModel(tmp_path).start().check([WORDS, WIDE, " u"])


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "gemma3"])
def test_only_the_same_image_shares_the_prefix_cache(model_of, family):
    """Both pictures have the same size, so the prompts have the same tokens."""
    model = model_of(family).start(cache_bytes=0)
    text_tokens = len(model.tokenizer.encode(WORDS).ids)
    image_end = text_tokens + model.vision.num_tokens(resized(WIDE, model.vision).size)
    assert model.check([WORDS, WIDE, WORDS * 3]) == [0]
    assert model.check([WORDS, OTHER_WIDE, WORDS * 3])[0] <= text_tokens
    assert model.check([WORDS, WIDE, WORDS * 3])[0] >= image_end
    assert len(model.encoded) == 2  # An image inside a hit is not encoded again.


def test_the_encoder_cache_serves_an_image_after_other_text_but_not_another_caller(model_of):
    model = model_of("qwen3_vl").start()
    model.check([WIDE, " a"])
    assert (model.check([" b", WIDE, " c", WIDE, " d"]), len(model.encoded)) == ([0], 1)
    assert (model.check([WIDE, " a"], cache_namespace=b"bo"), len(model.encoded)) == ([0], 2)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_hit_may_end_inside_an_image(model_of, family):
    model = model_of(family).start()
    model.check([WIDE, " a"])
    assert 0 < model.check([WIDE, " b"])[0] < model.vision.num_tokens(model.encoded[0].size)


def test_chunks_of_one_token_and_preemption(model_of):
    model = model_of("qwen3_vl").start(chunk_size=1, num_blocks=8)
    model.check([WIDE, " a"], [TALL, " b"], count=30)
    assert model.engine.scheduler.stats.preemptions


@pytest.mark.parametrize("draft", ["ngram", "model", "mtp"])
def test_with_drafts(model_of, tmp_path, draft):
    model = with_mtp("qwen3_5", tmp_path) if draft == "mtp" else model_of("qwen3_vl")
    model.start(draft=load(model.folder)[0] if draft == "model" else draft, dynamic_draft=True)
    model.check([WORDS, WIDE, WORDS], [TALL, " a"], count=24)
    assert model.engine.scheduler.stats.drafted_tokens


@pytest.mark.parametrize(("family", "draft"), [("qwen4_exp", "mtp"), ("qwen3_vl", "ngram")])
def test_with_drafts_preemption_and_the_host_tier(model_of, tmp_path, family, draft):
    model = with_mtp(family, tmp_path) if draft == "mtp" else model_of(family)
    chats = [[picture, WORDS * 2] for picture in (WIDE, TALL, OTHER_WIDE)]
    host_cache = HostCache(blocks=64, state_slots=16 * model.model.spec.has_state)
    model.start(num_blocks=13, draft=draft, dynamic_draft=True, overlap=True, host_cache=host_cache)
    for _ in range(2):
        model.check(*chats, count=30)
    stats = model.engine.scheduler.stats
    assert stats.preemptions and stats.host_reused_tokens and stats.drafted_tokens
