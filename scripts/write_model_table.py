"""Write the table of architectures in docs/models.md from the families' code and `ROWS`.

python -m scripts.write_model_table
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from loaders.models.families import FAMILIES
from loaders.models.families.llama import LlamaConfig

MANUAL = Path(__file__).resolve().parent.parent / "docs" / "models.md"
HEADER = "| `model_type` | Models | MTP head | Run with random weights on | Run with real weights |\n"
HEADER += "|---|---|---|---|---|\n"


class Row(NamedTuple):
    """What the code cannot know. The tests run every family with random weights on a CPU."""

    models: str
    on_gpu: bool = True  # In bfloat16 on an H100, it was as near to float32 as transformers is.
    real_weights: str = "No"


# A row for each of `FAMILIES`, in the table's order.
ROWS: Mapping[str, Row] = {
    "qwen4_text": Row("Qwen4"),
    "qwen4_moe_text": Row("Qwen4 with experts"),
    "qwen4_exp_text": Row("Qwen3.8-Flash-Next"),
    "qwen3_5_text": Row("Qwen3.5, 3.6 and 3.8-27B"),
    "qwen3_5_moe_text": Row("Qwen3.5 and 3.6 with experts"),
    "qwen3_next": Row("Qwen3-Next, Qwen3-Coder-Next"),
    "gemma4_text": Row("Gemma 4 31B, 26B-A4B, E4B and E2B"),
    "gemma4_unified_text": Row("Gemma 4 12B"),
    "muse_glimmer_text": Row("Muse Glimmer 30B"),
    "gpt_oss": Row("gpt-oss-20b and 120b"),
    "nemotron_h": Row("Nemotron 3.5 Lightning, 3 Nano and 3 Super, Nano 2, Nemotron-H"),
    "laguna": Row("Laguna XS and S"),
    "glm4_moe": Row("GLM-4.5, 4.5-Air, 4.6 and 4.7"),
    "glm4_moe_lite": Row("GLM-4.7-Flash"),
    "deepseek_v3": Row("DeepSeek-V3, V3.1 and R1"),
    "mistral4": Row("Mistral Small 4"),
    "minimax_m2": Row("MiniMax-M2 to M2.7"),
    "ministral3": Row("Ministral 3, Devstral 2"),
    "mistral": Row("Mistral 7B and Nemo; in a `mistral3`, Mistral Small 3.1 and 3.2 and Devstral"),
    "mixtral": Row("Mixtral"),
    "llama": Row(
        "Llama 2 and 3, Vicuna, SmolLM2; in an `idefics3`, SmolVLM", real_weights="SmolLM2, SmolVLM"
    ),
    "smollm3": Row("SmolLM3"),
    "qwen3_vl_text": Row("Qwen3-VL"),
    "qwen3_vl_moe_text": Row("Qwen3-VL with experts"),
    "qwen2_5_vl_text": Row("Qwen2.5-VL"),
    "qwen3": Row("Qwen3"),
    "qwen3_moe": Row("Qwen3-MoE"),
    "qwen2": Row("Qwen2 and 2.5"),
    "qwen2_moe": Row("Qwen1.5-MoE, Qwen2-57B-A14B"),
    "glm4": Row("GLM-4-0414, GLM-Z1"),
    "cohere2": Row("Command R7B, Command A"),
    "cohere": Row("Command R and R+"),
    "gemma3_text": Row("Gemma 3"),
    "gemma2": Row("Gemma 2"),
    "phi3": Row("Phi-3, and later models of that type"),
}


def _line(model_type: str, row: Row) -> str:
    config = FAMILIES[model_type]
    names = ", ".join(f"`{name}`" for name in (config.family.multimodal_type, model_type) if name)
    has_mtp = config.mtp_layer is not LlamaConfig.mtp_layer
    cells = (
        names,
        row.models,
        "Yes" if has_mtp else "",
        "CPU, H100" if row.on_gpu else "CPU",
        row.real_weights,
    )
    return f"| {' | '.join(cells)} |\n"


def with_model_table(manual: str) -> str:
    start = manual.index(HEADER) + len(HEADER)
    table = "".join(_line(model_type, row) for model_type, row in ROWS.items())
    return manual[:start] + table + re.sub(r"\A(\|.*\n)*", "", manual[start:])


if __name__ == "__main__":
    MANUAL.write_text(with_model_table(MANUAL.read_text(encoding="utf-8")), encoding="utf-8")
