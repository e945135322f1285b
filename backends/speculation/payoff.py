"""Whether guessing saves time, from how long steps take with it and without."""

_TRUSTED_SAMPLES = 3
_REFRESH_STEPS = 128  # plain steps slow down as contexts grow
_MOST_CREDIT_STEPS = 8  # in plain steps' time: a run of bad luck that is sat out
_FIRST_PAUSE_STEPS, _LONGEST_PAUSE_STEPS = 32, 1024


class Payoff:
    """For batches of about one size. Time that guessing saved is credit, and at enough debt it pauses.

    Each pause is twice the last, so trying again costs under 1% where guessing never pays.
    """

    def __init__(self) -> None:
        self._plain_s: list[float] = []
        self._plain_steps_due = _TRUSTED_SAMPLES
        self._guessing_steps = 0
        self._credit_steps = 0.0
        self._pause_steps = _FIRST_PAUSE_STEPS

    @property
    def wants_guesses(self) -> bool:
        return self._plain_steps_due == 0

    def record_plain(self, duration_s: float) -> None:
        self._plain_s = [*self._plain_s[1 - _TRUSTED_SAMPLES :], duration_s]
        self._plain_steps_due = max(0, self._plain_steps_due - 1)

    def record_guessing(self, duration_s: float, tokens_per_sequence: float) -> None:
        if not self._plain_s:
            return
        cost_steps = duration_s / sorted(self._plain_s)[len(self._plain_s) // 2]
        self._credit_steps = min(self._credit_steps + tokens_per_sequence - cost_steps, _MOST_CREDIT_STEPS)
        self._guessing_steps += 1
        if self._credit_steps == _MOST_CREDIT_STEPS:
            self._pause_steps = _FIRST_PAUSE_STEPS
        if self._credit_steps < -_MOST_CREDIT_STEPS:
            self._credit_steps, self._plain_steps_due = 0.0, self._pause_steps
            self._pause_steps = min(2 * self._pause_steps, _LONGEST_PAUSE_STEPS)
        elif self._guessing_steps % _REFRESH_STEPS == 0:
            self._plain_steps_due = _TRUSTED_SAMPLES
