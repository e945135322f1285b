import pytest
from pydantic import ValidationError

from loaders.settings.hardware import HardwareSettings
from loaders.settings.model import ModelSettings

UUID = "GPU-8f6e3c1a-0b2d-4c5e-9f7a-1d2c3b4a5e6f"


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("gpu_split", "20, 22.5", (20, 22.5)),
        ("gpu_split", "20,22.5,", (20, 22.5)),
        ("gpu_split", "20 GiB 22.5 GiB", (20, 22.5)),
        ("gpu_split", "22GiB", (22,)),
        ("gpu_split", 22, (22,)),
        ("gpu_split", ["22 gb", "512MiB", 0], (22, 0.5, 0)),
        ("gpu_split", "Auto", ()),
        ("autosplit_reserve", "96, 1GiB, -1", (96, 1024, -1)),
        ("autosplit_reserve", "0,512", (0, 512)),
        ("gpus", "0", (0,)),
        ("gpus", 0, (0,)),
        ("gpus", "2, cuda:0", (2, 0)),
        ("gpus", f"1 {UUID}", (1, UUID)),
        ("gpus", [UUID.upper()], (UUID,)),
        ("gpus", "ALL", None),
        ("gpu_memory_utilization", "95%", 0.95),
        ("gpu_memory_utilization", ".9", 0.9),
        ("gpu_strategy", "Replicas", "replicas"),
        ("optimize_for", " LATENCY ", "latency"),
        ("dtype", "BF16", "bfloat16"),
        ("dtype", "Float32", "float32"),
        ("cache_size", "1e5", 100_000),
        ("cache_size", "32,768", 32768),
        ("cache_size", "32_768", 32768),
        ("cache_size", "4096.0", 4096),
        ("max_batch_size", "010", 10),
        ("max_seq_len", "-1", None),
        ("max_seq_len", 0, None),
        ("replicas", "auto", None),
        ("aliases", "a, b c", ("a", "b c")),
        ("tool_format", "Qwen3", "hermes"),
        ("tool_format", "step3.5", "qwen3_coder"),
        ("tool_format", "mistral-old", "mistral_old"),
        ("tool_format", "auto", None),
        ("reasoning_budget_tokens", "-5", None),
        ("reasoning_budget_tokens", "0", 0),
        ("reasoning_budget_tokens", "1,024", 1024),
        ("reasoning_start_token", "<|channel>thought\n", "<|channel>thought\n"),
        ("reasoning_budget_message", "\nTime to answer. ", "\nTime to answer. "),
    ],
)
def test_values_as_people_write_them(key, written, meant):
    assert getattr(ModelSettings(**{key: written}), key) == meant


@pytest.mark.parametrize(
    ("key", "written", "remedy"),
    [
        ("gpu_split", "20,5; 22,5", "decimals with a point"),
        ("gpu_split", "20,5, 22,5", "decimals with a point"),
        ("gpu_split", "20,,22", "size in GiB"),
        ("gpu_split", [float("nan")], "size in GiB"),
        ("gpu_split", "1e999", "size in GiB"),
        ("gpu_split", "50%", "size in GiB"),
        ("gpu_split", [0, 0], "excludes every device"),
        ("autosplit_reserve", "1,024", "one number or two"),
        ("gpus", [0, "cuda:0"], "each device once"),
        ("gpus", [], "at least one"),
        ("gpus", "-1", "device number"),
        ("gpus", "0-3", "device number"),
        ("gpu_memory_utilization", "90", "0.9 or 90%"),
        ("gpu_memory_utilization", ".nan", "0.9 or 90%"),
        ("max_seq_len", "8k", "digits alone"),
        ("max_seq_len", "8.000", "write 8000"),
        ("max_seq_len", "-2", "greater than or equal to 1"),
        ("max_seq_len", "9" * 30, "past the limit"),
        ("max_batch_size", True, "whole number"),
        ("max_batch_size", "1.5", "whole number"),
        ("model_name", "a\nb", "U+000A"),
        ("model_name", "\u201cllama\u201d", "typographic quotes"),
    ],
)
def test_wrong_and_ambiguous_values_are_refused(key, written, remedy):
    with pytest.raises(ValidationError) as refusal:
        ModelSettings(**{key: written})
    assert remedy in refusal.value.errors()[0]["msg"]


@pytest.mark.parametrize("name", ["llama", "org/llama", "/models/llama/"])
def test_served_id_is_the_last_part_of_the_name(name):
    assert ModelSettings(model_name=name).served_id == "llama"
    assert ModelSettings(model_name=name, id="chat").served_id == "chat"


def test_hardware_takes_units():
    hardware = HardwareSettings(
        virtual_gpus=[{"device": "CUDA:1", "memory_gib": "512MiB"}], load_timeout_s="5min"
    )
    assert hardware.virtual_gpus[0].model_dump() == {"device": "cuda:1", "memory_gib": 0.5}
    assert hardware.load_timeout_s == 300
