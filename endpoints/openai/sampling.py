"""Turns a client's samplers into the engine's, filling in the model's defaults."""

from typing import TypeVar

from backends.sampling import Sampling, pack_ids
from backends.served_model import ServedModel
from endpoints.errors import ApiError
from endpoints.openai.sampler_parameters import SamplerParameters
from endpoints.openai.vocabulary import check_vocabulary
from loaders.text.tokenizer import Tokenizer

_USUAL = Sampling()
_USUAL_BREAKERS = ("\n", ":", '"', "*")
_LONGEST_DECAY = 2**53  # fades nothing in any context, and still fits the wire
_LEAST_TEMPERATURE = 1e-5  # below this, dividing by it risks overflow and changes nothing from greedy

Value = TypeVar("Value")


def make_sampling(parameters: SamplerParameters, model: ServedModel, end_ids: frozenset[int]) -> Sampling:
    check_vocabulary(parameters.logit_bias, model, "logit_bias")
    check_vocabulary(parameters.banned_tokens, model, "banned_tokens")
    check_vocabulary(parameters.allowed_tokens, model, "allowed_tokens")
    banned = frozenset(parameters.banned_tokens).union(end_ids if parameters.ban_eos_token else ())
    check_something_is_allowed(parameters.allowed_tokens, banned)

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
        logit_bias=parameters.logit_bias,
        penalty_range=_range(parameters.penalty_range, model),
        repetition_decay=min(max(parameters.repetition_decay, 0), _LONGEST_DECAY),
        dry_multiplier=parameters.dry_multiplier,
        dry_base=parameters.dry_base or _USUAL.dry_base,
        dry_allowed_length=parameters.dry_allowed_length or _USUAL.dry_allowed_length,
        dry_range=_range(parameters.dry_range, model),
        dry_breakers=_breakers(parameters, model, end_ids) if parameters.dry_multiplier else (),
        banned_tokens=banned,
        allowed_tokens=tuple(parameters.allowed_tokens),
        smoothing_factor=parameters.smoothing_factor,
        top_a=parameters.top_a,
        tfs=parameters.tfs,
        typical=parameters.typical,
        temperature_last=parameters.temperature_last,
        min_temperature=parameters.min_temp,
        max_temperature=parameters.max_temp,
        temperature_exponent=parameters.temp_exponent,
        xtc_probability=parameters.xtc_probability,
        xtc_threshold=parameters.xtc_threshold,
        xtc_spared=_spared_by_xtc(model, end_ids) if parameters.xtc_probability else b"",
    )


def check_something_is_allowed(allowed: list[int], banned: frozenset[int]) -> None:
    if allowed and banned.issuperset(allowed):
        raise ApiError(
            "Every token in allowed_tokens is also banned, which leaves none to draw.",
            param="allowed_tokens",
            code="invalid_value",
        )


def _range(tokens: int, model: ServedModel) -> int:
    return tokens if 0 < tokens < model.max_seq_len else 0


def _breakers(parameters: SamplerParameters, model: ServedModel, end_ids: frozenset[int]) -> tuple[int, ...]:
    ids = set() if parameters.dry_sequence_breakers else set(end_ids)
    for text in filter(None, set(parameters.dry_sequence_breakers or _USUAL_BREAKERS)):
        ids.update(_last_tokens(text, model.text.tokenizer))
    return tuple(sorted(ids))


def _last_tokens(text: str, tokenizer: Tokenizer) -> list[int]:
    """Some tokenizers spell a text one way at the start, and another after a word."""
    after_word = tokenizer.encode_exactly("a" + text)[-1:]
    own = [token for token in after_word if text.encode().endswith(tokenizer.piece(token))]
    return tokenizer.encode_exactly(text)[-1:] + own


def _spared_by_xtc(model: ServedModel, end_ids: frozenset[int]) -> bytes:
    """Without its likely line breaks and ends, a text would run on."""
    tokenizer = model.text.tokenizer
    spared = end_ids.union(tokenizer.special_ids, tokenizer.line_break_ids)
    return pack_ids(token for token in spared if token < model.vocab_size)


def _or_default(value: Value | None, default: Value) -> Value:
    return default if value is None else value
