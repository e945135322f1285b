"""All that one HTTP request asks of a model, and what has come of it so far."""

import time

from backends.generation import Generation
from backends.requests import Output
from backends.served_model import ServedModel
from endpoints.metrics.meter import Meter
from endpoints.openai.choice import Choice


class Job:
    def __init__(self, choices: list[Choice], choices_per_prompt: int) -> None:
        self.choices = choices
        self.choices_per_prompt = choices_per_prompt
        self._unread_prompts = set(range(len(choices) // choices_per_prompt))
        self._submitted_s = self._prompts_read_s = self._last_output_s = 0.0
        self._first_output_s: float | None = None
        self._first_tokens = 0  # they took no time that could be told from the prompt's
        self._meter: Meter  # made on submitting

    def submit(self, model: ServedModel, received_s: float) -> Generation:
        self._meter = Meter(model.totals, received_s, len(self.choices), self.choices_per_prompt)
        self._submitted_s = time.monotonic()
        return model.generate([choice.request for choice in self.choices])

    def absorb(self, arrived: list[tuple[int, Output]], generation: Generation) -> list[Choice]:
        """Hand the engine's outputs to their choices, and return the choices that got any."""
        touched: dict[int, Choice] = {}
        for index, output in arrived:
            choice = self.choices[index]
            if choice.finish_reason is None:  # the engine runs on a little past a stop string
                choice.add(output)
                touched[index] = choice
                if choice.finish_reason is not None:
                    generation.cancel(index)

        self._last_output_s = now_s = time.monotonic()
        self._meter.note(touched.values(), now_s)
        if self._unread_prompts:
            self._unread_prompts -= {index // self.choices_per_prompt for index in touched}
            self._prompts_read_s = now_s
            if self._first_output_s is None:
                self._first_output_s = now_s
                self._first_tokens = sum(choice.completion_tokens for choice in touched.values())
        return list(touched.values())

    def usage(self) -> dict[str, object]:
        """OpenAI's counts and TabbyAPI's timings, once every choice has finished."""
        once_per_prompt = self.choices[:: self.choices_per_prompt]
        prompt_tokens = sum(len(choice.prompt.ids) for choice in once_per_prompt)
        cached_tokens = sum(choice.cached_tokens for choice in once_per_prompt)
        completion_tokens = sum(choice.completion_tokens for choice in self.choices)
        prompt_s = self._prompts_read_s - self._submitted_s
        completion_s = self._last_output_s - (self._first_output_s or self._last_output_s)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            "prompt_time": round(prompt_s, 6),
            "completion_time": round(completion_s, 6),
            "total_time": round(self._last_output_s - self._submitted_s, 6),
            "prompt_tokens_per_sec": _rate(prompt_tokens - cached_tokens, prompt_s),
            "completion_tokens_per_sec": _rate(completion_tokens - self._first_tokens, completion_s),
        }


def _rate(tokens: int, elapsed_s: float) -> float:
    return round(tokens / elapsed_s, 2) if elapsed_s > 0 else 0.0
