from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from transformers import AutoTokenizer

from tests.support.oracle import Oracle

STORY = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the weather in his "
    "log. One night in November the wind turned north, and a small boat appeared beyond the rocks. "
)
PROMPTS = [
    (STORY + "He took his coat and", 22),
    ("1, 2, 3, 4,", 30),
    (STORY + "Nobody in the village", 18),
    ("def fibonacci(n):", 30),
    ("Hello", 5),
    ("The three largest cities in France are", 26),
]


@dataclass
class Case:
    prompt: list[int]
    text: str
    logprobs: list[float]

    def check(self, client, model="any"):
        """Equal text with equal logprobs at each of as many positions: the same tokens."""
        answer = client.completions.create(
            model=model,
            prompt=self.prompt,
            max_tokens=len(self.logprobs),
            temperature=0,
            logprobs=0,
            extra_body={"ignore_eos": True},
        )
        assert answer.choices[0].text == self.text
        assert answer.choices[0].logprobs.token_logprobs == pytest.approx(self.logprobs, abs=1e-3)
        return answer.usage


@pytest.fixture(scope="session")
def cases(smol_folder):
    """SmolLM2's greedy continuations by transformers, in float32."""
    oracle, tokenizer = Oracle(smol_folder), AutoTokenizer.from_pretrained(smol_folder)
    found = []
    for text, count in PROMPTS:
        prompt = tokenizer.encode(text)
        tokens, logprobs = oracle.greedy(prompt, count)
        found.append(Case(prompt, tokenizer.decode(tokens, skip_special_tokens=True), logprobs))
    return found


@pytest.fixture(scope="session")
def check_all_at_once(cases):
    def check(daemon):
        with daemon.client() as client, ThreadPoolExecutor(len(cases)) as pool:
            return list(pool.map(lambda case: case.check(client), cases))

    return check


@pytest.fixture(scope="session")
def tiny_logprobs(tiny_folder):
    """Of the 8 greedy tokens after [5, 6, 7]."""
    return pytest.approx(Oracle(tiny_folder).greedy([5, 6, 7], 8)[1], abs=1e-3)
