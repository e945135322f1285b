"""The fields of a load request."""

import random

import pytest

from backends.errors import RefusedChangeError
from daemon.config.keys import KNOWN_KEYS
from daemon.config.model_overrides import resolve_load_request

CONFIG = """
model:
  model_name: llama
  id: main
  aliases: [chat]
  gpu_split: [20, 22.5]
  max_seq_len: 4096
  tensor_parallel: true
  force_enable_thinking: true
models:
  - {model_name: qwen, id: long, aliases: [big], max_seq_len: 32768}
  - {model_name: qwen, id: short}
  - {model_name: owner/hub-model, dtype: float16}
  - {model_name: /elsewhere/absolute}
"""


@pytest.fixture
def loaded(load, tmp_path):
    for name in ("models/llama", "models/other", "models/team/nested", "models/~root", "outside"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "config.json").touch()
    (tmp_path / "models/linked").symlink_to(tmp_path / "outside")
    return load(CONFIG)


@pytest.fixture
def resolve(loaded):
    return lambda model_name="other", **fields: resolve_load_request(
        loaded, {"model_name": model_name, **fields}
    )


@pytest.mark.parametrize("name", ["llama", "llama/", "main", "chat"])
def test_a_model_of_the_config_keeps_its_settings_under_any_of_its_names(loaded, resolve, name):
    assert resolve(name) == (loaded.config.model, ())


def test_entries_keep_their_settings_and_need_not_be_in_model_dir(loaded, resolve):
    names = ["big", "short", "owner/hub-model", "/elsewhere/absolute"]
    assert tuple(resolve(name)[0] for name in names) == loaded.config.models


def test_a_shared_model_name_needs_an_id(resolve):
    with pytest.raises(RefusedChangeError, match="name one of long, short"):
        resolve("qwen")
    assert resolve("qwen", id="long")[0].max_seq_len == 32768


def test_another_folder_takes_the_model_section_without_its_names(resolve):
    settings, warnings = resolve(max_seq_len=512)
    assert (settings.served_id, settings.aliases, warnings) == ("other", (), ())
    assert (settings.gpu_split, settings.gpu_strategy, settings.max_seq_len) == ((20, 22.5), "tensor", 512)


def test_a_second_id_does_not_take_the_aliases(resolve):
    settings, _ = resolve("main", id="copy")
    assert (settings.model_name, settings.id, settings.aliases) == ("llama", "copy", ())


def test_shorthands_and_auto_reset_the_configs_values(resolve):
    settings, warnings = resolve(
        tensor_parallel=False, force_enable_thinking=False, gpu_split="auto", max_seq_len="auto"
    )
    assert (settings.gpu_strategy, settings.gpu_split, settings.max_seq_len) == ("auto", (), None)
    assert settings.template_vars_force == {}
    assert warnings == ("the request: tensor_parallel: false turns off the config's tensor parallelism",)
    assert resolve(gpu_strategy="layers")[0].gpu_strategy == "layers"
    assert resolve(force_enable_thinking=True)[0].template_vars_force == {"enable_thinking": True}


def test_an_old_clients_empty_form_changes_nothing(loaded):
    form = {"name": "llama", "max_seq_len": 0, "cache_size": None, "gpu_split": [], "gpu_split_auto": True}
    form |= {
        "rope_scale": 1,
        "cache_mode": "FP16",
        "prompt_template": "",
        "draft": {"draft_model_name": None},
    }
    settings, warnings = resolve_load_request(loaded, form)
    assert settings == loaded.config.model
    assert sorted(warnings) == [
        f"the request: {key}: left empty, so the config's value applies"
        for key in ("gpu_split", "max_seq_len")
    ]


def test_fields_without_effect_are_named(resolve):
    _, warnings = resolve(low_mem=True, max_seq_length=8, draft={"draft_gpu_split": [4]}, **{"a\nb": 1})
    text = "\n".join(warnings)
    assert len(text.splitlines()) == 4
    assert "low_mem: this TabbyAPI key is ignored" in text
    assert "draft.draft_gpu_split: this TabbyAPI key is ignored" in text
    assert "did you mean max_seq_len?" in text


@pytest.mark.parametrize("name", ["linked", "team/nested", "~root"])
def test_links_and_subfolders_of_model_dir_work(resolve, name):
    assert resolve(name)[0].model_name == name


@pytest.mark.parametrize(
    "name",
    ["../outside", "linked/../outside", "{root}/outside", ".", "~", "other\0", "owner/new", "x" * 5000],
)
def test_a_name_stays_inside_model_dir(resolve, tmp_path, name):
    with pytest.raises(RefusedChangeError, match="the request: model_name is "):
        resolve(name.format(root=tmp_path))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_name": None}, "model_name: this field is required.* holds: linked, llama, other"),
        ({"model_dir": "/"}, "only the config can change this"),
        ({"inline_model_loading": True}, "only the config can change this"),
        ({"dummy_model_names": ["x"]}, "only the config can change this"),
        ({"max_batch_size": -3}, "max_batch_size is -3: write 1 or more"),
        ({"quantization": "int3"}, "write none, fp8, int8 or int4"),
        ({"replicas": 3}, "needs 3 devices"),
        ({"draft": "name"}, "send an object"),
        ({"template_vars_default": {"a": "x" * 300_000}}, "limit of 256 KiB"),
        (dict.fromkeys(map(str, range(300)), 1), "limit of 200"),
    ],
)
def test_bad_fields_are_refused_by_name(resolve, fields, message):
    with pytest.raises(RefusedChangeError, match=message):
        resolve(**fields)


def test_the_settings_that_check_prints_can_be_sent_back(loaded):
    for settings in loaded.config.served_models:
        assert resolve_load_request(loaded, settings.model_dump(mode="json"))[0] == settings


def test_any_json_value_gives_settings_or_a_refusal(resolve):
    keys = [key.removeprefix("model.") for key in KNOWN_KEYS if key.startswith("model.")]
    inner_keys = [key.split(".") for key in KNOWN_KEYS if key.startswith(("draft_model.", "lora."))]
    values = [
        True,
        False,
        0,
        -1,
        2,
        1e300,
        10**30,
        "",
        " ",
        "auto",
        "x",
        [],
        [0],
        [[]],
        [None],
        {},
        {"a": [1]},
    ]
    rng = random.Random(0)
    accepted = 0
    for _ in range(1500):
        fields = {key: rng.choice(values) for key in rng.sample([*keys, "name", "draft", "lora"], 2)}
        if rng.random() < 0.3:
            part, key = rng.choice(inner_keys)
            fields = {part: {key: rng.choice([*values, [{"name": rng.choice(values)}]])}}
        try:
            settings, _ = resolve(**fields)
        except RefusedChangeError:
            continue
        accepted += 1
        assert settings.model_name == "other"
    assert 100 < accepted < 1400
