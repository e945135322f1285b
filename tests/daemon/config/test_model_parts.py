"""`draft_model`, `lora` and `embeddings`, from every source."""

import pytest

from backends.errors import RefusedChangeError
from daemon.config.effective import effective_config
from daemon.config.load import load_config
from daemon.config.model_overrides import apply_tabby_config, resolve_load_request

PARTS = "draft_model: {draft_model_name: small, draft_num_tokens: 6}\nlora: {loras: [pirate]}\n"
ONE_MODEL = f"{PARTS}model: {{model_name: a}}\n"
BOTH, NEITHER = ("small", ["pirate"]), (None, [])


def _draft_and_adapters(settings):
    return settings.draft_model.draft_model_name, [choice.name for choice in settings.lora.loras]


def _served(loaded):
    return [_draft_and_adapters(settings) for settings in loaded.config.served_models]


@pytest.fixture(autouse=True)
def _folders(tmp_path):
    for name in ("models/other", "models/tiny", "loras/sql", "outside"):
        (tmp_path / name).mkdir(parents=True)


def test_every_layout_gives_the_same_and_prints_under_the_current_names(load):
    today = load(ONE_MODEL)
    assert (_served(today), today.warnings) == ([BOTH], ())
    nested = "model:\n  model_name: a\n" + "".join(f"  {line}\n" for line in PARTS.splitlines())
    for layout in (nested, nested.replace("draft_model:", "draft:"), f"model_name: a\n{PARTS}"):
        assert load(layout) == today
    printed = effective_config(today.config)
    assert printed["draft_model"]["draft_num_tokens"] == 6
    assert printed["lora"]["loras"] == [{"name": "pirate", "scaling": 1.0, "active": True}]
    assert not {"draft_model", "lora"} & set(printed["model"])


def test_folders_start_at_the_file_and_those_of_variables_at_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "outside/config.yml"
    file.write_text("embeddings: {embeddings_model_dir: e}\nmodels: [{model_name: a}]")
    config = load_config(file, {}, {"GPULOOM_LORA_LORA_DIR": "mine"}).config
    assert config.embeddings.embedding_model_dir == tmp_path / "outside/e"
    assert config.models[0].draft_model.draft_model_dir == tmp_path / "outside/models"
    assert config.models[0].lora.lora_dir == tmp_path / "mine"


def test_variables_and_flags(load):
    loaded = load(
        ONE_MODEL,
        {"draft_model.draft_num_tokens": 2},
        TABBY_DRAFT_MODEL_DRAFT_NUM_TOKENS="3",
        TABBY_EMBEDDINGS_EMBEDDINGS_DEVICE="CUDA",
        GPULOOM_LORA_LORAS="[{name: x, scaling: 0.5}, y]",
    )
    model = loaded.config.model
    assert (model.draft_model.num_draft_tokens, loaded.config.embeddings.embeddings_device) == (2, "cuda")
    assert [(choice.name, choice.scaling) for choice in model.lora.loras] == [("x", 0.5), ("y", 1)]
    assert _served(load(ONE_MODEL, GPULOOM_LORA_LORAS="[]")) == [("small", [])]


def test_entries_inherit_all_but_the_names(load):
    loaded = load(ONE_MODEL + "models: [{model_name: b}, {model_name: c, draft: {draft_model_name: tiny}}]")
    assert (_served(loaded), loaded.warnings) == ([BOTH, NEITHER, ("tiny", [])], ())
    assert [model.draft_model.num_draft_tokens for model in loaded.config.models] == [0, 6]


@pytest.mark.parametrize(
    ("models", "flag", "served", "warned"),
    [
        ("models: [{model_name: a}]", None, [BOTH], []),
        ("models: [{model_name: a, lora: {loras: []}}]", None, [("small", [])], ["loras"]),
        ("models: [{model_name: a}, {model_name: b}]", None, [NEITHER] * 2, ["draft_model_name", "loras"]),
        ("models: [{model_name: a}, {model_name: b}]", "b", [BOTH], []),
        ("model: {model_name: a}", "b", [BOTH], []),
        ("model: {model_name: a}\nmodels: [{model_name: b}]", "a", [BOTH], []),
        ("model: {model_name: a}\nmodels: [{model_name: b}]", "b", [NEITHER], ["draft_model_name", "loras"]),
        ("", "b", [BOTH], []),
        ("", None, [], ["draft_model_name", "loras"]),
        ("model: {use_as_default: [loras]}", None, [], ["draft_model_name"]),
    ],
)
def test_the_top_level_names_belong_to_one_model(load, models, flag, served, warned):
    loaded = load(PARTS + models, {"model.model_name": flag})
    assert _served(loaded) == served
    unused = [warning for warning in loaded.warnings if "applies to no model" in warning]
    assert [warning.split(": ")[1].partition(".")[2] for warning in unused] == warned


