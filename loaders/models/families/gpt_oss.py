"""gpt-oss, which has attention sinks, a short window in every other layer, and experts with biases."""

from typing import Annotated

import msgspec
from msgspec.structs import replace

from loaders.models.families.llama import SLIDING, CountOrZero, LlamaConfig, SmallCount
from loaders.models.ffn import MoE
from loaders.models.mixers import Attention
from loaders.models.rope import Count, Positive
from loaders.models.spec import Family


class GptOssConfig(LlamaConfig):
    family = Family(
        overflows_float16=True,
        interleaved_experts=True,
        output_format="harmony",
        end_tokens=("<|return|>", "<|call|>", "<|endoftext|>"),
    )

    max_position_embeddings: Count = 131072
    num_key_value_heads: SmallCount | None = 8
    head_dim: Count | None = 64
    attention_bias: bool = True
    sliding_window: CountOrZero | None = 128
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1.5e5
    num_local_experts: SmallCount = 128
    num_experts_per_tok: SmallCount = 4
    swiglu_limit: Annotated[float, msgspec.Meta(ge=7, le=7)] = 7.0  # The kernels have this value built in.

    def __post_init__(self) -> None:
        if not (self.rope_parameters or self.rope_scaling):
            self.rope_parameters = {"rope_type": "yarn", "factor": 32.0, "truncate": False}
            self.rope_parameters["original_max_position_embeddings"] = 4096

    def is_sliding(self, index: int) -> bool:
        return self.has_layer_type(index, SLIDING, index % 2 == 0)

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), sinks=True)

    def ffn(self, index: int) -> MoE:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        return MoE(*sizes, "clamped_swiglu", bias=True, router_module="mlp.router")
