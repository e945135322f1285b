"""Drafts, adapters, guidance and the embedding model in a plan. `plan_on` checks their bytes."""

import pytest
from msgspec.structs import replace

from loaders.devices.description import describe_machine
from loaders.devices.device import GIB, MIB
from loaders.planner.explain.report import draw_plan, plan_json
from loaders.planner.legacy import fit_together, make_plan, plan_turns
from loaders.planner.plan import HOST_INDEX
from tests.support.planning import cpus, embedding, layout, model, placed, plan_on, with_adapters, with_draft


def drafted(shape, **settings):
    return with_draft(model(shape, **settings), model("3B").spec)


def standing(one, plan):
    return replace(one, standing=plan.models[0])


def words(plan):
    return " ".join(draw_plan(plan).split())


@pytest.mark.parametrize("strategy", ["tensor", "layers"])
def test_the_leader_takes_less_of_the_model_to_make_room_for_the_draft(strategy):
    plan = plan_on("2x24", drafted("13B", gpu_strategy=strategy))
    (replica,) = plan.models[0].replicas
    assert plan.models[0].limits.draft_tokens == 4
    assert all(entry.budget_bytes - entry.planned_bytes < GIB for entry in plan.devices)
    draft = plan_json(plan)["models"][0]["draft"]
    assert draft["devices"] == [replica.leader_rank]
    assert draft["cache_bytes_per_token"] == 2 * 28 * 8 * 128 * 2
    assert "guesses up to 4 tokens a step. It takes 5.98 GiB of the weights" in words(plan)


def test_a_pipeline_is_turned_round_if_only_its_first_card_holds_the_draft():
    one = drafted("13B", gpu_strategy="layers", pipeline_parallel_size=2, max_seq_len=4096)
    assert layout(placed("32,8", one)) == [[1, 0]]


def test_graphs_are_counted_for_guesses_for_the_draft_and_for_adapters():
    def overhead(one):
        return placed("80", one).replicas[0].shards[0].overhead_bytes

    bare = model("8B", max_batch_size=1, max_seq_len=4096)
    ngrams = with_draft(bare, None, draft_mode="ngram")
    assert overhead(bare) < overhead(ngrams) < overhead(with_draft(bare, model("3B").spec)) - 14 * MIB
    scratch = 3 * (2048 + 1) * 48 * 2
    assert overhead(with_adapters(bare, 16)) - overhead(bare) == 32 * MIB + scratch


def test_adapters_are_shown():
    plan = plan_on("24", with_adapters(model("8B"), 5, 6, chosen=lambda name: "q_proj" in name))
    described = plan_json(plan)["models"][0]
    assert described["adapter_bytes"] == 32 * 16 * ((4096 + 6144) * 2 + 8)
    assert described["adapters"][1] == {"name": "lora1", "scaling": 1.0, "active": True, "rank": 6}
    assert "The adapters lora0 and lora1 take 10 MiB" in words(plan)


def test_a_standing_model_pays_for_adapters_with_cache_and_gets_it_back():
    bare = model("7B", gpu_strategy="tensor")
    before = plan_on("2x12", bare)
    loaded = plan_on("2x12", standing(with_adapters(bare, 64), before))
    assert loaded.models[0].replicas[0].cache_tokens < before.models[0].replicas[0].cache_tokens
    assert plan_on("2x12", standing(bare, loaded)).models[0].replicas == before.models[0].replicas


def test_a_standing_model_with_no_room_for_adapters_says_so():
    bare = model("7B")
    problems = plan_on("2x20", standing(with_adapters(bare, 1024), plan_on("2x20", bare))).problems
    assert "short on devices 0 and 1: as it is laid out now, it has no room for these adapters" in problems[0]
    assert "It fits if you unload the model first, and load it with the change." in problems
    assert "It fits if you remove the adapters in loras." in problems


def test_guidance_takes_cache_for_two_contexts_unless_cache_size_is_set():
    alone = {"max_batch_size": 1, "use_cfg": True}
    for machine in ("24", cpus(64, virtual=False)):
        assert placed(machine, model("7B", **alone)).replicas[0].cache_tokens == 8192
    fixed = placed("24", model("7B", cache_size=4096, **alone))
    assert (fixed.limits.max_seq_len, fixed.replicas[0].cache_tokens) == (4096, 4096)
    assert any("guidance cannot reach full length" in note for note in fixed.notes)


