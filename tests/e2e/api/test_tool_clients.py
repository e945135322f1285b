"""Real clients against a daemon: SmolLM2, and a tiny random model that takes each template in turn."""

import json
from typing import Literal

import httpx
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel, Field

from tests.support.daemon import running_daemon
from tests.support.tool_models import TEMPLATES, make_tool_model

QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]


class Weather(BaseModel):
    """Get the weather in a city."""

    city: Literal["Oslo", "Lima"]
    days: int = Field(ge=1, le=9)


class Truth(BaseModel):
    kind: Literal["truth"]
    value: bool


class Negation(BaseModel):
    kind: Literal["not"]
    of: "Truth | Negation" = Field(discriminator="kind")


TOOL = openai.pydantic_function_tool(Weather)
NAMED = {"type": "function", "function": {"name": "Weather"}}


@pytest.fixture(scope="module")
def tiny_daemon(tmp_path_factory):
    tool_folder = make_tool_model(tmp_path_factory.mktemp("tools"))
    config = {"model": {"model_name": tool_folder, "max_seq_len": 2048, "reasoning": True}}
    with running_daemon(tool_folder.parent, config, environment={"OMP_NUM_THREADS": "1"}) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def tiny(tiny_daemon):
    with tiny_daemon.client() as client:

        def tiny(template):
            tiny_daemon.request("/v1/template/switch", {"prompt_template_name": template})
            return client.chat.completions

        yield tiny


@pytest.fixture(scope="module")
def langchain(daemon):
    from langchain_openai import ChatOpenAI

    with httpx.Client(trust_env=False) as http:
        access = {"base_url": f"{daemon.url}/v1", "api_key": daemon.api_key, "http_client": http}
        yield ChatOpenAI(model="smol", temperature=0, max_retries=0, **access)


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_forced_call_whole_and_streamed_and_its_follow_up(tiny, template):
    completions = tiny(template)
    request = {
        "model": "model",
        "messages": QUESTION,
        "tools": [TOOL],
        "tool_choice": NAMED,
        "n": 2,
        "seed": 1,
    }
    request["extra_body"] = {"thinking_budget": 2}
    whole = completions.create(**request)
    ChatCompletion.model_validate(whole.to_dict(), strict=True)
    with completions.stream(**request) as stream:
        for event in stream:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.to_dict(), strict=True)
        streamed = stream.get_final_completion()

    for choice, streamed_choice in zip(whole.choices, streamed.choices, strict=True):
        [call], [streamed_call] = choice.message.tool_calls, streamed_choice.message.tool_calls
        assert streamed_call.function.parsed_arguments == Weather.model_validate_json(call.function.arguments)
        assert (choice.finish_reason, streamed_choice.finish_reason) == ("tool_calls", "tool_calls")
        assert (choice.message.content, streamed_choice.message.content) == (None, None)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    after = completions.create(
        model="model", messages=[*QUESTION, choice.message, result], tools=[TOOL], max_tokens=1
    )
    assert after.usage.prompt_tokens > whole.usage.prompt_tokens + len(call.function.arguments) // 2


def test_a_recursive_model_as_format_and_as_tool_whole_and_streamed(tiny):
    completions = tiny("qwen3_coder")
    request = {"model": "model", "messages": QUESTION, "seed": 1, "extra_body": {"thinking_budget": 0}}
    as_format = request | {"response_format": Negation}
    with completions.stream(**as_format) as stream:
        streamed = stream.get_final_completion()
    for reply in (completions.parse(**as_format), streamed):
        assert isinstance(reply.choices[0].message.parsed, Negation)

    as_tool = request | {"tools": [openai.pydantic_function_tool(Negation)], "tool_choice": "required"}
    as_tool["parallel_tool_calls"] = False
    with completions.stream(**as_tool) as stream:
        streamed = stream.get_final_completion()
    for reply in (completions.parse(**as_tool), streamed):
        assert isinstance(reply.choices[0].message.tool_calls[0].function.parsed_arguments, Negation)


def test_the_budget_closes_reasoning_and_the_forced_call_follows(tiny):
    extra = {
        "template_vars": {"opening": "<think>"},
        "thinking_budget": 5,
        "reasoning_budget_message": " Enough.",
    }
    request = {"model": "model", "messages": QUESTION, "functions": [TOOL["function"]], "seed": 1}
    request |= {"function_call": {"name": "Weather"}, "extra_body": extra}
    completions = tiny("mistral")
    [choice] = completions.create(**request).choices
    assert choice.message.reasoning_content.endswith(" Enough.")
    assert choice.finish_reason == "function_call"
    Weather.model_validate_json(choice.message.function_call.arguments)
    deltas = [chunk.choices[0].delta.to_dict() for chunk in completions.create(**request, stream=True)]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == choice.message.reasoning_content
    first, *others = [delta["function_call"] for delta in deltas if "function_call" in delta]
    assert first == {"name": "Weather", "arguments": ""}
    assert "".join(part["arguments"] for part in others) == choice.message.function_call.arguments


@pytest.mark.slow
def test_langchain_invokes_and_streams(langchain):
    question = "What is the capital of France?"
    assert "Paris" in (whole := langchain.invoke(question).content)
    assert "".join(chunk.content for chunk in langchain.stream(question)) == whole


@pytest.mark.slow
def test_langchain_calls_a_tool_and_answers_from_its_result(langchain):
    from langchain_core.messages import ToolMessage

    forced = langchain.bind_tools([Weather], tool_choice="required", parallel_tool_calls=False)
    asked = forced.invoke(QUESTION)
    [call] = asked.tool_calls
    assert Weather(**call["args"]).city == "Oslo"
    first, *chunks = forced.stream(QUESTION)
    assert [one["args"] for one in sum(chunks, first).tool_calls] == [call["args"]]

    result = ToolMessage(json.dumps({"Oslo": "17 degrees"}), tool_call_id=call["id"])
    answering = langchain.bind_tools([Weather], tool_choice="none")
    begun = {"response_prefix": "The temperature in Oslo is"}  # so small a model would repeat its call
    assert "17" in answering.invoke([*QUESTION, asked, result], max_tokens=8, extra_body=begun).content


@pytest.mark.slow
@pytest.mark.parametrize("method", ["function_calling", "json_schema"])
def test_langchain_gets_structured_output(langchain, method):
    assert langchain.with_structured_output(Weather, method=method).invoke(QUESTION).city == "Oslo"
