"""The OpenAI client against a gpt-oss that recites its reply, with no setting for its format."""

import json
from itertools import pairwise
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.support.daemon import running_daemon
from tests.support.tool_models import HARMONY_TEMPLATE

SPECIAL = ["<|return|>", "<|call|>", "<|end|>", "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>"]
# A token has one successor, so a marker that comes again is spelled inside a longer token.
REPLY = [
    *("t", "<|channel|>", "analysis", "<|message|>", "Ask.", "<|end|>", "<|start|>"),
    "assistant<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary",
    *(" to=functions.Weather ", "<|constrain|>", 'json<|message|>{"city": ', '"Oslo"}', "<|call|>"),
]
QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]


class Weather(BaseModel):
    city: Literal["Oslo"]


TOOL = {"type": "function", "function": {"name": "Weather", "parameters": Weather.model_json_schema()}}


def make_reciting_model(folder):
    """Its layers add nothing, and its head maps each token of REPLY to the next. Every prompt ends in "t"."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import GptOssConfig, GptOssForCausalLM

    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [spell.pre_tokenize_str(text)[0][0] for text in REPLY]
    ids = {
        text: index for index, text in enumerate(dict.fromkeys(SPECIAL + sorted(spell.alphabet()) + pieces))
    }
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_local_experts": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = GptOssForCausalLM(GptOssConfig(vocab_size=len(ids), eos_token_id=0, **sizes, **heads))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        for channel, (piece, successor) in enumerate(pairwise(pieces)):
            model.model.embed_tokens.weight[ids[piece], channel] = 1
            model.lm_head.weight[ids[successor], channel] = 4
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE(ids, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = spell, decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|return|>"}))
    (folder / "chat_template.jinja").write_text(HARMONY_TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def completions(tmp_path_factory):
    folder = make_reciting_model(tmp_path_factory.mktemp("harmony") / "model")
    config = {"model": {"model_name": folder, "max_seq_len": 1024}}
    with (
        running_daemon(folder.parent, config, environment={"OMP_NUM_THREADS": "1"}) as daemon,
        daemon.client() as client,
    ):
        yield client.chat.completions


def test_a_call_with_reasoning_and_a_preamble_whole_and_streamed_and_its_follow_up(completions):
    request = {"model": "model", "tools": [TOOL], "temperature": 0, "reasoning_effort": "low"}
    whole = completions.create(messages=QUESTION, **request)
    with completions.stream(messages=QUESTION, **request) as stream:
        streamed = stream.get_final_completion()
    for [choice] in (whole.choices, streamed.choices):
        message, [call] = choice.message, choice.message.tool_calls
        assert (message.reasoning_content, message.content) == ("Ask.", "Wait.")
        assert (call.function.name, json.loads(call.function.arguments)) == ("Weather", {"city": "Oslo"})
        assert choice.finish_reason == "tool_calls"
    assert whole.choices[0].stop_str == "<|call|>"

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    after = completions.create(messages=[*QUESTION, message, result], max_tokens=4, **request)
    assert after.choices[0].message.reasoning_content == "Ask."
    assert after.usage.prompt_tokens > whole.usage.prompt_tokens + len("Ask.Wait.Weather.Oslo.Rain")


def test_a_format_and_a_forced_call_follow_the_reasoning(completions):
    request = {"model": "model", "messages": QUESTION, "temperature": 0}
    [answered] = completions.parse(response_format=Weather, **request).choices
    assert (answered.message.reasoning_content, answered.message.parsed) == ("Ask.", Weather(city="Oslo"))
    tools = [openai.pydantic_function_tool(Weather)]
    [called] = completions.parse(tools=tools, tool_choice="required", **request).choices
    assert (called.message.reasoning_content, called.message.content) == ("Ask.", None)
    assert called.message.tool_calls[0].function.parsed_arguments == Weather(city="Oslo")
