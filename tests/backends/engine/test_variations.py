"""Classifier-free guidance, LoRA and pooling, against transformers and peft."""

import random

import numpy
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from backends.protocol.requests import NO_LORA, Guidance, Request
from backends.quantization.loader import MatrixLoader
from loaders.checkpoint.config_file import read_model_spec
from loaders.checkpoint.lora_folder import read_lora
from loaders.settings.model import LoraChoice
from tests.support.adapters import save_adapter
from tests.support.engine import GREEDY, generate, load
from tests.support.families import save_model
from tests.support.oracle import Oracle

CROWDED = {"num_blocks": 14, "chunk_size": 24, "overlap": True, "graph_sizes": (4, 8)}
PROMPT = random.Random(0).choices(range(3, 200), k=50)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), vocab_size=200)


@pytest.mark.parametrize("max_batch_size", [1, 7])
def test_guidance_equals_transformers(folder, max_batch_size):
    cases = [
        (PROMPT, [5, 6, 7], 1.5),
        ([9], [9], 3.0),
        (PROMPT[:4], PROMPT, -0.5),
        (PROMPT[:20], [], 1.0),
    ] * 2
    requests = [
        Request(prompt, 25, GREEDY, guidance=Guidance(scale, negative) if negative else None)
        for prompt, negative, scale in cases
    ]
    outputs, stats = generate(load(folder)[0], requests, max_batch_size=max_batch_size, **CROWDED)
    oracle = Oracle(folder).model
    oracle.generation_config.eos_token_id = None
    for (prompt, negative, scale), row in zip(cases, outputs, strict=True):
        negative_ids = torch.tensor([negative]) if negative else None
        expected = oracle.generate(
            torch.tensor([prompt]), guidance_scale=scale, negative_prompt_ids=negative_ids, max_new_tokens=25
        )
        assert [output.token_id for output in row] == expected[0, len(prompt) :].tolist()
    assert (stats.preemptions > 0) == (max_batch_size > 1) and not stats.used_blocks


def test_pooled_states_equal_transformers(folder):
    prompts = [PROMPT, PROMPT, PROMPT[:1], PROMPT[:33]]
    requests = [Request(prompt, 0, pooling=pooling) for pooling in ("mean", "last") for prompt in prompts]
    requests.insert(1, Request(PROMPT, 30, GREEDY, top_logprobs=0, score_prompt=True))
    outputs, _ = generate(load(folder)[0], requests, **CROWDED)
    body = Oracle(folder).model.model
    for request, (output, *_) in zip(requests, outputs, strict=True):
        if request.pooling:
            states = body(torch.tensor([request.prompt])).last_hidden_state[0].detach()
            expected = states.mean(0) if request.pooling == "mean" else states[-1]
            assert numpy.frombuffer(output.embedding, numpy.float32) == pytest.approx(
                expected / expected.norm(), abs=1e-5
            )


def adapters_for(folder, tmp_path):
    kinds = {"wide": ({}, 0.7), "narrow": ({"r": 3, "target_modules": ["o_proj", "down_proj"]}, -2.0)}
    spec = read_model_spec(folder)
    return tuple(
        read_lora(
            save_adapter(folder, tmp_path / name, seed, **config),
            LoraChoice(name=name, scaling=scaling),
            spec,
        )
        for seed, (name, (config, scaling)) in enumerate(kinds.items())
    )


def scores(model, adapters, choices):
    requests = [
        Request(PROMPT, 4, GREEDY, top_logprobs=0, score_prompt=True, lora_name=name) for name in choices
    ]
    return [
        (
            PROMPT + [output.token_id for output in row],
            [entry.chosen for entry in (*row[0].prompt_logprobs, *(output.logprobs for output in row))],
        )
        if row
        else None
        for row in generate(model, requests, adapters=adapters, **CROWDED | {"num_blocks": 32})[0]
    ]


@pytest.mark.parametrize("family", ["llama", "phi3", "cohere", "gemma2"])
def test_each_request_gets_its_own_adapters_as_in_peft(tmp_path, family):
    folder = save_model(tmp_path / "base", family, attention_bias=False)
    adapters, oracle = adapters_for(folder, tmp_path), Oracle(folder)
    oracle.model = PeftModel.from_pretrained(oracle.model, tmp_path / "wide", "wide")
    oracle.model.load_adapter(tmp_path / "narrow", "narrow")
    for module in oracle.model.modules():
        for adapter in adapters if hasattr(module, "set_scale") else ():
            module.set_scale(adapter.name, adapter.scaling)
    choices = {None: ["wide", "narrow"], "wide": ["wide"], "narrow": ["narrow"], NO_LORA: []}
    results = scores(load(folder, adapters=adapters)[0], adapters, choices)
    for names, (tokens, logprobs) in zip(choices.values(), results, strict=True):
        oracle.model.base_model.set_adapter(names)
        assert logprobs == pytest.approx(oracle.chosen_logprobs(tokens), abs=1e-3)
    assert len({round(logprobs[20], 3) for _, logprobs in results}) == len(choices)


def test_an_adapter_is_balanced_with_the_4_bit_matrix_that_it_adds_to(tmp_path, monkeypatch):
    folder = save_model(tmp_path / "base", vocab_size=200, hidden_size=192, num_hidden_layers=1)
    for file in folder.glob("*.safetensors"):
        weights = load_file(file)
        for name, weight in weights.items():
            if name.endswith(("v_proj.weight", "up_proj.weight", "down_proj.weight")):
                weight[:, ::2] *= 0.05
        save_file(weights, file, {"format": "pt"})
    adapters = adapters_for(folder, tmp_path)
    ((_, expected),) = scores(load(folder, adapters=adapters)[0], adapters, [None])
    # Balanced but not rounded, the model must compute what it did.
    monkeypatch.setattr(
        MatrixLoader, "_packed", lambda loader, linear, _, prefix: loader._dense(linear, prefix)
    )
    balanced = load(folder, adapters=adapters, quantization="int4")[0]
    assert balanced.weights.layers[0].pre_mixer_norm.weight[::2].mean() < 0.5
    assert scores(balanced, adapters, [None])[0][1] == pytest.approx(expected, abs=1e-3)


def test_a_damaged_adapter_fails_only_its_own_requests(folder, tmp_path):
    adapters = adapters_for(folder, tmp_path)
    sound = scores(load(folder, adapters=adapters)[0], adapters, ["narrow"])[0]
    file = tmp_path / "wide" / "adapter_model.safetensors"
    weights = {
        name: tensor * (torch.nan if "lora_B" in name else 1) for name, tensor in load_file(file).items()
    }
    save_file(weights, file, {"format": "pt"})
    adapters = read_lora(file.parent, LoraChoice(name="wide"), read_model_spec(folder)), adapters[1]
    damaged, beside = scores(load(folder, adapters=adapters)[0], adapters, ["wide", "narrow"])
    assert damaged is None and beside[1] == pytest.approx(sound[1], abs=1e-4)
