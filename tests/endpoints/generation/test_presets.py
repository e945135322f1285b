import pytest

from endpoints.generation.presets import Presets
from endpoints.generation.validation import reject_unsupported
from endpoints.http.errors import ApiError

# Every TabbyAPI parameter at its off value, as in the presets that people copy and edit.
ALL_OFF = {
    **dict.fromkeys(("min_tokens", "top_k", "top_a", "min_p", "skew", "smoothing_factor", "logprobs"), "0"),
    **dict.fromkeys(("xtc_probability", "frequency_penalty", "presence_penalty", "repetition_decay"), "0.0"),
    **dict.fromkeys(("dry_multiplier", "dry_base", "dry_allowed_length", "dry_range", "mirostat_mode"), "0"),
    **dict.fromkeys(("temperature", "min_temp", "max_temp", "temp_exponent", "top_p", "tfs"), "1.0"),
    **dict.fromkeys(("typical", "repetition_penalty", "cfg_scale", "adaptive_target"), "1.0"),
    **dict.fromkeys(
        ("stop", "banned_strings", "banned_tokens", "allowed_tokens", "dry_sequence_breakers"), "[]"
    ),
    **dict.fromkeys(("token_healing", "speculative_ngram", "temperature_last", "ban_eos_token"), "false"),
    **dict.fromkeys(("add_bos_token", "skip_special_tokens"), "true"),
    **dict.fromkeys(("logit_bias", "negative_prompt", "json_schema"), ""),
    "max_tokens": "150",
    "penalty_range": "-1",
    "mirostat_tau": "1.5",
    "mirostat_eta": "3e-1",
    "xtc_threshold": "0.1",
    "adaptive_decay": "0.9",
}


@pytest.fixture
def presets(tmp_path):
    (tmp_path / "sampler_overrides").mkdir()
    return Presets(tmp_path)


@pytest.fixture
def save(presets, tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "sampler_overrides/mine.yml").write_text(text, encoding=encoding, newline="\r\n")
        presets.configure("mine")
        presets.refresh()

    return save


