"""Turns a client's parameters into what the engine takes, filling in the model's defaults."""

import random
import secrets
from collections.abc import Sequence

from msgspec.structs import replace

from backends.guides.rules import Rules
from backends.requests import Request
from backends.served_model import ServedModel
from endpoints.errors import ApiError, quoted
from endpoints.openai.parameters import GenerationParameters
from endpoints.openai.prompts import Prompt
from endpoints.openai.sampling import make_sampling
from endpoints.openai.variations import vary
from endpoints.openai.vocabulary import check_vocabulary


def make_requests(
    parameters: GenerationParameters,
    prompts: Sequence[Prompt],
    model: ServedModel,
    *,
    max_tokens: int | None,
    echo: bool,
    rules: Rules | None,
    negative: list[int],
) -> list[Request]:
    """One request per choice, in the order of the choices' indices. No `max_tokens` fills the context."""
    if max_tokens is not None and parameters.min_tokens > max_tokens:
        raise ApiError(
            f"min_tokens is {quoted(parameters.min_tokens)}, which is more than max_tokens ({max_tokens}).",
            param="min_tokens",
        )
    if parameters.top_logprobs and not parameters.wants_logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    alternatives = parameters.top_logprobs or (0 if parameters.logprobs is True else int(parameters.logprobs))

    end_ids = frozenset(token_id for token_id in model.text.end_ids if token_id < model.vocab_size)
    stop_ids = frozenset(stop for stop in parameters.stop if isinstance(stop, int))
    check_vocabulary(stop_ids, model, "stop")
    sampling = make_sampling(parameters, model, end_ids)

    requests = []
    for prompt in prompts:
        room = model.max_seq_len - len(prompt.ids)
        limit = room if max_tokens is None else min(max_tokens, room)
        plain = Request(
            prompt=prompt.ids,
            max_tokens=limit,
            sampling=sampling,
            stop_token_ids=stop_ids if parameters.ignore_eos else stop_ids | end_ids,
            min_tokens=min(parameters.min_tokens, limit),
            top_logprobs=min(alternatives, model.vocab_size) if parameters.wants_logprobs else None,
            score_prompt=echo and parameters.wants_logprobs,
            rules=rules,
        )
        varied = vary(plain, parameters, model, negative)
        requests += [
            replace(varied, sampling=replace(varied.sampling, seed=_derive_seed(parameters.seed, sample)))
            for sample in range(parameters.n)
        ]
    return requests


def _derive_seed(seed: int | None, sample: int) -> int:
    """The first choice keeps the seed itself, so that it does not depend on n."""
    if seed is None or seed == -1:
        return secrets.randbits(64)
    return seed % 2**64 if sample == 0 else random.Random(f"{seed}/{sample}").getrandbits(64)
