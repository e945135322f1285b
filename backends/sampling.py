"""How a request's tokens are picked. This crosses the process boundary as msgpack."""

from array import array
from collections.abc import Iterable

import msgspec

LONGEST_DRY_MATCH = 50  # tokens; a longer repeat counts as this long


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to pick each token. The defaults leave the model's distribution as it is.

    The order is: bias, penalties, DRY, bans, smoothing, temperature, top-k, top-p, top-a, min-p, tail-free,
    typical, last or dynamic temperature, XTC. A greedy draw stops after the bans.
    """

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # sees the prompt and the output, as in transformers
    frequency_penalty: float = 0.0  # these two see the output only, as at OpenAI
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    seed: int = 0  # 0 <= seed < 2**64; a draw depends only on the seed and the token's position

    penalty_range: int = 0  # the latest tokens that the three penalties see; 0 is all
    repetition_decay: int = 0  # tokens before those, over which the penalties fade
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2  # at least 1
    dry_range: int = 0  # 0 is all
    dry_breakers: tuple[int, ...] = ()
    banned_tokens: frozenset[int] = frozenset()
    allowed_tokens: tuple[int, ...] = ()  # none is all

    smoothing_factor: float = 0.0
    top_a: float = 0.0
    tfs: float = 1.0
    typical: float = 1.0
    temperature_last: bool = False
    min_temperature: float = 1.0  # the temperature is dynamic if this is below the next
    max_temperature: float = 1.0
    temperature_exponent: float = 1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    xtc_spared: bytes = b""  # from `pack_ids`: there are thousands, and each choice carries a copy

    def __repr__(self) -> str:
        """For the log: what differs from the defaults, less the list that no client sent."""
        usual = Sampling()
        shown = (name for name in self.__struct_fields__ if name != "xtc_spared")
        changed = (name for name in shown if getattr(self, name) != getattr(usual, name))
        return f"Sampling({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @property
    def penalizes(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0

    @property
    def reads_history(self) -> bool:
        """Whether a draw needs every earlier token on the host, so that its step cannot run ahead."""
        return self.dry_multiplier > 0 or (self.penalty_range > 0 and self.penalizes)

    @property
    def has_dynamic_temperature(self) -> bool:
        return self.min_temperature < self.max_temperature

    @property
    def reshapes(self) -> bool:
        """Whether every draw takes more than the sampling kernel offers. XTC does so only by chance."""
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


def costliest_sampling() -> Sampling:
    """Every sampler on. The penalties have no range, since they take the most memory without one."""
    return Sampling(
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
        banned_tokens=frozenset({2}),
        allowed_tokens=(0, 1, 2),
        smoothing_factor=0.3,
        top_a=0.1,
        tfs=0.9,
        typical=0.9,
        temperature_last=True,
        min_temperature=0.5,
        xtc_probability=1.0,
        xtc_spared=pack_ids([0]),
    )
