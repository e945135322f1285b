"""A request's sampling parameters."""

from array import array
from collections.abc import Iterable
from functools import cached_property

import msgspec

MAX_DRY_MATCH = 50  # tokens; a longer repeat counts as this long
_GREEDY_BELOW = 1e-5  # a lower temperature counts as 0


class SamplingParams(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    """The defaults leave the model's distribution unchanged.

    The order is: bias, penalties, DRY, bans, smoothing, temperature, top-k, top-p, top-a, min-p, tail-free,
    typical, last or dynamic temperature, XTC. Greedy sampling stops after the bans.
    """

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # sees the prompt and the output, as in transformers
    frequency_penalty: float = 0.0  # these two see the output only, as at OpenAI
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    seed: int = 0  # 0 <= seed < 2**64; a sample depends only on the seed and the token's position

    penalty_range: int = 0  # the latest tokens that the three penalties see; 0 is all
    repetition_decay: int = 0  # tokens before those, over which the penalties fade
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2  # at least 1
    dry_range: int = 0  # 0 is all
    dry_breakers: tuple[int, ...] = ()
    banned_tokens: frozenset[int] = frozenset()
    allowed_tokens: tuple[int, ...] = ()  # empty allows all

    smoothing_factor: float = 0.0
    top_a: float = 0.0
    tfs: float = 1.0
    typical: float = 1.0
    temperature_last: bool = False
    min_temperature: float = 1.0  # the temperature is dynamic if this is below max_temperature
    max_temperature: float = 1.0
    temperature_exponent: float = 1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    xtc_spared: bytes = b""  # packed by `pack_ids`, because each choice carries thousands of them

    def __repr__(self) -> str:
        """Shows the values that differ from the defaults, except `xtc_spared`, which no client sends."""
        defaults = SamplingParams()
        shown = (name for name in self.__struct_fields__ if name != "xtc_spared")
        changed = (name for name in shown if getattr(self, name) != getattr(defaults, name))
        return f"SamplingParams({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @cached_property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @cached_property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0

    @cached_property
    def changes_logits(self) -> bool:
        """Whether it has a bias, a penalty or DRY."""
        return bool(self.logit_bias) or self.has_penalties or self.dry_multiplier > 0

    @property
    def has_dynamic_temperature(self) -> bool:
        return self.min_temperature < self.max_temperature

    @cached_property
    def needs_warpers(self) -> bool:
        """Whether every token needs more than the sampling kernel offers. XTC applies only to some."""
        return (
            self.smoothing_factor > 0
            or self.top_a > 0
            or self.tfs < 1
            or self.typical < 1
            or self.has_dynamic_temperature
            or (self.temperature_last and self.temperature != 1 and self.top_p < 1)
        )


def pack_ids(ids: Iterable[int]) -> bytes:
    return array("i", ids).tobytes()


def worst_case_params() -> SamplingParams:
    """Turns every sampler on."""
    return SamplingParams(
        temperature=0.9,
        top_k=2,
        top_p=0.9,
        min_p=0.01,
        repetition_penalty=1.1,
        frequency_penalty=0.1,
        presence_penalty=0.1,
        logit_bias={0: 1.0},
        dry_multiplier=0.8,
        dry_allowed_length=1,
        smoothing_factor=0.3,
        top_a=0.1,
        tfs=0.9,
        typical=0.9,
        temperature_last=True,
        min_temperature=0.5,
        xtc_probability=1.0,
        xtc_spared=pack_ids([0]),
    )