def test_a_variable_gives_the_chosen_model_its_draft(load):
    variables = {"TABBY_MODEL_MODEL_NAME": "b", "TABBY_DRAFT_MODEL_DRAFT_MODEL_NAME": "tiny"}
    models = "models: [{model_name: b, draft_model: {draft_cache_mode: Q8}}]"
    assert _served(load(ONE_MODEL + models, **variables)) == [("tiny", [])]


def test_a_draft_that_the_mode_leaves_unused_is_named(load):
    (warning,) = load(ONE_MODEL, GPULOOM_DRAFT_MODEL_DRAFT_MODE="ngram").warnings
    assert "draft_model.draft_model_name: ignored, as draft_mode" in warning


@pytest.mark.parametrize(
    ("defaults", "other"),
    [("[max_seq_len]", NEITHER), ("[loras]", (None, ["pirate"])), ("draft_model_name, loras", BOTH)],
)
def test_a_load_of_another_model_takes_the_names_only_by_use_as_default(load, defaults, other):
    loaded = load(f"{PARTS}model:\n  model_name: a\n  use_as_default: {defaults}")
    settings, warnings = resolve_load_request(loaded, {"model_name": "other"})
    assert (_draft_and_adapters(settings), settings.draft_model.draft_num_tokens, warnings) == (other, 6, ())
    assert resolve_load_request(loaded, {"model_name": "a"}) == (loaded.config.model, ())


@pytest.mark.parametrize("field", ["draft_model", "draft"])
def test_a_load_can_name_its_own_draft_and_adapters(load, tmp_path, field):
    loaded = load("draft_model: {draft_mode: ngram, draft_num_tokens: 6}")
    draft = {
        "draft_model_name": "tiny",
        "draft_rope_scale": 0,
        "draft_rope_alpha": None,
        "draft_num_tokens": 0,
    }
    fields = {"name": "other", field: draft | {"draft_gpu_split": []}, "lora": {"loras": [{"name": "sql"}]}}
    settings, warnings = resolve_load_request(loaded, fields)
    assert (_draft_and_adapters(settings), warnings) == (("tiny", ["sql"]), ())
    assert (settings.draft_model.uses_model, settings.draft_model.num_draft_tokens) == (True, 6)
    assert settings.lora.lora_dir == tmp_path / "loras"


def test_a_load_can_repeat_or_turn_off_the_configs_parts(load):
    loaded = load(ONE_MODEL)
    model = loaded.config.model
    assert resolve_load_request(loaded, model.model_dump(mode="json")) == (model, ())
    fields = {"model_name": "a", "draft_model": {"draft_mode": "disabled"}, "lora": {"loras": []}}
    settings, _ = resolve_load_request(loaded, fields)
    assert (settings.draft_model.num_draft_tokens, settings.lora.loras) == (0, ())


@pytest.mark.parametrize("name", ["../outside", "{root}/outside", "~", "owner/on-the-hub"])
@pytest.mark.parametrize(("part", "key"), [("draft_model", "draft_model_name"), ("lora", "loras")])
def test_only_the_config_names_what_is_outside_the_folders(load, tmp_path, part, key, name):
    loaded = load("model: {model_name: a}")
    name = name.format(root=tmp_path)
    with pytest.raises(RefusedChangeError, match=f"{part}.{key} is .*: name a folder that is inside"):
        resolve_load_request(loaded, {"model_name": "a", part: {key: name}})
    (tmp_path / "tabby_config.yml").write_text(f"{part}: {{{key}: '{name}'}}")
    settings, (warning,) = apply_tabby_config(loaded.config.model, tmp_path)
    assert settings == loaded.config.model
    assert "ignored; name a folder that is inside" in warning


def test_a_load_cannot_move_the_folders(load):
    loaded = load(ONE_MODEL)
    fields = {
        "draft_model": {"draft_model_dir": "/"},
        "lora": {"lora_dir": ".."},
        "use_as_default": ["loras"],
    }
    settings, warnings = resolve_load_request(loaded, {"model_name": "a", **fields})
    assert settings == loaded.config.model
    assert [warning.endswith("only the config can change this") for warning in warnings] == [True] * 3


def test_the_models_own_file_overrides_the_draft_but_not_a_choice_of_adapters(load, tmp_path):
    loaded = load(ONE_MODEL)
    folder = tmp_path / "models/other"
    (folder / "tabby_config.yml").write_text("draft: {draft_model_name: tiny}\nlora: {loras: [sql]}")
    settings, warnings = apply_tabby_config(loaded.config.model, folder)
    assert (_draft_and_adapters(settings), settings.draft_model.draft_model_dir) == (
        ("tiny", ["pirate"]),
        folder.parent,
    )
    assert "overrides the draft_model_name" in warnings[0]
    assert "lora.loras: ignored" in warnings[1]

    for fields, adapters in (({}, ["sql"]), ({"lora": {"loras": []}}, [])):
        other, _ = resolve_load_request(loaded, {"model_name": "other", **fields})
        assert _draft_and_adapters(apply_tabby_config(other, folder)[0]) == ("tiny", adapters)
