"""The reference for a model's outputs, computed by transformers."""

from pathlib import Path

import torch
from transformers import AutoConfig

from tests.support.families import model_class


class Oracle:
    def __init__(self, folder: Path, dtype: torch.dtype = torch.float32, device: str = "cpu") -> None:
        # Only the eager attention applies Gemma 2's cap on scores.
        capped = getattr(config := AutoConfig.from_pretrained(folder), "attn_logit_softcapping", None)
        model = model_class(config).from_pretrained(
            folder, dtype=dtype, attn_implementation="eager" if capped else None
        )
        self.model = model.to(device).eval()

    def chosen_logprobs(self, tokens: list[int]) -> list[float]:
        """Returns the logprob of each token but the first."""
        return self.logprobs(tokens[:-1])[range(len(tokens) - 1), tokens[1:]].tolist()

    @torch.inference_mode()
    def logprobs(self, tokens: list[int]) -> torch.Tensor:
        """[position, vocabulary]: row i is for the token after `tokens[i]`."""
        logits = self.model(torch.tensor([tokens], device=self.model.device)).logits[0]
        return logits.float().log_softmax(1).cpu()

    @torch.inference_mode()
    def greedy(self, prompt: list[int], count: int) -> tuple[list[int], list[float]]:
        """Returns greedy tokens and their logprobs, ignoring stop tokens."""
        tokens, logprobs, fed, past = [], [], prompt, None
        for _ in range(count):
            result = self.model(torch.tensor([fed], device=self.model.device), past_key_values=past)
            logprob, token = result.logits[0, -1].float().log_softmax(0).max(0)
            tokens.append(int(token))
            logprobs.append(float(logprob))
            fed, past = tokens[-1:], result.past_key_values
        return tokens, logprobs
