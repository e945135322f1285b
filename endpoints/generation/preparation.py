"""Checks a request against its model, and builds an engine request and a Choice for each sequence."""

import random
import secrets
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from backends.protocol.requests import NO_LORA, ConstraintSpec, Guidance, Request
from backends.serving.language_model import ServedModel
from backends.structured_output.grammar_check import GrammarChecker
from endpoints.generation.constraints import build_constraint
from endpoints.generation.images.placement import ChatImages
from endpoints.generation.outputs import Choice, ChoiceGroup, echo_prompt
from endpoints.generation.parameters import (
    ChatParameters,
    CompletionParameters,
    GenerationParameters,
    LoraAndGuidanceParameters,
)
from endpoints.generation.parsed_choice import ParsedChoice
from endpoints.generation.parsers.output_parser import ParserConfig
from endpoints.generation.prompts import Prompt, chat_prompt, completion_prompts
from endpoints.generation.reply_setup import set_up_reply
from endpoints.generation.sampling import build_sampling_params
from endpoints.generation.tokens import check_vocabulary, encode_within_context
from endpoints.generation.tools import ToolSelection, compile_tools, select_tools
from endpoints.http.errors import ApiError, over_limit, quoted
from loaders.planner.plan import BLOCK_TOKENS
from loaders.settings.limits import LimitSettings
from loaders.tokenization.tokenizer import Tokenizer

_DEFAULT_COMPLETION_TOKENS = 16
_CONSTRAINT_CHARACTERS_PER_TOKEN = 4  # A serialized token id takes about this many bytes.


def prepare_completion(
    parameters: CompletionParameters, model: ServedModel, limits: LimitSettings, checker: GrammarChecker
) -> ChoiceGroup:
    if (sequences := len(parameters.prompts) * parameters.n) > limits.max_sequences:
        raise over_limit(f"n times the number of prompts is {sequences}", limits, "max_sequences", param="n")
    negative = _encode_negative_prompt(parameters, model)
    prompts = _collect_within_limit(
        completion_prompts(parameters, model), negative, parameters, limits, "prompt"
    )
    max_tokens = _DEFAULT_COMPLETION_TOKENS if parameters.max_tokens is None else parameters.max_tokens
    constraint = build_constraint(parameters, model, checker)
    _check_constraint_size(constraint, sequences, limits)
    group = _build_group(parameters, prompts, negative, model, max_tokens, constraint, None, parameters.echo)
    _check_logprobs(group, limits, "logprobs")
    return group


def prepare_chat(
    parameters: ChatParameters,
    model: ServedModel,
    limits: LimitSettings,
    checker: GrammarChecker,
    images: ChatImages | None = None,
) -> ChoiceGroup:
    selection = select_tools(parameters)
    negative = _encode_negative_prompt(parameters, model)
    [prompt] = _collect_within_limit(
        [chat_prompt(parameters, model, selection, images)], negative, parameters, limits, "messages"
    )

    def set_up(tools: ToolSelection | None) -> tuple[ParserConfig | None, ConstraintSpec | None]:
        config, grammar, reasoning = set_up_reply(parameters, model, tools, prompt.text or "", checker)
        markup = config.markup if config else ()
        return config, build_constraint(
            parameters, model, checker, grammar, reasoning, opens_text=prompt.starts_new_text, markup=markup
        )

    parser_config, constraint = compile_tools(selection, set_up) if selection else set_up(None)
    _check_constraint_size(constraint, parameters.n, limits)
    max_tokens = parameters.max_tokens or _default_chat_tokens(parameters, limits)
    group = _build_group(parameters, [prompt], negative, model, max_tokens, constraint, parser_config)
    _check_logprobs(group, limits, "top_logprobs" if parameters.top_logprobs else "logprobs")
    return group


def count_chat_tokens(
    parameters: ChatParameters, model: ServedModel, images: ChatImages | None = None
) -> int:
    return len(chat_prompt(parameters, model, select_tools(parameters), images, must_fit=False).ids)


