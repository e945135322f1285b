"""OpenAI's Agents SDK, on its default protocol, against a model that recites."""

import asyncio

import openai
import pytest
from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool, set_tracing_disabled
from openai.types.responses import ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.reciting import MAX_SEQ_LEN, cue

EVENT = TypeAdapter(ResponseStreamEvent)


class Forecast(BaseModel):
    city: str
    days: int


@pytest.fixture(params=["whole", "streamed"])
def run(request, daemon):
    set_tracing_disabled(True)

    async def run(agent, text, **options):
        async with openai.AsyncOpenAI(base_url=f"{daemon.url}/v1", api_key=daemon.api_key) as client:
            config = RunConfig(model="reciter", model_provider=OpenAIProvider(openai_client=client))
            if request.param == "whole":
                return await Runner.run(agent, text, run_config=config, **options)
            result = Runner.run_streamed(agent, text, run_config=config, **options)
            async for event in result.stream_events():
                if event.type == "raw_response_event":
                    EVENT.validate_python(event.data.to_dict(), strict=True)
            return result

    return lambda *arguments, **options: asyncio.run(run(*arguments, **options))


def test_text_and_reasoning(run):
    result = run(Agent(name="a", instructions="Be brief."), cue("think"))
    assert [item.type for item in result.new_items] == ["reasoning_item", "message_output_item"]
    assert result.final_output == "It is four."
    assert result.context_wrapper.usage.output_tokens_details.reasoning_tokens > 0


@pytest.mark.parametrize("is_stored", [False, True], ids=["whole history", "previous_response_id"])
def test_a_tool_loop_with_parallel_calls(run, is_stored):
    asked = []

    @function_tool
    def weather(city: str) -> str:
        """Returns the weather in a city."""
        asked.append(city)
        return "Sunny."

    result = run(Agent(name="a", tools=[weather]), cue("strict"), auto_previous_response_id=is_stored)
    assert (result.final_output, sorted(asked)) == ("It is sunny everywhere.", ["Lima", "Oslo", "Pune"])
    _, second, third = (response.usage for response in result.raw_responses)
    assert third.input_tokens_details.cached_tokens >= 0.9 * second.input_tokens


def test_an_output_type(run):
    assert run(Agent(name="a", output_type=Forecast), cue("json")).final_output == Forecast(
        city="Oslo", days=3
    )


def test_an_overflow(run):
    with pytest.raises(openai.APIError) as raised:
        run(Agent(name="a"), "1 " * MAX_SEQ_LEN)
    assert raised.value.code == "context_length_exceeded"
