"""Checks a request against its model, and makes the job that runs it."""

import random
import secrets
from collections.abc import Iterable, Sequence
from functools import partial

from msgspec.structs import replace

from backends.protocol.requests import NO_LORA, ConstraintSpec, Guidance, ReasoningSpec, Request
from backends.serving.language_model import ServedModel
from endpoints.generation.constraints import Format, format_lark, make_rules, read_reasoning
from endpoints.generation.outputs import Choice, Job, ParsedChoice, spell_prompt
from endpoints.generation.parameters import (
    ChatParameters,
    CompletionParameters,
    GenerationParameters,
    VariationParameters,
)
from endpoints.generation.parsers.output_parser import ReplyShape
from endpoints.generation.parsers.registry import choose_format
from endpoints.generation.prompts import Prompt, chat_prompt, completion_prompts
from endpoints.generation.sampling import make_sampling
from endpoints.generation.tokens import check_vocabulary, encode_within_context
from endpoints.generation.tools import Offer, make_grammar, needs_grammar, read_offer, under_grammar
from endpoints.http.errors import ApiError, over_limit, quoted
from loaders.planner.plan import BLOCK_TOKENS
from loaders.settings.limits import LimitSettings
from loaders.tokenization.tokenizer import Tokenizer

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
    offer: Offer, parameters: ChatParameters, model: ServedModel, reasoning: ReasoningSpec | None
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


def _check_copies(rules: ConstraintSpec | None, choices: int, limits: LimitSettings) -> None:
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
    rules: ConstraintSpec | None,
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


def make_requests(
    parameters: GenerationParameters,
    prompts: Sequence[Prompt],
    model: ServedModel,
    *,
    max_tokens: int | None,
    echo: bool,
    rules: ConstraintSpec | None,
    negative: list[int],
) -> list[Request]:
    """One request per choice, in the order of the choices' indices. No `max_tokens` fills the context."""
    if max_tokens is not None and parameters.min_tokens > max_tokens:
        raise ApiError(
            f"min_tokens is {quoted(parameters.min_tokens)}, which is more than max_tokens ({max_tokens}).",
            param="min_tokens",
        )
    if parameters.top_logprobs and not parameters.wants_logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    alternatives = parameters.top_logprobs or (0 if parameters.logprobs is True else int(parameters.logprobs))

    end_ids = frozenset(token_id for token_id in model.text.end_ids if token_id < model.vocab_size)
    stop_ids = frozenset(stop for stop in parameters.stop if isinstance(stop, int))
    check_vocabulary(stop_ids, model, "stop")
    sampling = make_sampling(parameters, model, end_ids)

    requests = []
    for prompt in prompts:
        room = model.max_seq_len - len(prompt.ids)
        limit = room if max_tokens is None else min(max_tokens, room)
        plain = Request(
            prompt=prompt.ids,
            max_tokens=limit,
            sampling=sampling,
            stop_token_ids=stop_ids if parameters.ignore_eos else stop_ids | end_ids,
            min_tokens=min(parameters.min_tokens, limit),
            top_logprobs=min(alternatives, model.vocab_size) if parameters.wants_logprobs else None,
            score_prompt=echo and parameters.wants_logprobs,
            constraint=rules,
        )
        varied = vary(plain, parameters, model, negative)
        requests += [
            replace(varied, sampling=replace(varied.sampling, seed=_derive_seed(parameters.seed, sample)))
            for sample in range(parameters.n)
        ]
    return requests


def _derive_seed(seed: int | None, sample: int) -> int:
    """The first choice keeps the seed itself, so that it does not depend on n."""
    if seed is None or seed == -1:
        return secrets.randbits(64)
    return seed % 2**64 if sample == 0 else random.Random(f"{seed}/{sample}").getrandbits(64)


def negative_ids(parameters: VariationParameters, model: ServedModel) -> list[int]:
    """Empty if there is no negative prompt, or no guidance."""
    if parameters.cfg_scale == 1 or not parameters.negative_prompt:
        return []
    ids = encode_within_context(parameters.negative_prompt, model, None, "negative_prompt")
    check_vocabulary(ids, model, "negative_prompt")
    return ids


def vary(
    request: Request, parameters: VariationParameters, model: ServedModel, negative: list[int]
) -> Request:
    if (adapter := _choose_adapter(parameters, model)) is not None:
        request = replace(request, lora_name=adapter)
    if parameters.cfg_scale == 1 or request.max_tokens == 0:
        return request
    negative = negative or request.prompt[-1:]  # as in transformers
    # Each of the two may leave most of its last page empty.
    shared_room = (model.cache_tokens - len(request.prompt) - len(negative)) // 2 - BLOCK_TOKENS
    room = min(request.max_tokens, model.max_seq_len - len(negative), shared_room)
    if room < max(1, request.min_tokens):
        raise ApiError(
            f"The prompt has {len(request.prompt)} tokens and the negative prompt {len(negative)}. Each "
            f"needs room for the output within {model.max_seq_len} tokens, and both within the cache of "
            f"{model.cache_tokens}. Shorten them, or set use_cfg: true.",
            param="negative_prompt",
            code="context_length_exceeded",
        )
    return replace(request, max_tokens=room, guidance=Guidance(parameters.cfg_scale, negative))


def _choose_adapter(parameters: VariationParameters, model: ServedModel) -> str | None:
    names = [adapter.name for adapter in model.plan.spec.loras]
    by_model = None
    if parameters.model not in (model.id, *model.settings.aliases):
        spellings = ((name, f"{owner}{name}") for name in names for owner in _prefixes(model))
        by_model = next((name for name, spelling in spellings if spelling == parameters.model), None)
    if parameters.lora is None:
        return by_model
    if by_model and by_model != parameters.lora:
        raise ApiError(
            f"model names the adapter {quoted(by_model)}, but lora is {quoted(parameters.lora)}.",
            param="lora",
        )
    if parameters.lora and parameters.lora not in names:
        loaded = f"It has: {', '.join(names)}." if names else "It has none."
        raise ApiError(
            f"{model.id} has no adapter {quoted(parameters.lora)}. {loaded}",
            param="lora",
            code="invalid_value",
        )
    return parameters.lora or NO_LORA


def _prefixes(model: ServedModel) -> list[str]:
    return ["", *(f"{name}:" for name in (model.id, *model.settings.aliases))]
