import pytest
import torch
from transformers import AutoModelForCausalLM

TEXT = "The café in Paris sells 😀 and bread"


@pytest.fixture(scope="module")
def oracle(smol_folder):
    """Row i holds transformers' logprobs for the token after ids[i]."""
    model = AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)

    @torch.inference_mode()
    def logprobs(ids):
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)

    return logprobs


def close_to(values):
    return pytest.approx(values.tolist(), abs=1e-3)


def test_scoring_prompts_as_lm_eval_does(complete, oracle, smol_tokenizer):
    prompts = [smol_tokenizer.encode(TEXT * 8), smol_tokenizer.encode("Two plus two is four"), [100]]
    for _ in range(2):  # the second time, the prefix cache holds them
        reply = complete(prompts, echo=True, logprobs=1, max_tokens=0)
        for ids, choice in zip(prompts, reply.choices, strict=True):
            expected, got = oracle(ids)[:-1], choice.logprobs
            assert choice.text == smol_tokenizer.decode(ids)
            assert (got.token_logprobs[0], got.top_logprobs[0]) == (None, None)
            assert got.token_logprobs[1:] == close_to(expected[range(len(ids) - 1), ids[1:]])
            assert [max(top.values()) for top in got.top_logprobs[1:]] == close_to(expected.max(-1).values)
        assert reply.usage.completion_tokens == 0


def test_echo_runs_on_into_the_completion(complete, oracle, smol_tokenizer):
    [choice] = complete(TEXT, echo=True, logprobs=3, max_tokens=3).choices
    ids = smol_tokenizer.encode(TEXT)
    for _ in range(3):
        ids.append(int(oracle(ids)[-1].argmax()))
    expected, got = oracle(ids)[:-1], choice.logprobs
    assert choice.text == smol_tokenizer.decode(ids)
    assert got.token_logprobs[1:] == close_to(expected[range(len(ids) - 1), ids[1:]])
    for token, offset, top, row in zip(
        got.tokens[1:], got.text_offset[1:], got.top_logprobs[1:], expected, strict=True
    ):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)
        assert token in top
        assert sorted(top.values(), reverse=True)[:3] == close_to(row.topk(3).values)

    chunks = [chunk.choices[0] for chunk in complete(TEXT, echo=True, logprobs=3, max_tokens=3, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [offset for chunk in chunks for offset in chunk.logprobs.text_offset] == got.text_offset


def test_echo_without_logprobs_and_with_a_stop_string_in_the_prompt(complete):
    [choice] = complete("1, 2, 3, 4,", echo=True, stop=",").choices
    assert (choice.text, choice.logprobs) == ("1, 2, 3, 4, 5", None)


def test_an_added_bos_is_not_part_of_the_echoed_text(complete):
    [choice] = complete("Hello world", model="bare", echo=True, logprobs=0, max_tokens=0).choices
    assert (choice.text, choice.logprobs.text_offset) == ("Hello world", [0, 0, 5])


def test_chat_logprobs_are_the_models_own_whatever_the_sampling(chat, oracle, smol_tokenizer):
    messages = [{"role": "user", "content": "Name a colour."}]
    parameters = {
        "logprobs": True,
        "top_logprobs": 4,
        "max_tokens": 5,
        "temperature": 1.7,
        "top_p": 0.5,
        "seed": 1,
    }
    [choice] = chat(messages, **parameters).choices
    entries = choice.logprobs.content
    prompt = smol_tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = oracle(prompt + [entry.token_id for entry in entries])[len(prompt) - 1 : -1]
    assert len(entries) == 5
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry, row in zip(entries, expected, strict=True):
        assert entry.logprob == close_to(row[entry.token_id])
        assert [top.logprob for top in entry.top_logprobs] == close_to(row.topk(4).values)
        assert [top.token for top in entry.top_logprobs] == [
            smol_tokenizer.decode([i]) for i in row.topk(4).indices
        ]

    streamed = [chunk.choices[0].logprobs for chunk in chat(messages, stream=True, **parameters)]
    assert [entry.token for part in streamed if part for entry in part.content] == [e.token for e in entries]


def test_the_end_token_has_no_entry(chat):
    [choice] = chat(logprobs=True).choices
    assert choice.finish_reason == "stop"
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    assert choice.logprobs.content[0].top_logprobs == []
