"""Models whose layers keep a sliding window or a recurrent state, and their MTP heads."""

import pytest
from msgspec.structs import replace

from loaders.devices.device import GIB
from loaders.errors import GpuloomError
from loaders.models.families import spec_from_config
from loaders.planner.memory import cache_bytes
from loaders.planner.plan import blocks_for
from tests.support.planning import cpus, model, model_of, placed, plan_on, with_adapters, with_draft

GEMMA_3_27B = spec_from_config(
    {
        "model_type": "gemma3_text",
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_hidden_layers": 62,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "head_dim": 128,
        "sliding_window": 1024,
    }
)
MTP = {"draft_mode": "mtp"}


def qwen_int4(**settings):
    return model("qwen-27B", quantization="int4", **settings)


@pytest.mark.parametrize(
    ("machine", "shape", "quantization", "context", "sequences"),
    [
        ("1x3090", "qwen-27B", "int4", 32768, 4),
        ("22.5", "qwen-27B", "int4", 32768, 4),
        ("H100", "qwen-27B", "none", 131072, 64),
        ("H100", "qwen-35B-A3B", "none", 131072, 64),
        ("H100", "gemma-31B", "none", 65536, 12),
        ("1x3090", "gemma-26B-A4B", "int4", 65536, 12),
        ("1x3090", "oss-20B", "none", 131072, 128),
        ("H100", "oss-120B", "none", 131072, 128),
    ],
)
def test_todays_models_get_a_long_context_and_a_batch(machine, shape, quantization, context, sequences):
    plan = placed(machine, model(shape, quantization=quantization))
    limits = plan.limits
    assert limits.max_seq_len >= context
    assert limits.max_batch_size >= sequences
    if plan.spec.has_state:
        assert limits.state_slots >= limits.max_batch_size + 4
    else:
        assert limits.window_tokens >= sequences * plan.spec.sliding_window + limits.chunk_size


def test_gemma_4_in_int4_holds_131072_tokens_on_two_3090s():
    plan = placed("2x3090", model("gemma-31B", quantization="int4", max_seq_len=131072))
    assert plan.limits.max_seq_len == 131072


@pytest.mark.parametrize(("chunk_size", "cache_gib"), [(2048, 11.23), (256, 10.84)])
def test_gemma_3_needs_a_sixth_of_the_cache_that_whole_contexts_would(chunk_size, cache_gib):
    """The full layers take 10 GiB and one window 0.4. The rest is for a step, or for a second window."""
    main = model_of(GEMMA_3_27B, max_seq_len=131072, max_batch_size=1, chunk_size=chunk_size)
    (shard,) = placed("H100", main).replicas[0].shards
    budget_gib = (shard.weights_bytes + shard.overhead_bytes) / GIB + cache_gib + 0.01
    plan = placed(
        "H100", replace(main, settings=main.settings.model_copy(update={"gpu_split": (budget_gib,)}))
    )
    assert plan.replicas[0].shards[0].cache_bytes / GIB == pytest.approx(cache_gib, abs=0.01)
    whole = replace(plan.limits, window_tokens=0)
    assert cache_bytes(plan.spec, shard.shard, plan.dtype, whole, blocks_for(131072)) == 62 * GIB + 4 * 131072


@pytest.mark.parametrize("settings", [{"max_seq_len": 1024}, {"cache_size": 8192}])
def test_there_is_no_window_pool_where_it_would_save_nothing(settings):
    assert placed("H100", model("gemma-31B", **settings)).limits.window_tokens == 0


def test_a_model_with_only_sliding_layers_spends_its_memory_on_windows():
    main = model("8B", max_seq_len=32768)
    layer = main.spec.layers[0]
    sliding = replace(layer, mixer=replace(layer.mixer, sliding_window=4096))
    whole, windowed = (
        placed("24", main),
        placed("24", replace(main, spec=main.spec.map_layers(lambda _: sliding))),
    )
    assert windowed.limits.window_tokens == pytest.approx(whole.replicas[0].cache_tokens, abs=64)
    assert 7 <= windowed.replicas[0].cache_tokens / whole.replicas[0].cache_tokens <= 9


def test_setting_the_context_or_the_batch_trades_one_for_the_other():
    unset = placed("1x3090", qwen_int4()).limits
    shorter = placed("1x3090", qwen_int4(max_seq_len=8192)).limits
    wider = placed("1x3090", qwen_int4(max_batch_size=24)).limits
    assert shorter.max_batch_size > 2 * unset.max_batch_size
    assert (wider.max_batch_size, 8192 < wider.max_seq_len < unset.max_seq_len) == (24, True)


def test_a_set_context_may_take_all_but_one_sequences_memory():
    longest = placed("1x3090", qwen_int4(max_seq_len=81408)).limits
    assert (longest.max_batch_size, longest.state_slots) == (1, 4)


def test_a_set_batch_whose_states_do_not_fit_is_refused_with_a_remedy():
    shortage, remedy, *_ = plan_on("1x3090", qwen_int4(max_batch_size=128)).problems
    assert "and 130 recurrent states" in shortage
    assert remedy.startswith("It fits if you remove max_batch_size.")


def test_spare_memory_keeps_snapshots_for_idle_conversations():
    assert placed("H100", model("qwen-27B", max_batch_size=4)).limits.state_slots >= 4 + 2 * 32


