"""The settings of a model, including its draft model and LoRA adapters, and of the embedding model."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, field_validator

from loaders.models.rope import check_rope_keys
from loaders.settings.values import (
    AnyCase,
    CacheMode,
    Count,
    Devices,
    ExactText,
    Factor,
    Fraction,
    Gibibytes,
    Location,
    Marker,
    Mebibytes,
    Names,
    NumberList,
    OrAuto,
    RopeScale,
    Scaling,
    Seconds,
    Settings,
    Switch,
    Text,
    TokenBudget,
    TokenLimit,
    WholeNumber,
)

GpuStrategy = Literal["auto", "replicas", "tensor", "layers", "compact"]
Objective = Literal["throughput", "latency"]
Quantization = Literal["none", "fp8", "int8", "int4"]
LoadTime = Literal["startup", "on_demand"]
EncoderDevice = Literal["cpu", "auto", "cuda"]
# Language models generate. Embedding models and rerankers are together called encoders.
Task = Literal["generate", "embed", "rerank"]
DtypeSetting = Literal["auto", "bfloat16", "float16", "float32"]
ToolFormat = Literal[
    "cohere2", "deepseek_v3", "deepseek_v3_1", "gemma4", "glm4_0414", "glm4_5", "harmony", "hermes", "llama3",
    "minimax_m2", "mistral", "mistral_old", "muse_glimmer", "qwen3_coder", "generic",
]  # fmt: skip

# These keys apply to the whole server. They are under `model:` because TabbyAPI has them there.
SERVER_WIDE_KEYS = ("inline_model_loading", "use_dummy_models", "dummy_model_names", "use_as_default")

# A model's key is its id. The model of `embeddings:` may share an id, so it has a key that no id equals.
EMBEDDING_KEY = "\0embedding"

DEFAULT_IMAGE_TOKENS = 4096
DEFAULT_BATCH_SIZE = 128
DEFAULT_CHUNK_SIZE = 2048
DEFAULT_DRAFT_TOKENS = 4
MAX_DRAFT_TOKENS = 32
_DEFAULT_MTP_TOKENS = 3  # The head is trained for one token ahead, so later drafts are accepted less often.

TASK_NOUNS: Mapping[Task, str] = {
    "generate": "a language model",
    "embed": "an embedding model",
    "rerank": "a reranker",
}

TOOL_FORMAT_NAMES: Mapping[str, str] = {
    **{name: name for name in get_args(ToolFormat)},
    **dict.fromkeys(("qwen", "qwen2_5", "qwen3"), "hermes"),
    **dict.fromkeys(("qwen3_5", "step3_5", "step3_7"), "qwen3_coder"),
    **dict.fromkeys(("gpt_oss", "openai"), "harmony"),
    **dict.fromkeys(("glm4_6", "glm4_7", "glm45", "glm47", "laguna", "poolside_v1"), "glm4_5"),
    "deepseek_v31": "deepseek_v3_1",
    "gemma_4": "gemma4",
}

_DTYPE_SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}


def read_tool_format(value: object) -> object:
    """Maps an alias to the format's canonical name, and leaves other values for validation to reject."""
    if not isinstance(value, str):
        return value
    return TOOL_FORMAT_NAMES.get(re.sub(r"[-.]", "_", value.strip().lower()), value)


