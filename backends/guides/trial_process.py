"""Compiles one grammar and walks a little way through it. A Trial comes in, and a Verdict goes out."""

import contextlib
import random
import re
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from backends.guides.grammars import GrammarError, lark_from_gbnf

LONGEST_TRIAL_S = 2  # of processor time, so that a busy machine refuses nothing more than an idle one

_MEMORY_BYTES = 2**30
_STACK_BYTES = 2**20  # less than a worker's threads have, so what passes here cannot overflow theirs
_WALKED_TOKENS = 32
_ALLOWED = re.compile(rb"[^\0]")
_LONGEST_FORCED_BYTES = 2**15  # text that must come is tokenized again for each of its tokens


class Trial(msgspec.Struct, frozen=True):
    grammar: str
    is_gbnf: bool = False
    vocab_size: int = 0  # 0 compiles it for no model in particular
    special_tokens: tuple[tuple[int, bytes], ...] = ()  # those that the grammar may name


class Verdict(msgspec.Struct, frozen=True):
    lark: str = ""
    problem: str = ""


class _Bytes:
    """A tokenizer with the model's special tokens at their ids, and past its ids a token for each byte."""

    bos_token_id = None

    def __init__(self, trial: Trial) -> None:
        self._first_byte_id = trial.vocab_size
        self.tokens = [b""] * trial.vocab_size + [bytes([byte]) for byte in range(255)] + [b"<|the end|>"]
        self.eos_token_id = len(self.tokens) - 1
        self.special_token_ids = [self.eos_token_id]
        for token_id, piece in trial.special_tokens:
            self.tokens[token_id] = piece
            self.special_token_ids.append(token_id)

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte_id + byte for byte in text]


def _judge(trial: Trial) -> Verdict:
    try:
        lark = lark_from_gbnf(trial.grammar) if trial.is_gbnf else trial.grammar
        if lark.lstrip().startswith("{"):  # llguidance would read it as a list of grammars
            raise GrammarError("It is neither Lark nor GBNF. A JSON Schema goes in json_schema.")
        if not trial.vocab_size:
            return Verdict(lark, LLMatcher.validate_grammar(lark))
        _walk(lark, _Bytes(trial))
    except GrammarError as error:
        return Verdict(problem=str(error))
    return Verdict(lark)


def _walk(lark: str, source: _Bytes) -> None:
    tokenizer = LLTokenizer(TokenizerWrapper(source), slices=[])
    matcher = LLMatcher(tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
    chooser = random.Random(0)
    for step in range(_WALKED_TOKENS):
        if len(matcher.compute_ff_bytes()) > _LONGEST_FORCED_BYTES:
            raise GrammarError(f"It dictates more than {_LONGEST_FORCED_BYTES} bytes in a row.")
        allowed = matcher.compute_logit_bias()
        if matcher.is_error():
            if not matcher.get_error().startswith("NoExtension"):
                raise GrammarError(matcher.get_error())
            if step == 0:
                raise GrammarError("No text matches it.")
        choices = [found.start() for found in islice(_ALLOWED.finditer(allowed, 0, source.eos_token_id), 256)]
        if not choices:
            return
        matcher.consume_token(chooser.choice(choices))


def main() -> None:
    for kind, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MEMORY_BYTES)):
        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (most, most))
    trial = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Trial)
    signal.setitimer(signal.ITIMER_PROF, LONGEST_TRIAL_S)
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        sys.stdout.buffer.write(msgspec.msgpack.encode(thread.submit(_judge, trial).result()))


if __name__ == "__main__":
    main()
