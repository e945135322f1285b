"""How a request's reasoning is tagged and bounded."""

from backends.guides.rules import Reasoning
from backends.served_model import ServedModel
from endpoints.errors import ApiError
from endpoints.openai.parameters import ChatParameters
from endpoints.openai.vocabulary import check_vocabulary


def read_reasoning(parameters: ChatParameters, model: ServedModel, prompt_text: str) -> Reasoning | None:
    settings = model.settings
    budgets = {
        "reasoning_budget_tokens": parameters.reasoning_budget_tokens,
        "reasoning.max_tokens": parameters.reasoning.max_tokens,
    }
    asked = {param: tokens for param, tokens in budgets.items() if tokens is not None and tokens >= 0}
    message = parameters.reasoning_budget_message
    if not settings.reasoning:
        if param := next(iter(asked), None):
            raise ApiError(
                f"{param} needs `reasoning: true` in the config of {model.id}.",
                param=param,
                code="unsupported_parameter",
            )
        return None

    start, end = settings.reasoning_start_token, settings.reasoning_end_token
    is_open = settings.start_in_reasoning == "always"
    if settings.start_in_reasoning == "auto":
        is_open = _ends_in_reasoning(prompt_text, parameters, start, end)
    budget_tokens = next(iter(asked.values()), settings.reasoning_budget_tokens)
    if budget_tokens is None:
        return Reasoning(start, end, is_open)
    closing = (settings.reasoning_budget_message if message is None else message) + end
    closing_ids = model.text.tokenizer.encode_exactly(closing)
    check_vocabulary(closing_ids, model, "reasoning_budget_message")
    return Reasoning(start, end, is_open, budget_tokens, closing_ids)


def _ends_in_reasoning(text: str, parameters: ChatParameters, start: str, end: str) -> bool:
    """Only a tag in the reply's own turn counts: a user may well mention one."""
    begun = parameters.response_prefix
    if parameters.continue_final_message:
        begun = (parameters.messages[-1].content or "") + begun
    opened_at = text.rfind(start)
    if opened_at < 0 or end in (inside := text[opened_at + len(start) :].strip()):
        return False
    return begun.rstrip().endswith(inside)
