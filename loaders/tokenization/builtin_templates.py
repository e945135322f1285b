"""Chat templates for models that ship none. They leave the first BOS to the tokenizer."""

from collections.abc import Mapping

_SPLIT_SYSTEM = """\
{% set has_system = messages[0].role == 'system' %}
{% set turns = messages[1:] if has_system else messages %}
"""

_CHATML = r"""{% set stop_strings = ['<|im_end|>', '<|im_start|>'] %}
{% for message in messages %}
  {{- '<|im_start|>' ~ message.role ~ '\n' ~ message.content ~ '<|im_end|>\n' -}}
{% endfor %}
{% if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' -}}
{% endif %}
"""

_VICUNA = r"""{% if has_system %}
  {{- messages[0].content ~ ' ' -}}
{% else %}
  {{- 'A chat between a curious user and an artificial intelligence assistant. ' -}}
  {{- "The assistant gives helpful, detailed, and polite answers to the user's questions. " -}}
{% endif %}
{% for message in turns %}
  {{- message.role | upper ~ ': ' ~ message.content -}}
  {{- eos_token if message.role == 'assistant' else ' ' -}}
{% endfor %}
{% if add_generation_prompt %}
  {{- 'ASSISTANT:' -}}
{% endif %}
"""

_LLAMA2 = r"""{% set system = '<<SYS>>\n' ~ messages[0].content ~ '\n<</SYS>>\n\n' if has_system else '' %}
{% if not turns %}
  {{- '[INST] ' ~ system ~ ' [/INST]' -}}
{% endif %}
{% for message in turns %}
  {% set content = (system ~ message.content if loop.first else message.content) | trim %}
  {% if message.role == 'assistant' %}
    {{- ' ' ~ content ~ ' ' ~ eos_token -}}
  {% else %}
    {{- ('' if loop.first else bos_token) ~ '[INST] ' ~ content ~ ' [/INST]' -}}
  {% endif %}
{% endfor %}
"""

_ALPACA = r"""{% set stop_strings = ['### Instruction:', '### Response:'] %}
{% if has_system %}
  {{- messages[0].content ~ '\n\n' -}}
{% else %}
  {{- 'Below is an instruction that describes a task. ' -}}
  {{- 'Write a response that appropriately completes the request.\n\n' -}}
{% endif %}
{% for message in turns %}
  {{- '### Response:\n' if message.role == 'assistant' else '### Instruction:\n' -}}
  {{- message.content ~ '\n\n' -}}
{% endfor %}
{% if add_generation_prompt %}
  {{- '### Response:\n' -}}
{% endif %}
"""

BUILTIN_TEMPLATES: Mapping[str, str] = {
    "alpaca": _SPLIT_SYSTEM + _ALPACA,
    "chatml": _CHATML,
    "llama2": _SPLIT_SYSTEM + _LLAMA2,
    "vicuna": _SPLIT_SYSTEM + _VICUNA,
}
