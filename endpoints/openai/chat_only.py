"""Fields that only a chat can honour. On a text completion they are refused, so that none passes unread."""

from collections.abc import Mapping
from typing import Any

from endpoints.errors import ApiError
from endpoints.openai.parameters import BUDGET_SPELLINGS


def refuse_chat_fields(fields: Mapping[str, Any]) -> None:
    reasoning = fields.get("reasoning")
    budgets = {name: fields.get(name) for name in BUDGET_SPELLINGS}
    budgets["reasoning.max_tokens"] = reasoning.get("max_tokens") if isinstance(reasoning, dict) else None
    switched_on = [
        *(name for name in ("tools", "functions") if fields.get(name)),
        *(
            name
            for name in ("tool_choice", "function_call")
            if fields.get(name) not in (None, "none", "auto")
        ),
        *(name for name, tokens in budgets.items() if isinstance(tokens, int | float) and tokens >= 0),
    ]
    if switched_on:
        param = switched_on[0]
        raise ApiError(
            f"{param} works only on /v1/chat/completions.", param=param, code="unsupported_parameter"
        )
