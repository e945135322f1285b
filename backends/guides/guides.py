"""Makes the guide of each request that has rules."""

from pathlib import Path

from backends.guides.answer import Answer
from backends.guides.interface import Guide
from backends.guides.matcher import Matcher
from backends.guides.rule_guide import RuleGuide
from backends.guides.rules import Rules
from backends.guides.vocabulary import Vocabulary
from backends.requests import Request
from loaders.text.model_text import load_tokenizer
from loaders.text.tokenizer_config import read_tokenizer_config


class Guides:
    """Building this and `guide_for` both block. Threads may share it."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        tokenizer = load_tokenizer(folder, read_tokenizer_config(folder))
        self._adds_prefix_space = tokenizer.adds_prefix_space
        self._vocabulary = Vocabulary(tokenizer, vocab_size)

    def guide_for(self, request: Request) -> Guide:
        rules = request.rules or Rules()
        answer = self._answer(request, rules) if rules.grammar else None
        return RuleGuide(self._vocabulary, request, rules, answer)

    def _answer(self, request: Request, rules: Rules) -> Answer:
        def matcher(grammar: str) -> Matcher:
            return Matcher(self._vocabulary, grammar, request.stop_token_ids)

        plain, spaced = matcher(rules.grammar), None
        if rules.opens_text and self._adds_prefix_space:
            spaced = matcher(f'start: " " text\ntext: %lark {{\n{rules.grammar}\n}}')
        return Answer(self._vocabulary, plain, spaced)
