"""The penalties that depend on the order of earlier tokens. They are worked out on the host."""

from array import array
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from backends.sampling import LONGEST_DRY_MATCH, Sampling

_LARGEST_PENALTY = 1e30


class Penalties(NamedTuple):
    """No token is listed twice, so the order in which a device applies them does not matter."""

    tokens: NDArray[numpy.int64]
    divisors: NDArray[numpy.float32]  # of a positive logit; a negative one is multiplied
    deductions: NDArray[numpy.float32]


def ranged_penalties(sampling: Sampling, history: "array[int]", prompt_length: int) -> Penalties:
    """Repetition and presence go by a token's latest place, and frequency by all of them."""
    full, fading = sampling.penalty_range, sampling.repetition_decay
    latest_first = _latest(history, full + fading)[::-1]
    ages = numpy.arange(len(latest_first))
    strengths = numpy.minimum(1 - (ages - full) / max(fading, 1), 1)
    output_strengths = strengths * (ages < len(history) - prompt_length)

    tokens, least_ages, groups = numpy.unique(latest_first, return_index=True, return_inverse=True)
    divisors = 1 + (sampling.repetition_penalty - 1) * strengths[least_ages]
    counts = numpy.bincount(groups, output_strengths).astype(numpy.float32)
    presences = output_strengths[least_ages].astype(numpy.float32)
    deductions = counts * sampling.frequency_penalty + presences * sampling.presence_penalty
    return Penalties(
        tokens.astype(numpy.int64), divisors.astype(numpy.float32), deductions.astype(numpy.float32)
    )


def dry_penalties(sampling: Sampling, history: "array[int]") -> Penalties:
    """For each token that would go on with a repeat. This takes at most LONGEST_DRY_MATCH passes."""
    context = _latest(history, sampling.dry_range or len(history))
    # At each place: how many of the tokens before it match those at the context's end.
    lengths = numpy.zeros(len(context), numpy.uint8)
    matching = numpy.ones(len(context), numpy.bool_)
    for length in range(1, min(LONGEST_DRY_MATCH + 1, len(context))):
        token = int(context[-length])
        if token in sampling.dry_breakers or not matching.any():
            break
        matching[length - 1] = False
        matching[length:] &= context[:-length] == token
        lengths += matching

    repeats = lengths >= sampling.dry_allowed_length
    followers = context[repeats]
    longest = numpy.zeros(followers.max(initial=0) + 1, numpy.uint8)
    numpy.maximum.at(longest, followers, lengths[repeats])
    longest[[token for token in sampling.dry_breakers if token < len(longest)]] = 0
    tokens = numpy.flatnonzero(longest > 0)
    excess = longest[tokens].astype(numpy.float64) - sampling.dry_allowed_length
    with numpy.errstate(over="ignore"):
        deductions = numpy.minimum(sampling.dry_multiplier * sampling.dry_base**excess, _LARGEST_PENALTY)
    return Penalties(tokens, numpy.ones(len(tokens), numpy.float32), deductions.astype(numpy.float32))


def _latest(history: "array[int]", count: int) -> NDArray[numpy.int32]:
    # A view of the history itself would keep it from growing.
    return numpy.asarray(history[max(len(history) - count, 0) :], numpy.int32)