def _collect_within_limit(
    prompts: Iterable[Prompt],
    negative: list[int],
    parameters: GenerationParameters,
    limits: LimitSettings,
    param: str,
) -> list[Prompt]:
    """Each choice sends a worker its own copy of the prompt and biases, so a small body can cost a lot."""
    extras = len(negative) + len(parameters.logit_bias) + len(parameters.banned_tokens) + len(parameters.stop)
    collected, tokens = [], 0
    for prompt in prompts:
        tokens += parameters.n * (len(prompt.ids) + extras)
        if tokens > limits.max_request_tokens:
            problem = f"{param}, negative_prompt, biases and stops come to {tokens} tokens or more in all"
            raise over_limit(problem, limits, "max_request_tokens", param=param)
        collected.append(prompt)
    return collected


def _check_constraint_size(constraint: ConstraintSpec | None, choices: int, limits: LimitSettings) -> None:
    if constraint is None:
        return
    characters = len(constraint.grammar) + sum(map(len, constraint.banned_strings))
    closing_tokens = len(constraint.reasoning.closing_ids) if constraint.reasoning else 0
    tokens = choices * (characters // _CONSTRAINT_CHARACTERS_PER_TOKEN + closing_tokens)
    if tokens > limits.max_request_tokens:
        problem = f"The format and banned_strings come to {tokens} tokens over all choices"
        raise over_limit(problem, limits, "max_request_tokens")


def _default_chat_tokens(parameters: ChatParameters, limits: LimitSettings) -> int | None:
    """Clients that send no `max_tokens` expect a short answer, and must not be refused for a long context."""
    if not parameters.wants_logprobs:
        return None
    affordable_tokens = limits.max_request_logprobs // (parameters.n * (1 + _num_alternatives(parameters)))
    return max(affordable_tokens, parameters.min_tokens, 1)


def _num_alternatives(parameters: GenerationParameters) -> int:
    return parameters.top_logprobs or (0 if parameters.logprobs is True else int(parameters.logprobs))


def _check_logprobs(group: ChoiceGroup, limits: LimitSettings, param: str) -> None:
    """A response holds all its logprobs in memory, and so does a stream whose reader is slow."""
    count = sum(
        (request.max_tokens + request.score_prompt * len(request.prompt)) * (1 + request.top_logprobs)
        for request in (choice.request for choice in group.choices)
        if request.top_logprobs is not None
    )
    if count > limits.max_request_logprobs:
        problem = f"With its max_tokens and any echoed prompts, this request may return {count} logprobs"
        raise over_limit(problem, limits, "max_request_logprobs", param=param)


def _build_group(
    parameters: GenerationParameters,
    prompts: list[Prompt],
    negative: list[int],
    model: ServedModel,
    max_tokens: int | None,
    constraint: ConstraintSpec | None,
    parser_config: ParserConfig | None,
    echo: bool = False,
) -> ChoiceGroup:
    tokenizer = model.text.tokenizer
    stops = [stop for stop in parameters.stop if isinstance(stop, str) and stop]
    if not parameters.ignore_eos:
        stops += prompts[0].template_stops
    markers = stops + parser_config.markers if parser_config else stops
    hidden_ids = _hidden_special_ids(markers, tokenizer) if parameters.skip_special_tokens else frozenset()
    requests = _engine_requests(
        parameters, prompts, model, max_tokens=max_tokens, echo=echo, constraint=constraint, negative=negative
    )
    if parser_config:
        parsed: list[Choice] = [
            ParsedChoice(index, prompts[0], request, tokenizer, stops, hidden_ids, parser_config)
            for index, request in enumerate(requests)
        ]
        return ChoiceGroup(parsed, parameters.n)
    echoes = [echo_prompt(prompt, tokenizer) if echo else None for prompt in prompts]
    n = parameters.n
    choices = [
        Choice(index, prompts[index // n], request, tokenizer, stops, hidden_ids, echoes[index // n])
        for index, request in enumerate(requests)
    ]
    return ChoiceGroup(choices, parameters.n)


def _hidden_special_ids(markers: Sequence[str], tokenizer: Tokenizer) -> frozenset[int]:
    """A special token that is part of a stop string or marker must be decoded, or it would never match."""
    if not markers:
        return tokenizer.special_ids
    joined = "\0".join(markers).encode()
    return frozenset(
        token_id for token_id in tokenizer.special_ids if tokenizer.piece(token_id) not in joined
    )


def _engine_requests(
    parameters: GenerationParameters,
    prompts: Sequence[Prompt],
    model: ServedModel,
    *,
    max_tokens: int | None,
    echo: bool,
    constraint: ConstraintSpec | None,
    negative: list[int],
) -> list[Request]:
    """Returns a request per choice, in index order. With no `max_tokens`, output may fill the context."""
    if max_tokens is not None and parameters.min_tokens > max_tokens:
        raise ApiError(
            f"min_tokens is {quoted(parameters.min_tokens)}, which is more than max_tokens ({max_tokens}).",
            param="min_tokens",
        )
    if parameters.top_logprobs and not parameters.wants_logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    alternatives = _num_alternatives(parameters)

    all_end_ids = model.text.eos_token_ids | prompts[0].stop_ids
    end_ids = frozenset(token_id for token_id in all_end_ids if token_id < model.vocab_size)
    stop_ids = frozenset(stop for stop in parameters.stop if isinstance(stop, int))
    check_vocabulary(stop_ids, model, "stop")
    sampling = build_sampling_params(parameters, model, end_ids)

    requests = []
    for prompt in prompts:
        available_tokens = model.max_seq_len - len(prompt.ids)
        limit = available_tokens if max_tokens is None else min(max_tokens, available_tokens)
        plain = Request(
            prompt=prompt.ids,
            max_tokens=limit,
            sampling=sampling,
            stop_token_ids=stop_ids if parameters.ignore_eos else stop_ids | end_ids,
            min_tokens=min(parameters.min_tokens, limit),
            top_logprobs=min(alternatives, model.vocab_size) if parameters.wants_logprobs else None,
            score_prompt=echo and parameters.wants_logprobs,
            constraint=constraint,
        )
        request = _apply_lora_and_guidance(plain, parameters, model, negative)
        requests += [
            replace(request, sampling=replace(request.sampling, seed=_derive_seed(parameters.seed, sample)))
            for sample in range(parameters.n)
        ]
    return requests


def _derive_seed(seed: int | None, sample: int) -> int:
    """The first choice uses the seed itself, so that its output does not depend on n."""
    if seed is None or seed == -1:
        return secrets.randbits(64)
    return seed % 2**64 if sample == 0 else random.Random(f"{seed}/{sample}").getrandbits(64)


def _encode_negative_prompt(parameters: LoraAndGuidanceParameters, model: ServedModel) -> list[int]:
    """Returns an empty list if there is no negative prompt, or classifier-free guidance is off."""
    if parameters.cfg_scale == 1 or not parameters.negative_prompt:
        return []
    ids = encode_within_context(parameters.negative_prompt, model, None, "negative_prompt")
    check_vocabulary(ids, model, "negative_prompt")
    return ids


def _apply_lora_and_guidance(
    request: Request, parameters: LoraAndGuidanceParameters, model: ServedModel, negative: list[int]
) -> Request:
    if (adapter := _choose_adapter(parameters, model)) is not None:
        request = replace(request, lora_name=adapter)
    if parameters.cfg_scale == 1 or request.max_tokens == 0:
        return request
    negative = negative or request.prompt[-1:]  # This is transformers' default.
    # Both sequences may leave most of their last block empty.
    cache_per_sequence = (model.cache_tokens - len(request.prompt) - len(negative)) // 2 - BLOCK_TOKENS
    available_tokens = min(request.max_tokens, model.max_seq_len - len(negative), cache_per_sequence)
    if available_tokens < max(1, request.min_tokens):
        raise ApiError(
            f"The prompt has {len(request.prompt)} tokens and the negative prompt {len(negative)}. Each "
            f"needs room for the output within {model.max_seq_len} tokens, and both within the cache of "
            f"{model.cache_tokens}. Shorten them, or set use_cfg: true.",
            param="negative_prompt",
            code="context_length_exceeded",
        )
    return replace(request, max_tokens=available_tokens, guidance=Guidance(parameters.cfg_scale, negative))


def _choose_adapter(parameters: LoraAndGuidanceParameters, model: ServedModel) -> str | None:
    names = [adapter.name for adapter in model.plan.spec.loras]
    by_model = None
    if parameters.model not in (model.id, *model.settings.aliases):
        prefixes = ["", *(f"{name}:" for name in (model.id, *model.settings.aliases))]
        aliases = ((name, prefix + name) for name in names for prefix in prefixes)
        by_model = next((name for name, alias in aliases if alias == parameters.model), None)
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
