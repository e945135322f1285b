"""Draft, adapter, embedding, tool and reasoning keys: a value that a release has accepted always loads."""

import json

import pytest

from daemon.config.effective import effective_yaml

WHOLE_NUMBERS = ["0", "-1", "-7", "1", "33", "1e5", "2,000", "2147483647"]
FACTORS = ["0", "-1", "1.0", "1e-30", "1e30", "Auto"]
SWITCHES = ["Yes", "0"]
ANYTHING = [
    *("x", " ", "auto", "0", "true", "a\nb", "a\0b", "\u200b", "\u201cx\u201d", "~nobody-has-this/x", "a,,a"),
    *([], [None], [[]], ["", " "], ["a", "a/"], {}, {"name": ["a"]}, {"a": "0.5"}),
    [{"name": None, "scaling": "1.0"}, {"name": "a", "scaling": ".nan", "active": [], "rank": {}}],
]
ACCEPTED = {
    "draft_model.draft_mode": ["Model", "disabled", "MTP", "ngram"],
    "draft_model.draft_cache_mode": ["q6", "8,4", ["8", "4"]],
    "draft_model.dynamic_draft": SWITCHES,
    "embeddings.embeddings_device": ["CPU", "auto", "cuda"],
    "model.start_in_reasoning": ["Auto", "always", "never"],
    **dict.fromkeys(("draft_model.draft_rope_scale", "draft_model.draft_rope_alpha"), FACTORS),
    **dict.fromkeys(("model.reasoning", "model.tool_calls_in_reasoning", "model.use_cfg"), SWITCHES),
    **dict.fromkeys(
        ("draft_model.draft_num_tokens", "draft_model.ngram_match_min", "model.reasoning_budget_tokens"),
        WHOLE_NUMBERS,
    ),
    **dict.fromkeys(
        (
            *(f"draft_model.draft_{key}" for key in ("model_dir", "model_name", "gpu_split")),
            *("lora.lora_dir", "lora.loras", "model.tool_format", "model.use_as_default"),
            *(f"embeddings.embedding_model_{key}" for key in ("dir", "name")),
            *(f"network.reasoning_{key}" for key in ("parser", "start_token", "end_token")),
            *(f"model.reasoning_{key}" for key in ("start_token", "end_token", "budget_message")),
        ),
        ANYTHING,
    ),
}


def files_with(dotted, value):
    section, _, key = dotted.partition(".")
    yield {"model": {"model_name": "a"}} | {
        section: {key: value} | ({"model_name": "a"} if section == "model" else {})
    }
    nested = {"model": {key: value}, "draft_model": {"draft": {key: value}}, "lora": {"lora": {key: value}}}
    if section in nested:
        yield {"models": [{"model_name": "a", **nested[section]}]}


@pytest.mark.parametrize("dotted", ACCEPTED)
def test_what_was_accepted_loads_and_survives_a_round_trip(load, dotted):
    for value in ACCEPTED[dotted]:
        for file in files_with(dotted, value):
            config = load(json.dumps(file)).config
        assert load(effective_yaml(config)).config == config, value


@pytest.mark.parametrize(
    ("key", "written", "meant", "warning"),
    [
        ("draft_num_tokens", 0, None, "draft_mode: disabled"),
        ("draft_num_tokens", 100, 32, "lowered to the limit of 32"),
        ("ngram_match_min", -1, 2, "write 1 or more"),
        ("draft_rope_scale", 0, None, "above 0"),
        ("draft_model_name", "[a, b]", None, "one piece of text"),
    ],
)
def test_odd_draft_values(load, key, written, meant, warning):
    loaded = load(f"draft_model: {{{key}: {written}}}")
    assert getattr(loaded.config.model.draft_model, key) == meant
    assert [f"line 1: draft_model.{key}: " in text and warning in text for text in loaded.warnings] == [True]


@pytest.mark.parametrize(
    ("written", "meant", "warnings"),
    [
        ("a", [("a", 1, True)], []),
        ("a, b c", [("a", 1, True), ("b c", 1, True)], []),
        ("{name: a, scaling: 50%}", [("a", 0.5, True)], []),
        ("[a, {name: b, scaling: -2, active: no}]", [("a", 1, True), ("b", -2, False)], []),
        ("[{name: a, scaling: }]", [("a", 1, True)], []),
        ("[~, {scaling: 1.0}, a]", [("a", 1, True)], ["entry 1 is ignored", "entry 2 is ignored"]),
        ("[{name: a, scaling: 2}, a/]", [("a", 2, True)], ["an earlier entry has the same name"]),
        ("[{name: a, scale: 2, scaling: big}]", [("a", 1, True)], ["scale is ignored", "scaling is ignored"]),
        (f"[{'~, ' * 500}]", [], ["is ignored"] * 10 + ["490 further"]),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_lists_of_adapters(load, written, meant, warnings):
    loaded = load(f"model: {{model_name: m}}\nlora:\n  loras: {written}")
    assert [(lora.name, lora.scaling, lora.active) for lora in loaded.config.model.lora.loras] == meant
    assert all(part in warning for part, warning in zip(warnings, loaded.warnings, strict=True))


def test_a_tool_format_that_is_unknown_is_detected_and_not_inherited(load):
    loaded = load("model: {tool_format: Qwen2.5}\nmodels: [{model_name: a, tool_format: kimi_k2}]")
    assert (loaded.config.model.tool_format, loaded.config.models[0].tool_format) == ("hermes", None)
    (warning,) = loaded.warnings
    assert "models[0].tool_format: no such format, so it is detected" in warning


def test_image_networks_are_named_if_no_image_is_fetched(load):
    config = "network: {allowed_image_networks: [10.1.0.0/16]}"
    (warning,) = load(config).warnings
    assert "network.allowed_image_networks: ignored, as fetch_image_urls is off" in warning
    assert not load(config, GPULOOM_NETWORK_FETCH_IMAGE_URLS="true").warnings


def test_reasoning_keys_under_network_yield_to_those_of_the_model(load):
    loaded = load("""
        network: {reasoning_parser: true, reasoning_start_token: "[THINK]", reasoning_end_token: old}
        model: {reasoning_end_token: "[/THINK]"}
    """)
    model = loaded.config.model
    assert (model.reasoning, model.reasoning_start_token) == (True, "[THINK]")
    assert model.reasoning_end_token == "[/THINK]"
    (warning,) = loaded.warnings
    assert "network.reasoning_end_token: ignored, as model.reasoning_end_token takes its place" in warning


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("draft_model: {draft_cache_mode: Q5}", "draft_model.draft_cache_mode is Q5: write FP16"),
        ("model: {draft: {draft_num_tokens: few}}", "model.draft.draft_num_tokens is few: write a whole"),
        ("draft_model: {draft_mode: eagle}", "write model, mtp, ngram or disabled"),
        ("embeddings: {embeddings_device: gpu}", "write cpu, auto or cuda"),
        ("model: {loras: [a]}", "this key belongs in the lora section"),
    ],
)
def test_values_that_never_meant_anything_are_errors(errors, text, message):
    (error,) = errors(text)
    assert message in error