class DraftSettings(Settings):
    draft_mode: Annotated[Literal["model", "mtp", "ngram", "disabled"], AnyCase] = Field(
        default="model",
        description="Speculative decoding by a draft `model`, by the model's own `mtp` head, by `ngram` "
        "prompt lookup, or `disabled`.",
    )
    draft_model_dir: Location = Field(
        default=Path("models"), description="The folder that holds draft models."
    )
    draft_model_name: Text | None = Field(
        default=None,
        description="A small model with the same vocabulary, named as in `model_name`. Unset: none.",
    )
    draft_rope_scale: RopeScale = Field(default=None, description="The draft model's `rope_scale`.")
    draft_rope_alpha: Annotated[Factor | None, OrAuto] = Field(
        default=None, description="The draft model's `rope_alpha`."
    )
    draft_cache_mode: CacheMode = Field(default="FP16", description="The draft model's `cache_mode`.")
    draft_num_tokens: Annotated[Annotated[Count, Field(le=MAX_DRAFT_TOKENS)] | None, OrAuto] = Field(
        default=None,
        description=f"Draft tokens proposed per step, up to {MAX_DRAFT_TOKENS}. Unset: "
        f"{DEFAULT_DRAFT_TOKENS}, or {_DEFAULT_MTP_TOKENS} for `mtp`.",
    )
    dynamic_draft: Switch = Field(default=False, description="Draft fewer tokens when acceptance is low.")
    ngram_match_min: Count = Field(default=2, description="Tokens that must match earlier text, for `ngram`.")

    @property
    def uses_model(self) -> bool:
        return self.draft_mode == "model" and self.draft_model_name is not None

    @property
    def num_draft_tokens(self) -> int:
        if self.draft_mode == "mtp":
            return self.draft_num_tokens or _DEFAULT_MTP_TOKENS
        is_on = self.uses_model or self.draft_mode == "ngram"
        return (self.draft_num_tokens or DEFAULT_DRAFT_TOKENS) if is_on else 0


class LoraChoice(Settings):
    name: Text = Field(description="A folder in `lora_dir`.")
    scaling: Scaling = Field(default=1.0, description="Multiplies the adapter's output.")
    active: Switch = Field(default=True, description="Apply it to requests that name no adapter.")


class LoraSettings(Settings):
    lora_dir: Location = Field(default=Path("loras"), description="The folder that holds LoRA adapters.")
    loras: tuple[LoraChoice, ...] = Field(
        default=(),
        description="PEFT LoRA adapters: each a folder's name, or a `name` with a `scaling` (1) and "
        "`active` (true), which applies it to requests that name no adapter.",
    )


class MemorySettings(Settings):
    sysmem_kv_cache: WholeNumber = Field(
        default=0, ge=0, description="MiB of host memory, for each model, that keep evicted KV cache blocks."
    )
    sysmem_recurrent_cache: WholeNumber = Field(
        default=0,
        ge=0,
        description="MiB of host memory, for each model, that keep evicted snapshots of recurrent states.",
    )


class EmbeddingSettings(Settings):
    embedding_model_dir: Location = Field(
        default=Path("models"), description="The folder that holds embedding models."
    )
    embedding_model_name: Text | None = Field(
        default=None, description="A sentence-transformers model, named as in `model_name`. Unset: none."
    )
    embeddings_device: Annotated[EncoderDevice, AnyCase] = Field(
        default="cpu", description="Where it runs: `cpu`, `cuda`, or `auto` for a GPU if there is one."
    )

    def as_model(self) -> "ModelSettings":
        return ModelSettings().model_copy(
            update={
                "model_dir": self.embedding_model_dir,
                "model_name": self.embedding_model_name,
                "encoder_device": self.embeddings_device,
            }
        )


