import json
import re

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from endpoints.generation.events import Block, BlockStart, Finished, TextDelta, Usage
from endpoints.http.errors import ApiError
from endpoints.openai.responses.protocol import Responses
from endpoints.openai.responses.store import ResponseStore
from loaders.settings.limits import LimitSettings

EVENT = TypeAdapter(ResponseStreamEvent)


def start(body, store=None):
    protocol = Responses(store or ResponseStore(), b"", LimitSettings())
    return protocol, protocol.to_request(body)


@pytest.mark.parametrize(
    ("status", "code"), [(400, "invalid_prompt"), (429, "rate_limit_exceeded"), (503, "server_error")]
)
def test_a_stream_that_waits_for_its_model_and_then_fails(status, code):
    protocol, _ = start({"input": "Hi"})
    sent = protocol.keep_alive() + protocol.encode_start("m", 1)
    sent += protocol.encode_events([BlockStart("text"), TextDelta("Hel")])
    sent += protocol.encode_error(ApiError("It broke.", status=status))
    events = [
        EVENT.validate_python(json.loads(data), strict=True) for data in re.findall(rb"data: (.*)", sent)
    ]
    assert [event.type for event in events[:3]] == ["response.created", *["response.in_progress"] * 2]
    failed = events[-1].response
    assert (failed.status, failed.error.code, failed.error.message) == ("failed", code, "It broke.")
    assert (failed.output_text, failed.output[0].status) == ("Hel", "incomplete")


def test_an_interleaved_reply_comes_back_as_one_message():
    store = ResponseStore()
    protocol, _ = start({"input": "Hi", "tools": [{"type": "custom", "name": "run"}]}, store)
    blocks = [
        Block("reasoning", "Hm. "),
        Block("text", "First "),
        Block("tool_call", '{"input": "ls"}', "run", "call_1"),
        Block("reasoning", "Yes."),
        Block("text", "then."),
    ]
    output = json.loads(protocol.encode_whole(blocks, Finished("tool_calls", Usage(1, 0, 1, 0))))["output"]
    _, recalled = start({"previous_response_id": protocol.id}, store)
    _, resent = start({"input": [{"role": "user", "content": "Hi"}, *output]})
    call = {"id": "call_1", "function": {"name": "run", "arguments": '{"input":"ls"}'}}
    reply = {
        "role": "assistant",
        "content": "First then.",
        "reasoning_content": "Hm. Yes.",
        "tool_calls": [call],
    }
    assert (
        recalled.fields["messages"] == resent.fields["messages"] == [{"role": "user", "content": "Hi"}, reply]
    )
    assert (recalled.recalled_bytes > 0, resent.recalled_bytes) == (True, 0)


def test_extra_fields_are_passed_on_and_hints_are_not():
    extra = {"min_p": 0.1, "chat_template_kwargs": {"enable_thinking": False}, "max_tokens": 5}
    _, request = start({"input": "Hi", "store": True, "service_tier": "flex", **extra})
    assert request.fields == extra | {"messages": [{"role": "user", "content": "Hi"}]}
