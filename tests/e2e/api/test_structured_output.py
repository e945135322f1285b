"""Formats and banned strings, through the official client."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def wrapped(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}


WORD = {"type": "string", "maxLength": 16}
CITY = closed(city={"enum": ["Paris", "Zürich"]})
TASKS = {
    "Invent a person.": closed(
        name={"type": "string"}, age={"type": "integer", "minimum": 18, "maximum": 99}
    ),
    "List some fruits.": {"type": "array", "items": WORD, "minItems": 2, "maxItems": 4},
    "Invent an order.": closed(
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        day={"type": "string", "format": "date"},
        price={"type": "number", "exclusiveMinimum": 0, "maximum": 50, "multipleOf": 0.5},
    ),
    "Describe a pet.": {
        "anyOf": [
            closed(kind={"const": "chat 🐈"}, indoors={"type": "boolean"}),
            closed(kind={"const": "犬"}, toy=WORD),
        ]
    },
    "Give the two ends of a line.": {
        **closed(
            start={"$ref": "#/$defs/point"}, end={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/point"}]}
        ),
        "$defs": {"point": closed(x={"enum": [1, 2, 3]}, y={"type": "integer", "minimum": -9, "maximum": 9})},
        "x-guidance": {"whitespace_flexible": False},
    },
}


@pytest.mark.slow
def test_a_hundred_sampled_answers_that_end_all_validate(chat):
    def draw(task, seed):
        options = {"temperature": 1, "top_p": 1, "n": 4, "seed": seed, "max_tokens": 56}
        return task, chat(f"{task} Answer in JSON.", response_format=wrapped(TASKS[task]), **options).choices

    ended, drawn = {task: [] for task in TASKS}, 0
    for first_seed in range(0, 30, 5):
        rounds = [
            (task, first_seed + seed) for task in TASKS for seed in range(-((len(ended[task]) - 20) // 4))
        ]
        with ThreadPoolExecutor(25) as threads:
            for task, choices in threads.map(lambda one: draw(*one), rounds):
                drawn += len(choices)
                ended[task] += [
                    choice.message.content for choice in choices if choice.finish_reason == "stop"
                ]

    print(f"{sum(map(len, ended.values()))} of {drawn} ended")
    for task, answers in ended.items():
        assert len(answers) >= 20 and len(set(answers)) > 3
        for answer in answers:
            jsonschema.validate(json.loads(answer), TASKS[task], format_checker=jsonschema.FormatChecker())


def test_the_client_parses_into_its_own_class(client):
    class Capital(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]
        is_large: bool

    messages = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    reply = client.chat.completions.parse(
        model="smol", messages=messages, response_format=Capital, temperature=0
    )
    assert reply.choices[0].message.parsed.city == "Paris"


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": wrapped(CITY)},
        {"response_format": {"type": "json_schema", "json_schema": CITY}},
        {"json_schema": CITY, "response_format": {"type": "text"}, "grammar_string": "", "regex_pattern": ""},
        {"json_schema": json.dumps(CITY), "min_tokens": 90},
        {"json_schema": CITY, "ban_eos_token": True},
    ],
)
def test_each_way_to_send_a_schema(chat, fields):
    (choice,) = chat(model="tagged", max_tokens=200, extra=fields).choices
    assert choice.finish_reason == "stop"
    jsonschema.validate(json.loads(choice.message.content), CITY)


@pytest.mark.parametrize("kind", ["json", "json_object"])
def test_any_object(complete, kind):
    (choice,) = complete(
        '{"a": 1}\n{"a": 2}\n', max_tokens=20, extra={"response_format": {"type": kind}}
    ).choices
    assert json.loads(choice.text).keys() == {"a"}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"regex_pattern": r" ?(Yes|No), \d{2}/\d"}, r" ?(Yes|No), [0-9]{2}/[0-9]"),
        ({"grammar_string": 'root ::= "(" item{1,2} ")" # few\nitem ::= [a-c]'}, r"\([a-c]{1,2}\)"),
        ({"grammar_string": '%llguidance {}\nstart: N "+" N\nN: /[0-9]/ // }'}, r"[0-9]\+[0-9]"),
    ],
    ids=["regex", "GBNF", "Lark"],
)
def test_other_formats_whole_and_streamed(chat, complete, fields, expected):
    chunks = list(chat(model="tagged", max_tokens=60, stream=True, extra=fields))
    assert re.fullmatch(expected, "".join(chunk.choices[0].delta.content or "" for chunk in chunks))
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert re.fullmatch(expected, complete(model="tagged", max_tokens=60, extra=fields).choices[0].text)


def test_a_banned_string_is_never_streamed(chat):
    assert chat(max_tokens=8).choices[0].message.content.startswith("The capital of France is Paris")
    chunks = list(chat(max_tokens=8, stream=True, logprobs=True, extra={"banned_strings": "OF FRANCE is"}))
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text.startswith("The capital ") and not text.startswith("The capital of")
    scored = [
        entry.token
        for chunk in chunks
        if (logprobs := chunk.choices[0].logprobs)
        for entry in logprobs.content
    ]
    assert "".join(scored) == text


def test_contradictory_constraints_fail_only_their_request(complete):
    with pytest.raises(openai.BadRequestError, match="no way around the banned string 'b'"):
        complete(model="tagged", extra={"regex_pattern": "ab", "banned_strings": ["b"]})
    assert complete(model="tagged", extra={"regex_pattern": "ab"}).choices[0].text == "ab"


CHAIN = "start: a0\n" + "".join(f"a{index}: a{index + 1}\n" for index in range(9000)) + 'a9000: "a"'
BAD_REQUESTS = [
    ({"response_format": {"type": "xml"}}, "response_format.type", "json_object"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "required"),
    ({"response_format": wrapped({"uniqueItems": True})}, "response_format", "uniqueItems"),
    ({"json_schema": "{"}, "json_schema", "should be JSON"),
    ({"json_schema": {"$ref": "#"}}, "json_schema", "No text matches"),
    ({"json_schema": CITY, "regex_pattern": "a"}, "regex_pattern", "json_schema and regex_pattern"),
    ({"json_schema": CITY, "ignore_eos": True}, "ignore_eos", "must end"),
    ({"regex_pattern": "a("}, "regex_pattern", "unclosed group"),
    ({"regex_pattern": "a{40000}"}, "regex_pattern", "dictates more than"),
    ({"regex_pattern": "a" * 2**20}, "regex_pattern", "the limit is"),
    ({"grammar_string": "root ::= other"}, "grammar_string", "no rule named other"),
    ({"grammar_string": "start: <|none|>"}, "grammar_string", "unknown special token"),
    ({"grammar_string": CHAIN}, "grammar_string", "nested too deeply"),
    pytest.param({"regex_pattern": "a?" * 90000}, "regex_pattern", "Make it simpler", marks=pytest.mark.slow),
    ({"banned_strings": [1]}, "banned_strings", "list of strings"),
    ({"banned_strings": "a" * 257}, "banned_strings", "at most 256"),
]


@pytest.mark.parametrize(("fields", "param", "cause"), BAD_REQUESTS)
def test_refused_before_a_stream_starts(chat, fields, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        chat(stream=True, extra=fields)
    assert refusal.value.param == param


def test_no_reference_is_fetched(chat, tmp_path):
    (tmp_path / "city.json").write_text(json.dumps(CITY))
    with socket.create_server(("127.0.0.1", 0)) as server:
        for address in (
            f"http://127.0.0.1:{server.getsockname()[1]}/city.json",
            (tmp_path / "city.json").as_uri(),
        ):
            with pytest.raises(openai.BadRequestError, match="does not fetch"):
                chat(extra={"json_schema": {"$ref": address}})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
