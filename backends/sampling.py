"""How a request's tokens are picked. This crosses the process boundary as msgpack."""

import msgspec


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to pick each token. The defaults leave the model's distribution as it is.

    The order is: bias, penalties, temperature, top-k, top-p, min-p.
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

    @property
    def penalizes(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0

    @property
    def reads_history(self) -> bool:
        """Whether a draw needs every earlier token on the host, so that its step cannot run ahead."""
        return False
