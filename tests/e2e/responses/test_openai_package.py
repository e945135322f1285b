"""The `openai` package against a model that recites. Every reply and event is checked against its types."""

import json
import re
from itertools import pairwise

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.reciting import MAX_SEQ_LEN, cue

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
SHELL = {"type": "custom", "name": "shell", "description": "Runs a script."}
CRM = {
    "type": "namespace",
    "name": "crm",
    "description": "Customer records.",
    "tools": [{"type": "function", "name": "find"}],
}
BLOCK_TOKENS = 16
EVENT = TypeAdapter(ResponseStreamEvent)
EVENT_ORDER = re.compile(
    r"created (in_progress )+(output_item.added (content_part.added )?(\S+\.delta |in_progress )*"
    r"(\w+(?<!item)\.done )?(content_part.done )?(output_item.done )?(in_progress )*)*(completed|incomplete) "
)


class Forecast(BaseModel):
    city: str
    days: int


def text_of(item):
    return (
        item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None) or item.input
    )


def stream_events(client, **request):
    with client.responses.create(model="reciter", stream=True, **request) as stream:
        events = [EVENT.validate_python(event.to_dict(), strict=True) for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert EVENT_ORDER.fullmatch("".join(f"{event.type.removeprefix('response.')} " for event in events))
    final = events[-1].response
    assert events[-1].type == f"response.{final.status}"
    for index, item in enumerate(final.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert {getattr(event, "item_id", None) or event.item.id for event in own} == {item.id}
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text_of(item)
        assert item.status == "incomplete" or own[-1].item == item
    return events


@pytest.fixture(params=["whole", "streamed"])
def create(request, client):
    def create(**fields):
        if request.param == "streamed":
            return stream_events(client, **fields)[-1].response
        return Response.model_validate(
            client.responses.create(model="reciter", **fields).to_dict(), strict=True
        )

    return create


def results_for(response):
    calls = [item for item in response.output if item.type.endswith("_call")]
    return [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "Sunny."} for call in calls]


def test_text(create):
    response = create(input="Hi", instructions="Be brief.", metadata={"a": "b"}, temperature=0.5)
    [message] = response.output
    assert (response.status, message.status, response.output_text) == (
        "completed",
        "completed",
        "Hello there, wörld!",
    )
    assert (response.instructions, response.metadata, response.temperature) == ("Be brief.", {"a": "b"}, 0.5)
    usage = response.usage
    assert (usage.output_tokens_details.reasoning_tokens, usage.output_tokens > 0) == (0, True)
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens


def test_the_prompt_is_that_of_the_same_chat(create, client):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    chat = client.chat.completions.create(model="reciter", messages=messages, tools=tools)
    response = create(input="Hi", instructions="Be brief.", tools=[{"type": "web_search"}, WEATHER])
    assert response.usage.input_tokens == chat.usage.prompt_tokens


def test_reasoning(create):
    response = create(input=cue("think"), reasoning={"effort": "high", "summary": "auto"})
    assert [(item.type, text_of(item).strip()) for item in response.output] == [
        ("reasoning", "Two and two make four."),
        ("message", "It is four."),
    ]
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


def test_parallel_calls(create):
    response = create(input=cue("weather"), tools=[WEATHER])
    assert [item.type for item in response.output] == [
        "reasoning",
        "message",
        "function_call",
        "function_call",
    ]
    calls = response.output[2:]
    assert [json.loads(call.arguments) for call in calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    assert calls[0].call_id != calls[1].call_id
    single = create(input=cue("weather"), tools=[WEATHER], parallel_tool_calls=False)
    assert len(results_for(single)) == 1


@pytest.mark.parametrize("script", ["weather", "custom"])
def test_each_way_to_continue_a_tool_loop_gives_the_same_prompt(create, script):
    def continue_by(way):
        history = [{"role": "user", "content": f"{cue(script)} {'What is the weather? ' * 20}"}]
        shared = {"tools": [WEATHER, SHELL, CRM], "instructions": "Be brief."}
        responses = [create(input=history, include=["reasoning.encrypted_content"], **shared)]
        while results := results_for(last := responses[-1]):
            if way == "previous_response_id":
                fields = {"input": results, "previous_response_id": last.id}
            else:
                history += [*map(way, last.output), *results]
                fields = {"input": history}
            responses.append(create(include=["reasoning.encrypted_content"], **fields, **shared))
        assert len(responses) > 1
        assert responses[-1].output_text in ("It is sunny everywhere.", "Both have run.")
        return [response.usage for response in responses]

    def opaque(item):
        return item.to_dict() | ({"id": "rs_other", "content": None} if item.type == "reasoning" else {})

    first = continue_by("previous_response_id")
    for earlier, later in pairwise(first):
        assert later.input_tokens_details.cached_tokens > earlier.input_tokens - BLOCK_TOKENS
    for way in (lambda item: item.to_dict(), lambda item: {"type": "item_reference", "id": item.id}, opaque):
        for usage, expected in zip(continue_by(way), first, strict=True):
            assert usage.input_tokens == expected.input_tokens
            assert usage.input_tokens_details.cached_tokens >= usage.input_tokens - BLOCK_TOKENS


def test_custom_and_namespaced_calls(create):
    shell, find = create(input=cue("custom"), tools=[SHELL, CRM]).output
    assert (shell.type, shell.name, shell.input) == ("custom_tool_call", "shell", 'echo "é😀"\nls \\')
    assert (find.type, find.namespace, find.name) == ("function_call", "crm", "find")


@pytest.mark.parametrize(
    ("syntax", "definition"), [("regex", "pwd|ls -[al]"), ("lark", 'start: "pwd" | "ls -" ("a" | "l")')]
)
def test_a_custom_tools_grammar_is_enforced(create, syntax, definition):
    """The model wants to write something else."""
    tool = SHELL | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    response = create(input=cue("custom"), tools=[tool], parallel_tool_calls=False, max_output_tokens=200)
    assert response.output[0].input in ("pwd", "ls -a", "ls -l")


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [WEATHER, {"type": "web_search"}]},
    ],
)
def test_a_forced_call(create, choice):
    weather = WEATHER | {"parameters": CITY | {"properties": {"city": {"enum": ["Oslo"]}}}}
    [call] = create(input="Hi", tools=[weather, {"type": "web_search"}], tool_choice=choice).output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})


