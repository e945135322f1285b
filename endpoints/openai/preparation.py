"""Checks a request against its model, and makes the job that runs it."""

from collections.abc import Iterable, Sequence
from functools import partial

from backends.guides.rules import Reasoning, Rules
from backends.served_model import ServedModel
from endpoints.errors import over_limit
from endpoints.openai.choice import Choice, spell_prompt
from endpoints.openai.engine_requests import make_requests
from endpoints.openai.job import Job
from endpoints.openai.parameters import ChatParameters, CompletionParameters, GenerationParameters
from endpoints.openai.parsed_choice import ParsedChoice
from endpoints.openai.prompts import Prompt, chat_prompt, completion_prompts
from endpoints.openai.reasoning import read_reasoning
from endpoints.openai.reply_parser import ReplyShape
from endpoints.openai.rules import Format, format_lark, make_rules
from endpoints.openai.tools.formats import choose_format
from endpoints.openai.tools.grammar import make_grammar, needs_grammar, under_grammar
from endpoints.openai.tools.offer import Offer, read_offer
from endpoints.openai.variations import negative_ids
from loaders.limits import LimitSettings
from loaders.text.tokenizer import Tokenizer

_DEFAULT_COMPLETION_TOKENS = 16
_RULE_CHARACTERS_PER_TOKEN = 4  # about what an id takes on its way to a worker


def prepare_completion(parameters: CompletionParameters, model: ServedModel, limits: LimitSettings) -> Job:
    if (sequences := len(parameters.prompts) * parameters.n) > limits.max_sequences:
        raise over_limit(f"n times the number of prompts is {sequences}", limits, "max_sequences", param="n")
    negative = negative_ids(parameters, model)
    prompts = _gather(completion_prompts(parameters, model), negative, parameters, limits, "prompt")
    max_tokens = _DEFAULT_COMPLETION_TOKENS if parameters.max_tokens is None else parameters.max_tokens
    rules = make_rules(parameters, model)
    _check_copies(rules, sequences, limits)
    return _prepare(parameters, prompts, negative, model, max_tokens, rules, echo=parameters.echo)


def prepare_chat(parameters: ChatParameters, model: ServedModel, limits: LimitSettings) -> Job:
    offer = read_offer(parameters)
    negative = negative_ids(parameters, model)
    [prompt] = _gather([chat_prompt(parameters, model, offer)], negative, parameters, limits, "messages")
    reasoning = read_reasoning(parameters, model, prompt.text or "")
    shape, with_calls = ReplyShape(reasoning) if reasoning else None, None
    if offer:
        shape, with_calls = _expect_calls(offer, parameters, model, reasoning)
    rules = make_rules(parameters, model, with_calls, reasoning, opens_text=prompt.opens_reply)
    _check_copies(rules, parameters.n, limits)
    return _prepare(parameters, [prompt], negative, model, parameters.max_tokens or None, rules, shape=shape)


def _expect_calls(
    offer: Offer, parameters: ChatParameters, model: ServedModel, reasoning: Reasoning | None
) -> tuple[ReplyShape, Format | None]:
    """Under a grammar, calls are read only where it holds them: after the reasoning, and properly opened."""
    dialect = choose_format(model.text, model.settings.tool_format).dialect
    answer_rule, grammar = format_lark(parameters), ""
    if needs_grammar(offer, bool(answer_rule)):
        dialect = under_grammar(dialect, offer, bool(answer_rule))
        grammar = make_grammar(offer, dialect, model.text.tokenizer, answer_rule)
    in_reasoning = model.settings.tool_calls_in_reasoning and not grammar
    shape = ReplyShape(
        reasoning, dialect, offer.signatures, in_reasoning, offer.allows_several, offer.is_legacy
    )
    return shape, Format(offer.param, grammar) if grammar else None


def _gather(
    prompts: Iterable[Prompt],
    negative: list[int],
    parameters: GenerationParameters,
    limits: LimitSettings,
    param: str,
) -> list[Prompt]:
    """Each choice goes to its worker with a copy of its prompt and biases, so a small body can cost much."""
    extras = len(negative) + len(parameters.logit_bias) + len(parameters.banned_tokens) + len(parameters.stop)
    gathered, tokens = [], 0
    for prompt in prompts:
        tokens += parameters.n * (len(prompt.ids) + extras)
        if tokens > limits.max_request_tokens:
            problem = f"{param}, negative_prompt, biases and stops come to {tokens} tokens or more in all"
            raise over_limit(problem, limits, "max_request_tokens", param=param)
        gathered.append(prompt)
    return gathered


def _check_copies(rules: Rules | None, choices: int, limits: LimitSettings) -> None:
    if rules is None:
        return
    characters = len(rules.grammar) + sum(map(len, rules.banned_strings))
    closing_tokens = len(rules.reasoning.closing_ids) if rules.reasoning else 0
    tokens = choices * (characters // _RULE_CHARACTERS_PER_TOKEN + closing_tokens)
    if tokens > limits.max_request_tokens:
        problem = f"The format and banned_strings come to {tokens} tokens over all choices"
        raise over_limit(problem, limits, "max_request_tokens")


def _prepare(
    parameters: GenerationParameters,
    prompts: list[Prompt],
    negative: list[int],
    model: ServedModel,
    max_tokens: int | None,
    rules: Rules | None,
    *,
    echo: bool = False,
    shape: ReplyShape | None = None,
) -> Job:
    tokenizer = model.text.tokenizer
    stops = [stop for stop in parameters.stop if isinstance(stop, str) and stop]
    if not parameters.ignore_eos:
        stops += prompts[0].turn_ends
    sought = stops + shape.markers if shape else stops
    hidden_ids = _special_ids_outside(sought, tokenizer) if parameters.skip_special_tokens else frozenset()
    requests = make_requests(
        parameters, prompts, model, max_tokens=max_tokens, echo=echo, rules=rules, negative=negative
    )
    if shape:
        follow = partial(ParsedChoice, tokenizer=tokenizer, stops=stops, hidden_ids=hidden_ids, shape=shape)
        return Job([follow(index, prompts[0], one) for index, one in enumerate(requests)], parameters.n)
    echoes = [spell_prompt(prompt, tokenizer) if echo else None for prompt in prompts]
    choices = [
        Choice(
            index,
            prompts[index // parameters.n],
            request,
            tokenizer,
            stops=stops,
            hidden_ids=hidden_ids,
            echo=echoes[index // parameters.n],
        )
        for index, request in enumerate(requests)
    ]
    return Job(choices, parameters.n)


def _special_ids_outside(sought: Sequence[str], tokenizer: Tokenizer) -> frozenset[int]:
    """A special token that is part of a stop string or a marker must be written out, or it is never found."""
    if not sought:
        return tokenizer.special_ids
    spelled = "\0".join(sought).encode()
    return frozenset(
        token_id for token_id in tokenizer.special_ids if tokenizer.piece(token_id) not in spelled
    )
