"""The real `anthropic` package, against a daemon whose model recites its replies."""

import json
import re

import anthropic
import httpx
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.daemon import running_daemon
from tests.support.reciting import MAX_SEQ_LEN, cue, reciting_config, reply

GREETING = "Hello there, and welcome to Tromsø."
THOUGHT = "Two cities need two calls, and neither depends on the other one."
OSLO, ROME = {"city": "Oslo"}, {"city": 'Röme "east"\n', "days": [1, 2.5]}
SCRIPTS = {
    "greet": [reply(GREETING)],
    "think": [reply("It is four.", reasoning=THOUGHT)],
    "loop": [
        reply("Let me look.", ("weather", OSLO), ("weather", ROME), reasoning=THOUGHT),
        reply("", ("clock", {}), reasoning="The time matters too."),
        reply("Both are sunny."),
    ],
    "call": [reply("", ("weather", OSLO))],
    "json": [reply('{"city": "Bergen", "rainy": true}')],
}
TOOLS = [
    {"name": "weather", "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}}},
    {"name": "clock", "description": "Tells the time.", "input_schema": {"type": "object"}},
]
ADAPTIVE = {"type": "adaptive"}
EVENT = TypeAdapter(RawMessageStreamEvent)
EVENT_ORDER = re.compile(
    "message_start (content_block_start (content_block_delta )+content_block_stop )*"
    "message_delta message_stop"
)
ROUTES = ["/v1/messages", "/v1/messages/count_tokens"]


def asking(script, text=""):
    return [{"role": "user", "content": f"{text} {cue(script)}"}]


ENDLESS = {"messages": asking("greet"), "max_tokens": 60_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("anthropic")
    config = reciting_config(folder, SCRIPTS, max_batch_size=1)
    config |= {"network": {"sse_ping_interval": 0.2}, "limits": {"max_body_mib": 1, "max_messages": 50}}
    with running_daemon(folder, config, environment={"OMP_NUM_THREADS": "1"}) as daemon:
        yield daemon
        assert "Traceback" not in daemon.log()


@pytest.fixture(scope="module")
def client(daemon):
    with anthropic.Anthropic(
        base_url=daemon.url, api_key=daemon.api_key, max_retries=0, timeout=60
    ) as client:
        yield client


@pytest.fixture(scope="module")
def http(daemon):
    headers = {"x-api-key": daemon.api_key}
    with httpx.Client(base_url=daemon.url, headers=headers, timeout=30, trust_env=False) as http:
        yield http


@pytest.fixture(params=["whole", "streamed"])
def create(request, client):
    """Returns the SDK's message, after checking all that was sent against the SDK's types."""

    def create(messages, **fields):
        fields = {"model": "reciter", "max_tokens": 500, "messages": messages} | fields
        if request.param == "whole":
            response = client.messages.with_raw_response.create(**fields)
            Message.model_validate(response.http_response.json(), strict=True)
            return response.parse()
        with client.messages.with_streaming_response.create(**fields, stream=True) as response:
            check_events(list(response.iter_lines()))
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return create


def check_events(lines):
    names = [line.removeprefix("event: ") for line in lines[::3]]
    events = [json.loads(line.removeprefix("data: ")) for line in lines[1::3]]
    assert [event["type"] for event in events] == names
    parsed = [EVENT.validate_python(event, strict=True) for event in events if event["type"] != "ping"]
    assert EVENT_ORDER.fullmatch(" ".join(event.type for event in parsed))
    starts = [event.index for event in parsed if event.type == "content_block_start"]
    assert starts == list(range(len(starts)))


def prompt_tokens(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def types(message):
    return [block.type for block in message.content]


def error_of(response):
    error = ErrorResponse.model_validate(response.json(), strict=True).error
    return response.status_code, error.type, error.message


def test_text(create, client):
    fields = {"system": "Be kind.", "tools": TOOLS}
    message = create(asking("greet"), **fields)
    assert [block.text for block in message.content] == [GREETING]
    assert (message.model, message.stop_reason, message.stop_sequence) == ("reciter", "end_turn", None)
    counted = client.messages.count_tokens(model="reciter", messages=asking("greet"), **fields)
    assert counted.input_tokens == prompt_tokens(message)


@pytest.mark.parametrize("thinking", [ADAPTIVE, {"type": "enabled", "budget_tokens": 400}])
def test_reasoning(create, thinking):
    message = create(asking("think"), thinking=thinking, output_config={"effort": "max"})
    thought, answer = message.content
    assert (thought.thinking.strip(), answer.text) == (THOUGHT, "It is four.")
    assert thought.signature
    assert 0 < message.usage.output_tokens_details.thinking_tokens < message.usage.output_tokens


def test_a_budget_closes_the_reasoning(create):
    thought, _ = create(asking("think"), thinking={"type": "enabled", "budget_tokens": 4}).content
    assert 0 < len(thought.thinking) < len(THOUGHT) / 2


def test_disabled_thinking_binds_a_model_that_has_no_switch(create):
    message = create(asking("think"), thinking={"type": "disabled"})
    assert types(message) == ["text"]
    unbound = create(asking("think")).usage.output_tokens_details
    assert message.usage.output_tokens_details.thinking_tokens < unbound.thinking_tokens / 2


def test_parallel_calls(create):
    message = create(asking("loop"), tools=TOOLS, thinking=ADAPTIVE)
    assert (types(message), message.stop_reason) == (["thinking", "text", "tool_use", "tool_use"], "tool_use")
    _, text, first, second = message.content
    assert (text.text, first.name, first.input, second.input) == ("Let me look.", "weather", OSLO, ROME)
    assert first.id != second.id


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_loop_keeps_the_cache(create, display, request):
    history, replies = asking("loop", request.node.name * 10), []
    for turn in range(3):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={turn};"}
        fields = {"system": [billing], "tools": TOOLS, "thinking": ADAPTIVE | {"display": display}}
        replies.append(message := create(history, **fields))
        calls = [block for block in message.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Sunny."} for call in calls]
        history += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
        history += [{"role": "system", "content": "Carry on."}]
    assert [message.stop_reason for message in replies] == ["tool_use", "tool_use", "end_turn"]
    assert (replies[1].content[1].input, replies[2].content[0].text) == ({}, "Both are sunny.")
    assert bool(replies[0].content[0].thinking) == (display == "summarized")
    assert replies[1].usage.cache_read_input_tokens >= 0.9 * prompt_tokens(replies[0])
    assert replies[2].usage.cache_read_input_tokens >= 0.9 * prompt_tokens(replies[1])


def test_the_tool_runner_finishes(client):
    """It tries to continue a thread, and sends the whole conversation once it learns that there is none."""
    cities = []

    @anthropic.beta_tool
    def weather(city: str, days: list[float] | None = None) -> str:
        """Tells the weather."""
        cities.append(city)
        return "Sunny."

    @anthropic.beta_tool
    def clock() -> str:
        """Tells the time."""
        return "Noon."

    fields = {"model": "reciter", "max_tokens": 500, "messages": asking("loop"), "tools": [weather, clock]}
    assert client.beta.messages.tool_runner(**fields).until_done().content[0].text == "Both are sunny."
    assert cities == [OSLO["city"], ROME["city"]]


def test_tool_choice(create):
    one_call = {"type": "auto", "disable_parallel_tool_use": True}
    assert types(create(asking("loop"), tools=TOOLS, tool_choice=one_call)).count("tool_use") == 1
    assert types(create(asking("call"), tools=TOOLS, tool_choice={"type": "none"})) == ["text"]
    bell = {"name": "bell", "input_schema": {"type": "object", "properties": {}}}
    for tools, choice in (([bell], {"type": "any"}), ([*TOOLS, bell], {"type": "tool", "name": "bell"})):
        fields = {"tools": tools, "tool_choice": choice | {"disable_parallel_tool_use": True}}
        [call] = create(asking("greet"), thinking={"type": "disabled"}, **fields).content
        assert (call.name, call.input) == ("bell", {})


def test_a_call_that_is_cut_off_does_not_ask_to_be_run(create):
    whole = create(asking("call"), tools=TOOLS).usage.output_tokens
    assert create(asking("call"), tools=TOOLS, max_tokens=whole - 7).stop_reason == "max_tokens"


def test_structured_output(client):
    class Weather(BaseModel):
        city: str
        rainy: bool

    fields = {"model": "reciter", "max_tokens": 50, "messages": asking("json")}
    assert client.messages.parse(**fields, output_format=Weather).parsed_output.city == "Bergen"
    other = {"format": {"type": "json_schema", "schema": {"const": 7}}}
    assert json.loads(client.messages.create(**fields, output_config=other).content[0].text) == 7


def test_stop_reasons(create):
    stopped = create(asking("greet"), stop_sequences=["never", ", and"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", ", and")
    assert stopped.content[0].text == "Hello there"
    cut = create(asking("greet"), max_tokens=2)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 2)


def test_no_tokens_only_fills_the_cache(create, request):
    messages = asking("greet", request.node.name * 20)
    warmed = create(messages, max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert create(messages).usage.cache_read_input_tokens >= 0.9 * prompt_tokens(warmed)


def test_an_overflow_is_worded_as_clients_expect_and_can_be_counted(create, client):
    messages = asking("greet", "1" * MAX_SEQ_LEN)
    with pytest.raises(anthropic.BadRequestError) as raised:
        create(messages)
    tokens = client.messages.count_tokens(model="reciter", messages=messages).input_tokens
    status, kind, message = error_of(raised.value.response)
    assert (status, kind) == (400, "invalid_request_error")
    assert re.fullmatch(rf"prompt is too long: {tokens} tokens > \d+ maximum", message)


def test_samplers_and_new_fields_are_accepted(create):
    new = {"context_management": {"edits": []}, "metadata": {"user_id": "u"}, "yet_to_come": {"a": 1}}
    extras = new | {"ban_eos_token": True, "temperature": 0}
    message = create(asking("greet"), max_tokens=20, service_tier="standard_only", extra_body=extras)
    assert (message.content[0].text[: len(GREETING)], message.stop_reason) == (GREETING, "max_tokens")


def test_models_are_listed(client):
    [model] = client.models.list()
    assert (model.id, model.max_input_tokens) == ("reciter", MAX_SEQ_LEN)
    ModelInfo.model_validate(client.models.with_raw_response.retrieve("reciter").http_response.json())


@pytest.mark.parametrize("route", ROUTES)
def test_keys(daemon, route):
    def post(headers):
        return httpx.post(
            daemon.url + route, json={"messages": asking("greet")}, headers=headers, trust_env=False
        )

    assert post({"Authorization": f"Bearer {daemon.api_key}"}).status_code == 200
    for headers in ({}, {"x-api-key": "wrong"}):
        assert error_of(post(headers))[:2] == (401, "authentication_error")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"messages": [{"role": "tool", "content": "Hi"}]}, "messages[0].role is 'tool'"),
        ({"messages": [*asking("greet"), {"role": "assistant", "content": "Hi"}] * 26}, "messages has 52"),
        ({"stop_sequences": ["a"] * 257}, "stop_sequences has 257 entries"),
        ({"tools": [{"type": "web_search_20250305"}, {"name": "a b"}]}, "tools[1].name is 'a b'"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice.name is required"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "x"}}, "tool_choice names 'x'"),
        ({"temperature": "hot"}, "temperature is 'hot'"),
    ],
)
def test_errors_name_the_callers_fields(http, route, fields, start):
    status, kind, message = error_of(http.post(route, json={"messages": asking("greet")} | fields))
    assert (status, kind, message[: len(start)]) == (400, "invalid_request_error", start)


def test_errors_outside_the_routes_have_the_same_shape(http):
    assert error_of(http.post("/v1/messages/batches", json={}))[:2] == (404, "not_found_error")
    assert error_of(http.get("/v1/messages"))[:2] == (405, "invalid_request_error")
    large = http.post("/v1/messages", json={"messages": asking("greet", "a" * 2**20)})
    assert (large.status_code, large.json()["error"]["type"]) == (413, "request_too_large")


def test_a_queued_stream_is_pinged_and_disconnects_cancel(http):
    """The model runs one request at a time, so an endless one that went on would block the last."""
    with http.stream("POST", "/v1/messages", json=ENDLESS | {"stream": True}) as running:
        lines = running.iter_lines()
        assert "event: content_block_delta" in lines
        with http.stream("POST", "/v1/messages", json=ENDLESS | {"stream": True}) as queued:
            assert 'data: {"type":"ping"}' in queued.iter_lines()
        with pytest.raises(httpx.ReadTimeout):
            http.post("/v1/messages", json=ENDLESS, timeout=httpx.Timeout(30, read=0.5))
    assert http.post("/v1/messages", json={"messages": asking("greet")}).json()["stop_reason"] == "end_turn"
