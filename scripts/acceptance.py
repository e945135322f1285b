"""Measures SmolLM2-360M's acceptance rate for drafts from SmolLM2-135M and from n-grams.

    python -m scripts.acceptance

It runs on the CPU, and drafts four tokens at every step, whether or not that pays.
"""

from typing import Literal

from backends.layers.decoder import Transformer
from backends.protocol.requests import Request
from backends.protocol.sampling_params import SamplingParams
from loaders.settings.model import ModelSettings
from loaders.sources.hub import locate_model
from loaders.sources.model_source import open_source
from loaders.tokenization.model_text import load_model_text
from tests.support.engine import generate, load

QUESTIONS = (
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "Write a short story about a lighthouse keeper.",
    "A train covers 120 km in 90 minutes. What is its speed? Think step by step.",
    "List five things to pack for a winter hike, with a reason for each.",
    "Correct the spelling: The commitee will anounce its decission on Wendsday, after the finall meeting.",
)
ANSWER_TOKENS = 64


def main() -> None:
    large, small = (
        locate_model(
            ModelSettings(model_name=f"HuggingFaceTB/SmolLM2-{size}-Instruct"), download="everything"
        )
        for size in ("360M", "135M")
    )
    text, model = load_model_text(open_source(large), ModelSettings(), large), load(large)[0]
    assert text.template
    chats = [
        text.template.render([{"role": "user", "content": question}], {"add_generation_prompt": True})
        for question in QUESTIONS
    ]
    draft = load(small)[0]
    cases: list[tuple[Transformer | Literal["ngram"], float]] = [(draft, 0), (draft, 0.8), ("ngram", 0)]
    for source, temperature in cases:
        requests = [
            Request(
                text.tokenizer.encode(chat),
                ANSWER_TOKENS,
                SamplingParams(temperature, seed=seed),
                frozenset(text.eos_token_ids),
            )
            for seed, chat in enumerate(chats)
        ]
        outputs, stats = generate(model, requests, draft=source)
        tokens = sum(map(len, outputs))
        name, per_step = "n-grams" if source == "ngram" else "135M", tokens / (tokens - stats.accepted_tokens)
        accepted = f"{stats.accepted_tokens} of {stats.drafted_tokens} draft tokens accepted"
        print(f"{name} at temperature {temperature}: {accepted}; {per_step:.2f} tokens a step")


if __name__ == "__main__":
    main()
