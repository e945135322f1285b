"""What happens when OpenAI's vocabulary cannot be downloaded. No request leaves this process."""

import asyncio
import threading

import pytest
import tiktoken

from endpoints.http.errors import ApiError
from endpoints.openai.tiktoken_ids import OpenAiVocabulary


async def assert_refused(vocabulary):
    with pytest.raises(ApiError, match="check_embedding_ctx_length=False") as refusal:
        await vocabulary.get()
    assert (refusal.value.status, refusal.value.param) == (400, "input")


@pytest.mark.parametrize(("retry_after_s", "expected_attempts"), [(60, 1), (0, 3)])
def test_a_failure_is_remembered_for_a_while(monkeypatch, retry_after_s, expected_attempts):
    attempts = []

    def fail(name):
        attempts.append(name)
        raise ConnectionError("no route")

    monkeypatch.setattr(tiktoken, "get_encoding", fail)
    vocabulary = OpenAiVocabulary(retry_after_s=retry_after_s)
    for _ in range(3):
        asyncio.run(assert_refused(vocabulary))
    assert attempts == ["cl100k_base"] * expected_attempts


def test_a_download_that_hangs_is_not_waited_for_or_repeated_and_counts_when_it_ends(monkeypatch):
    released, threads = threading.Event(), []

    def hang(name):
        threads.append(threading.current_thread())
        released.wait(60)
        return "the encoding"

    async def scenario():
        vocabulary = OpenAiVocabulary(timeout_s=0.05, retry_after_s=0)
        await asyncio.gather(assert_refused(vocabulary), assert_refused(vocabulary))
        await assert_refused(vocabulary)
        released.set()
        (thread,) = threads
        thread.join()
        assert await vocabulary.get() == "the encoding"

    monkeypatch.setattr(tiktoken, "get_encoding", hang)
    asyncio.run(scenario())