@pytest.mark.parametrize(
    ("one", "vectors", "step"),
    [
        (drafted("7B"), None, "set draft_mode: disabled"),
        (model("7B", max_seq_len=4096, use_cfg=True), None, "set use_cfg: false"),
        (with_adapters(model("7B"), 1024), None, "remove the adapters in loras"),
        (model("7B"), embedding(4, "cuda"), "set embeddings_device: cpu"),
        (model("7B"), embedding(4, "auto"), "remove embedding_model_name"),
        (model("7B"), embedding(40, "auto"), "set embeddings_device: cpu"),
    ],
)
def test_dropping_them_is_a_remedy(one, vectors, step):
    assert f"It fits if you {step}." in plan_on("17", one, embedding=vectors).problems
    assert f"It fits if you {step}." not in plan_on("2", one, embedding=vectors).problems


def test_on_the_host_the_embedding_model_costs_the_gpus_nothing():
    for machine in ("24", cpus(40)):
        plan, bare = (
            plan_on(machine, model("7B"), embedding=embedding(2, "cpu")),
            plan_on(machine, model("7B")),
        )
        assert (plan.embedding.device.index, plan.models, plan.devices) == (
            HOST_INDEX,
            bare.models,
            bare.devices,
        )
        assert plan_json(plan)["embedding"]["device"] is None
        assert "vectors: embeddings, 2.00 GiB on the host" in words(plan)


def test_without_a_gpu_auto_shares_the_cpu_and_cuda_is_a_problem():
    host = cpus(8, virtual=False)
    assert plan_on(host, embedding=embedding(2, "auto")).devices[0].planned_bytes == 2 * GIB
    problems = plan_on(host, model("tiny"), embedding=embedding(2, "cuda")).problems
    assert "no GPU is visible" in problems[0]
    assert problems[1] == "It fits if you set embeddings_device: cpu."


def test_the_embedding_model_takes_the_roomiest_gpu_unless_it_stands_on_another():
    vectors = embedding(2, "auto")
    first = plan_on("24,20", embedding=vectors).embedding
    assert first.device.index == 0
    large, small = describe_machine("24,20")
    busier = [replace(large, free_bytes=10 * GIB), small]
    assert make_plan([], busier, vectors).embedding.device.index == 1
    assert make_plan([], busier, vectors, first).embedding.device.index == 0


def test_the_embedding_model_steps_aside_for_a_model_that_needs_the_roomiest_gpu():
    vectors, pinned = embedding(2, "cuda"), model("8B", gpus=(1,), max_seq_len=50_000)
    plan = plan_on("2x24", pinned, embedding=vectors)
    assert (plan.fits, plan.embedding.device.index) == (True, 0)

    filling = model("8B", gpus=(1,))
    before = plan_on("2x24", filling)
    after = plan_on("2x24", standing(filling, before), embedding=vectors)
    assert (after.models[0].replicas, after.embedding.device.index) == (before.models[0].replicas, 0)


def test_a_standing_embedding_model_must_fit_a_virtual_gpu_that_was_made_smaller():
    vectors = embedding(2, "cuda")
    before = plan_on(cpus(4), embedding=vectors).embedding
    assert "vectors is 1.00 GiB short" in make_plan([], cpus(1), vectors, before).problems[0]


def test_a_standing_cache_shrinks_once_for_the_embedding_model():
    one, vectors, (card,) = model("7B"), embedding(1, "cuda"), describe_machine("24")
    before = plan_on("24", one)
    after = plan_on("24", standing(one, before), embedding=vectors)
    assert layout(after.models[0]) == [[0]]
    assert after.models[0].replicas[0].cache_tokens == before.models[0].replicas[0].cache_tokens - 2048
    fuller = [replace(card, free_bytes=card.free_bytes - 64 * MIB)]
    assert make_plan([standing(one, after)], fuller, vectors, after.embedding).models == after.models
    squeezed = plan_on("24", standing(one, before), embedding=embedding(9, "cuda"))
    assert "no room for the embedding model" in squeezed.problems[0]


def test_on_demand_models_take_turns_beside_the_embedding_model():
    models, devices = [model("3B", id=name, load="on_demand") for name in "ab"], describe_machine("20")
    assert fit_together(models, devices)
    turns = plan_turns(models, devices, embedding(8, "cuda"))
    assert [(turn.fits, turn.embedding.id) for turn in turns] == [(True, "vectors")] * 2