@pytest.mark.parametrize(
    ("entry", "sent", "expected"),
    [
        ("temperature: {override: 1e-1}", {}, {"temperature": 0.1}),
        ("temperature: {override: 0.5}", {"temperature": None}, {"temperature": 0.5}),
        ("temperature: {override: 0.5}", {"temperature": 0}, {"temperature": 0}),
        ("temperature: {override: 0, force: true}", {"temperature": 1}, {"temperature": 0}),
        ("max_tokens: {override: 5}", {"max_completion_tokens": 9}, {"max_completion_tokens": 9}),
        ("max_tokens: {override: 5, force: true}", {"max_length": 9}, {"max_tokens": 5}),
        ("ban_eos_token: {override: false, force: true}", {"ignore_eos": True}, {"ban_eos_token": False}),
        ("stop: {override: [a], additive: true}", {"stop": "b"}, {"stop": ["a", "b"]}),
        ("stop: {override: a, additive: true}", {}, {"stop": "a"}),
        (
            "banned_tokens: {override: [1], additive: true}",
            {"banned_tokens": "2,3"},
            {"banned_tokens": [1, "2", "3"]},
        ),
        ("typical: {override: 0.9}", {"typical_p": 0.5}, {"typical_p": 0.5}),
        ("typical_p: {override: 1, force: true}", {"typical": 0.5, "typical_p": 0.5}, {"typical": 1}),
        ("dry_range: {override: 9, force: true}", {"dry_penalty_last_n": 0}, {"dry_range": 9}),
        (
            "dry_sequence_breakers: {override: [a], additive: true}",
            {"dry_sequence_breakers": '["b"]'},
            {"dry_sequence_breakers": ["a", "b"]},
        ),
        (
            "allowed_tokens: {override: [1], additive: true}",
            {"allowed_tokens": "2"},
            {"allowed_tokens": [1, "2"]},
        ),
        (
            "banned_strings: {override: [a], additive: true}",
            {"banned_strings": "b"},
            {"banned_strings": ["a", "b"]},
        ),
        ("regex_pattern: {override: a+}", {"json_schema": {}}, {"json_schema": {}, "regex_pattern": "a+"}),
        ("regex_pattern: {override: a+}", {"grammar_string": "x"}, {"grammar_string": "x"}),
        ("regex_pattern: {override: a+, force: true}", {"grammar_string": "x"}, {"regex_pattern": "a+"}),
        ("logit_bias: {override: {7: -100}}", {}, {"logit_bias": {"7": -100}}),
        ("logprobs: {override: 0}", {}, {"logprobs": None}),
        ("mirostat_mode: {override: 0, force: true}", {"mirostat_mode": 2}, {"mirostat_mode": 0}),
    ],
)
def test_what_an_entry_does_to_a_request(presets, save, entry, sent, expected):
    save(entry)
    assert presets.apply(sent) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_preset_of_off_values_loads_and_masks_no_unsupported_field(presets, save, caplog, encoding):
    save("".join(f"{k}:\n\toverride: {v}\t# é\n\tforce: false\n" for k, v in ALL_OFF.items()), encoding)
    assert not caplog.text
    assert presets.active.overrides.keys() == ALL_OFF.keys()
    with pytest.raises(ApiError, match="mirostat"):
        reject_unsupported(presets.apply({"mirostat": 2}))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "is empty"),
        ("top_p: {override: 0.5", "not valid YAML"),
        ("[top_p]", "as in `temperature"),
        ("top_p: 0.5", "top_p is 0.5"),
        ("top_p: {overide: 0.5}", "top_p.overide"),
        ("top_p: {override: 2}", "top_p is 2"),
        ("top_p: {override: .nan}", "finite"),
        ("top_p: {override: 0.5, additive: true}", "not a list"),
        ("top_p: {override: 0.5}\ntop_p: {override: 0.6}", "line 2: this key is set twice"),
        ("regex_pattern: {override: '('}", "does not compile"),
        ("skew: {override: 0.8}", "does not support"),
        ("allowed_tokens: {override: [1]}\nbanned_tokens: {override: [1]}", "none to sample"),
        ("min_tokens: {override: 9}\nmax_tokens: {override: 8}", "more than max_tokens"),
        ("logprobs: {override: 999}", "max_top_logprobs"),
        ("top_logprobs: {override: 2}", "needs logprobs"),
        ("stop: " + "[" * 5000, "limit of 32 levels"),
        ("stop: &a [*a]", "no anchor above"),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30)),
            "aliases expand",
        ),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40)), "limit of 32 levels"),
        ("#" * 300_000, "limit of 256 KiB"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_edit_keeps_the_old_values_and_a_switch_to_it_is_refused(presets, save, caplog, text, reason):
    save("top_k: {override: 3}")
    save(text)
    assert reason in caplog.text
    with pytest.raises(ApiError, match=reason):
        presets.switch("mine")
    assert presets.apply({}) == {"top_k": 3}


def test_an_unknown_name_is_a_warning_in_a_file_and_refused_in_a_call(presets, save, caplog):
    save("temprature: {override: 1}\nstream: {override: true, force: true}\ntop_k: {override: 3}")
    assert "'temprature', 'stream'" in caplog.text
    with pytest.raises(ApiError, match="temprature"):
        presets.switch({"temprature": {"override": 1}})
    assert presets.apply({}) == {"top_k": 3}


def test_a_missing_preset_is_a_warning_until_its_file_comes(presets, save, caplog):
    presets.configure("mine")
    assert "no sampler preset 'mine'" in caplog.text
    assert presets.apply({}) == {}
    save("top_k: {override: 3}")
    assert presets.apply({}) == {"top_k": 3}


def test_a_switch_holds_until_the_config_names_another_preset(presets):
    presets.configure("safe_defaults")
    assert presets.apply({}) == {"temperature": 0.8, "top_p": 0.9}
    presets.switch({"top_k": {"override": 1}})
    presets.configure("safe_defaults")
    presets.refresh()
    assert presets.apply({}) == {"top_k": 1}
    presets.configure("sample_preset")
    assert presets.apply({})["max_tokens"] == 150
    presets.configure(None)
    assert presets.apply({}) == {}


def test_a_name_stays_inside_its_folder_and_links_work(presets, tmp_path):
    (tmp_path / "outside.yml").write_text("top_k: {override: 3}")
    for name in ("../outside", str(tmp_path / "outside.yml"), "a\0"):
        with pytest.raises(ApiError, match="no sampler preset"):
            presets.switch(name)
    (tmp_path / "sampler_overrides/linked.yml").symlink_to(tmp_path / "outside.yml")
    presets.switch("linked.yml")
    assert (presets.active.name, presets.apply({})) == ("linked", {"top_k": 3})
