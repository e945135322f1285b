import re

from msgspec.structs import replace

from loaders.devices.description import describe_machine
from loaders.devices.device import GIB
from loaders.planner.explain.report import draw_plan
from loaders.planner.explain.report_json import model_plan_json, plan_json
from tests.support.planning import model, plan_on


def test_each_bar_is_drawn_to_its_cards_scale():
    first, second = describe_machine("40,40")
    plan = plan_on([replace(first, free_bytes=30 * GIB), second], model("7B", gpus=[0], cache_size=16384))
    used, untouched = re.findall(r"\[(.{40})\]", draw_plan(plan))
    assert re.fullmatch(r"#{13}={8}\+*\.+x{10}", used)
    assert untouched == "." * 40


def test_the_drawing_gives_the_cache_in_tokens_and_requests_and_each_shards_ranges():
    plan = plan_on("2x24", model("13B", gpu_strategy="tensor", cache_size=13000))
    drawing = draw_plan(plan)
    assert "13B: tensor, float16, max_seq_len 4,096" in drawing
    assert plan.models[0].reason in drawing
    assert "cache for 13,008 tokens, or 3 full-length requests" in drawing
    assert re.search(r"1 +0-39 +20-39 +20-39 +6912-13823 +12.12 GiB", drawing)
    assert "Note: cache_size is rounded up" in drawing


def test_pools_and_further_axes_are_drawn_and_exported():
    hybrid = plan_on("8xH100", model("qwen-35B-A3B", gpu_strategy="tensor", max_batch_size=16))
    assert re.search(r"7 +0-39 +14-15 +1 +14-15 +224-255 +0-511 ", draw_plan(hybrid))
    (served,) = plan_json(hybrid)["models"]
    assert f"keep {served['state_slots']} states, for 16 sequences" in draw_plan(hybrid)
    shard = served["replicas"][0]["shards"][7]
    assert (shard["linear_heads"], shard["experts"], shard["window_bytes"]) == ([14, 16], [224, 256], 0)
    assert shard["state_bytes"] == served["state_slots"] * 30 * (4 * 128 * 128 * 4 + 3 * 1024 * 2)

    windowed = plan_on("H100", model("gemma-31B"))
    (served,) = plan_json(windowed)["models"]
    assert f"Sliding-window layers keep {served['window_tokens']:,} tokens" in draw_plan(windowed)
    (shard,) = served["replicas"][0]["shards"]
    assert (shard["kv_heads"], shard["linear_heads"], shard["experts"]) == ([0, 4], None, None)
    assert shard["window_bytes"] == served["window_tokens"] * 800 * 1024
    token_bytes = 80 * 1024 + 4  # with the token's id
    assert shard["cache_bytes"] - shard["window_bytes"] == served["replicas"][0]["cache_tokens"] * token_bytes


def test_problems_are_drawn_and_exported():
    plan = plan_on("24", model("13B"))
    assert re.search(r"Does not fit\n  - 13B is .* short", draw_plan(plan))
    exported = plan_json(plan)
    assert (exported["fits"], exported["models"], exported["problems"]) == (False, [], list(plan.problems))


def test_json_has_the_documented_fields():
    plan = plan_on("2xA10G", model("7B", gpu_strategy="layers", cache_size=8192))
    exported = plan_json(plan)
    assert exported["models"] == [model_plan_json(plan.models[0])]
    (served,) = exported["models"]
    assert (served["id"], served["strategy"], served["max_seq_len"]) == ("7B", "layers", 4096)
    assert served["reason"] == plan.models[0].reason
    (replica,) = served["replicas"]
    assert replica["cache_tokens"] == 8192
    assert [shard["layers"] for shard in replica["shards"]] == [[0, 16], [16, 32]]
    for device, shard in zip(exported["devices"], replica["shards"], strict=True):
        assert (device["index"], device["name"]) == (shard["device"], "A10G")
        assert shard["cache_bytes"] == 2 * GIB + (4 * 8192 if shard["layers"][1] == 32 else 0)
        planned_bytes = shard["weights_bytes"] + shard["cache_bytes"] + shard["overhead_bytes"]
        assert planned_bytes == device["planned_bytes"] < device["budget_bytes"]
