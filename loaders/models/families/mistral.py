"""Mistral, which adds a sliding window to Llama, its successor Ministral 3, and its mixture of experts."""

from loaders.models.families.llama import SLIDING, CountOrZero, LlamaConfig, SmallCount
from loaders.models.ffn import MoE
from loaders.models.rope import Count, Positive
from loaders.models.spec import Family


class MistralConfig(LlamaConfig):
    max_position_embeddings: Count = 131072
    num_key_value_heads: SmallCount | None = 8
    sliding_window: CountOrZero | None = 4096

    def is_sliding(self, index: int) -> bool:
        # transformers reads a Mistral config that has layer_types as Ministral.
        return self.has_layer_type(index, SLIDING, True)


class Mistral3Config(MistralConfig):
    """Mistral Small 3.1 and its successors, whose text_config has the model_type `mistral`."""

    family = Family(multimodal_type="mistral3", output_format="mistral")


class Ministral3Config(Mistral3Config):
    max_position_embeddings: Count = 262144
    head_dim: Count | None = 128
    sliding_window: CountOrZero | None = None
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1e6

    def __post_init__(self) -> None:
        if not (self.rope_parameters or self.rope_scaling):
            self.rope_parameters = {"rope_type": "yarn", "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}
            self.rope_parameters |= {"original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}

    def is_sliding(self, index: int) -> bool:
        return True


class MixtralConfig(MistralConfig):
    # transformers 5 may save the experts under the names that other families use.
    family = Family(
        renames=(
            (r"\.block_sparse_moe\b", ".mlp"),
            (r"\.w1\b", ".gate_proj"),
            (r"\.w3\b", ".up_proj"),
            (r"\.w2\b", ".down_proj"),
        )
    )

    sliding_window: CountOrZero | None = None
    rope_theta: Positive = 1e6
    rms_norm_eps: Positive = 1e-5
    num_local_experts: SmallCount = 8
    num_experts_per_tok: SmallCount = 2

    def is_sliding(self, index: int) -> bool:
        return True

    def ffn(self, index: int) -> MoE:
        return MoE(
            self.num_local_experts,
            self.num_experts_per_tok,
            self.intermediate_size,
            self.activation,
            module="block_sparse_moe.experts",
            router_module="block_sparse_moe.gate",
            projections=("w1", "w3", "w2"),
        )
