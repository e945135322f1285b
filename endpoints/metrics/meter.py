"""Adds one request's tokens and timings to its model's totals. This runs for every token."""

from collections.abc import Iterable

from backends.totals import ModelTotals
from endpoints.openai.choice import Choice


class Meter:
    """It counts as `usage` does: a prompt once for all its choices, and nothing past a stop string."""

    def __init__(self, totals: ModelTotals, received_s: float, choices: int, choices_per_prompt: int) -> None:
        self._totals = totals
        self._choices_per_prompt = choices_per_prompt
        self._counted_tokens = [0] * choices
        self._last_news_s = [received_s] * choices

    def note(self, touched: Iterable[Choice], now_s: float) -> None:
        totals = self._totals
        for choice in touched:
            index = choice.index
            counted, elapsed_s = self._counted_tokens[index], now_s - self._last_news_s[index]
            tokens = choice.completion_tokens - counted
            self._counted_tokens[index], self._last_news_s[index] = choice.completion_tokens, now_s
            totals.generated_tokens += tokens
            if not counted:
                self._note_start(choice, tokens, elapsed_s)
            elif tokens:
                totals.token_gaps.add(elapsed_s, tokens)

    def _note_start(self, choice: Choice, tokens: int, elapsed_s: float) -> None:
        totals = self._totals
        if choice.index % self._choices_per_prompt == 0:
            totals.prompt_tokens += len(choice.prompt.ids)
            totals.cached_tokens += choice.cached_tokens
        if tokens:
            totals.first_tokens.add(elapsed_s)
        if tokens > 1:
            totals.token_gaps.add(0.0, tokens - 1)
