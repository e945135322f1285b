import json

import pytest

from endpoints.generation.parameters import ChatParameters, Message
from endpoints.generation.request import GenerationRequest, use_callers_names
from endpoints.generation.spellings import translate_spellings
from endpoints.http.body import validate
from endpoints.http.errors import ApiError

SCHEMA = {"type": "integer"}
JSON_MODE = {"response_format": {"type": "json_object"}}
OWN_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
BEGUN = [{"role": "assistant", "content": "Well", "prefix": True}]


def translate(fields):
    return translate_spellings(GenerationRequest(fields), is_chat=True)


def read(fields):
    return validate(ChatParameters, {"messages": [{"role": "user", "content": "Hi"}]} | fields)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"guided_json": json.dumps(SCHEMA)}, {"json_schema": SCHEMA}),
        ({"structured_outputs": {"json": SCHEMA}} | JSON_MODE, {"json_schema": SCHEMA}),
        ({"guided_json": SCHEMA} | OWN_SCHEMA, OWN_SCHEMA),
        ({"structured_outputs": {"json_object": True}}, {"json_schema": {"type": "object"}}),
        ({"format": "json"}, {"json_schema": {"type": "object"}}),
        ({"guided_regex": "a+", "json_schema": {}, "guided_json": None}, {"regex_pattern": "a+"}),
        ({"grammar": 'root ::= "a"', "grammar_string": ""}, {"grammar_string": 'root ::= "a"'}),
        ({"stop_sequence": "a", "stop_token_ids": [5]}, {"stop": ["a", 5]}),
        ({"stop": ["a"], "stopping_strings": ["a"]}, {"stop": ["a"]}),
        ({"bad_words": ["a"], "banned_strings": "b"}, {"banned_strings": ["b", "a"]}),
        ({"n_predict": 5, "max_completion_tokens": 7}, {"max_tokens": 7}),
        ({"n_predict": -1, "n_probs": 0, "format": "text", "thinking": True, "options": 3}, {}),
        ({"repeat_penalty": 1.2, "repeat_last_n": 64}, {"repetition_penalty": 1.2, "penalty_range": 64}),
        ({"repeat_penalty": 1.2, "repeat_last_n": 0}, {"penalty_range": 0}),
        ({"options": {"num_predict": 5, "top_k": 3, "num_ctx": 9}}, {"max_tokens": 5, "top_k": 3}),
        ({"dynatemp_range": 0.5}, {"min_temp": 0.5, "max_temp": 1.5}),
        ({"n_probs": 2}, {"logprobs": True, "top_logprobs": 2}),
        ({"logit_bias": [[5, False], [6, 1.5]]}, {"logit_bias": {"5": -100, "6": 1.5}}),
        ({"think": False, "tool_choice": "any"}, {"enable_thinking": False, "tool_choice": "required"}),
        ({"think": "low"}, {"reasoning_effort": "low"}),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 9}},
            {"enable_thinking": True, "thinking_budget_tokens": 9},
        ),
        (
            {"messages": BEGUN},
            {"messages": BEGUN, "continue_final_message": True, "add_generation_prompt": False},
        ),
    ],
    ids=lambda fields: ",".join(fields),
)
def test_another_servers_name_means_what_ours_does(theirs, ours):
    assert read(translate(theirs).fields).model_dump() == read(ours).model_dump()


def test_a_choice_admits_exactly_its_strings(prepare, admits):
    choices = ["a.b", "a", "(x|y)/\\d\n", "né ::= 日本"]
    choice = prepare("hermes", **translate({"guided_choice": choices}).fields)
    assert all(admits(choice, text) for text in choices)
    assert not any(admits(choice, text) for text in ("axb", "a.", "x", "aa"))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        ({"guided_choice": [1]}, "guided_choice"),
        ({"options": {"repeat_penalty": "high"}}, "options.repeat_penalty"),
        ({"stop_token_ids": [10**9]}, "stop_token_ids"),
    ],
)
def test_an_error_names_the_field_that_was_sent(prepare, fields, param):
    names = {}
    with pytest.raises(ApiError) as refusal:
        request = translate(fields)
        names = request.names
        prepare("hermes", **request.fields)
    use_callers_names(refusal.value, names)
    assert (refusal.value.param, str(refusal.value).split()[0]) == (param, param)


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "Hm."},
        {"thinking": "Hm.", "reasoning": {"id": 5}},
        {"reasoning_content": "Hm.", "reasoning": "Other."},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "output_text", "text": "Yes."}]},
        {"content": [{"type": "thinking", "thinking": [{"text": "Hm."}]}, {"type": "text", "text": "Yes."}]},
    ],
)
def test_reasoning_is_read_in_every_form_that_clients_send_back(fields):
    message = validate(Message, {"role": "assistant", "content": "Yes."} | fields)
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes.")
