"""How a model's settings change its spec, as the plan reports it."""

import pytest
from msgspec.structs import replace
from pydantic import ValidationError

from loaders.checkpoint.config_file import parse_model_spec
from loaders.errors import GpuloomError
from loaders.settings.model import ModelSettings
from loaders.settings.overrides import apply_overrides
from tests.support.families import SIZES
from tests.support.planning import model, model_of, placed, plan_on, remedy_steps


@pytest.mark.parametrize(
    ("mode", "cache_format", "noted"),
    [
        ("fp8", "FP8", False),
        ("Q6", "Q8", True),
        ("8, 8", "Q8", False),
        ("5,3", "Q8", True),
        ([2, 4], "Q4", True),
    ],
)
def test_cache_modes_round_up_with_a_note(mode, cache_format, noted):
    plan = placed("24", model("3B", cache_mode=mode, max_seq_len=4096))
    assert plan.spec.cache_format == cache_format
    assert any(f"rounded up to {cache_format}" in note for note in plan.notes) == noted


@pytest.mark.parametrize(("mode", "gain"), [("FP8", 1.85), ("Q8", 1.85), ("Q4", 3.3)])
def test_smaller_modes_hold_more_tokens(mode, gain):
    def tokens(cache_mode):
        return placed("24", model("8B", cache_mode=cache_mode, max_seq_len=8192)).replicas[0].cache_tokens

    assert tokens(mode) >= gain * tokens("FP16")


@pytest.mark.parametrize(
    ("shape", "settings", "note"),
    [
        ("7B", {"max_seq_len": 8192}, "rope_alpha is 2.62978"),
        ("7B", {"rope_scale": 2}, "divides every position by 2"),
        ("7B", {"num_experts_per_token": 2}, "has no experts"),
        ("8x7B", {"num_experts_per_token": 3}, "goes to 3 experts"),
    ],
)
def test_every_override_is_noted_in_the_plan(shape, settings, note):
    assert any(note in text for text in placed("1x141", model(shape, **settings)).notes)


def test_yarn_and_the_base_length_set_the_default_context():
    assert placed("80", model("7B", rope_scaling={"type": "yarn", "factor": 4})).limits.max_seq_len == 16384
    assert placed("80", model("7B", override_base_seq_len=2048)).limits.max_seq_len == 2048


@pytest.mark.parametrize(("model_type", "own_factor"), [("ministral3", 16), ("gpt_oss", 32)])
def test_a_larger_yarn_factor_changes_nothing_else(model_type, own_factor):
    spec = parse_model_spec(SIZES | {"model_type": model_type})
    extended, _ = apply_overrides(spec, ModelSettings(rope_scaling={"rope_type": "yarn", "factor": 64}))
    assert extended.rope.factor == 64
    assert replace(extended.rope, factor=own_factor) == spec.rope


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"type": "spiral"}, "Known: default, linear, dynamic"),
        ({"type": "yarn", "facter": 2}, "facter is not one of its keys"),
        ({"factor": 2}, "add a rope_type"),
        ({"type": "yarn", "factor": -1}, "factor"),
    ],
)
def test_a_wrong_rope_scaling_is_refused_before_a_model_is_read(given, reason):
    with pytest.raises(ValidationError, match=reason):
        ModelSettings(rope_scaling=given)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"num_experts_per_token": 9}, "has 8 experts"),
        ({"rope_scaling": {"type": "linear"}}, "needs a factor"),
    ],
)
def test_settings_that_this_model_cannot_follow_are_refused(settings, reason):
    with pytest.raises(GpuloomError, match=reason):
        plan_on("1x141", model("8x7B", **settings))


@pytest.mark.parametrize(
    ("machine", "shape", "settings", "remedy"),
    [
        ("24", "13B", {}, "set quantization: int8"),
        ("2xA10G", "8x7B", {}, "set quantization: int4"),
        ("24", "8B", {"max_seq_len": 100_000}, "set cache_mode: Q8"),
        ("22", "8B", {"max_seq_len": 131_072}, "set cache_mode: Q4"),
    ],
)
def test_the_mildest_quantization_that_fits_is_offered(machine, shape, settings, remedy):
    assert remedy in remedy_steps(plan_on(machine, model(shape, **settings)).problems)


@pytest.mark.parametrize(
    ("model_type", "dtype"), [("gemma2", "bfloat16"), ("gemma3_text", "bfloat16"), ("llama", "float16")]
)
def test_a_family_that_overflows_float16_uses_it_only_when_asked(model_type, dtype):
    spec = parse_model_spec(SIZES | {"model_type": model_type, "torch_dtype": "float16"})
    assert placed("80", model_of(spec)).dtype == dtype
    forced = placed("80", model_of(spec, dtype="float16"))
    assert any("overflow float16" in note for note in forced.notes) == (dtype != "float16")


def test_rope_settings_get_a_note_in_a_model_without_rope():
    spec = parse_model_spec(SIZES | {"model_type": "nemotron_h"})
    assert apply_overrides(spec, ModelSettings(max_seq_len=2048)) == (spec, ())
    notes = ("rope_scale cannot apply, as this model has no RoPE.",)
    assert apply_overrides(spec, ModelSettings(rope_scale=2)) == (spec, notes)


def test_num_experts_per_token_is_limited_to_the_experts_of_the_top_groups():
    spec = parse_model_spec(SIZES | {"model_type": "glm4_moe", "n_group": 8, "topk_group": 2})
    assert apply_overrides(spec, ModelSettings(num_experts_per_token=32))[0].moe.top_k == 32
    with pytest.raises(GpuloomError, match="has 32 experts in a token's groups"):
        apply_overrides(spec, ModelSettings(num_experts_per_token=33))