def test_states_stay_modest_on_the_host():
    plan = placed(cpus(512, virtual=False), model("qwen-27B"))
    assert (plan.limits.max_batch_size, plan.limits.state_slots) == (4, 8)


def test_a_stage_may_have_no_kv_cache():
    main = model("qwen-27B", gpu_strategy="layers")
    plan = placed("4xH100", replace(main, spec=replace(main.spec, layers=main.spec.layers[:4])))
    *recurrent, attention = plan.replicas[0].shards
    state_bytes = 48 * 128 * 128 * 4 + 3 * 10240 * 2
    assert [shard.cache_bytes for shard in recurrent] == [plan.limits.state_slots * state_bytes] * 3
    assert attention.cache_bytes == plan.replicas[0].cache_tokens * (4096 + 4)


def test_a_running_model_keeps_its_pools_and_gives_up_only_kv_cache():
    main = model("oss-20B")
    before = plan_on("1x3090", main)
    (old,), (new,) = before.models, plan_on("1x3090", with_adapters(main, 64), running=before).models
    assert new.limits == old.limits
    assert new.replicas[0].cache_tokens < old.replicas[0].cache_tokens


def test_pools_leave_another_model_its_share_and_the_plan_stays_as_it_is():
    models = qwen_int4(max_seq_len=8192), model("3B", max_seq_len=8192)
    plan = plan_on("48", *models)
    hybrid, plain = (own.replicas[0].cache_tokens for own in plan.models)
    assert plain == hybrid >= 2048 * plan.models[0].limits.max_batch_size > 32768
    again = plan_on("48", *models, running=plan)
    assert [own.replicas for own in again.models] == [own.replicas for own in plan.models]


def test_a_drafts_sliding_layers_keep_the_whole_context():
    main = model("8B", max_seq_len=8192, cache_size=8192)
    plain, drafted = (placed("H200", own) for own in (main, with_draft(main, GEMMA_3_27B)))
    extra_bytes = drafted.replicas[0].shards[0].cache_bytes - plain.replicas[0].shards[0].cache_bytes
    assert (extra_bytes, drafted.limits.window_tokens) == (8192 * 496 * 1024, 0)


def test_a_recurrent_draft_model_is_refused():
    with pytest.raises(GpuloomError, match=r"recurrent layers.* draft_mode: mtp or ngram"):
        plan_on("H200", with_draft(model("qwen-27B"), model("qwen-35B-A3B").spec))


def test_the_mtp_head_takes_a_layer_of_cache_on_the_last_stage_and_slots_for_its_drafts():
    settings = {"gpu_strategy": "layers", "cache_size": 8192, "max_batch_size": 4}
    plain, drafted = (
        placed("2xH100", model("qwen-27B", **settings, **own)) for own in ({}, {"draft_model": MTP})
    )
    assert drafted.limits.draft_tokens == 3
    assert drafted.limits.state_slots >= plain.limits.state_slots + 3
    for rank, extra_bytes in enumerate([0, 8192 * 4096 + drafted.limits.state_slots * 5120 * 2]):
        shard = drafted.replicas[0].shards[rank]
        without = cache_bytes(plain.spec, shard.shard, plain.dtype, drafted.limits, blocks_for(8192))
        assert shard.cache_bytes == without + extra_bytes


@pytest.mark.parametrize(
    ("main", "cause", "warns"),
    [
        (lambda: qwen_int4(max_seq_len=69632, draft_model=MTP), "its MTP head does not fit", True),
        (lambda: model("8B", draft_model=MTP), "it has no MTP head", False),  # Resolving it has warned.
    ],
)
def test_a_model_runs_without_an_mtp_head_that_it_cannot_have(main, cause, warns):
    plan = plan_on("1x3090", main())
    (planned,) = plan.models
    assert (planned.spec.mtp, planned.limits.draft_tokens) == (None, 0)
    assert sum(cause in note for note in planned.notes) == 1
    assert any(cause in warning for warning in planned.warnings) == warns
    assert plan_on("1x3090", main(), running=plan).models == plan.models


def test_an_mtp_head_alone_does_not_lower_the_batch():
    planned = placed("1x3090", model("glm-flash", quantization="int4", draft_model=MTP))
    assert planned.spec.mtp and planned.limits.max_batch_size == 128 < planned.limits.state_slots


@pytest.mark.parametrize(
    ("gpus", "shape", "settings", "chunk_size"),
    [
        ("1xH100", "oss-20B", {}, 4096),
        ("1xH100", "glm-flash", {}, 4096),
        ("1xH100", "oss-20B", {"chunk_size": 2048}, 2048),
        ("1xH100", "glm-flash", {"gpu_split": [60]}, 2048),  # Its context takes all that the weights leave.
        ("1xH100", "qwen-27B", {}, 2048),
        ("1x3090", "oss-20B", {}, 2048),
    ],
)
def test_an_unset_chunk_size_is_doubled_for_experts_on_a_large_gpu(gpus, shape, settings, chunk_size):
    limits, usual = (
        placed(gpus, model(shape, **settings | more)).limits for more in ({}, {"chunk_size": 2048})
    )
    assert (limits.chunk_size, limits.max_seq_len) == (chunk_size, usual.max_seq_len)
