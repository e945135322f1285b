"""Collects the variables of a chat template, and fits a request's hints to the values that it takes."""

from collections.abc import Mapping
from typing import Any

from endpoints.generation.parameters import ChatParameters
from endpoints.generation.parsers.reply_formats import REPLY_FORMATS
from loaders.tokenization.chat_template import ChatTemplate, ChatTemplateError
from loaders.tokenization.model_text import ModelText

# The values that clients send for each hint, from least to most.
_SCALES = {
    "reasoning_effort": ("none", "minimal", "low", "medium", "high", "xhigh", "max"),
    "verbosity": ("low", "medium", "high"),
}
# DeepSeek's and Muse Glimmer's templates have other names for these variables.
_OTHER_NAMES = {"enable_thinking": "thinking", "reasoning_effort": "reasoning_strength"}


def template_variables(
    requested: dict[str, Any], template: ChatTemplate, text: ModelText, tool_variables: Mapping[str, Any]
) -> dict[str, Any]:
    requested, fixed = dict(requested), text.forced_variables
    hints = {name: requested.pop(name) for name in _SCALES if isinstance(requested.get(name), str)}
    variables = {**text.default_variables, **requested, **tool_variables, **fixed}
    # A sample is rendered to try a hint, which is quicker without the request's tools.
    sample_variables = {**variables, "tools": []} if tool_variables else variables
    for name, wanted in hints.items():
        if name in fixed:
            continue
        values = _nearest_first(wanted, _SCALES[name])
        if name == "reasoning_effort" and (known := REPLY_FORMATS[text.output_format].reasoning_efforts):
            values = [value for value in values if value in known]
        accepted = (value for value in values if _renders(template, sample_variables | {name: value}))
        if (value := next(accepted, None)) is not None:
            variables[name] = value
        elif not _renders(template, sample_variables):  # The sample is at fault, and not the hint.
            variables[name] = wanted
    for name, other in _OTHER_NAMES.items():
        if name in variables and name not in template.variables and other in template.variables:
            variables.setdefault(other, variables[name])
    return variables


def requested_variables(parameters: ChatParameters) -> dict[str, Any]:
    effort = parameters.reasoning_effort or parameters.reasoning.effort
    stated = (
        ("enable_thinking", False if effort == "none" else None),
        ("enable_thinking", parameters.reasoning.enabled),
        ("enable_thinking", parameters.enable_thinking),
        ("reasoning_effort", effort),
        ("verbosity", parameters.verbosity),
    )
    return {name: value for name, value in stated if value is not None} | parameters.template_vars


def _nearest_first(wanted: str, scale: tuple[str, ...]) -> list[str]:
    """Of two values that are equally near, the higher comes first."""
    if wanted not in scale:
        return [wanted]
    distances = {value: abs(rank - scale.index(wanted)) for rank, value in enumerate(scale)}
    return sorted(scale, key=lambda value: (distances[value], -scale.index(value)))


def _renders(template: ChatTemplate, variables: Mapping[str, Any]) -> bool:
    try:
        template.render([{"role": "user", "content": "Hello"}], variables)
    except ChatTemplateError:
        return False
    return True
