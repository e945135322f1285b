"""Turns a client's samplers into the engine's, filling in the model's defaults."""

from typing import TypeVar

from backends.sampling import Sampling
from backends.served_model import ServedModel
from endpoints.openai.sampler_parameters import SamplerParameters
from endpoints.openai.vocabulary import check_vocabulary

_BAN_BIAS = -1e9  # finite, so that banning every token still leaves something to draw
_LEAST_TEMPERATURE = 1e-5  # below this, dividing by it risks overflow and changes nothing from greedy

Value = TypeVar("Value")


def make_sampling(parameters: SamplerParameters, model: ServedModel, end_ids: frozenset[int]) -> Sampling:
    check_vocabulary(parameters.logit_bias, model, "logit_bias")
    check_vocabulary(parameters.banned_tokens, model, "banned_tokens")
    banned = [*parameters.banned_tokens, *(end_ids if parameters.ban_eos_token else ())]

    defaults = model.text.sampling_defaults
    temperature = _or_default(parameters.temperature, defaults.temperature)
    top_k = _or_default(parameters.top_k, defaults.top_k)
    top_p = _or_default(parameters.top_p, defaults.top_p)
    is_greedy = temperature < _LEAST_TEMPERATURE or top_p == 0
    return Sampling(
        temperature=0.0 if is_greedy else temperature,
        top_k=top_k if 0 < top_k < model.vocab_size else 0,
        top_p=top_p or 1.0,
        min_p=_or_default(parameters.min_p, defaults.min_p),
        repetition_penalty=_or_default(parameters.repetition_penalty, defaults.repetition_penalty),
        frequency_penalty=parameters.frequency_penalty,
        presence_penalty=parameters.presence_penalty,
        logit_bias=parameters.logit_bias | dict.fromkeys(banned, _BAN_BIAS),
    )


def _or_default(value: Value | None, default: Value) -> Value:
    return default if value is None else value
