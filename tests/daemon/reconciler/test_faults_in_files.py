"""A folder that is not there yet, an error in a side file, and what a reload says that it changed."""

import logging
import shutil

import pytest

from backends.errors import ModelUnavailableError, RefusedChangeError
from loaders.errors import GpuloomError
from tests.support.embeddings import make_encoder

A, B = {"model_name": "a"}, {"model_name": "b"}


def absent(source, folder):
    pass


def a_dangling_link(source, folder):
    folder.symlink_to(folder.with_name("elsewhere"))


def empty(source, folder):
    folder.mkdir()


def half_copied(source, folder):
    (weights,) = shutil.copytree(source, folder).glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1000])


@pytest.mark.parametrize("retry", ["request", "reload"])
@pytest.mark.parametrize(
    ("begin", "load"),
    [(absent, "on_demand"), *((begin, "startup") for begin in (absent, a_dangling_link, empty, half_copied))],
)
def test_the_others_serve_until_a_folder_arrives(make_rig, begin, load, retry):
    rig = make_rig([1], [A, {"model_name": "late", "load": load}])
    begin(source := rig.model_dir / "b", folder := rig.model_dir / "late")

    async def scenario():
        await rig.start_up
        assert rig.registry.ready and rig.states() == {"a": "ready", "late": "failed"}
        with pytest.raises(ModelUnavailableError, match="models/late"):
            await rig.generate("late")
        (warning,) = (await rig.save(models=[A | {"aliases": ["chat"]}, rig.config["models"][1]])).warnings
        assert "models/late" in warning and await rig.generate("chat") == ord("a")

        shutil.copytree(source, folder.resolve(), dirs_exist_ok=True)
        if retry == "reload":
            await rig.save()
            assert rig.states()["late"] == ("ready" if load == "startup" else "unloaded")
        await rig.generate("late")
        assert rig.states()["late"] == "ready" and not rig.admin.config_status.warnings
        assert not rig.admin.failed_loads

    rig.run(scenario)


def test_an_embedding_request_finds_a_folder_that_has_arrived(make_rig):
    rig = make_rig([1], [A, {"model_name": "late"}])

    async def scenario():
        await rig.start_up
        make_encoder(rig.model_dir / "late")
        await rig.registry.wait_for_tasks("late")
        assert (await rig.registry.find_encoder("late", "embed")).id == "late"

    rig.run(scenario)


def test_a_missing_folder_may_be_added_but_takes_no_running_models_place(make_rig):
    rig = make_rig([1], [A, B])

    async def scenario():
        await rig.start_up
        for typo in ({"model_name": "bb"}, {"model_name": "bb", "id": "b"}):
            with pytest.raises(RefusedChangeError, match="There is no model folder"):
                await rig.save(models=[A, typo])
        await rig.save(models=[A, B, {"model_name": "late"}])
        (rig.model_dir / "b").unlink()
        await rig.save(logging={"log_prompt": True})
        assert rig.states() == {"a": "ready", "b": "ready", "late": "failed"}

    rig.run(scenario)


@pytest.mark.parametrize("names", ["x", "xy"])
def test_a_start_up_with_none_of_its_folders_is_refused(make_rig, names):
    rig = make_rig([1], [{"model_name": name} for name in names])
    with pytest.raises(GpuloomError, match="There is no model folder"):
        rig.run(lambda: rig.start_up)


@pytest.mark.parametrize(
    ("path", "name", "good", "bad"),
    [
        (
            "api_tokens.yml",
            "api_tokens.yml",
            "api_key: one\nadmin_key: two\n",
            "api_key: [one\nadmin_key: two\n",
        ),
        ("sampler_overrides/own.yml", "sampler_overrides", "top_k: {override: 3}", "top_k: {override: many}"),
        ("templates/own.jinja", "templates/own.jinja", "{{ messages }}", "{% if"),
    ],
)
def test_a_side_files_error_shows_until_it_is_mended(make_rig, path, name, good, bad):
    later = B | {"load": "on_demand", "prompt_template": "own"}
    rig = make_rig(
        [1], [A, later], sampling={"override_preset": "own"} if name == "sampler_overrides" else {}
    )
    (file := rig.home / path).parent.mkdir(exist_ok=True)
    file.write_text(good)

    async def scenario():
        await rig.start_up
        assert rig.admin.config_status.file_errors == {}
        file.write_text(bad)
        errors = (await rig.admin.reload()).file_errors
        assert list(errors) == [name] and file.stem in errors[name]
        assert rig.admin.config_status.file_errors == errors
        file.write_text(good)
        rig.context_updater.reread([file])
        assert rig.admin.config_status.file_errors == {}

    rig.run(scenario)


def test_a_reload_logs_what_it_changed_and_no_secret(make_rig, caplog):
    rig = make_rig([1], [A, B])
    (keys_file := rig.home / "api_tokens.yml").write_text("api_key: {ann: secret1}\nadmin_key: secret2\n")
    caplog.set_level(logging.INFO)

    async def scenario():
        await rig.start_up
        await rig.save()
        assert "The config changes" not in caplog.text
        keys_file.write_text("api_key: {bo: secret3}\nadmin_key: secret4\n")
        edited = A | {"aliases": ["chat"], "template_vars_default": {"password": "secret5"}}
        shared = rig.config["model"] | {"chunk_size": 64}
        await rig.save(model=shared, models=[edited, {"model_name": "c"}], logging={"log_prompt": True})

    rig.run(scenario)
    (changes,) = (message for message in caplog.messages if message.startswith("The config changes"))
    assert [line.strip() for line in changes.splitlines()[1:]] == [
        "logging.log_prompt: false -> true",
        "model.chunk_size: 2048 -> 64",
        'models: "b" is removed',
        'models["a"].aliases: [] -> ["chat"]',
        'models["a"].template_vars_default: changed',
        'models: "c" is added',
    ]
    assert "added 1 key of bo, revoked 1 key of ann, replaced the admin key." in caplog.text
    assert not any(f"secret{number}" in caplog.text for number in range(1, 6))
