"""A tiny random model whose vocabulary has tool-call markers, and a chat template for each tool format."""

import json
import re
from pathlib import Path

from scripts.random_model import make_random_model


def _deepseek(words):
    return f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")


_BLOCK, _BLOCK_END, _CALL, _CALL_END, _SEP = map(
    _deepseek, ["calls begin", "calls end", "call begin", "call end", "sep"]
)
# As in the real vocabularies, Qwen's tags are whole tokens but not special ones.
_MARKERS = {
    **dict.fromkeys(["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>", "<think>", "</think>"], True),
    **dict.fromkeys(["<tool_call>", "</tool_call>"], False),
    **dict.fromkeys(["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"], True),
    **dict.fromkeys(["<turn|>", "<|tool_response>", "[THINK]", "[/THINK]"], True),
    **dict.fromkeys(["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"], True),
    **dict.fromkeys(["<|end|>", "<|return|>", "<|call|>"], True),
    **dict.fromkeys(["[IMG]", "[IMG_BREAK]", "[IMG_END]"], True),
    **dict.fromkeys(["<arg_key>", "</arg_value>", "<|assistant|>", "<|eom|>", "<|eot|>", _BLOCK, _SEP], True),
    **dict.fromkeys(
        ["</arg_key>", "<minimax:tool_call>", _BLOCK_END, _CALL, _CALL_END, "<|END_ACTION|>"], False
    ),
    **dict.fromkeys(
        ["<|START_ACTION|>", "<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>"], True
    ),
    "<|END_RESPONSE|>": False,
}

_FRAME = """\
{% for tool in tools or [] %}tool {{ tool.function.name + ' ' + tool.function.description }};{% endfor %}
{% for m in messages %}
{{ m.role }}:{{ m.content + '' }}{% if m.role == 'tool' %} for {{ m.tool_call_id }}{% endif %}
{% if 'tool_calls' in m %}CALLS{% endif %}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}assistant:{{ opening }}{% endif %}"""
_EACH = "{% for call in m.tool_calls %}{% set f = call.function %}BODY{% endfor %}"
_SHORT_ID = "{% if call.id | length != 9 %}{{ raise_exception('an id is not short') }}{% endif %}"
_INVOKE = (
    '<invoke name="{{ f.name }}">\n{% for key, value in f.arguments | items %}'
    '<parameter name="{{ key }}">{{ value }}</parameter>\n{% endfor %}</invoke>\n'
)
_CALLS = {
    "hermes": _EACH.replace("BODY", "<tool_call>\n{{ f | tojson }}\n</tool_call>"),
    "llama3": "{% if m.tool_calls[1] %}{{ raise_exception('two calls') }}{% endif %}"
    + _EACH.replace("BODY", "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"),
    "mistral": _EACH.replace(
        "BODY", _SHORT_ID + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}"
    ),
    "mistral_old": _EACH.replace("BODY", _SHORT_ID)
    + "[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}",
    "qwen3_coder": _EACH.replace(
        "BODY",
        "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}"
        "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    ),
    "gemma4": _EACH.replace(
        "BODY",
        "<|tool_call>call:{{ f.name }}{{ '{' }}{% for key, value in f.arguments | dictsort %}{{ key }}:"
        """{{ '<|"|>' ~ value ~ '<|"|>' if value is string else value }}{{ '' if loop.last else ',' }}"""
        "{% endfor %}}<tool_call|>",
    ),
    "glm4_5": _EACH.replace(
        "BODY",
        "<tool_call>{{ f.name }}\n{% for key, value in f.arguments | items %}<arg_key>{{ key }}</arg_key>\n"
        "<arg_value>{{ value }}</arg_value>\n{% endfor %}</tool_call>",
    ),
    "minimax_m2": f"<minimax:tool_call>\n{_EACH.replace('BODY', _INVOKE)}</minimax:tool_call>",
    "muse_glimmer": _EACH.replace(
        "BODY",
        " to={{ f.name }}<|message|><atem:function_calls>\n"
        + re.sub("(</?)", r"\1atem:", _INVOKE)
        + "</atem:function_calls><|eom|>",
    ),
    # Like the published ones, these two append the arguments to a string.
    "deepseek_v3": _BLOCK
    + _EACH.replace(
        "BODY", _CALL + "function" + _SEP + "{{ f.name + '\n```json\n' + f.arguments }}\n```" + _CALL_END
    )
    + _BLOCK_END,
    "deepseek_v3_1": _BLOCK
    + _EACH.replace("BODY", _CALL + "{{ f.name + '" + _SEP + "' + f.arguments }}" + _CALL_END)
    + _BLOCK_END,
    "cohere2": "<|START_ACTION|>[\n"
    + _EACH.replace(
        "BODY",
        "{{ {'tool_call_id': '' ~ loop.index0, 'tool_name': f.name, 'parameters': f.arguments} | tojson }}"
        "{{ '' if loop.last else ',' }}\n",
    )
    + "]<|END_ACTION|>",
}
TEMPLATES = {name: _FRAME.replace("CALLS", calls) for name, calls in _CALLS.items()}
# Like the published one, it ignores `tool_calls` and the role `tool`.
TEMPLATES["glm4_0414"] = (
    _FRAME.replace("CALLS", "")
    .replace("in messages %}", "in messages if m.role != 'tool' %}")
    .replace("{{ m.role }}:", "{{ m.role }}:{{ m.metadata + '\n' if m.metadata }}")
)
TEMPLATES["generic"] = (
    "{% for m in messages %}{% if (m.role == 'user') != loop.index is odd %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
    "{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}assistant:{{ opening }}"
)
# Like the published one, it reads `thinking`, shows one call a turn, and refuses text beside both.
HARMONY_TEMPLATE = """\
<|start|>system<|message|>effort {{ reasoning_effort | default('medium') }}
{% for tool in tools or [] %}tool {{ tool.function.name }};{% endfor %}
{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}<|end|>
{%- for m in messages if m.role != 'system' %}
{% if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %}
{% if m.content and m.thinking %}{{ raise_exception('text and thinking') }}{% endif %}
{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}
<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>
{{- f.arguments | tojson }}<|call|>
{%- else %}
<|start|>{{ m.name or m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>
{{- m.content }}<|end|>
{%- endif %}
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant{% endif %}"""


def make_tool_model(folder: Path) -> Path:
    """Fills folder/model and folder/templates, and returns the first."""
    model = make_random_model("tiny", folder / "model")
    for path in model.glob("tokenizer*.json"):  # Harmony has another use for the name of the end token.
        path.write_bytes(path.read_bytes().replace(b"<|end|>", b"<|eos|>"))
    tokenizer = json.loads((model / "tokenizer.json").read_bytes())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    for marker, is_special in _MARKERS.items():
        vocabulary[marker] = token_id = vocabulary.pop("".join(merges.pop()))
        added = {"id": token_id, "content": marker, "special": is_special}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | added)
    (model / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
    (folder / "templates").mkdir()
    for name, source in (TEMPLATES | {"harmony": HARMONY_TEMPLATE}).items():
        (folder / "templates" / f"{name}.jinja").write_text(source, encoding="utf-8")
    return model
