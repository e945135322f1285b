"""Any combination of features, under any limits, gives each request what it gets alone."""

import random

import numpy
import pytest
import torch

from backends.engine.model_runner import cuda_graph_sizes
from backends.protocol.requests import Guidance, Request
from backends.protocol.sampling_params import SamplingParams
from backends.scheduler.sequence import Sequence
from backends.structured_output.constraint import Review
from backends.structured_output.token_mask import TokenMask
from loaders.checkpoint.config_file import read_model_spec
from loaders.checkpoint.lora_folder import read_lora
from loaders.planner.plan import EngineLimits
from loaders.settings.model import LoraChoice
from tests.support.adapters import save_adapter
from tests.support.engine import load, new_engine
from tests.support.families import FAMILIES, save_model
from tests.support.mtp import MtpOracle

VOCAB_SIZE, MAX_SEQ_LEN = 200, 48


class Backtracking:
    """Rolls back every third pair of tokens once, and bans the first of the two."""

    def __init__(self):
        self.bans = {}

    def token_mask(self, output):
        return TokenMask.pack(numpy.arange(VOCAB_SIZE) != self.bans.get(len(output), 0))

    def review(self, output, finished):
        count = len(output)
        if count % 6 == 2 and count - 2 not in self.bans:
            self.bans[count - 2] = output[-2]
            return Review(count - 2, count - 2)
        return Review(count, count - (count % 6 == 1))


def random_request(generator, stem):
    def prompt():
        return stem[: generator.choice([1, 2, 16, 17, 33])] + [5] * generator.choice([0, 0, 3])

    own, negative = prompt(), prompt()
    if generator.random() < 0.15:
        return Request(own, 0, pooling=generator.choice(["mean", "last"]))
    sampling = generator.choice(
        [
            SamplingParams(temperature=0, logit_bias={20: 20.0, 21: 20.0}),
            SamplingParams(temperature=0, frequency_penalty=0.3),
            SamplingParams(temperature=0, dry_multiplier=2, dry_allowed_length=1),
            SamplingParams(temperature=0, presence_penalty=1, penalty_range=3, repetition_decay=20),
            SamplingParams(top_k=2, seed=generator.randrange(99)),
        ]
    )
    return Request(
        own,
        generator.choice([1, 5, 12]),
        sampling,
        top_logprobs=0,
        score_prompt=generator.random() < 0.3,
        guidance=Guidance(2.0, negative) if generator.random() < 0.35 else None,
    )


@torch.inference_mode()
def serve(model, jobs, limits, num_blocks, draft=None, disturb=lambda _: (), **options):
    """A job arrives at each step."""
    graph_sizes, draft = cuda_graph_sizes(limits.max_decode_tokens), draft if limits.draft_tokens else None
    engine = new_engine(model, limits, num_blocks, graph_sizes, draft, dynamic_draft=True, **options)
    scheduler = engine.scheduler
    results = [([], []) for _ in jobs]
    for step in range(5000):
        if step < len(jobs):
            request, lora_id, is_constrained = jobs[step]
            constraint = Backtracking() if is_constrained and request.max_tokens else None
            scheduler.add(Sequence(step, request, lora_id, constraint))
        elif not engine.busy:
            break
        for report in [engine.advance(), *disturb(engine)]:
            assert not report.failures
            for output in report.outputs:
                events, numbers = results[output.sequence_id]
                events.append((output.token_id, output.finish_reason))
                numbers += [row.chosen for row in (*(output.prompt_logprobs or ()), output.logprobs) if row]
                numbers += numpy.frombuffer(output.embedding or b"", numpy.float32).tolist()
    assert not engine.busy and not scheduler.stats.used_blocks
    return results


@pytest.fixture(
    scope="module", params=["gemma2", "glm4_moe", "mixtral", "nemotron_h", "qwen3_5_text", "qwen4_exp_text"]
)
def model(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("model")
    changes = {"gemma2": {"sliding_window": 10}, "mixtral": {}}.get(request.param, FAMILIES[request.param])
    folder = save_model(root / "base", request.param, vocab_size=VOCAB_SIZE, **changes)
    saved = save_adapter(folder, root / "adapter", 0, target_modules=["q_proj", "o_proj"])
    if request.param in ("glm4_moe", "nemotron_h", "qwen3_5_text", "qwen4_exp_text"):
        MtpOracle(folder)
    adapter = read_lora(saved, LoraChoice(name="adapter"), read_model_spec(folder))
    return load(folder, adapters=(adapter,), with_mtp=True)[0]


@pytest.mark.parametrize("seed", range(4))
def test_each_request_gets_what_it_gets_alone(model, seed):
    generator = random.Random(seed)
    choose, stem = generator.choice, generator.choices(range(VOCAB_SIZE), k=33)
    jobs = [(random_request(generator, stem), choose([0, 1]), generator.random() < 0.3) for _ in range(6)]
    limits = EngineLimits(MAX_SEQ_LEN, choose([1, 2, 3, 8]), choose([1, 2, 7, 64]), choose([0, 1, 4, 4]))
    num_blocks = choose([6, 7, 40])

    def resize_now_and_then(engine):
        if generator.random() < 0.01:
            yield from engine.drain()
            engine.scheduler.reset(num_blocks)

    stages, draft = choose([1, 1, 3]), choose(["ngram", "mtp" if model.spec.mtp else model])
    options = {"stages": stages, "overlap": True, "spare_slots": choose([2, 6, 24])}
    together = serve(model, jobs, limits, num_blocks, draft, resize_now_and_then, **options)
    for job, (events, numbers) in zip(jobs, together, strict=True):
        ((expected_events, expected_numbers),) = serve(model, [job], EngineLimits(MAX_SEQ_LEN, 2, 128), 8)
        assert events == expected_events and events[-1][1]
        assert numbers == pytest.approx(expected_numbers, abs=1e-3)