def test_structured_output(client):
    request = {"model": "reciter", "input": cue("json"), "text_format": Forecast}
    with client.responses.stream(**request) as stream:
        streamed = stream.get_final_response()
    whole = client.responses.parse(**request)
    assert whole.output_parsed == streamed.output_parsed == Forecast(city="Oslo", days=3)


def test_a_format_binds_a_model_that_would_say_something_else(create):
    text = {"format": {"type": "json_schema", "name": "word", "schema": {"enum": ["yes"]}}}
    assert json.loads(create(input="Hi", text=text, max_output_tokens=200).output_text) == "yes"


def test_samplers_and_template_variables_are_extra_fields(create):
    assert create(input="Hi", extra_body={"stop": ","}).output_text == "Hello there"
    with pytest.raises(openai.BadRequestError, match="top_k"):
        create(input="Hi", extra_body={"top_k": "many"})
    with pytest.raises(openai.BadRequestError, match="chat_template_kwargs"):
        create(input="Hi", extra_body={"chat_template_kwargs": 1})


@pytest.mark.parametrize(("script", "kind"), [("hello", "message"), ("think", "reasoning")])
def test_max_output_tokens(create, script, kind):
    response = create(input=cue(script), max_output_tokens=3)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in response.output] == [(kind, "incomplete")]
    assert response.usage.output_tokens == 3


@pytest.mark.parametrize("script", ["call", "custom"])
def test_a_streamed_call_that_is_cut_off_never_looks_complete(client, script):
    tools = [WEATHER, SHELL]
    events = stream_events(client, input=cue(script), tools=tools, max_output_tokens=13)
    [call] = events[-1].response.output
    assert (events[-1].type, call.status) == ("response.incomplete", "incomplete")
    done = [event.type for event in events if event.type.endswith(".done")]
    assert done == (["response.output_item.done"] if script == "call" else [])
    following = client.responses.create(
        input="Go on.", tools=tools, previous_response_id=events[0].response.id
    )
    assert following.status == "completed"


def test_an_overflow(create):
    with pytest.raises(openai.APIError, match="maximum context length") as raised:
        create(input="1 " * MAX_SEQ_LEN)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")


def test_the_events_of_an_overflow(http):
    reply = http.post("/v1/responses", json={"input": "1 " * MAX_SEQ_LEN, "stream": True})
    events = [json.loads(data) for data in re.findall(r"^data: (.*)", reply.text, re.MULTILINE)]
    names = re.findall(r"^event: (.*)", reply.text, re.MULTILINE)
    assert names == [event["type"] for event in events] == ["response.created", "error", "response.failed"]
    # OpenAI sends this code too, and Codex needs it, but the SDK's list of codes lacks it.
    error = events[-1]["response"]["error"]
    assert error["code"] == "context_length_exceeded"
    error["code"] = "invalid_prompt"
    for event in events:
        EVENT.validate_python(event, strict=True)


def test_retrieve_and_delete(create, client):
    first = create(input=cue("think"), instructions="A long instruction. " * 20, tools=[WEATHER])
    second = create(input="Again?", previous_response_id=first.id)
    assert second.usage.input_tokens < first.usage.input_tokens  # Instructions are not carried over.
    assert client.responses.retrieve(first.id).to_dict() == first.to_dict()
    client.responses.delete(first.id)
    for method in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError, match=first.id[-8:]):
            method(first.id)
    assert create(input="And now?", previous_response_id=second.id).output_text == "Still four."


def test_a_response_that_was_not_stored(create):
    response = create(input="Hi", store=False)
    with pytest.raises(openai.BadRequestError, match="store: true") as raised:
        create(input="Hi", previous_response_id=response.id)
    assert raised.value.code == "previous_response_not_found"
    with pytest.raises(openai.NotFoundError, match="Send the item itself"):
        create(input=[{"id": response.output[0].id}])
