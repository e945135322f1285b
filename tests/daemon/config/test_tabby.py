"""TabbyAPI's layouts, and its keys that gpuloom does not act on."""

import pytest

from daemon.config.keys import IGNORED_KEYS, KNOWN_KEYS


def _warned_keys(loaded):
    return [warning.split(": ")[1] for warning in loaded.warnings]


def test_the_2024_layout(load, tmp_path):
    content = """\
logging: {prompt: True, generation_params: False, requests: True}
developer: {cuda_malloc_backend: True}
model:
  model_name: a
  gpu_split_auto: False
  gpu_split: [20.6, 24]
  cache_mode: FP8
  use_cfg: False
  draft: {draft_model_name: b}
  lora:
    loras: [{name: c, scaling: 1.0}]
"""
    loaded = load(content)
    assert loaded.config.logging.model_dump() == {
        "log_prompt": True,
        "log_generation_params": False,
        "log_requests": True,
        "log_chat_completion_requests": False,
    }
    assert loaded.config.model.gpu_split == (20.6, 24)
    assert _warned_keys(loaded) == ["developer.cuda_malloc_backend"]
    assert loaded.config.model.draft_model.draft_model_name == "b"
    assert [choice.name for choice in loaded.config.model.lora.loras] == ["c"]
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]


def test_the_layout_with_no_sections(load):
    old = load('model_name: a\nmax_seq_len: 4096\ngpu_split: "auto"\nlow_mem: False')
    assert old == load("model: {model_name: a, max_seq_len: 4096}")


def test_values_that_ask_for_what_we_do_need_no_warning(load):
    loaded = load("""
        network: {api_servers: ["OAI"], send_tracebacks: false}
        model:
          model_name: a
          cache_mode: FP16
          gpu_split_auto: true
          rope_scale: 1.0
          rope_alpha:
          tensor_parallel: false
          force_enable_thinking: false
          use_as_default: []
          load: Startup
        lora: {loras: []}
        draft_model: {draft_gpu_split: [], draft_rope_scale: 1.0}
    """)
    assert loaded == load("model: {model_name: a}")


def test_an_ignored_key_gets_one_warning_however_often_it_is_set(load):
    loaded = load("""
        developer: {seqlog: true}
        model: {harmony: true, gpu_split_auto: false}
        models:
          - {model_name: a, harmony: true, low_mem: true}
          - {model_name: b, low_mem: true}
    """)
    assert sorted(_warned_keys(loaded)) == [
        "developer.seqlog",
        "model.gpu_split_auto",
        "model.harmony",
        "models[0].low_mem",
    ]


@pytest.mark.parametrize("written", ["[OAI, Kobold]", "oai, KOBOLD", "[oai, ' kobold', oai]"])
def test_api_servers_in_any_case(load, written):
    loaded = load(f"network:\n  api_servers: {written}")
    assert (loaded.config.network.api_servers, loaded.warnings) == (("oai", "kobold"), ())


def test_force_enable_thinking_joins_the_forced_variables(load):
    model = load("model: {force_enable_thinking: true, template_vars_force: {a: 1}}").config.model
    assert model.template_vars_force == {"a": 1, "enable_thinking": True}


def test_use_as_default_may_name_keys_that_are_inherited_anyway(load):
    assert load("model: {use_as_default: [max_seq_len, gpu_split]}").warnings == ()


def test_an_ignored_key_still_needs_a_valid_value(errors):
    assert "harmony is maybe: write true or false" in errors("model: {harmony: maybe}")[0]


def test_no_key_is_both_real_and_ignored():
    assert [key for key in IGNORED_KEYS if KNOWN_KEYS.count(key) > 1] == []