class ModelSettings(Settings):
    model_dir: Location = Field(default=Path("models"), description="The folder that holds model folders.")
    model_name: Text | None = Field(
        default=None,
        description="A folder or GGUF file in `model_dir`, an absolute path, or a Hugging Face id to "
        "download. `REPO:Q4_K_M` is one GGUF quantization.",
    )
    id: Text | None = Field(
        default=None, description="The name that clients use. Unset: the last part of `model_name`."
    )
    aliases: Names = Field(default=(), description="Other names that clients may use.")

    gpus: Devices = Field(
        default=None, description="The devices that the model may use, by number or UUID. Unset: all."
    )
    gpu_split: Annotated[tuple[Gibibytes, ...], NumberList] = Field(
        default=(),
        description="A limit in GiB for each visible device, covering weights, KV cache and overhead. 0 or "
        "a missing entry excludes the device.",
    )
    autosplit_reserve: Annotated[tuple[Mebibytes, ...], NumberList] = Field(
        default=(),
        description="MiB to leave free on each visible device. A negative entry excludes the device.",
    )
    gpu_memory_utilization: Annotated[Fraction | None, OrAuto] = Field(
        default=None, description="The fraction of each device's memory that the model may use, such as 0.9."
    )
    gpu_strategy: Annotated[GpuStrategy, AnyCase] = Field(
        default="auto",
        description="How to use several devices: `auto`, `replicas` (data parallel), `tensor` (tensor "
        "parallel), `layers` (pipeline parallel) or `compact` (fewest devices).",
    )
    tensor_parallel_size: Annotated[Count | None, OrAuto] = Field(
        default=None, description="Devices that each layer is split across. Unset: the planner chooses."
    )
    pipeline_parallel_size: Annotated[Count | None, OrAuto] = Field(
        default=None, description="Pipeline stages in each replica. Unset: the planner chooses."
    )
    replicas: Annotated[Count | None, OrAuto] = Field(
        default=None, description="Data-parallel copies of the model. Unset: the planner chooses."
    )
    optimize_for: Annotated[Objective, AnyCase] = Field(
        default="throughput", description="The goal of `gpu_strategy: auto`: `throughput` or `latency`."
    )

    expert_offload: Switch = Field(
        default=False,
        description="If the model does not fit its devices, keep experts and look-up tables in host memory.",
    )
    cpu_moe_offload_layers: WholeNumber = Field(
        default=0, ge=0, description="Keep the experts of this many layers in host memory, from the first."
    )

    dtype: DtypeSetting = Field(
        default="auto",
        description="The dtype of weights and KV cache: `auto`, `bfloat16`, `float16` or `float32`.",
    )
    quantization: Annotated[Quantization, AnyCase] = Field(
        default="none", description="Quantize the layers' weights while loading: `fp8`, `int8` or `int4`."
    )
    fp8_activations: Annotated[Switch | None, OrAuto] = Field(
        default=None,
        description="Quantize the inputs of FP8 weights too, and multiply in FP8. `false` keeps them in "
        "`dtype`. Unset: on if the GPU has FP8 arithmetic.",
    )
    cache_mode: CacheMode = Field(
        default="FP16",
        description="The KV cache's format: `FP16` (unquantized, in `dtype`), `FP8`, `Q8` or `Q4`. `Q6` "
        "and key and value bits such as `8,4` round up.",
    )
    max_seq_len: TokenLimit = Field(
        default=None,
        description="The context length, prompt plus output. Unset: the model's own, lowered to fit.",
    )
    cache_size: TokenLimit = Field(
        default=None,
        description="KV cache tokens per replica, shared by its requests. Unset: the planner chooses.",
    )
    max_batch_size: Annotated[Count | None, OrAuto] = Field(
        default=None,
        description="Sequences that one replica runs at once. The rest wait. Unset: "
        f"{DEFAULT_BATCH_SIZE}, lowered to fit for a model with recurrent layers.",
    )
    chunk_size: Annotated[Count | None, OrAuto] = Field(
        default=None,
        description=f"Tokens per step in chunked prefill. Unset: {DEFAULT_CHUNK_SIZE}, or twice that for "
        "a model with experts on GPUs that have 64 GiB each and room to spare.",
    )

    vision: Switch = Field(
        default=False, description="Load the model's image encoder, so that it reads images."
    )
    max_image_tokens: Annotated[Count | None, OrAuto] = Field(
        default=None,
        description="The most tokens that one image may take. A larger image is scaled down. Unset: "
        f"{DEFAULT_IMAGE_TOKENS}, lowered to fit.",
    )

    rope_scaling: dict[str, Any] = Field(
        default={}, description="Replaces the `rope_scaling` of the model's config.json, with the same keys."
    )
    rope_scale: RopeScale = Field(
        default=None,
        description="Linear RoPE scaling, in place of the model's own linear factor. 1 is unset.",
    )
    rope_alpha: Annotated[Factor | None, OrAuto] = Field(
        default=None, description="NTK scaling of RoPE. Unset: as much as `max_seq_len` needs."
    )
    override_base_seq_len: TokenLimit = Field(
        default=None, description="The model's own context length, where its config.json has it wrong."
    )
    num_experts_per_token: TokenLimit = Field(
        default=None, description="Experts that each token is routed to. Unset: as the model was trained."
    )

    prompt_template: Annotated[Text | None, OrAuto] = Field(
        default=None,
        description="A chat template by name, from `templates/` beside the config. Unset: the model's own.",
    )
    template_vars_default: dict[str, Any] = Field(
        default={}, description="Variables for the chat template. A request may replace them."
    )
    template_vars_force: dict[str, Any] = Field(
        default={}, description="Variables for the chat template that replace the request's."
    )
    parse_control_tokens: Switch = Field(
        default=False,
        description="Read text such as `<|im_end|>` in chat messages as the control token. "
        "Off: it stays text.",
    )

    tool_format: Annotated[ToolFormat | None, BeforeValidator(read_tool_format), OrAuto] = Field(
        default=None,
        description="The model's tool call format, such as `hermes`, `qwen3_coder`, `glm4_5` or `generic`. "
        "Unset: detected from its chat template.",
    )
    reasoning: Annotated[Switch | None, OrAuto] = Field(
        default=None,
        description="Move reasoning into `reasoning_content`. Unset: on for the families that reason.",
    )
    reasoning_start_token: Marker | None = Field(
        default=None,
        description="The text that opens reasoning. Unset: that of the model's family, or `<think>`.",
    )
    reasoning_end_token: Marker | None = Field(
        default=None,
        description="The text that closes reasoning. Unset: that of the model's family, or `</think>`.",
    )
    start_in_reasoning: Annotated[Literal["auto", "always", "never"], AnyCase] = Field(
        default="auto", description="Whether a reply begins inside reasoning: `auto`, `always` or `never`."
    )
    tool_calls_in_reasoning: Switch = Field(default=True, description="Parse tool calls in reasoning too.")
    reasoning_budget_tokens: TokenBudget = Field(
        default=None, description="Tokens after which reasoning is closed. Unset or negative: no limit."
    )
    reasoning_budget_message: ExactText = Field(
        default="", description="Text that is appended to reasoning when its budget runs out."
    )
    use_cfg: Switch = Field(
        default=False, description="Plan KV cache for classifier-free guidance, which runs two sequences."
    )
    encoder_device: Annotated[EncoderDevice, AnyCase] = Field(
        default="auto",
        description="Where an embedding model or reranker runs: `cpu`, `cuda`, or `auto` for a GPU if "
        "there is one.",
    )

    draft_model: DraftSettings = DraftSettings()
    lora: LoraSettings = LoraSettings()
    memory: MemorySettings = MemorySettings()

    load: Annotated[LoadTime, AnyCase] = Field(
        default="startup", description="When to load: at `startup`, or `on_demand` at its first request."
    )
    idle_unload_s: Annotated[Annotated[Seconds, Field(gt=0)] | None, OrAuto] = Field(
        default=None,
        description="Idle seconds after which the model is unloaded until its next request. Unset: never.",
    )

    inline_model_loading: Switch = Field(
        default=False, description="A request with the admin key loads the folder that its `model` names."
    )
    use_dummy_models: Switch = Field(
        default=False, description="List `dummy_model_names` as models, for clients that require them."
    )
    dummy_model_names: Names = Field(
        default=("gpt-3.5-turbo",), description="Aliases for whichever model is loaded."
    )
    use_as_default: Names = Field(
        default=(),
        description="Name `draft_model_name` or `loras` to give them to every model that an admin loads. "
        "All other keys are inherited anyway.",
    )

    @property
    def served_id(self) -> str:
        """The name that clients use. It is empty only for settings that name no model."""
        return self.id or PurePosixPath(self.model_name or "").name

    @property
    def batch_limit(self) -> int:
        """The planner lowers max_batch_size from this only if it is unset, and only for a recurrent model."""
        return self.max_batch_size or DEFAULT_BATCH_SIZE

    @field_validator("dtype", mode="before")
    @classmethod
    def _read_dtype(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        spelling = value.strip().lower()
        return _DTYPE_SPELLINGS.get(spelling, spelling)

    @field_validator("rope_scaling")
    @classmethod
    def _check_rope_scaling(cls, given: dict[str, Any]) -> dict[str, Any]:
        check_rope_keys(given)
        return given

    @field_validator("gpu_split")
    @classmethod
    def _check_gpu_split(cls, ceilings_gib: tuple[float, ...]) -> tuple[float, ...]:
        if ceilings_gib and not any(ceilings_gib):
            raise ValueError("this excludes every device; entries are GiB, and device numbers go in gpus")
        return ceilings_gib
