"""With greedy sampling, SmolLM2 continues "1, 2, 3, 4," with " 5, 6, 7, ...", one character per token."""

import json

import pytest

# What SillyTavern's TabbyAPI mode sends with every request, with its samplers neutral.
SILLYTAVERN = json.loads(r"""{
    "prompt": "Once upon a time", "max_tokens": 6, "max_new_tokens": 6, "n_predict": 6, "min_tokens": 0,
    "n": 1, "stop": ["\nUser:"], "stopping_strings": ["\nUser:"], "stream": false, "api_type": "tabby",
    "temperature": 1, "temperature_last": true, "top_k": 0, "top_p": 1, "min_p": 0, "top_a": 0, "tfs": 1,
    "typical": 1, "typical_p": 1, "skew": 0, "smoothing_factor": 0, "repetition_penalty": 1, "rep_pen": 1,
    "frequency_penalty": 0, "presence_penalty": 0, "rep_pen_range": 0, "repetition_penalty_range": 0,
    "repetition_decay": 0, "dry_multiplier": 0, "dry_base": 1.75, "dry_allowed_length": 2,
    "dry_penalty_last_n": 0, "dry_sequence_breakers": "[\"\\n\", \":\", \"\\\"\", \"*\"]",
    "xtc_probability": 0, "xtc_threshold": 0.1, "mirostat_mode": 0, "mirostat": false, "mirostat_tau": 5,
    "mirostat_eta": 0.1, "add_bos_token": true, "ban_eos_token": false, "ignore_eos": false,
    "skip_special_tokens": true, "custom_token_bans": "", "banned_strings": [], "grammar_string": "",
    "json_schema": {}, "seed": -1, "sampler_seed": -1, "guidance_scale": 1, "negative_prompt": "",
    "speculative_ngram": false, "truncation_length": 512, "nsigma": 0, "min_keep": 0,
    "adaptive_target": -0.01, "adaptive_decay": 0.9
}""")
SWITCHED_ON = json.loads("""{
    "temperature": 1.2, "top_k": 80, "top_p": 0.95, "min_p": 0.01, "top_a": 0.05, "tfs": 0.98,
    "typical": 0.9, "typical_p": 0.9, "smoothing_factor": 0.2, "repetition_penalty": 1.1, "rep_pen": 1.1,
    "frequency_penalty": 0.1, "presence_penalty": 0.1, "rep_pen_range": 4, "repetition_penalty_range": 4,
    "repetition_decay": 4, "dry_multiplier": 0.8, "dry_penalty_last_n": 64, "xtc_probability": 0.5,
    "dynatemp_low": 0.8, "dynatemp_high": 1.6, "dynatemp_exponent": 1, "custom_token_bans": "28,30"
}""")
LOOP = "red, blue, red, blue, red, blue, red, blue, red,"


@pytest.fixture(scope="module")
def text_of(http):
    def text_of(fields):
        response = http.post("/v1/completions", json={"model": "smol", "max_tokens": 4} | fields)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["text"]

    return text_of


def test_sillytaverns_fields_at_their_defaults_and_switched_on(text_of):
    bare = text_of({"prompt": SILLYTAVERN["prompt"], "add_bos_token": True, "max_tokens": 6, "seed": 1})
    assert text_of(SILLYTAVERN | {"seed": 1}) == bare
    sampled = text_of(SILLYTAVERN | SWITCHED_ON | {"seed": 1})
    assert sampled and sampled != bare
    assert text_of(SILLYTAVERN | SWITCHED_ON | {"seed": 1}) == sampled


@pytest.mark.parametrize(
    "sampler",
    [
        {"tfs": 0.01},
        {"top_a": 1, "temperature": 0.5},
        {"smoothing_factor": 100},
        {"dynatemp_low": 0, "dynatemp_high": 0.01, "temperature_last": True},
        {"top_p": 0.3, "temperature_last": True},
        {"typical_p": 0.01, "temperature": 0.3},
    ],
    ids="+".join,
)
def test_each_truncation_sampler_reaches_the_engine(text_of, sampler):
    assert text_of({"prompt": "1, 2, 3, 4,", "temperature": 10, "seed": 0} | sampler) == " 5, "


def test_xtc_drops_the_top_choice_but_not_a_line_break(text_of, smol_tokenizer):
    favoured, other, newline = smol_tokenizer.convert_tokens_to_ids(["a", "b", "Ċ"])
    fields = {"prompt": "x", "max_tokens": 1, "xtc_probability": 1, "xtc_threshold": 0, "top_k": 2}
    assert text_of(fields | {"logit_bias": {favoured: 100, other: 60}}) == "b"
    assert text_of(fields | {"logit_bias": {newline: 100, other: 60}}) == "\n"


@pytest.mark.parametrize(
    ("penalty", "loops"),
    [
        ({"dry_multiplier": 5}, False),
        ({"dry_multiplier": 5, "dry_sequence_breakers": [","]}, True),
        ({"dry_multiplier": 5, "dry_sequence_breakers": '[":", ","]'}, True),
        ({"dry_multiplier": 5, "dry_penalty_last_n": 3}, True),
        ({"dry_multiplier": 5, "dry_allowed_length": 30}, True),
        ({"rep_pen": 5, "rep_pen_range": 0}, False),
        ({"rep_pen": 5, "rep_pen_range": 1}, True),
        ({"rep_pen": 5, "rep_pen_range": 1, "repetition_decay": 10**30}, False),
    ],
    ids=str,
)
def test_penalties_break_a_loop_within_their_range(text_of, penalty, loops):
    assert (text_of({"prompt": LOOP, "temperature": 0, "max_tokens": 1} | penalty) == " blue") == loops


def test_dry_follows_the_output_within_the_allowed_tokens(text_of, smol_tokenizer):
    letters = smol_tokenizer.convert_tokens_to_ids(list("abc"))
    fields = {"prompt": "x", "temperature": 0, "max_tokens": 7, "allowed_token_ids": letters}
    bias = dict(zip(letters, (60, 30, 0), strict=True))
    dry = {"dry_multiplier": 100, "dry_base": 1, "dry_allowed_length": 1}
    assert text_of(fields | dry | {"logit_bias": bias}) == "aabacaa"


def test_the_settings_of_a_sampler_that_is_off_are_not_read(text_of):
    idle = {"typical": 0, "tfs": 0, "xtc_threshold": 7, "dry_base": -1, "dry_sequence_breakers": ["a"] * 999}
    idle |= {"min_temp": 50, "max_temp": -1, "temp_exponent": "?", "repetition_decay": 0.5}
    assert text_of({"prompt": "1, 2, 3, 4,", "temperature": 0} | idle) == " 5, "


def test_sillytaverns_ban_of_the_end_token_goes_with_a_grammar(text_of):
    ban = {"ban_eos_token": True, "ignore_eos": True}
    assert text_of(SILLYTAVERN | ban | {"grammar_string": 'root ::= "ab"'}) == "ab"


def test_speculative_ngram_is_refused_with_its_remedy(http):
    response = http.post("/v1/completions", json={"model": "smol", "prompt": "", "speculative_ngram": True})
    assert response.status_code == 400 and "draft_mode: ngram" in response.json()["detail"]
