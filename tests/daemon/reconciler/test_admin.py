"""What the status page needs of the admin calls, and what a second model may take from the first."""

import shutil

import pytest

from backends.errors import RefusedChangeError
from endpoints.generation.control import StalePreviewError
from tests.support.embeddings import make_encoder

A = {"model_name": "a"}
TWO_SHORT_GIB = 0.125  # holds two tiny models only if both have a short context


def test_a_preview_names_what_it_stops_and_its_load_is_refused_once_that_may_differ(make_rig):
    rig = make_rig([1], [A])

    async def scenario():
        await rig.start_up
        restart = await rig.admin.plan(A | {"chunk_size": 32}, keep_others=True)
        assert (restart.unloads, restart.restarts) == ((), ("a",))
        preview = await rig.admin.plan({"model_name": "b"}, keep_others=False)
        assert (preview.unloads, preview.restarts) == (("a",), ())

        await rig.load("c")
        with pytest.raises(StalePreviewError):
            await rig.load("b", keep_others=False, if_revision=preview.revision)
        assert rig.states() == {"a": "ready", "c": "ready"} and not rig.admin.failed_loads
        preview = await rig.admin.plan({"model_name": "b"}, keep_others=False)
        assert preview.unloads == ("a", "c")
        await rig.load("b", keep_others=False, if_revision=preview.revision)

    rig.run(scenario)


@pytest.mark.parametrize("is_encoder", [False, True])
def test_a_preview_reports_truncated_and_missing_weights(make_rig, is_encoder):
    rig = make_rig([1], [A])
    folder = rig.model_dir / "cut"
    folder = make_encoder(folder) if is_encoder else shutil.copytree(rig.model_dir / "b", folder)
    (weights,) = folder.glob("*.safetensors")

    async def scenario():
        await rig.start_up
        weights.write_bytes(weights.read_bytes()[:-1000])
        with pytest.raises(RefusedChangeError, match="truncated"):
            await rig.admin.plan({"model_name": "cut"}, keep_others=True)
        weights.unlink()
        with pytest.raises(
            RefusedChangeError, match="no weights" if is_encoder else "safetensors: No such file"
        ):
            await rig.admin.plan({"model_name": "cut"}, keep_others=True)

    rig.run(scenario)


def test_a_failed_load_keeps_its_reason_until_that_id_loads(make_rig):
    rig = make_rig([1], [A])

    async def scenario():
        await rig.start_up
        with pytest.raises(RefusedChangeError):
            await rig.load("broken", id="new")
        assert "not finite" in rig.admin.failed_loads["new"] and rig.registry.ready
        await rig.save(models=[A, {"model_name": "b", "id": "new"}])
        assert not rig.admin.failed_loads

    rig.run(scenario)


def test_one_setting_of_a_loaded_model_changes_and_the_rest_stay(make_rig):
    rig = make_rig([1], [A])

    async def scenario():
        await rig.start_up
        await rig.load("b", id="mine", max_seq_len=128)
        await rig.admin.switch_template("mine", "alpaca")
        await rig.load("mine", keep_settings=True, max_batch_size=2)
        model = rig.registry.current("mine")
        assert (model.max_seq_len, model.plan.limits.max_batch_size) == (128, 2)
        assert model.text.template.name == "alpaca"
        assert [entry.loaded_by_call for entry in rig.registry.entries()] == [False, True]

    rig.run(scenario)


def test_a_device_with_no_running_model_shows_what_a_load_would_get(make_rig):
    rig = make_rig([1], [A | {"load": "on_demand", "gpu_split": [0.5]}])

    async def scenario():
        await rig.start_up
        assert [device.budget_bytes for device in rig.registry.devices] == [2**29]

    rig.run(scenario)


def footprint(rig, name):
    model = rig.registry.current(name)
    return model.max_seq_len, [(own.device_indices, own.cache_tokens) for own in model.plan.replicas]


def unlimited_rig(make_rig, memory_gib, models):
    """The planner chooses each context, and the KV cache takes what is left."""
    rig = make_rig(memory_gib, models)
    rig.write(model={"model_dir": rig.model_dir, "max_batch_size": 4})
    return rig


@pytest.mark.parametrize("memory_gib", [[0.14], [0.1, 0.1]], ids=["its cache shrinks", "it loses a replica"])
def test_a_model_keeps_its_context_beside_a_second_and_gets_its_room_back(make_rig, memory_gib):
    rig = unlimited_rig(make_rig, memory_gib, [A])

    async def scenario():
        await rig.start_up
        context, replicas = footprint(rig, "a")
        await rig.load("b", max_seq_len=256)
        assert footprint(rig, "a")[0] == context and footprint(rig, "a")[1] != replicas
        await rig.admin.unload("b", skip_queue=False)
        assert footprint(rig, "a") == (context, replicas)
        assert await rig.generate("a") == ord("a")

    rig.run(scenario)


@pytest.mark.parametrize("way", ["load", "save", "save on demand"])
def test_a_second_model_that_needs_the_firsts_context_is_refused(make_rig, way):
    rig = unlimited_rig(make_rig, [TWO_SHORT_GIB], [A])
    second = {"model_name": "b", "load": "on_demand" if way == "save on demand" else "startup"}

    async def scenario():
        await rig.start_up
        before = footprint(rig, "a")
        with pytest.raises(RefusedChangeError, match="max_seq_len"):
            await (rig.load("b") if way == "load" else rig.save(models=[A, second]))
        assert footprint(rig, "a") == before and rig.launcher.num_started == 1

    rig.run(scenario)


def test_a_start_up_model_leaves_room_for_an_on_demand_one(make_rig):
    rig = unlimited_rig(make_rig, [TWO_SHORT_GIB], [A, {"model_name": "b", "load": "on_demand"}])

    async def scenario():
        await rig.start_up
        context, _ = footprint(rig, "a")
        assert await rig.generate("b") == ord("b")
        assert footprint(rig, "a")[0] == context and rig.launcher.num_started == 2

    rig.run(scenario)
