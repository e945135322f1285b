"""Decodes OpenAI's token ids to text. LangChain sends them as embedding input, whatever the model."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future

import tiktoken

from endpoints.http.errors import ApiError

_ENCODING = "cl100k_base"

logger = logging.getLogger(__name__)


class OpenAiVocabulary:
    """tiktoken downloads the vocabulary on first use unless it is cached, and sets no timeout."""

    def __init__(self, timeout_s: float = 15.0, retry_after_s: float = 60.0) -> None:
        self._timeout_s = timeout_s
        self._retry_after_s = retry_after_s
        self._attempt: Future[tiktoken.Encoding | None] = Future()
        self._attempt.set_result(None)
        self._began_s = -math.inf

    async def get(self) -> tiktoken.Encoding:
        """All requests share one download and its deadline. A download that finishes late is still used."""
        has_failed = self._attempt.done() and not self._attempt.result()
        if has_failed and time.monotonic() - self._began_s >= self._retry_after_s:
            self._attempt, self._began_s = Future(), time.monotonic()
            self._attempt.set_running_or_notify_cancel()
            # A pool thread would block the daemon's exit for as long as the download hangs.
            threading.Thread(target=_fetch, args=(self._attempt,), daemon=True).start()
        attempt, left_s = self._attempt, self._began_s + self._timeout_s - time.monotonic()
        if not attempt.done() and left_s > 0:
            await asyncio.wait([asyncio.wrap_future(attempt)], timeout=left_s)
        if attempt.done() and (encoding := attempt.result()):
            return encoding
        raise ApiError(
            f"input holds OpenAI's token ids, and this server could not get their vocabulary ({_ENCODING}). "
            "Send text: in LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings.",
            param="input",
            code="unsupported_parameter",
        )


def _fetch(attempt: Future[tiktoken.Encoding | None]) -> None:
    try:
        attempt.set_result(tiktoken.get_encoding(_ENCODING))
    except Exception as error:  # tiktoken lets the errors of its HTTP library and its cache through.
        logger.warning("tiktoken could not get %s, which TIKTOKEN_CACHE_DIR may hold: %r", _ENCODING, error)
        attempt.set_result(None)


def decode_ids(inputs: Sequence[str | list[int]], encoding: tiktoken.Encoding) -> list[str]:
    texts = []
    for index, given in enumerate(inputs):
        try:
            # A client that splits a long text may split a character.
            texts.append(given if isinstance(given, str) else encoding.decode(given, errors="replace"))
        except (KeyError, OverflowError):
            problem = f"input[{index}] holds a token id that is not in {_ENCODING}, OpenAI's vocabulary."
            raise ApiError(problem, param="input", code="invalid_value") from None
    return texts
