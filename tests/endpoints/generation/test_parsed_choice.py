"""Stop strings, streamed calls and the count of reasoning, for a model whose family has no output format."""

import json

import pytest

from backends.protocol.requests import Logprobs, Output
from endpoints.generation.parsers.registry import TOOL_FORMATS
from endpoints.openai.encoders import ChatEncoder

THINKS = {"reasoning": True}
TOOLS = [{"function": {"name": "f"}}]
CALL = TOOL_FORMATS["hermes"].write("f", {"a": "say DONE"})


@pytest.fixture
def streamed(tokenizer):
    """Returns the choices of the chunks that a client would get if the model wrote this text."""

    def streamed(choice, text, *, is_cut=False):
        encoder, data = ChatEncoder("m", tokenizer, include_usage=False), b""
        outputs = [
            Output(0, token_id, logprobs=Logprobs(-1.0, [])) for token_id in tokenizer.encode_raw(text)
        ]
        outputs[-1].finish_reason = "length" if is_cut else None
        for output in [*outputs, Output(0, tokenizer.eos_id, "stop")]:
            if choice.finish_reason is None:
                choice.add(output)
                data += encoder.encode_chunks([choice.take()])
        return [json.loads(event)["choices"][0] for event in data.split(b"data: ")[1:]]

    return streamed


def calls_in(chunks):
    return [call for chunk in chunks for call in chunk["delta"].get("tool_calls", [])]


def test_a_stop_string_binds_only_the_answer(prepare, answer):
    choice = prepare("hermes", THINKS, tools=TOOLS, stop="DONE")
    reply = answer(choice, f"<think>End with DONE.</think>{CALL}It is 42. DONE and more{CALL}")
    message = reply["message"]
    assert (message["reasoning_content"], message["reasoning"]) == ("End with DONE.", "End with DONE.")
    assert (message["content"], reply["stop_str"]) == ("It is 42. ", "DONE")
    assert [call["function"]["arguments"] for call in message["tool_calls"]] == ['{"a": "say DONE"}']


def test_a_calls_closing_tag_as_a_stop_string_ends_the_reply_with_that_call(prepare, answer):
    reply = answer(prepare("hermes", tools=TOOLS, stop="</tool_call>"), CALL * 2)
    assert (len(reply["message"]["tool_calls"]), reply["finish_reason"]) == (1, "tool_calls")


def test_a_templates_stop_string_also_ends_the_reasoning(prepare, answer, tool_folder):
    source = "{% set stop_strings = ['USER:'] %}{{ messages[0].content }}"
    (tool_folder.parent / "templates/stops.jinja").write_text(source)
    reply = answer(prepare("stops", THINKS), "<think>Hm. USER: more</think>Yes")
    assert (reply["message"]["reasoning"], reply["message"]["content"], reply["stop_str"]) == (
        "Hm. ",
        "",
        "USER:",
    )


def test_reasoning_tokens_are_counted_with_their_tags(prepare, answer, tokenizer):
    thought = "<think>Let me see.</think>"
    for text, expected in ((thought + "Yes, it is.", len(tokenizer.encode_raw(thought))), ("Yes", 0)):
        answer(choice := prepare("hermes", THINKS), text)
        assert choice.finished().usage.reasoning_tokens == expected


def test_streamed_calls_are_named_once_and_keep_their_place_and_logprobs(prepare, streamed, tokenizer):
    text = f"Wait{CALL}{CALL}So"
    chunks = streamed(prepare("hermes", tools=TOOLS, stream=True, stop="Wait!", logprobs=True), text)
    calls = calls_in(chunks)
    assert [(call["index"], call["function"]) for call in calls if "id" in call] == [
        (index, {"name": "f", "arguments": ""}) for index in range(2)
    ]
    for index in range(2):
        parts = [call["function"]["arguments"] for call in calls if call["index"] == index]
        assert (len(parts) > 3, "".join(parts)) == (True, '{"a": "say DONE"}')
    shown = "".join(chunk["delta"].get("content") or "." * len(calls_in([chunk])) for chunk in chunks)
    assert shown == f"Wait{'.' * len(calls)}\nSo"
    scored = [
        entry["token_id"] for chunk in chunks if chunk["logprobs"] for entry in chunk["logprobs"]["content"]
    ]
    assert (scored, chunks[-1]["finish_reason"]) == (tokenizer.encode_raw(text), "tool_calls")


@pytest.mark.parametrize(
    ("rest", "is_cut", "arguments", "eos_reason"),
    [
        ('{"a": "x', True, '{"a": "x', "max_new_tokens"),
        ('{"a": "x', False, '{"a": "x', "broken_tool_call"),
        ('{"a": "x"}, "b": 1}</tool_call>More', False, '{"a": "x"', "broken_tool_call"),
    ],
)
def test_a_streamed_call_that_fails_ends_the_reply_and_never_looks_complete(
    prepare, streamed, rest, is_cut, arguments, eos_reason
):
    choice = prepare("hermes", tools=TOOLS, stream=True)
    chunks = streamed(choice, f'<tool_call>{{"name": "f", "arguments": {rest}', is_cut=is_cut)
    assert "".join(call["function"]["arguments"] for call in calls_in(chunks)) == arguments
    assert (chunks[-1]["finish_reason"], chunks[-1]["eos_reason"]) == ("length", eos_reason)
    assert choice.finished().reason == "length"
    assert not any(chunk["delta"].get("content") for chunk in chunks)


def test_a_budget_that_comes_with_a_switch_suits_a_model_that_does_not_reason(prepare):
    assert prepare("hermes", reasoning={"enabled": True, "max_tokens": 9}).request.constraint is None
