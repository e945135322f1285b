"""With greedy sampling, SmolLM2 continues "1, 2, 3, 4," with " 5, 6, 7, ...", one character per token."""

import openai
import pytest
from openai.types import Completion

COUNTING = " 5, 6, 7"
HELLO, WORLD, SPECIAL = 22557, 1526, 1  # in Mistral's vocabulary: "▁Hello", "▁world", "<s>"


def joined(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    assert [choice.finish_reason for choice in choices[:-1]] == [None] * (len(choices) - 1)
    return "".join(choice.text for choice in choices), choices[-1].finish_reason


def test_an_unstreamed_completion(complete, smol_tokenizer):
    reply = complete()
    Completion.model_validate(reply.to_dict(), strict=True)
    assert (reply.id[:5], reply.model) == ("cmpl-", "smol")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (COUNTING, "length")
    prompt_tokens = len(smol_tokenizer.encode("1, 2, 3, 4,"))
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (
        prompt_tokens,
        8,
        prompt_tokens + 8,
    )


def test_max_tokens_defaults_to_16_and_0_means_none(complete):
    assert (
        complete(model="tagged", max_tokens=openai.omit, logit_bias={HELLO: 100}).usage.completion_tokens
        == 16
    )
    nothing = complete(max_tokens=0)
    assert (nothing.choices[0].text, nothing.choices[0].finish_reason) == ("", "length")
    assert nothing.usage.completion_tokens == 0


@pytest.mark.parametrize(
    ("stop", "text", "finish_reason"),
    [
        (" 5,", "", "stop"),  # The stop string spans three tokens.
        (["never", ","], " 5", "stop"),
        ("5, ", " ", "stop"),
        (", 6!", " 5, 6", "length"),  # A partial match is still held at the token limit.
        ("5,!", " 5, 6", "length"),
        ("4, 5", " 5, 6", "length"),  # The prompt is not part of a match.
        (["", "6"], " 5, ", "stop"),  # The match is in the last token.
    ],
)
def test_stop_strings_whole_and_streamed(complete, stop, text, finish_reason):
    [whole] = complete(stop=stop, logprobs=0, max_tokens=5).choices
    assert (whole.text, whole.finish_reason) == (text, finish_reason)
    assert "".join(whole.logprobs.tokens) == text
    chunks = list(complete(stop=stop, logprobs=0, max_tokens=5, stream=True))
    assert joined(chunks) == (text, finish_reason)
    assert [token for chunk in chunks for token in chunk.choices[0].logprobs.tokens] == whole.logprobs.tokens


@pytest.mark.parametrize("stream", [False, True])
def test_eos_reason_and_stop_str(complete, smol_tokenizer, stream):
    def ending(**parameters):
        reply = complete(stream=stream, max_tokens=4, **parameters)
        last = (list(reply)[-1] if stream else reply).choices[0]
        return last.eos_reason, last.stop_str

    assert ending(stop=", 6") == ("max_new_tokens", None)
    assert ending(stop=["never", " 5!", "5,"]) == ("stop_string", "5,")
    assert ending(stop=smol_tokenizer.encode("5")) == ("stop_token", "5")


def test_usage_has_timings_that_are_always_numbers(complete):
    usage = complete().usage
    assert usage.prompt_time + usage.completion_time == pytest.approx(usage.total_time, abs=1e-5)
    assert usage.prompt_tokens_per_sec == pytest.approx(usage.prompt_tokens / usage.prompt_time, rel=0.01)
    assert 0 < usage.completion_tokens_per_sec * usage.completion_time < 7.01
    nothing = complete(max_tokens=0).usage
    assert (nothing.completion_time, nothing.completion_tokens_per_sec) == (0, 0)


def test_usage_ends_at_the_stop_string(complete):
    assert complete(stop="6", max_tokens=100).usage.completion_tokens == 5


def test_stops_do_not_count_before_min_tokens(complete, smol_tokenizer):
    [comma] = smol_tokenizer.encode(",")
    assert complete(stop=[comma]).choices[0].text == " 5"
    assert complete(stop=",", extra={"min_tokens": 2}).choices[0].text == " 5"
    assert complete(stop=",", extra={"min_tokens": 3}).choices[0].text == " 5, 6"
    assert complete(stop=[comma], max_tokens=6, extra={"min_tokens": 5}).usage.completion_tokens > 5


def test_lists_of_prompts_and_of_token_ids(complete, smol_tokenizer):
    prompts = ["1, 2, 3, 4,", "The capital of France is"]
    alone = [complete(prompt, max_tokens=3).choices[0].text for prompt in prompts]
    ids = [smol_tokenizer.encode(prompt) for prompt in prompts]
    assert complete(ids[1], max_tokens=3).choices[0].text == alone[1]
    for given in (prompts, ids):
        reply = complete(given, n=2, max_tokens=3)
        assert [(c.index, c.text) for c in reply.choices] == [(i, alone[i // 2]) for i in range(4)]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, ids)), 12)
    chunks = list(complete(prompts, n=2, max_tokens=3, stream=True))
    assert [joined(chunks, index) for index in range(4)] == [(alone[i // 2], "length") for i in range(4)]


def test_one_choice_stopping_leaves_the_others_running(complete):
    choices = complete(["1, 2, 3, 4,", "a, b, c,"], stop="5", max_tokens=3).choices
    assert [choice.finish_reason for choice in choices] == ["stop", "length"]


def test_seeds(complete):
    def texts(**parameters):
        reply = complete(model="tagged", temperature=1, max_tokens=3, extra={"top_k": 0}, **parameters)
        return [choice.text for choice in reply.choices]

    three = texts(seed=7, n=3)
    assert len(set(three)) == 3
    assert texts(seed=7, n=3) == three
    assert texts(seed=7) == three[:1]
    assert texts(seed=8)[0] not in three
    assert texts(seed=-5) == texts(seed=-5)
    assert texts() != texts()
    assert texts(seed=-1) != texts(seed=-1)


@pytest.mark.parametrize(
    "filters", [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-40}]
)
def test_the_narrowest_filters_are_greedy(complete, filters):
    assert complete(temperature=5, max_tokens=2, extra=filters).choices[0].text == " 5"


@pytest.mark.parametrize(
    "penalty",
    [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 50}, {"rep_pen": 50}],
)
def test_penalties_break_a_repetition(complete, penalty):
    # The bias ties the two words, which the random model alone barely tells apart.
    biased = {"model": "tagged", "max_tokens": 2, "logit_bias": {HELLO: 100, WORLD: 99}}
    assert complete("a", **biased).choices[0].text == " Hello Hello"
    assert complete("a", extra=penalty, **biased).choices[0].text == " Hello world"


def test_banned_tokens(complete):
    biased = {"model": "tagged", "max_tokens": 1, "logit_bias": {HELLO: 100, WORLD: 50}}
    assert complete(extra={"banned_tokens": [HELLO]}, **biased).choices[0].text == " world"
    assert complete(extra={"custom_token_bans": f"5, {HELLO}"}, **biased).choices[0].text == " world"


@pytest.mark.parametrize("end_id", [2, 7])
def test_each_end_id_stops_unless_ignored_or_banned(complete, end_id):
    def run(**extra):
        reply = complete(model="tagged", max_tokens=3, logit_bias={end_id: 100, HELLO: 50}, extra=extra)
        return reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens

    assert run() == ("", "stop", 1)
    assert run(min_tokens=2) == (" Hello Hello", "stop", 3)
    assert run(ban_eos_token=True) == (" Hello Hello Hello", "length", 3)
    assert run(ignore_eos=True) == ("" if end_id == 2 else "\x04" * 3, "length", 3)


def test_special_tokens_are_hidden_but_can_be_shown_or_stopped_at(complete):
    def run(**parameters):
        [choice] = complete(model="tagged", max_tokens=2, logit_bias={SPECIAL: 100}, **parameters).choices
        return choice.text, choice.finish_reason

    assert run() == ("", "length")
    assert run(extra={"skip_special_tokens": False}) == ("<s><s>", "length")
    assert run(stop="<s>") == ("", "stop")


def test_one_bos_and_token_arrays_as_given(complete):
    def prompt_tokens(prompt, **extra):
        reply = complete(prompt, model="bare", max_tokens=0, echo=True, logprobs=0, extra=extra)
        return reply.choices[0].logprobs.tokens

    assert prompt_tokens("Hello") == prompt_tokens("<s> Hello") == ["<s>", " Hello"]
    assert prompt_tokens("Hello", add_bos_token=False) == prompt_tokens([HELLO]) == [" Hello"]
    assert prompt_tokens([1, 1, HELLO]) == ["<s>", "<s>", " Hello"]
    assert prompt_tokens("") == ["<s>"]


def test_an_empty_prompt_starts_a_document(complete):
    assert complete("", max_tokens=1).usage.total_tokens == 2


def test_an_emoji_of_four_byte_tokens_streams_whole(complete):
    # Mistral's byte tokens are 3 + byte. Falling biases and a penalty select these four in order.
    bias = {3 + byte: 100 - 5 * index for index, byte in enumerate("😀".encode())}
    forced = {"model": "tagged", "logit_bias": bias, "extra": {"repetition_penalty": 50}}
    assert [
        c.choices[0].text for c in complete(max_tokens=4, stream=True, **forced) if c.choices[0].text
    ] == ["😀"]
    [cut] = complete(max_tokens=2, logprobs=0, **forced).choices
    assert (cut.text, cut.logprobs.tokens) == ("\ufffd", ["bytes:\\xf0", "bytes:\\x9f"])


def test_the_first_token_gets_a_chunk_even_without_text(complete):
    beyond_the_tokenizer = {32063: 100}
    chunks = list(
        complete([5, 6], model="tagged", max_tokens=60, logit_bias=beyond_the_tokenizer, stream=True)
    )
    assert [(c.choices[0].text, c.choices[0].finish_reason) for c in chunks] == [("", None), ("", "length")]


def test_generation_config_fills_in_what_a_request_leaves_out(complete):
    def text(**extra):
        return complete(model="tagged", temperature=openai.omit, extra=extra).choices[0].text

    assert text() == text(temperature=0)  # its top_k is 1
    assert text(top_k=0) != text(temperature=0)


def test_max_tokens_is_clamped_to_the_context(complete):
    reply = complete([5] * 509, model="tagged", max_tokens=2**24, extra={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("tokens", "max_tokens"), [(512, 1), (513, 0)])
def test_a_prompt_one_token_too_long(complete, stream, tokens, max_tokens):
    assert complete([5] * (tokens - 1), model="tagged", max_tokens=max_tokens).usage.total_tokens == 512
    with pytest.raises(openai.BadRequestError, match=f"has {tokens} tokens.* is 512 tokens") as refusal:
        complete([5] * tokens, model="tagged", max_tokens=max_tokens, stream=stream)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "prompt")


def test_a_huge_prompt_is_rejected_without_tokenizing_all_of_it(complete):
    with pytest.raises(openai.BadRequestError, match=r"has more than \d{5} tokens"):
        complete("word " * 4_000_000)


def test_a_repeated_prompt_reports_cached_tokens(complete):
    prompt = list(range(1000, 1300))
    first, second = (complete(prompt, model="tagged", max_tokens=1).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens == 0
    assert 256 <= second.prompt_tokens_details.cached_tokens < 300
