import ast
import json
import re

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."
HELLO, WORLD = 22557, 1526  # "▁Hello" and "▁world" in Mistral's vocabulary


@pytest.fixture
def rendered(chat, daemon):
    """The prompt that a chat became, as `log_prompt` shows it."""

    def rendered(messages, **parameters):
        reply = chat(messages, max_tokens=1, **parameters)
        return ast.literal_eval(re.search(f"{reply.id} prompt: (.*)", daemon.log())[1])

    return rendered


def test_an_unstreamed_chat_completion(chat, smol_tokenizer):
    reply = chat(model="team/chat")
    ChatCompletion.model_validate(reply.to_dict(), strict=True)
    [choice] = reply.choices
    assert (reply.id[:9], reply.model) == ("chatcmpl-", "smol")
    assert (choice.message.content, choice.finish_reason, choice.logprobs) == (ANSWER, "stop", None)
    prompt = smol_tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert reply.usage.prompt_tokens == len(prompt)
    assert reply.usage.completion_tokens == len(smol_tokenizer.encode(ANSWER)) + 1


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_on_the_wire(http, include_usage):
    body = {"model": "smol", "messages": QUESTION, "temperature": 0, "stream": True}
    response = http.post(
        "/v1/chat/completions", json=body | {"stream_options": {"include_usage": include_usage}}
    )
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, end = [event for event in response.text.split("\n\n") if not event.startswith(":")]
    assert (done, end) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk, strict=True)
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1

    if include_usage:
        last = chunks.pop()
        assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 8)
    assert all(chunk.get("usage", "absent") == (None if include_usage else "absent") for chunk in chunks)
    first, *middle, final = [choice for chunk in chunks for choice in chunk["choices"]]
    assert first["delta"] == {"role": "assistant", "content": ""}
    assert "".join(choice["delta"]["content"] for choice in middle) == ANSWER
    assert {choice["finish_reason"] for choice in (first, *middle)} == {None}
    assert (final["delta"], final["finish_reason"]) == ({}, "stop")


def test_the_clients_stream_helper_rebuilds_several_choices(client, chat):
    parameters = {"n": 2, "seed": 3, "temperature": 2, "max_tokens": 5}
    with client.chat.completions.stream(model="smol", messages=QUESTION, **parameters) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    texts = [choice.message.content for choice in chat(**parameters).choices]
    assert [choice.message.content for choice in streamed.choices] == texts
    assert texts[0] != texts[1]


def test_token_limits(chat):
    def tokens(**parameters):
        reply = chat("Hi " * 480, model="tagged", logit_bias={HELLO: 100}, **parameters)
        assert reply.choices[0].finish_reason == "length"
        return reply.usage

    assert tokens(max_completion_tokens=3).completion_tokens == 3
    assert tokens(max_tokens=None, max_completion_tokens=2).completion_tokens == 2
    assert tokens().total_tokens == tokens(max_tokens=0).total_tokens == 512


def test_a_reply_does_not_open_with_sentencepieces_space(chat):
    forced = {"model": "tagged", "logit_bias": {HELLO: 100}, "max_tokens": 2}
    assert chat(**forced).choices[0].message.content == "Hello Hello"
    assert chat(extra={"response_prefix": "Oh"}, **forced).choices[0].message.content == " Hello Hello"


def test_text_parts_are_joined_for_every_role(rendered, smol_tokenizer):
    roles = ["system", "user", "assistant", "tool"]
    parts = [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]
    plain = [{"role": role, "content": "one two"} for role in roles]
    expected = smol_tokenizer.apply_chat_template(plain, add_generation_prompt=True, tokenize=False)
    assert rendered([{"role": role, "content": parts} for role in roles]) == expected


def test_messages_and_variables_reach_the_template(rendered):
    messages = [
        {"role": "developer", "content": "rules"},
        {"role": "user", "content": "hi", "name": "ann"},
        {"role": "assistant", "content": None},
    ]
    assert (
        rendered(messages, model="tagged")
        == "<s>forced-tag default-mood  system/: rules user/ann: hi assistant/:  "
    )
    extra = {"chat_template_kwargs": {"tag": "mine", "mood": "glad", "messages": []}}
    assert (
        rendered("hi", model="tagged", reasoning_effort="low", extra=extra)
        == "<s>forced-tag glad low user/: hi "
    )


def test_a_template_that_writes_bos_gets_no_second_one(chat, complete, rendered):
    without_bos = rendered("hi", model="tagged").removeprefix("<s>")
    reply = complete(f"<s>{without_bos}", model="tagged", echo=True, logprobs=0, max_tokens=0)
    assert reply.choices[0].logprobs.tokens.count("<s>") == 1
    assert chat("hi", model="tagged", max_tokens=1).usage.prompt_tokens == reply.usage.prompt_tokens


def test_a_named_template_that_writes_no_bos_gets_one(chat, complete, rendered):
    silent = {"model": "tagged", "extra": {"template_vars": {"bos_token": ""}}}
    bare = complete(rendered("hi", **silent), model="tagged", max_tokens=0, extra={"add_bos_token": False})
    assert chat("hi", max_tokens=1, **silent).usage.prompt_tokens == bare.usage.prompt_tokens + 1


def test_a_templates_stop_strings_end_the_reply(chat):
    forced = {"model": "tagged", "logit_bias": {WORLD: 100}, "max_tokens": 3}
    [choice] = chat(**forced).choices
    assert (choice.message.content, choice.finish_reason) == ("world", "stop")
    assert chat(extra={"ignore_eos": True}, **forced).choices[0].message.content == "world world world"


def test_continuing_the_final_message(chat):
    messages = [*QUESTION, {"role": "assistant", "content": "The capital of France"}]
    reply = chat(messages, extra={"continue_final_message": True, "add_generation_prompt": False})
    assert reply.choices[0].message.content == " is Paris."


def test_a_model_without_a_template_completes_and_names_the_setting(chat, complete):
    assert complete(model="bare", max_tokens=1).usage.completion_tokens == 1
    with pytest.raises(openai.BadRequestError, match="prompt_template"):
        chat(model="bare", stream=True)


def test_tabbys_fields_come_with_the_finish_reason(chat):
    [whole] = chat().choices
    assert (whole.finish_reason, whole.eos_reason, whole.stop_str) == ("stop", "stop_token", "<|im_end|>")
    *_, last, usage = chat(stop="capital", stream=True, stream_options={"include_usage": True})
    assert (last.choices[0].eos_reason, last.choices[0].stop_str) == ("stop_string", "capital")
    assert usage.usage.total_time > 0
